"""A direct read filters, computes and tells the time exactly as Spark does, or refuses."""

import random
from decimal import Decimal

import pyarrow as pa
import pytest

from sparktrain.data import expressions
from sparktrain.data.parquet import Unreadable
from sparktrain.spark.rows.columns import Columns
from sparktrain.spark.rows.scans import scan_of
from tests.support.direct_read import assert_sparks_rows, direct_rows, settings, write

pytestmark = pytest.mark.spark

NAN, INF = float("nan"), float("inf")
NOON = 1_709_208_000 * 10**6  # Of 2024-02-29, in UTC.
# Each column's type and values, and some constants of that type.
COLUMNS = {
    "i": (pa.int32(), [-7, -1, 0, 2, 9, 1000], ["-1", "2", "9"]),
    "n": (pa.int64(), [-(2**53) - 1, -3, 2, 2**24 + 1], ["2L", "-3L"]),
    "f": (pa.float32(), [-1.5, -0.0, 0.0, 0.1, 3e38, INF, NAN], ["0.1F", "-1.5F"]),
    "x": (pa.float64(), [-INF, -2.7, -0.0, 0.0, 0.1, 1e300, NAN], ["0.1D", "0D", "double('nan')"]),
    "y": (pa.float64(), [-2.7, 0.1, 0.5, 7.9], ["0.5D", "-1D"]),
    "price": (pa.decimal128(7, 2), [Decimal("-1.25"), Decimal("10.50")], ["10.5", "0.001"]),
    "word": (pa.string(), ["", "a", "A", "ab ", "z", "é", "\uffee", "😀"], ["'a'", "'\uffee'"]),
    "flag": (pa.bool_(), [True, False], ["true"]),
    "day": (pa.date32(), [-141_427, -1, 19_782, 19_783, 2_932_896], ["DATE'2024-02-29'"]),
    "at": (pa.timestamp("us", "UTC"), [-1, NOON, NOON + 1], ["TIMESTAMP'2024-02-29 12:00:00Z'"]),
    "local": (pa.timestamp("ms"), [-1, NOON // 1000], ["TIMESTAMP_NTZ'2024-02-29 12:00:00'"]),
}
TESTS = [
    *("isnan(x)", "x < f", "x = f", "x <=> f", "x >= y", "i <= n", "i > y", "price > i", "flag"),
    *("word LIKE 'a%'", "word LIKE '%b '", "word LIKE '%é%'", "i % 2 = -1", "year(day) = 2024"),
    *("i IN (2, 9, null)", "word IN ('a', 'é')", f"i IN {tuple(range(12))}", "part = 'b'"),
    *("day IN (DATE'2024-02-29', DATE'1969-12-31')", "y BETWEEN 0 AND 1", "items IS NULL"),
]
VALUES = [
    *("x * 2 + 1", "f * f - f", "x / y", "i / 4", "-x", "-i", "abs(x)", "abs(n)", "sqrt(x)"),
    *("i * i + 1", "n % 5", "i % -4", "float(x)", "double(f)", "float(n)", "double(n)", "int(y)"),
    *("smallint(i)", "int(flag)", "double(flag)", "boolean(x)", "boolean(i)", "nanvl(x, y)"),
    *("coalesce(x, y, 1D)", "coalesce(word, '')", "if(flag, i, n)", "if(i > 0, day, null)"),
    *("CASE WHEN flag THEN word WHEN i > 0 THEN 'b' END", "CASE WHEN x > y THEN 1 ELSE i END"),
    *("year(day)", "month(day)", "day(day)", "CAST(price AS decimal(12, 4))", "7", "part"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    draw = random.Random(0)
    for index, (part, first) in enumerate([("a", "i"), ("b", "day"), ("b", "word")]):
        columns = {
            name: pa.array(draw.choices([*values, None], k=200), kind)
            for name, (kind, values, _) in COLUMNS.items()
        }
        others = {"id": range(200), "items": draw.choices([[], [1], None], k=200)}
        # Sorted, so that statistics rule out some row groups.
        table = pa.table(columns | others).sort_by(first)
        write(folder / f"part={part}" / f"{index}.parquet", table, row_group_size=40)
    return str(folder)


def random_test(draw, depth):
    if depth and draw.random() < 0.8:
        left, right = random_test(draw, depth - 1), random_test(draw, depth - 1)
        return f"{draw.choice(['', '', 'NOT '])}({left} {draw.choice(['AND', 'OR'])} {right})"
    if draw.random() < 0.4:
        return draw.choice(TESTS)
    name = draw.choice(list(COLUMNS))
    sides = draw.sample([name, draw.choice(COLUMNS[name][2])], 2)
    return f" {draw.choice(['=', '!=', '<=>', '<', '<=', '>', '>='])} ".join(sides)


def test_every_expression_gives_sparks_values(spark, folder):
    comparisons = [
        f"{name} {sign} {constant}"
        for name, (_, _, constants) in COLUMNS.items()
        for constant in constants
        for sign in ("=", "<=>", "<", ">=")
    ]
    draw = random.Random(0)
    texts = [*VALUES, *TESTS, *comparisons, *(random_test(draw, 2) for _ in range(10))]
    frame = spark.read.parquet(folder).dropna(thresh=2, subset=["x", "word", "items"])
    frame = frame.selectExpr(*(f"{text} AS v{index}" for index, text in enumerate(texts)))
    assert assert_sparks_rows(frame, frame.columns) > 300
    scan = scan_of(frame, frame.columns)
    roots = [*scan.columns.values(), scan.condition]
    used = {getattr(part, "name", "") for root in roots for part in expressions.parts_of(root)}
    assert used >= expressions._FUNCTIONS.keys() - {"IsNotNull"}


@pytest.mark.parametrize(
    "seeds", [range(16), pytest.param(range(16, 200), marks=pytest.mark.long)], ids=["few", "many"]
)
def test_random_filters_give_sparks_rows(spark, folder, seeds):
    frame = spark.read.parquet(folder)
    counts = []
    with settings(spark, {"spark.sql.files.maxPartitionBytes": 12_000}):
        for seed in seeds:
            text = random_test(random.Random(seed), seed % 3)
            try:
                counts.append(assert_sparks_rows(frame.where(text), ["id", "part", "at"]))
            except Unreadable as reason:
                # Spark turns a filter that nothing passes into an empty table.
                assert "NaN or a signed zero" in str(reason) or frame.where(text).isEmpty(), text
    assert sum(0 < count < 600 for count in counts) > 0.6 * len(seeds)


@pytest.mark.parametrize(
    ("query", "reason"),
    [
        ("x AS v FROM {rows} WHERE x > 1", "NaN or a signed zero"),
        ("x AS v FROM {rows} WHERE x = 0", "NaN or a signed zero"),
        ("id AS v FROM {rows} WHERE at < '2024-02-29 12:00:00.0005'", "fraction of a millisecond"),
        ("n * n AS v FROM {rows}", "overflow"),
        ("y / i AS v FROM {rows}", "divide by zero"),
        ("n % i AS v FROM {rows}", "divide by zero"),
        ("int(x) AS v FROM {rows}", "truncated"),
        ("tinyint(i) AS v FROM {rows}", "not in range"),
        ("CAST(price AS decimal(7, 1)) AS v FROM {rows}", "data loss"),
        ("date(at) AS v FROM {rows}", "Cast of timestamp"),
    ],
)
def test_what_depends_on_sparks_settings_or_on_statistics_is_refused(spark, folder, query, reason):
    frame = spark.sql("SELECT " + query.format(rows=f"parquet.`{folder}`"))
    with pytest.raises(Unreadable, match=reason):
        direct_rows(frame, ["v"])


@pytest.mark.parametrize("stored_as", ["INT96", "TIMESTAMP_MICROS", "TIMESTAMP_MILLIS"])
def test_times_that_spark_wrote_are_read_in_its_calendar_and_zone(spark, tmp_path, stored_as):
    texts = ["0001-01-02", "1582-10-04", "1899-12-31", "1900-01-02", "1969-12-31", "9999-12-30"]
    rows = spark.range(1).selectExpr(f"posexplode(array{tuple(texts)}) AS (id, text)")
    rows = rows.selectExpr(
        "id > 2 AS is_modern",
        "date(text) AS day",
        "timestamp(concat(text, ' 23:59:59.999999')) AS at",
        "timestamp_ntz '2024-03-10 02:30:00' AS local",
        "timestamp '2024-03-10 01:00:00' AS hour",
        "1.5 AS rate",
    )
    names = ["day", "at", "local", "hour", "rate"]
    options = {
        "spark.sql.session.timeZone": "America/Los_Angeles",
        "spark.sql.parquet.outputTimestampType": stored_as,
    }
    frames = {}
    with settings(spark, options):
        for mode in ("CORRECTED", "LEGACY"):
            modes = {f"spark.sql.parquet.{k}RebaseModeInWrite": mode for k in ("datetime", "int96")}
            with settings(spark, modes):
                rows.write.partitionBy("is_modern", "hour", "rate").parquet(str(tmp_path / mode))
            frames[mode] = spark.read.schema(rows.schema).parquet(str(tmp_path / mode))
        assert assert_sparks_rows(frames["CORRECTED"], names) == 6
        modern = frames["LEGACY"].where("is_modern AND at > '1950-01-01'")
        assert assert_sparks_rows(modern, names) == 2
        for name in ("day", "at"):
            with pytest.raises(Unreadable, match="between calendars"):
                direct_rows(frames["LEGACY"], [name])
        if stored_as == "INT96":
            # `collate` gets times in the zone that Spark's batches name.
            sent = (
                Columns(modern)
                .select(names)
                .mapInArrow(
                    lambda batches: (
                        pa.RecordBatch.from_pydict({"types": [list(map(str, batch.schema.types))]})
                        for batch in batches
                    ),
                    "types array<string>",
                )
            )
            found = [str(column.kind) for column in scan_of(modern, names).columns.values()]
            assert found == sent.collect()[0].types
            assert Columns(modern).type_of("at") == pa.timestamp("us", "UTC")


def test_a_session_that_names_no_zone_has_that_of_its_jvm(spark, tmp_path):
    write(tmp_path / "0.parquet", {"at": pa.array([0], pa.timestamp("us", "UTC"))})
    zones = spark._jvm.java.util.TimeZone
    usual = zones.getDefault()
    zones.setDefault(zones.getTimeZone("Asia/Tokyo"))
    try:
        scan = scan_of(spark.read.parquet(str(tmp_path)), ["at"])
    finally:
        zones.setDefault(usual)
    (batch,) = scan.read(0, ["at"])
    assert batch[0][0].as_py().hour == 9
