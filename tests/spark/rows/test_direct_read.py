"""Workers that read Parquet themselves get exactly Spark's rows, or leave the reading to Spark."""

import datetime
import logging
import random
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from pyspark.ml.feature import VectorAssembler
from pyspark.sql import functions as F

import sparktrain as st
from sparktrain.data.parquet import Unreadable
from sparktrain.spark import private_apis
from sparktrain.spark.rows import worker_shuffle
from sparktrain.spark.rows.columns import Columns
from sparktrain.spark.rows.scans import DIRECT_READ, scan_of
from tests.support import blobs, faults
from tests.support.direct_read import assert_sparks_rows, settings, write

pytestmark = pytest.mark.spark

DIRECT = "workers read the Parquet files directly"
PACKED = "Spark reads the rows and workers shuffle them"
SHUFFLED = "Spark reads and shuffles the rows"
TYPES = {
    pa.bool_(): [True, False],
    pa.int8(): [-128, 127],
    pa.int16(): [-7, 300],
    pa.int32(): [-(2**31), 5],
    pa.int64(): [2**63 - 1, 0],
    pa.float32(): [0.1, -0.0, float("inf"), float("nan")],
    pa.float64(): [1e-300, float("nan")],
    pa.decimal128(7, 2): [Decimal("-1.25"), Decimal("99999.99")],
    pa.decimal128(30, 5): [Decimal("1234567890123456789012345.00001")],
    pa.string(): ["", "é€", "a b"],
    pa.large_string(): ["long"],
    pa.dictionary(pa.int32(), pa.string()): ["red", "green"],
    pa.binary(): [b"", b"\x00\xff"],
    pa.list_(pa.float32()): [[], [1.5, None]],
    pa.large_list(pa.int64()): [[1], [2, 3]],
    pa.list_(pa.list_(pa.string())): [[["a"], None, []]],
    pa.struct([("a", pa.int32()), ("b", pa.list_(pa.float64()))]): [{"a": None, "b": [2.0]}],
}
NAMES = ["a", "B", "c.d", "e f", "g#1", "h`i", "é"]
FOLDERS = {
    "day": ["1", "20", "__HIVE_DEFAULT_PARTITION__"],
    "Kind": ["x%20y", "z%2F", "plain", "__HIVE_DEFAULT_PARTITION__"],
    "rate": ["0.5", "-1e3"],
}


def random_frame(spark, folder, seed):
    draw = random.Random(seed)
    # Each type comes up within three seeds.
    kinds = (list(TYPES) * 2)[seed * 6 % len(TYPES) :][:6]
    keys = draw.sample(list(FOLDERS), seed % 3)
    for index in range(draw.randint(1, 5)):
        rows = draw.choice([0, 1, 40, 300]) if index else 300
        columns = [
            (name, pa.array(draw.choices(TYPES[kind] + [None] * draw.randint(0, 1), k=rows), kind))
            for name, kind in zip(NAMES, kinds, strict=False)
        ]
        draw.shuffle(columns)
        parts = [f"{key}={draw.choice(FOLDERS[key][: None if index else 1])}" for key in keys]
        path = folder.joinpath("a folder%", *parts, f"{index}.parquet")
        compression = draw.choice(["none", "snappy", "zstd"])
        write(path, dict(columns), row_group_size=draw.choice([25, 1000]), compression=compression)
    return spark.read.parquet(str(folder / "a folder%"))


@pytest.mark.parametrize("seed", range(9))
def test_random_tables_give_sparks_rows(spark, tmp_path, seed):
    frame = random_frame(spark, tmp_path, seed)
    sizes = {"spark.sql.files.maxPartitionBytes": [2500, 2**27][seed % 2]}
    with settings(spark, sizes | {"spark.sql.files.openCostInBytes": 100}):
        assert assert_sparks_rows(frame, [name.swapcase() for name in frame.columns])


