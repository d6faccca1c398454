"""What `start_from` learns and forgets: python -m bench.continuing [CLASS ...]

A model learns the news titles without one class, and then 600 rows that include some of it.
FASTCNN_DATA names the folder of data sets.
"""

import json
import random
import statistics
import sys
import time

import fastcnn
from bench import results
from bench.workloads import TITLES, examples

ROWS, NEW_ROWS, SEEDS = 600, (60, 200, 600), 3


def columns(rows):
    return map(list, zip(*rows, strict=True))


def measure(new_class):
    rows, test = (list(zip(*examples(TITLES, split), strict=True)) for split in ("train", "test"))
    random.Random(0).shuffle(rows)
    new, others = ([row for row in rows if (row[1] == new_class) == way] for way in (True, False))
    spare, others = others[: SEEDS * ROWS], others[SEEDS * ROWS :]
    old_test = [row for row in test if row[1] != new_class]
    old = fastcnn.Classifier(device="cpu").fit(*columns(others))
    before = old.score(*columns(old_test))
    for count in NEW_ROWS:
        runs = []
        for start in range(0, SEEDS * ROWS, ROWS):
            lesson = new[start:][:count] + spare[start:][: ROWS - count]
            started = time.process_time()
            model = fastcnn.Classifier(start_from=old).fit(*columns(lesson))
            seconds, report = time.process_time() - started, model.evaluate(*columns(test))
            (rates,) = (row for row in report.per_class() if row["label"] == new_class)
            after = model.score(*columns(old_test))
            runs.append((after, rates["recall"], rates["precision"], seconds))
        names = ("old_after", "recall", "precision", "cpu_seconds")
        means = (round(statistics.fmean(values), 4) for values in zip(*runs, strict=True))
        row = {"class": new_class, "new_rows": count, "old_before": round(before, 4)}
        yield row | dict(zip(names, means, strict=True))


def main():
    rows = []
    for new_class in sys.argv[1:] or ["game", "society"]:
        for row in measure(new_class):
            print(row, flush=True)
            rows.append(row)
    record = {"machine": results.machine(), "rows": rows}
    (results.FOLDER / "continuing.json").write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
