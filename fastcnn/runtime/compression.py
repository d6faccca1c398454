"""A smaller model that gives nearly the same answers."""

import math
import numbers
import warnings
from dataclasses import replace

import numpy as np

from fastcnn.networks.architecture import LINEAR, TABLE
from fastcnn.runtime.compressed_table import CompressedTable
from fastcnn.runtime.metrics import Report
from fastcnn.runtime.model import Model
from fastcnn.runtime.packing import rounded
from fastcnn.runtime.storage import saved_size
from fastcnn.runtime.table_coder import TableCoder
from fastcnn.text.vocabulary import Vocabulary

Figures = dict[str, float]

DEFAULT_BYTES = 3_000_000
# With less than this for the average vector, dev accuracy starts to fall. The default size grows
# to keep them.
_SAFE_BITS_PER_WEIGHT = 2
_SAFE_BYTES_PER_VECTOR = 32
_SAFE_SHARE_BESIDE_LINEAR = 0.625  # of those; a linear term makes up for the filters' errors
_HEADER_SLACK = 256  # the file's header spells out sizes, so it grows a little with the codes


def _check_room(megabytes: float | None, least: int) -> None:
    if megabytes is not None and megabytes * 1e6 < least:
        raise ValueError(
            f"this model does not fit in {megabytes:g} MB; it needs "
            f"{math.ceil(least / 1e4) / 100:.2f} MB at the very least"
        )


def compress(model: Model, megabytes: float | None = None) -> Model:
    """Other arrays get a byte for each weight, and the table the room that is left."""
    is_size = isinstance(megabytes, numbers.Real) and 0 < megabytes < math.inf
    if megabytes is not None and not is_size:
        raise ValueError(f"megabytes must be a number above 0, not {megabytes!r}")
    arrays = dict(model.weights())
    for name, array in arrays.items():
        if isinstance(array, np.ndarray) and not np.isfinite(array).all():
            raise ValueError(f"{name} holds NaN or infinity, so it cannot be compressed")
        if name != TABLE and array.ndim > 1:
            arrays[name] = rounded(array)
    small = replace(model, arrays=arrays)
    if not isinstance(model.encoder, Vocabulary):
        _check_room(megabytes, saved_size(small))
        return small

    def with_table(table: object) -> Model:
        return replace(model, arrays={**arrays, TABLE: table})

    table, wanted = arrays[TABLE], DEFAULT_BYTES if megabytes is None else int(megabytes * 1e6)
    if isinstance(table, CompressedTable) and (megabytes is None or saved_size(small) <= wanted):
        return small  # coding it again would only lose more
    coder = TableCoder(arrays, model.encoder.pairs[:, 0])
    others = saved_size(with_table(coder.table(0))) + _HEADER_SLACK
    rows, dim = table.shape
    safe = rows * min(max(dim * _SAFE_BITS_PER_WEIGHT // 8, _SAFE_BYTES_PER_VECTOR), dim)
    if LINEAR in arrays:
        safe = int(safe * _SAFE_SHARE_BESIDE_LINEAR)
    room = max(wanted - others, safe) if megabytes is None else wanted - others
    _check_room(megabytes, others + rows)
    if room < safe / 4:
        warnings.warn(
            f"{megabytes:g} MB leaves {room / rows:.1f} bytes for each of {rows:,} vectors, which "
            "usually costs accuracy; measure it on labelled data",
            stacklevel=3,
        )
    return with_table(coder.table(room))


def accuracy_figures(before: Report, after: Report) -> Figures:
    return {
        "rows": after.rows,
        "accuracy_before": before.accuracy,
        "accuracy_after": after.accuracy,
    }


def describe(figures: Figures) -> str:
    """`Classifier.compression_` in a line or two."""
    before, after = figures["bytes_before"], figures["bytes_after"]
    size = (
        f"Size: {before / 1e6:,.2f} MB before, {after / 1e6:,.2f} MB after ({after / before:.1%})"
    )
    if "rows" not in figures:
        return size
    before, after = figures["accuracy_before"], figures["accuracy_after"]
    return (
        f"{size}\nAccuracy on {figures['rows']:,} rows: {before:.2%} before, {after:.2%} after "
        f"({100 * (after - before):+.2f} points)"
    )
