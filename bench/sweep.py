"""Time every entry point beside the fastest eager PyTorch form, on random shapes.

    python -m bench.sweep [--points N] [--seed S] [--results FILE]

Each instruction set runs in a process of its own, in which PyTorch is held to it as well.
"""

import argparse
import json
import math
import os
import random
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

import fastcnn
from bench import peers, results
from bench.timing import Call, Contender, forward_backward, rotate
from bench.workloads import zipf_ids
from fastcnn.backends import cpu

Point = dict[str, Any]
Contest = tuple[str, Call, dict[str, Call]]

# The settings of ATen, oneDNN and MKL for each level below the best.
LOWER_LEVELS = {"avx2": ("avx2", "AVX2", "AVX2"), "portable": ("default", "SSE41", "SSE4_2")}
# Shapes are drawn again until PyTorch's forward pass and tables fit these.
MOST_MULTIPLICATIONS, MOST_ELEMENTS = 1.5e9, 4e7


def spread(draw: random.Random, low: int, high: int) -> int:
    return round(math.exp(draw.uniform(math.log(low), math.log(high))))


def draw_textcnn(draw: random.Random) -> Point:
    vectors = draw.random() < 0.2
    while True:
        widths = sorted(draw.sample(range(1, 10), draw.randint(1, 4)))
        point: Point = {
            "batch": spread(draw, 1, 4096),
            "length": spread(draw, 1, 512 if vectors else 10_000),
            "dim": draw.choice([312, 768, 1024]) if vectors else spread(draw, 8, 1024),
            "filters": spread(draw, 1, 1024),
            "vocab": None if vectors else spread(draw, 70, 2_000_000),
        }
        positions = point["batch"] * point["length"]
        work = positions * point["dim"] * point["filters"] * sum(widths)
        largest = max(
            positions * point["filters"], max(positions, point["vocab"] or 0) * point["dim"]
        )
        if (
            point["length"] >= widths[-1]
            and work < MOST_MULTIPLICATIONS
            and largest < MOST_ELEMENTS
        ):
            break
    return point | {
        "widths": widths,
        "pad": draw.choice(["left", "right", "none"]),
        "mask": draw.random() < 0.25,
        "table": "tuned" if vectors else draw.choice(["tuned"] * 4 + ["frozen", "two channels"]),
    }


def textcnn_inputs(point: Point, dtype: torch.dtype, seed: int) -> Iterator[Any]:
    batch, length = shape = point["batch"], point["length"]
    if point["vocab"]:
        texts = zipf_ids(np.random.default_rng(seed), point["vocab"] - 1, (3 * batch, length)) + 1
    else:
        texts = torch.randn(3 * batch, length, point["dim"]).to(dtype)
    for x in texts.split(batch):
        lengths = torch.randint(length if point["pad"] == "none" else 1, length + 1, (batch,))
        padding = torch.arange(length).expand(shape) >= lengths[:, None]
        if point["vocab"]:  # an encoder's vectors differ even where its input is padding
            x = x.masked_fill(padding.flip(1) if point["pad"] == "left" else padding, 0)
        else:
            x = x.clone().requires_grad_()
        yield (x, lengths) if point["mask"] else x


def textcnn_contests(point: Point, dtype: torch.dtype, seed: int) -> Iterator[Contest]:
    model = fastcnn.TextCNN(
        *(point["vocab"], point["dim"], 10, point["widths"], point["filters"]),
        padding_idx=0,
        mask_padding=point["mask"],
        freeze_embedding=point["table"] == "frozen",
        two_channel=point["table"] == "two channels",
    ).to(dtype)
    forms = {"Conv1d": peers.Conv1d(model), "channels-last": peers.ChannelsLast(model)}
    inputs = list(textcnn_inputs(point, dtype, seed))
    yield from model_contests("TextCNN", model, forms, inputs, point["batch"])
    if point["vocab"]:
        others = {name: rotate(form, inputs) for name, form in forms.items()}
        with torch.no_grad():
            yield "frozen TextCNN", rotate(fastcnn.freeze(model, 64 << 20), inputs), others


def model_contests(
    name: str, model: Any, forms: dict[str, Any], inputs: list[Any], batch: int
) -> Iterator[Contest]:
    batches = [(x, torch.randint(4, (batch,))) for x in inputs]
    steps = {key: rotate(forward_backward(form), batches) for key, form in forms.items()}
    yield f"{name} forward + backward", rotate(forward_backward(model), batches), steps
    with torch.no_grad():
        others = {key: rotate(form.eval(), inputs) for key, form in forms.items()}
        yield f"{name} eval()", rotate(model.eval(), inputs), others


def draw_lrn(draw: random.Random) -> Point:
    while True:
        shape = [spread(draw, 1, 512), spread(draw, 3, 1024), spread(draw, 1, 10_000)]
        if math.prod(shape) < 3e6:
            options = {"size": draw.randint(1, 11), "beta": draw.choice([0.75, 0.75, 0.5, 0.9])}
            return {"shape": shape, "channels_last": draw.random() < 0.5, **options}


