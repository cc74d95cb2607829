"""Every use of a private or undocumented API of PySpark, torch and torchmetrics, with its reason.

Check this file first when one of them is upgraded.

`sparktrain.ml` also uses the protected members of `pyspark.ml.param.Params` that every Python stage
needs, and that must be called on `self`: `_dummy`, `_set`, `_setDefault`, `_paramMap`, `_resetUid`
and `_copyValues`.
"""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist


def task_slots(spark_context: Any) -> int:
    """No public call counts slots, and Spark waits ten minutes before it reports too few."""
    context = spark_context._jsc.sc()
    return context.maxNumConcurrentTasks(context.resourceProfileManager().defaultResourceProfile())


def physical_plan(frame: Any) -> str:
    """`DataFrame.explain` only prints, and redirecting stdout is unsafe beside other threads."""
    if type(frame).__module__.startswith("pyspark.sql.connect"):
        return frame._explain_string()
    return frame._jdf.queryExecution().executedPlan().toString()


def hadoop(spark: Any) -> tuple[Any, Any]:
    """Hadoop's `Path` class and the session's settings: the only way to Spark's file systems."""
    return spark._jvm.org.apache.hadoop.fs.Path, spark._jsparkSession.sessionState().newHadoopConf()


def arrow_type(spark_type: Any) -> Any:
    """The only way to learn, without running a job, how Spark will send a column."""
    from pyspark.sql.pandas.types import to_arrow_type

    return to_arrow_type(spark_type)


def pickling() -> Any:
    """PySpark's own cloudpickle, which is the only copy that every executor is sure to have."""
    from pyspark import cloudpickle

    return cloudpickle


def gloo_group(store: dist.Store, rank: int, size: int, address: str, timeout: float) -> Any:
    """A group outside torch's global state, which a reused Python worker must not inherit.

    The public constructor binds to whatever the host's name resolves to, often loopback. The
    public remedy needs an interface's name, where only an address is known.
    """
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._timeout = timedelta(seconds=timeout)
    options._threads = 1
    chosen = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    device = (
        gloo.create_device(interface=chosen) if chosen else gloo.create_device(hostname=address)
    )
    options._devices = [device]
    return gloo(store, rank, size, options)


def nccl_group(store: dist.Store, rank: int, size: int, timeout: float) -> Any:
    """As for gloo: `init_process_group` would leave global state in a reused Python worker."""
    nccl: Any = dist.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = timedelta(seconds=timeout)
    return nccl(dist.PrefixStore("nccl", store), rank, size, options)


def state_reductions(metric: Any) -> dict[str, Callable[[Any], Any] | None]:
    """`Metric.merge_state` refuses several stock metrics, such as Pearson's correlation."""
    return metric._reductions
