"""Every use of a private or undocumented API of Spark, Py4J or the JVM, with its reason."""

import inspect
import json
import pickle
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import pyarrow as pa
from pyspark.serializers import SpecialLengths
from pyspark.sql.pandas.types import to_arrow_type
from pyspark.sql.types import DataType, StructField, StructType

# The protected members of pyspark.ml's `Params` that `sparktrain.ml` uses in place, as every Python
# stage must: no public call declares a Param, sets its default or hands it on to a model.
PARAMS_MEMBERS = (
    "_copyValues",
    "_defaultParamMap",
    "_dummy",
    "_paramMap",
    "_resetUid",
    "_set",
    "_setDefault",
)

_NODES = "org.apache.spark.sql.execution."
_EXPRESSIONS = "org.apache.spark.sql.catalyst.expressions."
_EXTENDING = ("spark.sql.extensions", "spark.sql.catalog.spark_catalog")
_RULES = (
    *("ResolutionRules", "PostHocResolutionRules", "CheckRules", "OptimizerRules", "PreCBORules"),
    *("PlannerStrategies", "ColumnarRules", "QueryStagePrepRules"),
)
# Later versions of Spark ask for a zone, where earlier ones say UTC.
_IN_UTC: dict[str, Any] = (
    {"timezone": "UTC"} if "timezone" in inspect.signature(to_arrow_type).parameters else {}
)


def task_slots(spark_context: Any) -> int:
    """No public call counts slots, and Spark waits ten minutes before it reports too few."""
    context = spark_context._jsc.sc()
    return context.maxNumConcurrentTasks(context.resourceProfileManager().defaultResourceProfile())


def _execution_of_copy(frame: Any) -> Any:
    """A DataFrame that has been planned keeps its plan, and so would ignore a later `cache()`."""
    return frame.alias("planned")._jdf.queryExecution()


def plan_nodes(frame: Any) -> Iterator[tuple[str, bool]]:
    """The class of each node of the physical plan, and whether it is part of a cached query.

    `DataFrame.explain` only prints. Subqueries are not entered: only their results reach the rows.
    """
    execution = _execution_of_copy(frame)
    if execution.optimizedPlan().subqueriesAll().nonEmpty():
        yield "SubqueryExec", False
    waiting = [(execution.executedPlan(), False)]
    while waiting:
        node, is_cached = waiting.pop()
        yield (name := node.getClass().getSimpleName()), is_cached
        # These three pose as leaves.
        if name == "AdaptiveSparkPlanExec":
            waiting.append((node.initialPlan(), is_cached))
        elif name == "ReusedExchangeExec":
            waiting.append((node.child(), is_cached))
        elif name == "InMemoryTableScanExec":
            waiting.append((node.relation().cachedPlan(), True))
        else:
            children = node.children()
            waiting += [(children.apply(index), is_cached) for index in range(children.size())]


def stage_counters(spark_context: Any, stage: int) -> dict[str, int]:
    """The public status counts only whole tasks, so a long one would look stalled."""
    data = spark_context._jsc.sc().statusStore().lastStageAttempt(stage)
    read = ("inputBytes", "inputRecords", "shuffleReadRecords")
    written = ("shuffleWriteRecords", "diskBytesSpilled")
    return {name: getattr(data, name)() for name in read + written}


def next_rdd_id(spark_context: Any) -> int:
    """Above the id of every RDD so far. No public call tells it without making an RDD."""
    return spark_context._jsc.sc().newRddId()


def newest_rdd_id(spark_context: Any, stage: int) -> int:
    """The public status does not say what a stage computes."""
    ids = spark_context._jsc.sc().statusStore().lastStageAttempt(stage).rddIds()
    return max(map(int, ids.mkString(" ").split()))


def broadcast_value(broadcast: Any) -> Any:
    """`Broadcast.value` would keep a copy for as long as the Python worker lives.

    Its file is kept open instead, because the JVM may delete that between two tasks.
    """
    state = vars(broadcast)
    # With encryption, a worker is handed the value and has no file.
    if "_value" in state or broadcast._sc is not None:
        return broadcast.value
    if "open_file" not in state:
        state["open_file"] = file = open(broadcast._path, "rb")  # noqa: SIM115
        weakref.finalize(broadcast, file.close)
    state["open_file"].seek(0)
    return pickle.load(state["open_file"])


