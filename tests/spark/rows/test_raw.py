"""Functions over a DataFrame's raw rows."""

from collections import Counter

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from sparktrain.core.errors import DataError
from sparktrain.data.parquet import Unreadable
from sparktrain.spark.rows.raw import RawRows
from sparktrain.spark.rows.scans import scan_of

pytestmark = pytest.mark.spark

DOUBLED = pa.schema({"twice": pa.int64()})


class Tasks(Counter):
    """For each key, the tasks that saw it."""

    def merge(self, other):
        self.update(other)
        return self


def keys_seen(batches):
    return Tasks({key for batch in batches for key in batch["a.key"].to_pylist()})


def doubled(batches):
    for batch in batches:
        odd = batch["ID"].filter(pc.equal(pc.bit_wise_and(batch["ID"], 1), 1))
        yield pa.record_batch([pc.multiply(odd, 2)], schema=DOUBLED)


def refusing(batches):
    raise DataError("a bad cell")


def test_files_and_queries_give_the_same_parts_and_rows(spark, tmp_path):
    query = spark.range(0, 30, 1, 3).selectExpr("id", "id % 5 AS `a.key`")
    query.write.parquet(str(tmp_path / "rows"))
    stored = spark.read.parquet(str(tmp_path / "rows"))
    for frame, groups in ((stored, 1), (query, 2)):
        raw = RawRows(frame, ["ID", "a.key"], None)
        assert raw.fold(keys_seen, "look", 0) == dict.fromkeys(range(5), 2)
        together = raw.grouped(groups, ["a.key"]).fold(keys_seen, "look", 0)
        assert together == dict.fromkeys(range(5), 1)
    with pytest.raises(DataError, match="a bad cell"):
        raw.fold(refusing, "look", 0)
    with pytest.raises(Unreadable):
        scan_of(raw.mapped(doubled, DOUBLED), ["twice"])

    mapped = RawRows(stored, ["ID"], None).mapped(doubled, DOUBLED)
    scan = scan_of(mapped, ["twice"])
    batches = (b for index in range(len(scan.partitions)) for b in scan.read(index, ["twice"]))
    direct = [value for batch in batches for value in batch[0].to_pylist()]
    assert direct == [row.twice for row in mapped.collect()]
    assert sorted(direct) == list(range(2, 60, 4))
