"""The trainer: checks its arguments, and wires a fit to Spark."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from os import PathLike
from time import perf_counter

from pyspark.sql import DataFrame

from sparktrain.core import checks
from sparktrain.core.cluster import Cluster
from sparktrain.core.config import TrainingConfig
from sparktrain.data.split import Split
from sparktrain.driver import validation_split
from sparktrain.driver.fit import Fit
from sparktrain.driver.fit_config import FitConfig
from sparktrain.driver.listeners.early_stopping import EarlyStoppingListener
from sparktrain.driver.listeners.progress_bar import default_listener
from sparktrain.driver.result import EarlyStoppingResult
from sparktrain.driver.stopping.config import EarlyStoppingConfig, worker_metrics
from sparktrain.driver.warm_start import Earlier, earlier_fit
from sparktrain.model.copying.building import Model
from sparktrain.model.hooks import TrainingListener
from sparktrain.net import pickling
from sparktrain.spark import limits
from sparktrain.spark.datasets import Dataset, SparkDataset, Validation
from sparktrain.spark.files import directory_to_read, directory_to_write
from sparktrain.spark.interrupts import keeping_interrupts
from sparktrain.spark.rows.columns import Columns, check_frame
from sparktrain.spark.warm_up import starting_python_workers
from sparktrain.updates.strategy import UpdatesStrategy
from sparktrain.worker.spec import WorkerSpec


class EarlyStoppingTrainer:
    """Trains copies of a model on Spark's executors until a condition fires.

    Args:
        model: Any module, which is copied now and never changed. Or a function without arguments
            that builds one, which each worker calls under the config's seed. The driver calls it
            only when a result's `best_model` or `last_model` is read.
        config: The columns, loss and local optimizer.
        stopping: The score and the conditions.
        strategy: How updates are combined. None chooses by worker count and engine, and logs it.
        cluster: Workers, engine and device.
        listeners: `EarlyStoppingListener`s run on the driver, `TrainingListener`s on the workers.
        checkpoint_dir: A path on the driver, or a URI. Running the program again resumes.
        accept_changes: Resume even if the model, its frozen parameters, the loss, `collate` or the
            score compute something else than the checkpoint's. Its scores are then dropped, and
            its best model is scored again.
        progress: None shows a bar in a terminal or notebook, and log lines otherwise. True
            always shows the bar, and False neither.

    Attributes:
        result: The latest fit's result, also after an error or an interrupt. A fit that ends
            so before its first round leaves an earlier result in place.

    Example:
        >>> df = spark.range(400).selectExpr("sin(id) AS x", "2 * sin(id) AS y")
        >>> config = st.TrainingConfig(
        ...     optimizer=partial(torch.optim.SGD, lr=0.1),
        ...     loss=torch.nn.MSELoss(),
        ...     features=["x"],
        ...     labels="y",
        ... )
        >>> stopping = st.EarlyStoppingConfig([st.MaxEpochs(3)])
        >>> trainer = st.EarlyStoppingTrainer(torch.nn.Linear(1, 1), config, stopping)
        >>> trainer.fit(df, validation=0.2).total_epochs
        3
    """

    def __init__(
        self,
        model: Model,
        config: TrainingConfig,
        stopping: EarlyStoppingConfig,
        *,
        strategy: UpdatesStrategy | None = None,
        cluster: Cluster | None = None,
        listeners: Sequence[EarlyStoppingListener | TrainingListener] = (),
        checkpoint_dir: str | PathLike[str] | None = None,
        accept_changes: bool = False,
        progress: bool | None = None,
    ) -> None:
        checks.require(isinstance(cluster, Cluster | None), "cluster", cluster, "an st.Cluster")
        checks.one_of("progress", progress, (None, True, False))
        self._fit_config = FitConfig(
            model, config, stopping, strategy, listeners, checkpoint_dir, accept_changes
        )
        self._cluster = cluster or Cluster()
        self._progress = progress
        self._validation: Validation = None
        self.result: EarlyStoppingResult | None = None

    @keeping_interrupts()
    def fit(
        self,
        df: DataFrame,
        validation: Validation = None,
        *,
        continue_from: EarlyStoppingResult | None = None,
        warm_start: EarlyStoppingResult | str | PathLike[str] | None = None,
    ) -> EarlyStoppingResult:
        """Train, and return the best model.

        A few rows go through the model and the loss first, so a wrong shape or type fails early.

        Args:
            df: The training rows.
            validation: A DataFrame, a fraction of `df`, an `st.Split` of it, or the name of one of
                its boolean columns.
            continue_from: An earlier result, whose weights, counters, schedule and optimizer
                state this fit takes over. Without `validation`, its fraction, split or column
                is used again. So is this trainer's last DataFrame, if the score needs one.
                With another score, or other rows for it, the best model is chosen afresh. With
                another optimizer or other trainable parameters, the optimizer's state is new.
            warm_start: An earlier result, or its `checkpoint_dir`. This is a new fit, from that
                one's best weights and its optimizer's state. An embedding may have gained rows
                at its end, and a layer over the same ids as many. Only those rows come from the
                trainer's model. The same fraction or split keeps the same rows held out.

        Raises:
            ConfigError: A setting is wrong.
            DataError: A column is missing, or its values cannot be used.
            TrainingError: User code or the cluster failed. Its `result` has the best model so far.
        """
        check_frame("df", df)
        earlier = earlier_fit(continue_from, warm_start, directory_to_read)
        if validation is None and continue_from is not None:
            validation = self._earlier_validation(df, continue_from)
        before = self.result
        warm_up = starting_python_workers(df.sparkSession, self._cluster.workers)
        try:
            with nullcontext() if self._cluster.engine == "local" else warm_up:
                shown = filter(None, [default_listener(self._progress)])
                return fit_on(self, SparkDataset(df, validation), shown, earlier)
        finally:
            if self.result is not before and self.result is not None and self.result.history:
                self._validation = validation

    def _earlier_validation(self, df: DataFrame, earlier: EarlyStoppingResult) -> Validation:
        found = validation_split.validation_of(earlier)
        if isinstance(found, Split) or (found and found in Columns(df)):
            return found
        return self._validation if self._needs_validation() else None

    def _needs_validation(self) -> bool:
        stopping = self._fit_config.stopping
        return bool(stopping.metrics or (worker_metrics(stopping) and stopping.score != "loss"))


# A search fits a trainer on rows that it has loaded before. These are no part of the user's API.


def fit_config_of(trainer: EarlyStoppingTrainer) -> FitConfig:
    return trainer._fit_config


def fit_on(
    trainer: EarlyStoppingTrainer,
    dataset: Dataset,
    listeners: Iterable[EarlyStoppingListener],
    earlier: Earlier = None,
) -> EarlyStoppingResult:
    """`listeners` serve this fit alone, and come before the user's."""
    began = perf_counter()
    fit_config, spec = prepare(trainer, dataset)
    spec = validation_split.with_earlier_seed(spec, earlier)
    fit_config.driver_listeners = [*listeners, *fit_config.driver_listeners]
    pickling.check_picklable({"strategy": fit_config.strategy})
    timeout = trainer._cluster.exchange_timeout
    open_directory = partial(directory_to_write, spark=dataset.spark, timeout=timeout)
    fit = Fit(fit_config, spec, earlier, open_directory, began)
    try:
        with dataset.launcher(fit_config, spec, trainer._cluster) as (launcher, draw):
            trainer.result = fit.run(launcher, draw, dataset.flag)
            return trainer.result
    finally:
        if fit.has_trained or trainer.result is None:
            trainer.result = fit.result


def prepare(trainer: EarlyStoppingTrainer, dataset: Dataset) -> tuple[FitConfig, WorkerSpec]:
    """What the driver and the workers use in one fit."""
    cluster = trainer._cluster
    fit_config = trainer._fit_config.for_fit(partial(dataset.on_executor, cluster=cluster))
    spec = fit_config.worker_spec(dataset.type_of, cluster.device, dataset.validates)
    # A debugger should find `collate` in the thread that called `fit`.
    threads = 0 if cluster.engine == "local" else cluster.prefetch_threads
    memory = limits.row_memory(dataset.spark) if dataset.spark else None
    plan = replace(spec.plan, memory=memory)
    return fit_config, replace(spec, plan=plan, prefetch_threads=threads)