def broadcast_file(broadcast: Any) -> tuple[str, Callable[[], bool]]:
    """The driver's file, which only `destroy` deletes, and whether the JVM has let go of it."""
    reference = broadcast._sc._jvm.java.lang.ref.WeakReference(broadcast._jbroadcast)
    return broadcast._path, lambda: reference.refersTo(None)


def collect_jvm_garbage(spark_context: Any) -> None:
    """Spark frees an unused broadcast only after a collection, and asks for one each half hour."""
    spark_context._jvm.System.gc()


def jvm_of(spark_context: Any) -> Any:
    """The same for all sessions of one JVM."""
    return spark_context._jvm


def session_identity(spark: Any) -> int:
    """`getActiveSession` wraps a classic session in a new object at each call."""
    return hash(vars(spark).get("_jsparkSession", spark))


def record_uncaught_errors(jvm: Any) -> Any:
    """A JVM list that gets each error which ends a thread. None if the JVM has a handler for them.

    Spark reports nothing when one of its own threads dies. The handler is made of method handles,
    because we ship no Java class, and prints as the JVM's default does.
    """
    java = jvm.java
    if java.lang.Thread.getDefaultUncaughtExceptionHandler() is not None:
        return None
    invoke, named = java.lang.invoke, java.lang.Class.forName
    handles = invoke.MethodHandles

    def taking(arguments: str) -> Any:
        return invoke.MethodType.fromMethodDescriptorString(f"({arguments})V", None)

    errors = java.util.Vector()
    find = handles.publicLookup().findVirtual
    add = find(errors.getClass(), "addElement", taking("Ljava/lang/Object;")).bindTo(errors)
    show = find(named("java.lang.Throwable"), "printStackTrace", taking(""))
    both = handles.foldArguments(show, add.asType(show.type()))
    handle = handles.dropArguments(both, 0, taking("Ljava/lang/Thread;").parameterList())
    kind = named("java.lang.Thread$UncaughtExceptionHandler")
    handler = invoke.MethodHandleProxies.asInterfaceInstance(kind, handle)
    java.lang.Thread.setDefaultUncaughtExceptionHandler(handler)
    return errors


def estimated_bytes(frame: Any) -> int:
    """No public call gives the optimizer's estimate of a table's size."""
    return int(str(_execution_of_copy(frame).optimizedPlan().stats().sizeInBytes()))


def pinned_rows(frame: Any, schema: StructType | None = None) -> tuple[Any, int]:
    """A DataFrame on this one's RDD, and its partitions. It runs the stages before any shuffle.

    Each new query would divide the files and shuffle anew. `localCheckpoint` copies all rows, and
    cannot compute them again, and the public `rdd` sends them through Python one by one.
    With `schema`, the same bytes are read as those types, which no cast can do.
    """
    rows = frame._jdf.queryExecution().toRdd()
    types = frame.sparkSession._jvm.org.apache.spark.sql.types
    declared = None if schema is None else types.DataType.fromJson(schema.json())
    return _frame_of(rows, frame, declared), rows.getNumPartitions()


def joined_partitions(frame: Any, groups: Sequence[Sequence[int]]) -> Any:
    """Partition i is this frame's partitions `groups[i]`. A filter would compute all the others."""
    context = frame.sparkSession.sparkContext
    spark = context._jvm.org.apache.spark
    to_sequence = spark.api.python.PythonUtils.toSeq
    prune = spark.rdd.PartitionPruningRDD.create
    rows = frame._jdf.queryExecution().toRdd()
    parts = context._gateway.new_array(spark.api.java.JavaRDD, len(groups))
    for index, group in enumerate(groups):
        # A Scala set is also the function that tests for its members.
        parts[index] = prune(rows, to_sequence(list(group)).toSet()).toJavaRDD().coalesce(1)
    return _frame_of(context._jsc.union(parts).rdd(), frame)


def _frame_of(rows: Any, like: Any, schema: Any = None) -> Any:
    spark = like.sparkSession
    schema = like._jdf.schema() if schema is None else schema
    return type(like)(spark._jsparkSession.internalCreateDataFrame(rows, schema, False), spark)


def empty_rdd(spark_context: Any, partitions: int, environment: dict[str, str]) -> Any:
    """An RDD whose functions run with these further variables. Only a whole context takes any.

    The public `parallelize` would also write a file.
    """
    from pyspark import RDD

    class Context:
        def __getattr__(self, name: str) -> Any:
            found = getattr(spark_context, name)
            return found | environment if name == "environment" else found

    context: Any = Context()
    return RDD(spark_context._jsc.parallelize([], partitions), context)


