"""Between a DataFrame's ids and the rows of a `Vocabulary`. Only distinct ids reach the driver."""

import uuid

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import IntegralType, StringType

from sparktrain.core import checks
from sparktrain.core.errors import DataError
from sparktrain.model.vocabulary import MOST_IDS, Vocabulary
from sparktrain.spark.rows.columns import Columns, check_frame, check_new_columns

_IDS_A_CHUNK = 2**16
# A larger vocabulary is joined by a shuffle, since a JVM needs some 100 bytes for each id.
_MOST_BROADCAST_IDS = 2**20


def vocabulary_of(df: DataFrame, column: str, earlier: Vocabulary | None = None) -> Vocabulary:
    """A column's distinct strings or integers, sorted, after those of an `earlier` vocabulary.

    Example:
        >>> df = spark.range(4).selectExpr("concat('m', id % 3) AS movie")
        >>> movies = st.vocabulary_of(df, "movie", earlier=st.Vocabulary(["m2"]))
        >>> dict(st.encode_ids(df, "movie", movies, "row").distinct().sort("row").collect())
        {'m2': 1, 'm0': 2, 'm1': 3}
    """
    check_frame("df", df)
    checks.require(isinstance(earlier, Vocabulary | None), "earlier", earlier, "an st.Vocabulary")
    distinct = df.select(_ids(df, column).alias("id")).dropna().distinct().limit(MOST_IDS + 1)
    ((ids,),) = distinct.agg(F.sort_array(F.collect_list("id"))).collect()
    return Vocabulary(ids) if earlier is None else earlier.extended(ids)


def encode_ids(df: DataFrame, column: str, vocabulary: Vocabulary, output_col: str) -> DataFrame:
    """Add each id's row as `output_col`, by a join. A null or an unknown id gets 0."""
    check_frame("df", df, may_stream=True)
    checks.require(isinstance(vocabulary, Vocabulary), "vocabulary", vocabulary, "an st.Vocabulary")
    check_new_columns(df, output_col)
    ids = vocabulary.to_arrow()
    # In chunks, because PySpark converts a list's rows one by one.
    chunks = [(n, ids[n : n + _IDS_A_CHUNK].to_pylist()) for n in range(0, len(ids), _IDS_A_CHUNK)]
    key, row = (f"sparktrain_{uuid.uuid4().hex}" for _ in range(2))
    table = (
        df.sparkSession.createDataFrame(chunks, "first long, ids array<string>")
        .select("first", F.posexplode("ids"))
        .select(F.col("col").alias(key), (F.col("first") + F.col("pos") + 1).alias(row))
    )
    table = table.hint("broadcast") if len(ids) <= _MOST_BROADCAST_IDS else table
    joined = df.join(table, _ids(df, column) == F.col(key), "left")
    return joined.withColumn(output_col, F.coalesce(row, F.lit(0))).drop(key, row)


def _ids(df: DataFrame, column: str) -> Column:
    found, kind = Columns(df).find(column)
    if not isinstance(kind, StringType | IntegralType):
        raise DataError(
            f"column {column!r} is {kind.simpleString()}, but ids are strings or integers. Cast "
            "it, or if it is an array, encode the ids before you collect them."
        )
    return found.cast("string")
