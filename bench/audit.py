"""How many of 100 planted errors `fastcnn audit` finds: python -m bench.audit [SET[:ROWS] ...]

FASTCNN_DATA names the folder of data sets. Each run draws the rows, gives 100 of them a wrong
label, and runs the command itself. The ranking was chosen on seeds 100 to 103.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

from bench import results
from bench.accuracy import cpu_seconds, fastcnn, mean, read_rows
from bench.workloads import DATA
from fastcnn.datafiles.folders import find_files

CASES = [
    *(f"thucnews_titles{rows}" for rows in (":1000", ":3000", ":10000", "")),
    *("cnews", "sogou_news", "multilabel_jd", "multilabel_events"),
    *(f"ag_news{rows}" for rows in (":1000", ":3000", "")),
    *("dbpedia_sample:1000", "dbpedia_sample", "trec", "yahoo_sample:1000", "subj:3000", "sst2"),
]
PLANTED = 100
FILE = results.FOLDER / "audit.json"


def plant(labels, draw, systematic):
    """Change some labels to any other, or always to the next in order. Returns their indexes."""
    kinds = sorted({json.dumps(label) for label in labels})
    planted = draw.sample(range(len(labels)), PLANTED)
    for row in planted:
        step = 1 if systematic else draw.randrange(1, len(kinds))
        labels[row] = json.loads(kinds[(kinds.index(json.dumps(labels[row])) + step) % len(kinds)])
    return set(planted)


def measure(case, seeds, systematic, options):
    name, _, count = case.partition(":")
    whole = [row for row in read_rows(name, find_files(DATA / name)["train"]) if row.text]
    found = {
        "in_first_100": [],
        "in_first_200": [],
        "listed": [],
        "agreement": [],
        "cpu_seconds": [],
    }
    for seed in seeds:
        draw = random.Random(seed)
        rows = draw.sample(whole, int(count or len(whole)))
        labels = [row.label if isinstance(row.label, str) else sorted(row.label) for row in rows]
        planted = plant(labels, draw, systematic)
        with tempfile.TemporaryDirectory() as folder:
            data, out = Path(folder, "data.jsonl"), Path(folder, "found.jsonl")
            records = ({"text": row.text, "label": y} for row, y in zip(rows, labels, strict=True))
            data.write_text("".join(f"{json.dumps(record)}\n" for record in records))
            before = cpu_seconds()
            summary = fastcnn("audit", data, "--out", out, "--json", "--seed", seed, *options)
            found["cpu_seconds"].append(round(cpu_seconds() - before, 1))
            listed = map(json.loads, out.read_text("utf-8").splitlines())
            hits = [one["line"] - 1 in planted for one in listed if one["problem"] == "suspect"]
        for first in (100, 200):
            found[f"in_first_{first}"].append(sum(hits[:first]))
        found["listed"].append(len(hits))
        found["agreement"].append(round(100 * json.loads(summary)["agreement"], 1))
    return {"mean": mean(found["in_first_100"]), "rows": len(rows), "seeds": seeds, **found}


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to audit.")
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--systematic", action="store_true", help="each class errs the same way")
    parser.add_argument("--results", type=Path, default=FILE)
    arguments, options = parser.parse_known_args()
    if DATA is None:
        parser.error("set FASTCNN_DATA to the folder of data sets")
    machine = results.machine()
    for case in arguments.cases:
        row = measure(case, arguments.seeds, arguments.systematic, options)
        key = " ".join([case, *["--systematic"] * arguments.systematic, *options])
        print(key, row, flush=True)
        row |= {"cpu": machine["cpu"], "threads": machine["threads"]}
        results.save_case(key, row, arguments.results)


if __name__ == "__main__":
    main()
