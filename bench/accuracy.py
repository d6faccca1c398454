"""Test accuracy of `fastcnn train`: python -m bench.accuracy [SET[:ROWS] ...] [--preset kim]

FASTCNN_DATA names the folder of data sets. Each run is the command itself, in a new process. With
ROWS, each run draws that many training rows. A set without a test file is cross-validated. A model
of a whole file is then compressed, and tested again.
"""

import argparse
import json
import random
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from bench import results
from bench.baselines import baselines
from bench.workloads import DATA
from fastcnn.datafiles.dataset import read_training_file
from fastcnn.datafiles.folders import find_files
from fastcnn.datafiles.layout import ReadOptions

WHOLE = ["thucnews_titles", "cnews", "ag_news", "dbpedia_sample", "trec", "sst2"]
SMALL = [f"{name}:{rows}" for name in ("thucnews_titles", "ag_news") for rows in (300, 1000, 3000)]
LATIN_1 = {"mr", "subj", "trec", "cr", "mpqa"}
FOLDS = 10
FILE = results.FOLDER / "accuracy.json"


def fastcnn(*arguments, stream="stdout"):
    command = [sys.executable, "-m", "fastcnn", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, encoding="utf-8")
    if done.returncode:
        sys.exit(done.stderr)
    return getattr(done, stream)


def read_rows(name, path):
    return read_training_file(path, ReadOptions("latin-1" if name in LATIN_1 else "utf-8"))[0]


def splits(case, runs):
    """For each run, its rows by role."""
    name, _, count = case.partition(":")
    files = find_files(DATA / name)
    if name == "ag_news":
        files["train"] = DATA / name / "train_large.csv"
    given = {role: read_rows(name, path) for role, path in files.items()}
    if "test" not in given:
        random.Random(0).shuffle(given["train"])
    for run in range(runs or (3 if "test" in given else FOLDS)):
        split = given
        if "test" not in given:
            train = [row for n, row in enumerate(given["train"]) if n % FOLDS != run]
            split = {"train": train, "test": given["train"][run::FOLDS]}
        if count:
            train = random.Random(run).sample(split["train"], int(count))
            split = {"train": train, "test": split["test"]}
        yield split


def mean(values):
    return round(statistics.fmean(values), 2)


def cpu_seconds():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def measure(case, runs, options):
    found = {"accuracy": [], "confidence": [], "cpu_seconds": [], "compressed": []}
    found["unfinished"] = []
    for seed, split in enumerate(splits(case, runs)):
        with tempfile.TemporaryDirectory() as folder:
            model, small = Path(folder, "model"), Path(folder, "small")
            files = {role: Path(folder, f"{role}.jsonl") for role in split}
            for role, rows in split.items():
                records = ({"text": row.text, "label": row.label} for row in rows)
                files[role].write_text("".join(f"{json.dumps(one)}\n" for one in records))
            data = [files["train"], *(["--dev", files["dev"]] if "dev" in files else [])]
            before = cpu_seconds()
            train = ["train", *data, "--out", model, "--quiet", "--seed", seed, *options]
            found["unfinished"].append("Training ended" in fastcnn(*train, stream="stderr"))
            found["cpu_seconds"].append(round(cpu_seconds() - before, 1))
            report = json.loads(fastcnn("evaluate", model, files["test"], "--json"))
            for name in ("accuracy", "confidence"):
                found[name].append(round(100 * report[name], 2))
            if ":" not in case and "--preset" not in options:
                out = ["--data", files["test"], "--out", small, "--json"]
                found["compressed"].append(json.loads(fastcnn("compress", model, *out)))
    sizes = {f"{role}_rows": len(rows) for role, rows in split.items()}
    return {"mean_accuracy": mean(found["accuracy"]), **sizes, **found}


def measure_baselines(case, runs, encoder):
    """They draw no random numbers of note, so runs on the same rows count once."""
    distinct = {id(split): split for split in list(splits(case, runs))}.values()
    found = {}
    for name, baseline in baselines(encoder).items():
        by_run = [baseline(split["train"], split["test"]) for split in distinct]
        found[name] = max(map(mean, zip(*by_run, strict=True)))
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to train.")
    parser.add_argument("cases", nargs="*", default=[*SMALL, *WHOLE])
    parser.add_argument("--runs", type=int, help="default: 3 seeds, or all 10 folds")
    parser.add_argument("--baselines", action="store_true", help="run those in place of fastcnn")
    parser.add_argument("--encoder", help="for train; or the baseline, by sentence-transformers")
    parser.add_argument("--results", type=Path, default=FILE)
    arguments, options = parser.parse_known_args()
    if DATA is None:
        parser.error("set FASTCNN_DATA to the folder of data sets")
    options += ["--encoder", arguments.encoder] if arguments.encoder else []
    machine = results.machine()
    for case in arguments.cases:
        if arguments.baselines:
            row = measure_baselines(case, arguments.runs, arguments.encoder)
        else:
            row = {**measure(case, arguments.runs, options), "machine": machine}
        key = " ".join([case, *options])
        print(key, row, flush=True)
        results.save_case(key, row, arguments.results)


if __name__ == "__main__":
    main()
