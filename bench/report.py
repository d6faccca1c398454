"""Regenerate the docs' tables and charts from bench/results: python -m bench.report"""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from bench import accuracy_report, limits, results, sweep
from bench.contests import Point
from bench.results import NO_UNITS

ROOT = Path(__file__).parent.parent
HEADLINE_WORK = (
    "forward + backward",
    "forward + backward, bfloat16",
    "whole step",
    "eval()",
    "frozen",
    "LRN forward + backward",
    "LRN-CharFCN forward + backward",
    "LRN-CharFCN inference",
)


def read(name: str) -> dict[str, Any]:
    return json.loads((results.FOLDER / f"{name}.json").read_text())


def describe(machine: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return (
        f"Measured on {machine['date']}: {machine['cpu']}, {machine['threads']} threads, "
        f"{machine['level']}, {machine['data']}. Python {machine['python']}, {versions}."
    )


def fill(page: str, **sections: str) -> None:
    """Replace what stands between <!-- name --> and <!-- /name -->."""
    path = ROOT / page
    text = path.read_text(encoding="utf-8")
    for name, content in sections.items():
        before, _, after = re.split(rf"<!-- /?{name} -->", text)
        text = f"{before}<!-- {name} -->\n{content}\n<!-- /{name} -->{after}"
    path.write_text(text, encoding="utf-8")


def ratio_axes(figure: Figure, label: str, largest: float) -> Any:
    axes = figure.subplots()
    axes.set(xscale="log", xlabel=label)
    ticks = [tick for tick in (0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500) if tick < 1.5 * largest]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    return axes


def speed_chart(rows: list[results.Row], path: Path) -> None:
    rows = [row for work in HEADLINE_WORK for row in rows if row["work"] == work]
    ratios = [results.speedup(row) for row in rows]
    figure = Figure(figsize=(8, 0.21 * len(rows) + 0.7), layout="constrained")
    axes = ratio_axes(
        figure, "speed-up over the fastest peer, in float32 unless named", max(ratios)
    )
    names = [f"{row['work']}{'*' * (row['notes'] == NO_UNITS)}: {row['workload']}" for row in rows]
    if any(row["notes"] == NO_UNITS for row in rows):
        note = "* This processor has no bfloat16 units, so the peers stay in float32."
        figure.supxlabel(note, fontsize=8)
    colours = [f"C{HEADLINE_WORK.index(row['work'])}" for row in rows]
    bars = axes.barh(names, [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(bars, [f" {ratio:.1f}x" for ratio in ratios], fontsize=8)
    axes.tick_params(labelsize=8)
    axes.set(xlim=(1, 1.4 * max(ratios)), ylim=(len(rows) - 0.4, -0.6))
    figure.savefig(path, dpi=110)


def sweep_chart(points: list[Point], path: Path) -> None:
    works = sorted({point["work"] for point in points})
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    largest = max(point["ratio"] for point in points)
    axes = ratio_axes(figure, "speed-up over the fastest eager PyTorch form", largest)
    for label, single, marker in (("float32", True, "o"), ("other types", False, "x")):
        chosen = [point for point in points if (point["dtype"] == "float32") == single]
        heights = np.array([works.index(point["work"]) for point in chosen], dtype=float)
        heights += np.random.default_rng(0).uniform(-0.3, 0.3, len(chosen))
        axes.scatter(
            [p["ratio"] for p in chosen], heights, 12, marker=marker, alpha=0.7, label=label
        )
    axes.set_yticks(range(len(works)), works, fontsize=8)
    axes.legend(fontsize=8, frameon=False)
    figure.savefig(path, dpi=110)


def losses(points: list[Point]) -> str:
    lines = []
    for point in sorted(points, key=lambda point: point["ratio"]):
        if point["ratio"] < 1:
            shape = ", ".join(
                f"{k} {v}" for k, v in point.items() if k not in ("work", "ratio", "ms")
            )
            lines.append(
                f"- {point['work']}, {point['ratio']:.2f}x at {point['ms']:.3g} ms: {shape}"
            )
    return "\n".join(["Points slower than PyTorch:\n", *lines]) if lines else "No point is slower."


def main() -> None:
    cpu, every_point = read("cpu"), read("sweep")["points"]
    # Held to older instructions, PyTorch is at times so slow that the ratios would only flatter.
    points = [point for point in every_point if point["level"] == every_point[0]["level"]]
    fill(
        "docs/benchmarks.md",
        results=f"{describe(cpu['machine'])}\n\n{results.table(cpu['rows'])}",
        zipf=results.table(read("zipf")["rows"]),
        busy=results.table(read("busy")["rows"]),
        sweep=f"{sweep.summary(points)}\n\n{losses(every_point)}",
        limits=limits.table(read("limits")),
    )
    accuracy = read("accuracy")
    fill(
        "docs/accuracy.md",
        accuracy=accuracy_report.table(accuracy),
        continuing=accuracy_report.continuing_table(read("continuing")["rows"]),
    )
    fill("docs/pretrained.md", encoders=accuracy_report.encoder_table(accuracy))
    fill("docs/presets.md", presets=accuracy_report.preset_table(accuracy | read("presets")))
    fill("docs/auditing.md", audit=accuracy_report.audit_table(read("audit")))
    fill("docs/deploying.md", compression=accuracy_report.compression_table(accuracy))
    accuracy_report.chart(accuracy, ROOT / "docs" / "accuracy.png")
    speed_chart(cpu["rows"], ROOT / "docs" / "speed.png")
    sweep_chart(points, ROOT / "docs" / "sweep.png")


if __name__ == "__main__":
    main()