def test_files_that_spark_wrote_give_its_rows_under_any_selection(spark, tmp_path):
    rows = spark.range(3000).selectExpr(
        *(f"if(id % 9 = {i}, null, id * {i}) AS n{i}" for i in range(4)),
        *(f"rand({i}) AS x{i}" for i in range(4)),
        "id % 3 AS part",
        "decimal(id) AS amount",
    )
    rows = VectorAssembler(inputCols=["x0", "x1"], outputCol="vector").transform(rows)
    writer = rows.write.partitionBy("part").option("parquet.block.size", 4096)
    writer.parquet(str(tmp_path), "overwrite")
    frame = spark.read.parquet(str(tmp_path)).withColumnRenamed("x3", "renamed")
    frame = frame.withColumn("unused", F.col("x0") + 1).where("part > 0")
    packs = [("n0", "n1", "n2", "n3"), ("x0", "x1", "x2", "renamed")]
    with settings(spark, {"spark.sql.files.maxPartitionBytes": 9000}):
        assert assert_sparks_rows(frame, ["vector", "part", "amount", "renamed", "n1"])
        scan = scan_of(frame, [*packs[0], *packs[1]])
        expected = [list(row) for row in Columns(frame).select(packs).collect()]
    batches = (b for index in range(len(scan.partitions)) for b in scan.read(index, packs))
    assert [list(row.values()) for batch in batches for row in batch.to_pylist()] == expected
    assert (scan.count(10**6, 1000), scan.count(5, 1000), scan.count(10**6, 1)) == (2000, 5, None)


@pytest.mark.parametrize(
    "second",
    [
        pytest.param({"X": [2]}, id="letter case"),
        pytest.param({"x": [2], "X": [3]}, id="both cases"),
        pytest.param({"y": [2]}, id="missing"),
        pytest.param({"x": pa.array([2], pa.int32())}, id="narrower"),
        pytest.param({"x": pa.array([2], pa.uint32())}, id="unsigned"),
        pytest.param({"x": [[2]]}, id="array"),
    ],
)
def test_a_file_with_another_schema_is_left_to_spark(spark, tmp_path, second):
    write(tmp_path / "0.parquet", {"x": [1]})
    write(tmp_path / "1.parquet", second)
    scan = scan_of(spark.read.schema("x long").parquet(str(tmp_path)), ["x"])
    with pytest.raises(Unreadable, match=r"1\.parquet does not store one column 'x' of type int64"):
        for partition in range(len(scan.partitions)):
            list(scan.read(partition, ["x"]))


@pytest.mark.parametrize("fault", ["removed", "replaced", "damaged"])
def test_a_file_that_changed_is_left_to_spark(spark, tmp_path, fault):
    path = tmp_path / "0.parquet"
    options = {"write_page_checksum": True, "compression": "none", "use_dictionary": False}
    write(path, {"x": np.arange(1000)}, **options)
    scan = scan_of(spark.read.parquet(str(tmp_path)), ["x"])
    content = path.read_bytes()
    path.unlink()
    if fault == "replaced":
        write(path, {"x": [1]})
    if fault == "damaged":
        path.write_bytes(content[:2000] + b"\xff" + content[2001:])
    with pytest.raises(Unreadable, match=r"0\.parquet"):
        list(scan.read(0, ["x"]))


