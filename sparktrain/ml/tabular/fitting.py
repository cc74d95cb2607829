"""One stage's settings on a prepared table: its trainer, and the model of that trainer's result."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from sparktrain.core.errors import ConfigError
from sparktrain.core.log import log
from sparktrain.driver.checkpoint.fingerprint import score_identity
from sparktrain.driver.result import EarlyStoppingResult, review_of
from sparktrain.ml import checkpoints, settings
from sparktrain.ml.stored.digests import digest_of
from sparktrain.ml.stored.persistence import Contents
from sparktrain.ml.tabular.models import TabularModel
from sparktrain.ml.tabular.preparing import PreparedTable
from sparktrain.ml.tabular.stage import SETTINGS, TabularStage
from sparktrain.spark import adapters, session
from sparktrain.spark.trainer import EarlyStoppingTrainer, fit_config_of
from sparktrain.tabular import metrics
from sparktrain.tabular.columns.labels import RARE_SHARE
from sparktrain.tabular.columns.schema import to_dict
from sparktrain.tabular.learning import training
from sparktrain.tabular.learning.network import TabularNetwork
from sparktrain.tabular.metrics import Metrics, Verdict
from sparktrain.tabular.predictor import Predictor

_BY_SIZE = [
    *("batchSize", "dropout", "embeddingSize", "ensembleSize"),
    *("hiddenLayers", "learningRate", "weightDecay"),
]


class Training:
    """Only `fit` runs Spark jobs.

    Attributes:
        plan: The network, the config and the conditions.
        defaults: By Param, the values that this table's size gives to those that are not set.
    """

    def __init__(self, stage: TabularStage, table: PreparedTable) -> None:
        self._stage = stage
        self._table = table
        chosen = stage._settings()
        self._cluster = cluster = settings.cluster(stage)
        useful = training.useful_workers(table.schema, chosen, table.rows)
        spark = table.raw.spark
        slots = 0 if session.allocates_dynamically(spark) else adapters.of(spark).known_slots()
        # A larger table has steps enough for all the slots that the trainer finds free.
        if cluster.workers is None and (useful == 1 or useful < 2 * slots):
            self._cluster = cluster = replace(cluster, workers=min(useful, slots or 1))
        stopping = settings.stopping_config(stage) if stage.getStopping() else None
        if stopping and chosen.score:
            stopping = replace(stopping, score=chosen.score, maximize=None)
        self.plan = training.plan(
            table.schema,
            chosen,
            table.rows,
            cluster.workers or min(useful, slots or adapters.of(spark).default_parallelism()),
            weight=table.weight,
            group=table.group,
            earlier=stage._earlier(),
            stopping=stopping,
        )
        self.defaults = {name: getattr(self.plan.settings, SETTINGS[name]) for name in _BY_SIZE}

    def fit(self) -> TabularModel:
        with self._directory() as directory:
            result = self.trainer(directory).fit(self._table.frame, self._table.validation)
        return self.model(result)

    def trainer(self, directory: str | None = None) -> EarlyStoppingTrainer:
        """For the table's `frame` and `validation`."""
        stage, plan, table = self._stage, self.plan, self._table
        trainer = stage._trainer_of(
            plan.network, plan.config, plan.stopping, directory, self._cluster
        )
        network, weights = plan.network, plan.settings.class_weights
        assert not isinstance(weights, str)
        fit_config_of(trainer).review = partial(
            metrics.verdict_on,
            config=training.scoring_config(
                network, network.prediction_batch_size, table.weight, table.group
            ),
            chosen_by=plan.stopping.score,
            class_weights=weights,
            thresholds=stage._if_any("thresholdMetric") or stage._if_any("thresholds"),
        )
        return trainer

    def model(self, result: EarlyStoppingResult) -> TabularModel:
        """Of a fit by `trainer`."""
        stage = self._stage
        remedy = (
            "Lower learningRate, and check that the validation rows have every class that the "
            "score needs."
        )
        contents = Contents(facts={"roles": [*self._table.roles.items()]})
        model = stage._filled(stage._model_type(), result, contents, remedy)
        if result.timeline:
            result.timeline["preparing"] += self._table.seconds
        network = result.best_model
        assert isinstance(network, TabularNetwork)
        model._trained = Predictor(network, schema=self._table.schema)
        model._setDefault(**self.defaults)
        if isinstance(verdict := review_of(result), Verdict):
            network.architecture = replace(network.architecture, calibration=verdict.calibration)
            model.setParams(**{"thresholds": verdict.thresholds} if verdict.thresholds else {})
            model._held.facts["validation"] = metrics.finite_or_none(verdict.metrics)
            _report_imbalance(model.validationMetrics, network, bool(verdict.thresholds))
        return model

    @contextmanager
    def _directory(self) -> Iterator[str | None]:
        stage, plan, table = self._stage, self.plan, self._table
        root = stage.getCheckpointDir()
        identity = root and (
            digest_of(json.dumps([to_dict(table.schema), vars(plan.network.architecture)])),
            (earlier := stage._earlier()) and digest_of(earlier),
            plan.settings.class_weights,
            score_identity(plan.stopping),
            stage.getStrategy(),
            stage._grid_digests(),
        )
        rows = (*table.counts, table.checksum)
        prefix = checkpoints.TABLE_PREFIX
        with stage._fitting(rows, plan.config, table.validation, identity, prefix) as directory:
            is_new = directory and not checkpoints.has_checkpoint(directory)
            if is_new and (older := checkpoints.runs_in(root, "tabular-")):
                raise ConfigError(
                    f"{older[0]} holds a run that sparktrain 0.2 began, on columns that this "
                    "version reads in another way. Finish it with sparktrain 0.2 if you need its "
                    "model, which this version opens. Then move it, and any other tabular-* beside "
                    "it, away."
                )
            yield directory


def _report_imbalance(found: Metrics, network: TabularNetwork, has_thresholds: bool) -> None:
    if "base_rate" not in found:
        return
    first, second = network.schema.label.classes
    share = found["base_rate"]
    if share > 1 - RARE_SHARE:
        log.warning(
            "F1 and AUPRC are those of %r, which is %.1f%% of the validation rows. For those of "
            "%r, set classOrder=%r.",
            *(second, 100 * share, first, [second, first]),
        )
    elif share < RARE_SHARE:
        is_missed = found["recall"] < 0.1 and not has_thresholds
        advice = " It is hardly ever the likelier class. To predict it, choose a threshold, as with"
        (log.warning if is_missed else log.info)(
            "%r is %.2g%% of the validation rows, on which AUPRC is %.3f and F1 %.3f.%s",
            *(second, 100 * share, found["auprc"], found["f1"]),
            f"{advice} thresholdMetric='f1' or --threshold-metric f1." * is_missed,
        )
