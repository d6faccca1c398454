"""Benchmark rows: their file, with hardware and versions, and their table."""

import datetime
import json
import platform
from importlib import metadata
from itertools import compress
from pathlib import Path
from typing import Any

import torch

from bench.peers import TUTORIAL
from bench.workloads import SOURCE
from fastcnn.backends import cpu

FOLDER = Path(__file__).parent / "results"
NO_UNITS = "peers in float32"  # the note on a bfloat16 row of a processor without such units
Row = dict[str, Any]
_PACKAGES = {"torch", "triton", "numpy", "onnxruntime", "openvino", "fasttext-wheel", "pypinyin"}


def machine() -> dict[str, Any]:
    import cpuinfo  # comes with pytest-benchmark

    installed = {found.name.replace("_", "-"): found.version for found in metadata.distributions()}
    processor = cpuinfo.get_cpu_info()
    name, family = processor.get("brand_raw", platform.machine()), processor.get("family")
    return {
        "cpu": f"{name} (family {family})" if family else name,
        "level": cpu.level,
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "python": platform.python_version(),
        "versions": {name: installed[name] for name in sorted(_PACKAGES & installed.keys())},
        "data": SOURCE,
        "date": datetime.date.today().isoformat(),
    }


def save(rows: list[Row], path: Path) -> None:
    """Write the rows. Others that this machine wrote to the file today are kept."""
    here = machine()
    earlier = json.loads(path.read_text()) if path.exists() else {}
    kept = earlier["rows"] if earlier.get("machine") == here else []
    merged = {(row["work"], row["workload"]): row for row in [*kept, *rows]}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"machine": here, "rows": list(merged.values())}, indent=1) + "\n")


def save_case(key: str, figures: dict[str, Any], path: Path) -> None:
    """Add figures to one case in a file of cases, such as a baseline's beside fastcnn's."""
    cases = json.loads(path.read_text()) if path.exists() else {}
    cases[key] = cases.get(key, {}) | figures
    path.write_text(json.dumps(cases, indent=1) + "\n")


def fastest_peer(row: Row) -> str:
    return min(row["peers"], key=row["peers"].get)


def speedup(row: Row) -> float:
    return row["peers"][fastest_peer(row)] / row["fastcnn"]


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def table(rows: list[Row]) -> str:
    """Markdown that also reads well in a terminal."""
    header = "Work|Workload|fastcnn, ms|Fastest peer|Peer, ms|Ratio|Target|To tutorial|Notes"
    lines = [header.split("|")]
    for row in rows:
        peer, target, tutorial = fastest_peer(row), row["target"], row["peers"].get(TUTORIAL)
        lines.append(
            [
                row["work"],
                row["workload"],
                figure(1e3 * row["fastcnn"]),
                peer,
                figure(1e3 * row["peers"][peer]),
                f"{figure(speedup(row))}x",
                ""
                if target is None
                else f"{target:g}x{'' if speedup(row) >= target else ', missed'}",
                f"{figure(tutorial / row['fastcnn'])}x" if tutorial else "",
                row["notes"],
            ]
        )
    used = [any(cells) for _, *cells in zip(*lines, strict=True)]
    lines = [list(compress(line, used)) for line in lines]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
