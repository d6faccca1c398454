"""Regenerate the tables on `accelerate` from bench/results: python -m bench.report_accelerate"""

import json

from bench import results
from bench.report import fill
from tests.acceleration.zoo import ZOO


def markdown(header: str, lines: list[list[str]]) -> str:
    titles = header.split("|")
    return "\n".join(f"| {' | '.join(line)} |" for line in [titles, ["---"] * len(titles), *lines])


def ratio(row: results.Row) -> str:
    missed = row["target"] is not None and results.speedup(row) < row["target"]
    return f"{results.figure(results.speedup(row))}x" + f", misses {row['target']}x" * missed


def times(rows: list[results.Row]) -> str:
    lines = []
    for row in rows:
        peer = results.fastest_peer(row)
        ours, theirs = (results.figure(1e3 * time) for time in (row["fastcnn"], row["peers"][peer]))
        lines.append([row["work"], row["workload"], ours, peer, theirs, ratio(row)])
    return markdown("Work|On|fastcnn, ms|Against|Its ms|Ratio", lines)


def main() -> None:
    rows = json.loads((results.FOLDER / "accelerate.json").read_text())["rows"]
    found = {(row["work"], row["workload"]): row for row in rows}
    zoo = []
    for name, kind in ZOO.items():
        own = [found[f"accelerate, {work}", name] for work in ("training", "eval()", "frozen")]
        untouched = results.figure(1e3 * own[0]["peers"]["untouched"])
        zoo.append([name, str(kind.__doc__).rstrip("."), untouched, *map(ratio, own)])
    header = "Model|Style|Untouched training, ms|Training|`eval()`|Frozen"
    steps = [row for row in rows if row["work"].startswith("a step")]
    others = [row for row in rows if not row["work"].startswith(("accelerate", "a step"))]
    others.sort(key=lambda row: row["work"])
    fill("docs/accelerate.md", zoo=markdown(header, zoo), overhead=times(others))
    fill("docs/optimizer.md", trainers=times(steps))


if __name__ == "__main__":
    main()
