"""Writing and reading small data files."""

import csv
import io

from fastcnn.datafiles.dataset import read_training_file
from fastcnn.datafiles.layout import ReadOptions


def table(rows, **options):
    stream = io.StringIO()
    csv.writer(stream, lineterminator="\n", **options).writerows(rows)
    return stream.getvalue()


def read(path, **options):
    return [(row.text, row.label) for row in read_training_file(path, ReadOptions(**options))[0]]
