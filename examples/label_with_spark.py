"""Label a table's texts with PySpark, on one machine or a cluster.

    pip install pyspark pyarrow pandas
    spark-submit examples/label_with_spark.py MODEL texts.parquet labelled.parquet

The model travels with the job, so workers need fastcnn but neither the model's folder nor torch.
"""

import argparse
from collections.abc import Iterator

import pandas as pd
from pyspark.sql import Column, SparkSession
from pyspark.sql.functions import pandas_udf

import fastcnn


def predictions(spark: SparkSession, folder: str, texts: str) -> Column:
    """A column of {labels, probabilities}. Both are null where the text is."""
    # Spark runs a task on every core, so each prediction keeps to one thread.
    shared = spark.sparkContext.broadcast(fastcnn.load(folder, workers=1))

    @pandas_udf("labels array<string>, probabilities array<double>")
    def predict(batches: Iterator[pd.Series]) -> Iterator[pd.DataFrame]:
        for batch in batches:
            ranked = shared.value.predict_top(batch.fillna(""))
            rows = [
                (None, None) if is_missing else (list(map(str, labels)), shares)
                for is_missing, (labels, shares) in zip(batch.isna(), ranked, strict=True)
            ]
            yield pd.DataFrame(rows, columns=["labels", "probabilities"], dtype=object)

    return predict(texts)


def main() -> None:
    parser = argparse.ArgumentParser(description="Label a Parquet table's texts with PySpark.")
    parser.add_argument("model", help="a folder that fastcnn train or compress wrote")
    parser.add_argument("table", help="a Parquet file or folder")
    parser.add_argument("out", help="a new folder, for the table with a column `prediction`")
    parser.add_argument("--column", default="text", help="the column of texts (default: text)")
    arguments = parser.parse_args()

    with SparkSession.builder.appName("fastcnn").getOrCreate() as spark:
        table = spark.read.parquet(arguments.table)
        column = predictions(spark, arguments.model, arguments.column)
        table.select("*", column.alias("prediction")).write.parquet(arguments.out)


if __name__ == "__main__":
    main()