def lrn_contests(point: Point, dtype: torch.dtype, seed: int) -> Iterator[Contest]:
    x = torch.randn(point["shape"]).to(dtype)
    x = (x.mT.contiguous().mT if point["channels_last"] else x).requires_grad_()
    upstream = torch.randn_like(x)
    ours, plain = (
        m.LocalResponseNorm(point["size"], beta=point["beta"]) for m in (fastcnn, torch.nn)
    )

    def both_ways(layer: Any) -> Call:
        return lambda: torch.autograd.grad(layer(x), x, upstream)

    yield "LRN forward + backward", both_ways(ours), {"eager": both_ways(plain)}
    with torch.no_grad():
        yield "LRN forward", lambda: ours(x), {"eager": lambda: plain(x)}


def draw_charfcn(draw: random.Random) -> Point:
    return {"batch": spread(draw, 1, 6), "characters": spread(draw, 10, 2000)}


def charfcn_contests(point: Point, dtype: torch.dtype, seed: int) -> Iterator[Contest]:
    model, plain = (m.LRNCharFCN(4).to(dtype) for m in (fastcnn, fastcnn.reference))
    ids = torch.randint(70, (point["batch"], point["characters"]))
    yield from model_contests("LRN-CharFCN", model, {"eager": plain}, [ids], point["batch"])


FAMILIES = (
    [(draw_textcnn, textcnn_contests)] * 16
    + [(draw_lrn, lrn_contests)] * 3
    + [(draw_charfcn, charfcn_contests)]
)


def measure(seed: int, threads: int) -> Iterator[Point]:
    draw = random.Random(seed)
    torch.manual_seed(seed)
    draw_point, contests = draw.choice(FAMILIES)
    point = draw_point(draw)
    # In other types PyTorch's convolutions can take minutes for a large point.
    small = point.get("batch", 1) * point.get("length", 1) < 500 and draw_point is not draw_charfcn
    dtype = draw.choice(["float32"] * 6 + ["float64", "bfloat16", "float16"] * small)
    torch.set_num_threads(draw.choice([1, threads, threads]))
    setting = {"seed": seed, "dtype": dtype, "threads": torch.get_num_threads(), "level": cpu.level}
    for work, ours, others in contests(point, getattr(torch, dtype), seed):
        contenders = [Contender(call, turn=0.006, pause=0) for call in (ours, *others.values())]
        for _ in range(3):
            for contender in contenders:
                if not contender.turns or min(contender.turns) < 6 * contenders[0].seconds:
                    contender.take_turn()
        seconds, *theirs = (min(contender.turns) for contender in contenders)
        yield {
            "work": work,
            "ratio": min(theirs) / seconds,
            "ms": 1e3 * seconds,
            **setting,
            **point,
        }


def summary(points: list[Point]) -> str:
    lines = ["| Work | Types | Points | Worst | Median | Best | Slower than PyTorch |"]
    lines.append("|---" * 7 + "|")
    for work in sorted({point["work"] for point in points}):
        for types, single in (("float32", True), ("others", False)):
            chosen = [
                p for p in points if p["work"] == work and (p["dtype"] == "float32") == single
            ]
            if ratios := [point["ratio"] for point in chosen]:
                figures = (f"{results.figure(f(ratios))}x" for f in (min, statistics.median, max))
                slower = sum(ratio < 1 for ratio in ratios)
                lines.append(
                    f"| {work} | {types} | {len(ratios)} | {' | '.join(figures)} | {slower} |"
                )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=150)
    parser.add_argument("--seed", type=int, default=0, help="the first point's seed")
    parser.add_argument("--results", type=Path, default=results.FOLDER / "latest-sweep.json")
    parser.add_argument("--worker", action="store_true", help="print this level's points as JSON")
    args = parser.parse_args()
    if args.worker:
        threads = torch.get_num_threads()
        for seed in range(args.seed, args.seed + args.points):
            for point in measure(seed, threads):
                print(json.dumps(point), flush=True)
        return

    lower = cpu.LEVELS[: cpu.LEVELS.index(cpu.level)]
    shares = dict.fromkeys(lower, args.points // 6)
    points, seed = [], args.seed
    for level, count in {cpu.level: args.points - sum(shares.values()), **shares}.items():
        names = ("ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS")
        held = dict(zip(names, LOWER_LEVELS[level], strict=True)) if level in lower else {}
        command = [
            sys.executable,
            "-m",
            "bench.sweep",
            "--worker",
            f"--points={count}",
            f"--seed={seed}",
        ]
        output = subprocess.check_output(command, env=os.environ | held, text=True)
        points += map(json.loads, output.splitlines())
        seed += count
    lines = ",\n".join(map(json.dumps, points))
    args.results.write_text(
        f'{{"machine": {json.dumps(results.machine())},\n"points": [\n{lines}]}}\n'
    )
    print(summary(points), "\nThe worst:", sep="\n")
    for point in sorted(points, key=lambda point: point["ratio"])[:10]:
        print(point)


if __name__ == "__main__":
    main()
