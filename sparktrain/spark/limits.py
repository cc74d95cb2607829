"""The limits on room that a session's settings give."""

from pyspark.sql import SparkSession

from sparktrain.data.memory_files import ROW_MEMORY
from sparktrain.spark import session

MAX_UPLOADS = "spark.sparktrain.maxUploads"


def row_memory(spark: SparkSession) -> int | None:
    """The bytes that a task's rows may take in memory. None if they may lie on its disk."""
    is_encrypted = session.is_on(spark, "spark.io.encryption.enabled")
    is_limited = is_encrypted or session.setting(spark, ROW_MEMORY, "")
    return session.size(spark, ROW_MEMORY, "2g") if is_limited else None


def upload_bytes(spark: SparkSession) -> int:
    """What all of a Connect session's models and snapshots may take on the server's disk."""
    return session.size(spark, MAX_UPLOADS, "10g")
