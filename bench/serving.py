"""`fastcnn serve` under load from another process: python -m bench.serving MODEL TEXTS

Each connection sends its next request as soon as it has an answer. Every answer is compared with
what the model gives in this process, and the run fails if one is wrong or lost.
"""

import argparse
import asyncio
import json
import random
import re
import subprocess
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import psutil

import fastcnn
from bench import results
from fastcnn.datafiles.dataset import read_training_file

FILE = results.FOLDER / "serving.json"
# Each kind of request, with its route, its number of texts and its share of the requests.
KINDS = {
    "predict one text": ("/predict", 1, 0.9),
    "predict 100 texts": ("/predict", 100, 0.05),
    "explain one text": ("/explain", 1, 0.05),
}
PATIENCE = 10  # seconds, after which an answer counts as lost
MEMORY_SAMPLES = 6


def make_requests(classifier, texts, count=20_000):
    """Each request's kind and bytes, and the labels and probabilities that it must get."""
    draw, ranked, requests = random.Random(0), classifier.predict_top(texts), []
    for kind in draw.choices(list(KINDS), [share for *_, share in KINDS.values()], k=count):
        route, size, _ = KINDS[kind]
        rows = draw.choices(range(len(texts)), k=size)
        body = json.dumps({"texts": [texts[row] for row in rows]}).encode()
        head = f"POST {route} HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-length: {len(body)}\r\n\r\n"
        requests.append((kind, head.encode() + body, [ranked[row] for row in rows]))
    return requests


def is_right(head, body, expected):
    found = json.loads(body)["results"] if head.startswith(b"HTTP/1.1 200") else []
    return len(found) == len(expected) and all(
        result["label"] == label and abs(result["probability"] - share) < 1e-5
        for result, ((label,), (share,)) in zip(found, expected, strict=True)
    )


async def exchange(reader, writer, request):
    writer.write(request)
    head = await reader.readuntil(b"\r\n\r\n")
    return head, await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))


async def load(server, port, requests, connections, seconds):
    end, waits, faults = time.perf_counter() + seconds, defaultdict(list), Counter(wrong=0, lost=0)

    async def client(turn):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while (start := time.perf_counter()) < end:
            kind, request, expected = requests[turn % len(requests)]
            turn += connections
            try:
                answer = await asyncio.wait_for(exchange(reader, writer, request), PATIENCE)
            except (TimeoutError, OSError, EOFError):
                faults["lost"] += 1
                break
            waits[kind].append(time.perf_counter() - start)
            faults["wrong"] += not is_right(*answer, expected)
        writer.close()

    async def megabytes_after(delay):
        await asyncio.sleep(delay)
        return round(psutil.Process(server.pid).memory_info().rss / 1e6, 1)

    memory = asyncio.gather(*map(megabytes_after, np.linspace(0, seconds, MEMORY_SAMPLES + 1)))
    await asyncio.gather(*map(client, range(connections)))
    waits["all"] = [wait for kind in KINDS for wait in waits[kind]]
    return {
        "connections": connections,
        "seconds": seconds,
        **faults,
        "requests": {
            kind: {
                "count": len(waits[kind]),
                "per_second": round(len(waits[kind]) / seconds),
                "median_ms": round(1e3 * np.median(waits[kind]), 2),
                "p99_ms": round(1e3 * np.percentile(waits[kind], 99), 2),
            }
            for kind in (*KINDS, "all")
        },
        "server_megabytes": await memory,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model with one label to a text")
    parser.add_argument("texts", help="a labelled file, of which the texts are sent")
    parser.add_argument("--connections", type=int, default=16)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--results", type=Path, default=FILE)
    arguments = parser.parse_args()
    texts = [row.text for row in read_training_file(arguments.texts)[0]]
    requests = make_requests(fastcnn.load(arguments.model), texts)

    command = [sys.executable, "-m", "fastcnn", "serve", arguments.model, "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = int(re.search(r"http://127\.0\.0\.1:(\d+)", server.stderr.readline())[1])
            row = asyncio.run(
                load(server, port, requests, arguments.connections, arguments.seconds)
            )
        finally:
            server.terminate()
    report = json.dumps({**row, "machine": results.machine()}, indent=1)
    print(report)
    arguments.results.write_text(report + "\n")
    if row["wrong"] or row["lost"]:
        sys.exit("some answers were wrong or lost")


if __name__ == "__main__":
    main()