def test_what_the_plan_does_not_prove_is_left_to_spark(spark, tmp_path):
    folder = str(tmp_path / "table")
    columns = {"x": [1, 2], "s": [{"x": 3}] * 2, "days": [[datetime.date(2000, 1, 1)]] * 2}
    write(tmp_path / "table" / "0.parquet", columns | {"word": ["a", "B"]})
    (tmp_path / "x.csv").write_text("1\n")
    frame = spark.read.parquet(folder)
    more = "more than columns and a filter"
    cases = [
        (frame.limit(1), "x", more),
        (frame.sample(0.5), "x", more),
        (frame.union(frame), "x", more),
        (frame.selectExpr("_metadata.file_size AS x"), "x", more),
        (frame.where("x > (SELECT avg(id) FROM range(3))"), "x", more),
        (frame.where("rand(0) < 0.5"), "x", "only Spark computes Rand"),
        (frame.where("word > 1"), "x", "Cast of string"),
        (frame.where("double(x) / 2 IN (0.5, 3)"), "x", "In of double"),
        (frame.withColumn("x", F.log("x")), "x", "only Spark computes Log"),
        (frame.withColumn("x", F.col("x") * Decimal("1.5")), "x", "Multiply of decimal"),
        (frame.select("s.x"), "x", "GetStructField"),
        (frame, "s.x", "struct's field"),
        (frame, "days", "array<date>"),
        (spark.read.csv(str(tmp_path / "x.csv"), "x long"), "x", "not plain Parquet"),
        (spark.read.option("ignoreCorruptFiles", True).parquet(folder), "x", "ignorecorruptfiles"),
    ]
    if spark.version >= "4":
        collated = spark.read.schema("x long, word string COLLATE UTF8_LCASE").parquet(folder)
        cases += [(collated.where("word = 'b'"), "x", "UTF8_LCASE")]
    for doubtful, name, reason in cases:
        with pytest.raises(Unreadable, match=reason):
            scan_of(doubtful, [name])
    with settings(spark, {DIRECT_READ: "false"}), pytest.raises(Unreadable, match=DIRECT_READ):
        scan_of(frame, ["x"])
    try:
        with pytest.raises(Unreadable, match=more):
            scan_of(frame.cache(), ["x"])
    finally:
        frame.unpersist()


def test_tables_and_views_give_sparks_rows_unless_an_extension_may_guard_them(spark, tmp_path):
    rows = spark.range(40).selectExpr("id AS x", "date_add('2024-02-27', int(id % 4)) AS day")
    rows.write.partitionBy("day").saveAsTable("listed", path=str(tmp_path / "listed"))
    try:
        # The files stay, but are not the table's.
        spark.sql("ALTER TABLE listed DROP PARTITION (day = '2024-02-28')")
        spark.sql("CREATE VIEW late AS SELECT x AS y, day FROM listed WHERE day > '2024-02-27'")
        assert assert_sparks_rows(spark.table("listed"), ["x", "day"]) == 30
        assert assert_sparks_rows(spark.table("late").where("y > 9"), ["y", "day"]) == 16
        shared = f"{tmp_path}/listed/day=2024-02-27"
        spark.sql(f"ALTER TABLE listed ADD PARTITION (day = '2025-01-01') LOCATION '{shared}'")
        with pytest.raises(Unreadable, match="some files twice"):
            scan_of(spark.table("listed"), ["x", "day"])
        table = spark.table("listed")
        catalog = "org.apache.spark.sql.connector.catalog.DelegatingCatalogExtension"
        with settings(spark, {"spark.sql.catalog.spark_catalog": catalog}):
            assert private_apis.is_extended(spark)
            if spark.version >= "4":  # Spark 3 cannot plan with this abstract class as its catalog.
                with pytest.raises(Unreadable, match="extensions"):
                    scan_of(table, ["x"])
                assert scan_of(spark.read.parquet(str(tmp_path / "listed")), ["x"])
        spark.sql(
            "CREATE TABLE bucketed (x long) USING parquet CLUSTERED BY (x) INTO 2 BUCKETS "
            f"LOCATION '{tmp_path}/listed/day=2024-02-28'"
        )
        with pytest.raises(Unreadable, match="not plain Parquet"):
            scan_of(spark.table("bucketed"), ["x"])
    finally:
        for name in ("VIEW IF EXISTS late", "TABLE listed", "TABLE IF EXISTS bucketed"):
            spark.sql(f"DROP {name}")


FEATURES = ["a", "b", "c", "d"]
CONFIG = blobs.config(features=FEATURES, batch_size=500, seed=-3)


