import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.classifier.sample import TEXTS
from tests.released import models

EXAMPLE = Path(__file__).parents[2] / "examples" / "label_with_spark.py"
LOCAL = (
    "--master local[1] --conf spark.ui.enabled=false --conf spark.driver.host=127.0.0.1 "
    "--conf spark.sql.execution.arrow.maxRecordsPerBatch=50 pyspark-shell"
)


@pytest.mark.skipif(not (find_spec("pyspark") and shutil.which("java")), reason="needs PySpark")
def test_spark_gives_each_row_the_classifiers_labels(tmp_path):
    classifier, texts = models.load("label-sets").compress(), [*[None] * 60, *TEXTS, "", None]
    classifier.save(tmp_path / "model")
    parquet.write_table(pa.table({"row": range(len(texts)), "text": texts}), tmp_path / "texts")
    settings = {"PYSPARK_SUBMIT_ARGS": LOCAL, "PYSPARK_PYTHON": sys.executable}
    done = subprocess.run(
        [sys.executable, EXAMPLE, "model", "texts", "out"],
        cwd=tmp_path,
        env={**os.environ, **settings, "SPARK_LOCAL_IP": "127.0.0.1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    rows = parquet.read_table(tmp_path / "out").sort_by("row").to_pylist()
    assert [row["text"] for row in rows] == texts
    for row in rows:
        text, found = row["text"], row["prediction"]
        labels, shares = (None, None) if text is None else classifier.predict_top([text])[0]
        assert found == {"labels": labels, "probabilities": pytest.approx(shares, abs=2e-6)}
