"""Test accuracy of the presets, for docs/presets.md: python -m bench.presets [PRESET ...]

Runs are made as in bench.accuracy.
"""

import argparse

from bench import accuracy, results
from bench.workloads import DATA

FILE = results.FOLDER / "presets.json"
RUNS = 3
FASTER = "--learning-rate 1e-3"
# Each preset's data, with what is changed from the published recipe.
CASES = {
    "thucnews": [("thucnews_titles", "")],
    "cnews": [("cnews", ""), ("cnews", FASTER)],
    "headlines": [
        ("thucnews_titles:10000", ""),
        ("thucnews_titles:10000", f"{FASTER} --init small"),
        ("thucnews_titles", ""),
    ],
    "kim": [("trec", ""), ("mr", ""), ("subj", "")],
}


def record(key, runs):
    case, *options = key.split()
    row = {**accuracy.measure(case, runs, options), "machine": results.machine()}
    print(key, row["accuracy"], flush=True)
    results.save_case(key, row, FILE)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=list(CASES))
    parser.add_argument("--runs", type=int, default=RUNS, help="seeds, or folds of ten")
    arguments = parser.parse_args()
    if DATA is None:
        parser.error("set FASTCNN_DATA to the folder of data sets")
    for preset in arguments.presets:
        for case in dict(CASES[preset]):
            if case not in [*accuracy.SMALL, *accuracy.WHOLE]:
                record(case, arguments.runs)  # the default recipe, for comparison
        for case, changes in CASES[preset]:
            record(f"{case} --preset {preset} {changes}".strip(), arguments.runs)


if __name__ == "__main__":
    main()