def stored(spark, folder, sizes, seed=0):
    """Files of these sizes, sorted by label."""
    features, labels = blobs.arrays(sum(sizes), seed)
    columns = dict(zip(FEATURES, features.T, strict=True))
    table = pa.table(columns | {"y": labels, "held": features[:, 2] > 1}).sort_by("y")
    for index, size in enumerate(sizes):
        write(folder / f"{index}.parquet", table.slice(sum(sizes[:index]), size))
    return spark.read.parquet(str(folder))


def fitted(caplog, way, frame, validation=None, workers=2):
    caplog.clear()
    with caplog.at_level(logging.DEBUG, "sparktrain"):
        trainer = blobs.trainer(None, CONFIG, blobs.epochs(1), "resident", workers)
        result = trainer.fit(frame, validation)
    ways = [m.partition(",")[0] for m in caplog.messages if m.startswith((DIRECT, "Spark reads"))]
    assert ways == way
    return result


def assert_same_fit(first, second):
    blobs.assert_same_weights(first.last_model, second.last_model, tolerance=0)
    assert first.run.validation_rows == second.run.validation_rows
    assert first.best_score == pytest.approx(second.best_score, rel=1e-6)


@pytest.fixture
def packs_small_tables(monkeypatch):
    monkeypatch.setattr(worker_shuffle, "_SMALLEST_PACKED_BYTES", 0)


@pytest.mark.parametrize(
    ("validation", "sizes", "workers"),
    [
        pytest.param(0.2, [30_000], 2, id="a fraction of one file"),
        pytest.param("held", [30] * 100, 3, id="a column of tiny files", marks=pytest.mark.long),
        pytest.param("frame", [2000, 0, 1, 700], 2, id="a frame", marks=pytest.mark.long),
        pytest.param("filters", [2000, 0, 1, 700], 2, id="two filters of one table"),
        pytest.param("computed", [900, 700], 2, id="a computed column", marks=pytest.mark.long),
    ],
)
@pytest.mark.usefixtures("packs_small_tables")
def test_every_way_of_loading_gives_the_same_fit(
    spark, tmp_path, caplog, validation, sizes, workers
):
    frame = stored(spark, tmp_path / "training", sizes)
    if validation == "frame":
        validation = stored(spark, tmp_path / "validation", [100, 200], seed=1)
    elif validation == "filters":
        frame = frame.withColumn("a", F.col("a") * 2 + 1)
        frame, validation = frame.where("c <= 1"), frame.where("c > 1 AND y = 0")
    elif validation == "computed":
        frame = frame.where("b > -1").withColumn("computed", F.col("c") > 1)
    with settings(spark, {worker_shuffle.WORKER_SHUFFLE: "false"}):
        expected = fitted(caplog, [SHUFFLED], frame, validation, workers)
    assert_same_fit(fitted(caplog, [DIRECT], frame, validation, workers), expected)
    with settings(spark, {DIRECT_READ: "false"}):
        assert_same_fit(fitted(caplog, [PACKED], frame, validation, workers), expected)


def test_a_small_filtered_table_is_loaded_once(spark, tmp_path, caplog):
    frame = stored(spark, tmp_path, [600, 100]).where("y = 0")
    run = fitted(caplog, [DIRECT], frame, workers=None).run
    assert (run.workers, run.rows) == (1, (blobs.arrays(700, 0)[1] == 0).sum())