def collect_partition(rows: Any, index: int) -> list[Any]:
    """Of an RDD. The public `runJob` takes a second Python worker for each task."""
    gateway = rows.context._gateway
    wanted = gateway.new_array(gateway.jvm.int, 1)
    wanted[0] = index
    # When Spark gives up on a stage, it ends every job that computes that stage's RDD.
    own = rows._jrdd.union(rows.context._jsc.emptyRDD())
    return [row for batch in own.collectPartitions(wanted)[0] for row in pickle.loads(batch)]


def pinned_rdd(rows: Any) -> Any:
    """Only the thread that pickled an RDD's function knows its broadcasts, so build it there."""
    rows._jrdd  # noqa: B018
    return rows


def cancel_stage(spark_context: Any, stage: int, reason: str) -> None:
    """PySpark cancels only by group or tag, and those do not follow threads under Livy."""
    spark_context._jsc.sc().cancelStage(stage, reason)


def tagged_jobs(spark_context: Any, tag: str) -> list[int]:
    """PySpark's status tracker finds jobs only by their group."""
    return list(spark_context._jsc.sc().statusTracker().getJobIdsForTag(tag))


def session_job_tag(spark: Any) -> str:
    """What `interruptAll` cancels by, from Spark 4. Only a DataFrame's own actions get it."""
    return spark._jsparkSession.sessionJobTag()


def draining_stages(spark_context: Any, stages: Sequence[int]) -> list[int]:
    """Those with a task on an executor that is being decommissioned, which no status shows."""
    context = spark_context._jsc.sc()
    draining = context.taskScheduler().executorsPendingDecommission()
    if draining.isEmpty():
        return []
    store = context.statusStore()

    def is_draining(stage: int) -> bool:
        found = store.taskList(stage, store.lastStageAttempt(stage).attemptId(), 2**31 - 1)
        tasks = map(found.apply, range(found.size()))
        return any(t.status() == "RUNNING" and draining.contains(t.executorId()) for t in tasks)

    return list(filter(is_draining, stages))


class FilePartition(NamedTuple):
    """`text` is Spark's description of its `ranges` of files, which saves four calls for each."""

    text: str
    ranges: int
    value: Callable[[int, int, pa.DataType], object]  # Of a range, in a partition column.


class PlanExpression:
    """A node of an expression over a scan's `fields`. PySpark shows only an expression's text.

    `name` is its class's, in full unless that is one of Catalyst's own.
    """

    def __init__(self, node: Any, attributes: Any, fields: StructType, no_fields: Any) -> None:
        self._node = node
        self._scan = (attributes, fields, no_fields)
        self.name: str = node.getClass().getName().removeprefix(_EXPRESSIONS)

    def children(self) -> list["PlanExpression"]:
        nodes = self._node.children()
        return [PlanExpression(nodes.apply(index), *self._scan) for index in range(nodes.size())]

    def field(self) -> StructField:
        """Of an `AttributeReference`."""
        attributes, fields, _ = self._scan
        return fields[attributes.indexOf(self._node.exprId())]

    def data_type(self) -> DataType:
        # Only a field's description has its collation.
        return _struct(self._scan[2].add("value", self._node.dataType()))[0].dataType

    def value(self, kind: pa.DataType) -> object:
        """Of a `Literal`."""
        return _plain(self._node.value(), kind)

    def least(self) -> int:
        """Of an `AtLeastNNonNulls`."""
        return self._node.n()

    def member_count(self) -> int:
        """Of an `InSet`."""
        return self._node.hset().size()

    def members(self, kind: pa.DataType) -> list[object]:
        members = self._node.hset().iterator()
        return [_plain(members.next(), kind) for _ in range(self.member_count())]


def _plain(value: Any, kind: pa.DataType) -> object:
    """Catalyst's own form of a value. Py4J converts the others."""
    if value is not None and pa.types.is_string(kind):
        return value.getBytes().decode()
    return value.toJavaBigDecimal() if value is not None and pa.types.is_decimal(kind) else value


def _struct(jvm_struct: Any) -> StructType:
    return StructType.fromJson(json.loads(jvm_struct.json()))


class FileScan(NamedTuple):
    """A plan that at most filters and projects a scan of files.

    Attributes:
        column: What is behind the DataFrame's column at a position.
        condition: The filter, but for the part that chose the files.
    """

    format: str
    listing: str
    is_table: bool
    is_bucketed: bool
    options: list[str]
    column: Callable[[int], StructField | PlanExpression]
    condition: PlanExpression | None
    partition_columns: list[str]
    partitions: Callable[[], list[FilePartition]]


