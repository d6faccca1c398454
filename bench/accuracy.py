"""Test accuracy of `fastcnn train`: python -m bench.accuracy [SET ...] [--preset kim]

FASTCNN_DATA names the folder of data sets. Each run is the command itself, in a new process.
A set without a test file is cross-validated. Each model is then compressed, and tested again.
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
from bench.workloads import DATA
from fastcnn.datafiles.dataset import read_training_file
from fastcnn.datafiles.folders import find_files
from fastcnn.datafiles.layout import ReadOptions

DEFAULT_SETS = ["thucnews_titles", "cnews", "ag_news", "dbpedia_sample", "trec", "sst2"]
LATIN_1 = {"mr", "subj", "trec"}
FOLDS = 10
FILE = results.FOLDER / "accuracy.json"


def fastcnn(*arguments):
    command = [sys.executable, "-m", "fastcnn", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, encoding="utf-8")
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def splits(name, runs, folder):
    """For each run, the options that name its training data, and its test file."""
    files = find_files(DATA / name)
    encoding = "latin-1" if name in LATIN_1 else "utf-8"
    if name == "ag_news":
        files["train"] = DATA / name / "train_large.csv"
    if "test" in files:
        dev = ["--dev", files["dev"]] if "dev" in files else []
        yield from [([files["train"], *dev, "--encoding", encoding], files["test"])] * (runs or 3)
        return
    rows, _ = read_training_file(files["train"], ReadOptions(encoding))
    random.Random(0).shuffle(rows)
    lines = [json.dumps({"text": row.text, "label": row.label}) + "\n" for row in rows]
    train, test = folder / "train.jsonl", folder / "test.jsonl"
    for fold in range(runs or FOLDS):
        train.write_text("".join(line for n, line in enumerate(lines) if n % FOLDS != fold))
        test.write_text("".join(lines[fold::FOLDS]))
        yield [train], test


def measure(name, runs, options):
    found = {"test": [], "cpu_seconds": [], "compressed": []}
    with tempfile.TemporaryDirectory() as folder:
        model, small = Path(folder, "model"), Path(folder, "small")
        for seed, (data, test) in enumerate(splits(name, runs, Path(folder))):
            before = resource.getrusage(resource.RUSAGE_CHILDREN)
            out = ["--test", test, "--out", model, "--overwrite", "--quiet"]
            report = fastcnn("train", *data, *out, "--seed", seed, *options)
            after = resource.getrusage(resource.RUSAGE_CHILDREN)
            found["cpu_seconds"].append(round(sum(after[:2]) - sum(before[:2]), 1))
            found["test"].append(report.splitlines()[0].removeprefix("Test: "))
            out = ["--data", test, "--out", small, "--overwrite", "--json"]
            found["compressed"].append(json.loads(fastcnn("compress", model, *out)))
    accuracies = [float(line.split()[1].rstrip("%,")) for line in found["test"]]
    compressed = [100 * figures["accuracy_after"] for figures in found["compressed"]]
    return {
        "mean_accuracy": round(statistics.fmean(accuracies), 2),
        "mean_compressed_accuracy": round(statistics.fmean(compressed), 2),
        **found,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to train.")
    parser.add_argument("sets", nargs="*", default=DEFAULT_SETS)
    parser.add_argument("--runs", type=int, help="default: 3 seeds, or all 10 folds")
    parser.add_argument("--results", type=Path, default=FILE)
    arguments, options = parser.parse_known_args()
    if DATA is None:
        parser.error("set FASTCNN_DATA to the folder of data sets")
    for name in arguments.sets:
        row = measure(name, arguments.runs, options)
        key = " ".join([name, *options])
        print(key, row, flush=True)
        rows = json.loads(arguments.results.read_text()) if arguments.results.exists() else {}
        rows[key] = {**row, "machine": results.machine()}
        arguments.results.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