def test_a_doubtful_file_sends_a_fit_and_evaluate_back_to_spark(spark, tmp_path, caplog):
    frame = stored(spark, tmp_path, [600, 100])
    model = blobs.model()
    table = pq.read_table(tmp_path)
    features = torch.tensor(np.stack([table[name].to_numpy() for name in FEATURES], axis=1))
    expected = CONFIG.loss(model(features), torch.tensor(table["y"].to_numpy())).item()
    with caplog.at_level(logging.DEBUG, "sparktrain"):
        assert st.evaluate(model, frame, CONFIG)["loss"] == pytest.approx(expected, rel=1e-5)
    assert caplog.messages == [DIRECT]
    last = pq.read_table(tmp_path / "1.parquet")
    write(tmp_path / "1.parquet", last.rename_columns([n.upper() for n in last.column_names]))
    frame = spark.read.schema(frame.schema).parquet(str(tmp_path))
    assert st.evaluate(model, frame, CONFIG)["loss"] == pytest.approx(expected, rel=1e-5)
    assert fitted(caplog, [DIRECT, SHUFFLED], frame).run.rows == 700
    assert "1.parquet does not store one column 'a'" in caplog.text


@pytest.mark.parametrize(("bad", "words"), [(None, "nulls"), (1e300, "1e.300")])
def test_a_bad_value_in_a_direct_read_is_named(spark, tmp_path, bad, words):
    # It comes after the rows that the model is tried on.
    write(
        tmp_path / "0.parquet", {name: [1.0] * 400 for name in "abdy"} | {"c": [1.0] * 399 + [bad]}
    )
    with pytest.raises(st.DataError, match=f"column 'c' holds {words}"):
        blobs.trainer(None, CONFIG).fit(spark.read.parquet(str(tmp_path)))


def fit_with_fault(spark, caplog, fault, words):
    # The fault comes after the first look's rows, and after some whole batches.
    frame = spark.range(50_000, numPartitions=1).selectExpr(
        *(f"float(id) AS {name}" for name in FEATURES),
        f"if(id = 49999, length(string({fault})), 0) AS y",
    )
    trainer = blobs.trainer(None, CONFIG, cluster={"exchange_timeout": 3})
    with caplog.at_level(logging.DEBUG, "sparktrain"), pytest.raises(st.TrainingError, match=words):
        trainer.fit(frame)
    assert PACKED in caplog.text
    assert not trainer.result.history


@pytest.mark.usefixtures("packs_small_tables")
def test_a_query_that_fails_within_the_workers_tasks_is_reported(spark, caplog):
    fit_with_fault(spark, caplog, "raise_error('a bad row')", "a bad row")


@pytest.mark.on("wide")
@pytest.mark.usefixtures("packs_small_tables")
def test_a_query_that_stalls_within_the_workers_tasks_is_reported(spark, caplog):
    sleep = "reflect('java.lang.Thread', 'sleep', 60000L + id)"
    fit_with_fault(spark, caplog, sleep, "no progress")


@pytest.mark.usefixtures("packs_small_tables")
def test_an_empty_table_is_refused_on_every_way(spark, tmp_path):
    frame = stored(spark, tmp_path, [0])
    for rows in (frame, frame.where("a > 0"), frame.distinct()):
        with pytest.raises(st.DataError, match="no training rows"):
            blobs.trainer(None, CONFIG).fit(rows)
    with pytest.raises(st.DataError, match="empty"):
        st.evaluate(blobs.model(), frame, CONFIG)


@pytest.mark.parametrize("is_direct", [True, False], ids=["direct", "packed"])
@pytest.mark.usefixtures("packs_small_tables")
def test_a_lost_workers_rows_are_read_again(spark, tmp_path, caplog, is_direct):
    frame = stored(spark, tmp_path / "rows", [2000, 1000, 500])

    def fit(*listeners):
        events = faults.Events()
        listeners = [faults.EmitProcess(), events, *listeners]
        result = blobs.trainer(None, CONFIG, listeners=listeners).fit(frame, "held")
        return result, {process for rank, process in events.records if rank == 0}

    with settings(spark, {DIRECT_READ: is_direct}):
        expected, _ = fit()
        result, processes = fit(faults.Sabotage(faults.exit_worker, 4, tmp_path / "done"))
    assert "recovering" in caplog.text
    if is_direct:  # Where Spark computes the rows, all tasks start anew to share that work.
        assert len(processes) == 1
    assert_same_fit(result, expected)