def file_scan(frame: Any) -> FileScan | None:
    """`inputFiles` tells neither what a plan does to the rows nor how it divides the files."""
    jvm = frame.sparkSession._jvm
    execution = _execution_of_copy(frame)
    scan = plan = execution.sparkPlan()
    above = {}
    for name in ("ProjectExec", "FilterExec"):
        if scan.getClass().getName() == _NODES + name:
            above[name] = scan
            scan = scan.child()
    if scan.getClass().getName() != _NODES + "FileSourceScanExec":
        return None
    relation = scan.relation()
    folders = relation.partitionSchema()
    fields = _struct(scan.schema())
    has_metadata = len(fields) != scan.requiredSchema().length() + folders.length()
    if has_metadata or execution.optimizedPlan().subqueriesAll().nonEmpty():
        return None
    no_fields = jvm.org.apache.spark.sql.types.StructType()
    expression = partial(
        PlanExpression, attributes=plan.allAttributes(), fields=fields, no_fields=no_fields
    )
    names = fields.names
    computed: set[str] = set()
    if "ProjectExec" in above:
        names = _struct(plan.schema()).names
        # A wide table's stored columns cost no call each.
        rest = plan.projectList().diff(scan.output())
        computed = {rest.apply(index).name() for index in range(rest.size())}
    stored = dict(zip(fields.names, fields, strict=True))

    def column(position: int) -> StructField | PlanExpression:
        name = names[position]
        return expression(plan.projectList().apply(position)) if name in computed else stored[name]

    def partition(files: Any) -> FilePartition:
        def value(index: int, column: int, kind: pa.DataType) -> object:
            values = files[index].partitionValues()
            if values.isNullAt(column):
                return None
            return _plain(values.get(column, folders.apply(column).dataType()), kind)

        return FilePartition(jvm.scala.runtime.ScalaRunTime.stringOf(files), len(files), value)

    return FileScan(
        relation.fileFormat().getClass().getName(),
        relation.location().getClass().getName(),
        scan.tableIdentifier().isDefined(),
        relation.bucketSpec().isDefined(),
        list(filter(None, relation.options().keys().mkString("\x1f").split("\x1f"))),
        column,
        expression(above["FilterExec"].condition()) if "FilterExec" in above else None,
        list(folders.fieldNames()),
        lambda: [partition(found.files()) for found in scan.inputRDD().partitions()],
    )


def is_extended(spark: Any) -> bool:
    """Whether anything has added rules or a catalog. A jar can add rules without any setting."""
    session = spark._jsparkSession
    extensions = session.extensions()
    is_named = any(spark.conf.get(name, "builtin") not in ("", "builtin") for name in _EXTENDING)
    return is_named or any(getattr(extensions, f"build{r}")(session).nonEmpty() for r in _RULES)


def hadoop(spark: Any) -> tuple[Any, Any]:
    """The JVM's packages and the session's Hadoop settings: the only way to its file systems."""
    return spark._jvm, spark._jsparkSession.sessionState().newHadoopConf()


def jvm_exception(error: BaseException) -> Any:
    """What py4j's error or a `CapturedException` wraps: the only way to the types of its causes."""
    return getattr(error, "java_exception", getattr(error, "_origin", None))


def is_pysparks_handler(handler: Any) -> bool:
    """Whether this is the local function that a `SparkContext` installs for SIGINT."""
    return getattr(handler, "__module__", None) in ("pyspark.context", "pyspark.core.context")


def py4j_connections_in_use(frame: FrameType | None) -> Iterator[Any]:
    """Those of the calls under way in this stack. Py4J holds them only in a local variable."""
    while frame is not None:
        place = (frame.f_globals.get("__name__"), frame.f_code.co_name)
        if place == ("py4j.java_gateway", "send_command") and "connection" in frame.f_locals:
            yield frame.f_locals["connection"]
        frame = frame.f_back


def arrow_type(spark_type: Any) -> Any:
    """The only way to learn, without running a job, how Spark will send a column."""
    return to_arrow_type(spark_type, **_IN_UTC)


def retire_python_worker() -> None:
    """Let this task succeed, and then its process end. Spark has no call for that.

    A Python worker that misses the marker at the end of its input tells the JVM not to reuse it.
    """
    SpecialLengths.END_OF_STREAM = 0
