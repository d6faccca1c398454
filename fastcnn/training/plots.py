"""Pictures of the confusion matrix and the learning curves."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fastcnn.datafiles.lines import StrPath
from fastcnn.runtime.metrics import Report, printable
from fastcnn.text.pinyin import to_pinyin

try:
    from matplotlib import font_manager
    from matplotlib.figure import Figure
except ImportError:
    raise ImportError("pictures need matplotlib: pip install 'fastcnn[plot]'") from None

_MAX_CLASSES = 60  # the commonest are drawn; more would be unreadable
_MAX_COUNTED_CLASSES = 25


def _covers(font: StrPath, characters: set[str]) -> bool:
    try:
        face = font_manager.get_font(str(font))
    except (OSError, RuntimeError):
        return False
    # The "Last Resort" font claims every character and draws a box for each.
    is_real = "last resort" not in face.family_name.lower().replace("lastresort", "last resort")
    return is_real and all(face.get_char_index(ord(character)) for character in characters)


def legible(names: Sequence[str], font: StrPath | None = None) -> tuple[list[str], Any]:
    """The names and a font that has their characters; in pinyin if no installed font does."""
    characters = set("".join(names)) - {" "}
    if font is not None:
        if not _covers(font, characters):
            raise ValueError(f"{font} is not a font file with all the labels' characters")
        return list(names), font_manager.FontProperties(fname=str(font))
    # Matplotlib's own list is cached, and misses a font installed since.
    default = font_manager.findfont(font_manager.FontProperties())
    for path in (default, *sorted(font_manager.findSystemFonts())):
        if _covers(path, characters):
            return list(names), font_manager.FontProperties(fname=path)
    return [to_pinyin(name) for name in names], font_manager.FontProperties()


def plot_classes(report: Report, path: Path, font: StrPath | None = None) -> bool:
    """The confusion matrix, or each label's F1 if there is none. False if drawn in pinyin."""
    rows = report.per_class()
    shown = sorted(np.argsort([-row["support"] for row in rows], kind="stable")[:_MAX_CLASSES])
    wanted = [printable(rows[index]["label"])[:40] for index in shown]
    names, properties = legible(wanted, font)
    style = {"fontproperties": properties, "parse_math": False}
    size = 3 + 0.4 * len(shown)
    figure = Figure((size + 1, size), layout="constrained")
    axes = figure.subplots()
    if (full := report.confusion_matrix()) is None:
        axes.barh(range(len(shown)), [rows[index]["f1"] for index in shown])
        axes.invert_yaxis()
        axes.set(xlabel="F1", xlim=(0, 1))
    else:
        counts = np.array(full)[shown]
        shares = (counts / counts.sum(1, keepdims=True).clip(1))[:, shown]
        image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        figure.colorbar(image, shrink=0.7, label="share of the true class")
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right", **style)
        axes.set(xlabel="predicted", ylabel="true")
        if len(shown) <= _MAX_COUNTED_CLASSES:
            for (y, x), count in np.ndenumerate(counts[:, shown]):
                color = "white" if shares[y, x] > 0.5 else "black"
                axes.text(x, y, str(count), ha="center", va="center", color=color, fontsize=8)
    axes.set_yticks(range(len(names)), names, **style)
    axes.set_title(report.summary(), fontsize=9)
    figure.savefig(path, dpi=120)
    return names == wanted


def history_figure(history: Sequence[dict[str, float]]) -> Figure:
    """Draws whichever figures the checks have."""
    figure = Figure((9, 3.5), layout="constrained")
    losses, scores = figure.subplots(1, 2)
    for axes, measure, line in (
        (losses, "loss", "-"),
        (scores, "accuracy", "-"),
        (scores, "f1", "--"),
    ):
        for role, color in (("train", "C0"), ("dev", "C1")):
            name, label = f"{role}_{measure}", f"{role} {measure.replace('f1', 'micro F1')}"
            if points := [(check["epoch"], check[name]) for check in history if name in check]:
                axes.plot(*zip(*points, strict=True), f".{line}", color=color, label=label)
                axes.legend()
    losses.set(xlabel="epoch", ylabel="loss")
    scores.set(xlabel="epoch", ylabel="score")
    if smoothing := history and history[-1].get("label_smoothing"):
        losses.set_ylabel("smoothed loss")
        losses.set_title(f"With label smoothing of {smoothing:g}, it cannot reach 0", fontsize=9)
    figure.supxlabel(
        "Training figures are of the batches since the last check, with dropout on.", fontsize=8
    )
    return figure


def plot_history(history: Sequence[dict[str, float]], path: Path) -> None:
    history_figure(history).savefig(path, dpi=120)
