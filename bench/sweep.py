"""Time every entry point beside the fastest eager PyTorch form, on random shapes.

    python -m bench.sweep [--points N] [--seed S] [--results FILE]

Each instruction set runs in a process of its own, in which PyTorch is held to it as well.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from bench import results
from bench.contests import Point, draw_contests
from bench.timing import Contender
from fastcnn.backends import cpu

# The settings of ATen, oneDNN and MKL for each level below the best.
LOWER_LEVELS = {"avx2": ("avx2", "AVX2", "AVX2"), "portable": ("default", "SSE41", "SSE4_2")}


def measure(seed: int, threads: int) -> Iterator[Point]:
    point, contests = draw_contests(seed, threads)
    torch.set_num_threads(point["threads"])
    for work, ours, others in contests:
        contenders = [Contender(call, turn=0.006, pause=0) for call in (ours, *others.values())]
        for turn in range(30):
            # A close contest goes on, for both sides, since noise alone moves a turn by a third.
            if turn >= 3 and _ratio(contenders) > 1.3:
                break
            for contender in contenders:
                if not contender.turns or min(contender.turns) < 6 * contenders[0].seconds:
                    contender.take_turn()
        ratio, seconds = _ratio(contenders), min(contenders[0].turns)
        yield {"work": work, "ratio": ratio, "ms": 1e3 * seconds, "level": cpu.level, **point}


def _ratio(contenders: list[Contender]) -> float:
    ours, *theirs = (min(contender.turns) for contender in contenders)
    return min(theirs) / ours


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
