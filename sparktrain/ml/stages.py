"""What all of our estimators share, and all of our fitted models."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Self, TypeVar

from pyspark.ml import Model
from pyspark.ml.param import Param
from pyspark.sql import Column, DataFrame
from torch import nn

from sparktrain.core.cluster import Cluster
from sparktrain.core.config import TrainingConfig
from sparktrain.core.errors import ConfigError, TrainingError
from sparktrain.core.log import log
from sparktrain.core.records import Progress
from sparktrain.driver.listeners.early_stopping import EarlyStoppingListener
from sparktrain.driver.result import EarlyStoppingResult
from sparktrain.driver.stopping.config import EarlyStoppingConfig
from sparktrain.ml import checkpoints, settings
from sparktrain.ml.params import PICKLED_PARAMS, CheckedParams, TrainerParams
from sparktrain.ml.stored.digests import digest_of
from sparktrain.ml.stored.persistence import Contents, Persistent
from sparktrain.model.hooks import TrainingListener
from sparktrain.spark.trainer import EarlyStoppingTrainer

Stage = TypeVar("Stage", bound="FittedStage")

# A tuner's parallel fits share their stage's listeners, each of which follows one fit.
_one_fit_at_a_time = threading.RLock()


class TrainingStage(TrainerParams, Persistent):
    """Runs an `EarlyStoppingTrainer` by its Params."""

    def __init__(self, **params: Any) -> None:
        super().__init__()
        self._from_grid: dict[str, Any] = {}
        self.setParams(**params)

    def copy(self, extra: dict[Param, Any] | None = None) -> Self:
        copied = super().copy(extra)
        # Raising maxEpochs by hand trains on from a checkpoint, but a grid's fits must stay apart.
        varied = {p.name: value for p, value in (extra or {}).items() if p.parent == self.uid}
        copied._from_grid = self._from_grid | varied
        return copied

    def _validation_column(self) -> str | None:
        column = self._chosen("validationIndicatorCol")
        if column and self._chosen("validationFraction"):
            raise ConfigError(
                "validationIndicatorCol and validationFraction are both set. Set one."
            )
        return column

    def _grid_digests(self) -> dict[str, str] | None:
        if not self.getCheckpointDir():
            return None
        return {name: digest_of(value) for name, value in self._from_grid.items()}

    @contextmanager
    def _fitting(
        self,
        rows: DataFrame | tuple[object, ...],
        config: TrainingConfig,
        validation: str | float | None,
        identity: object,
        prefix: str,
    ) -> Iterator[str | None]:
        """Surrounds a fit, and gives its checkpoint directory."""
        listeners = self.getListeners() or ()
        is_watched = any(isinstance(listener, EarlyStoppingListener) for listener in listeners)
        root = self.getCheckpointDir()
        with (
            _one_fit_at_a_time if is_watched else nullcontext(),
            checkpoints.fit_directory(root, rows, config, validation, identity, prefix) as folder,
        ):
            yield folder

    def _trainer_of(
        self,
        model: nn.Module,
        config: TrainingConfig,
        stopping: EarlyStoppingConfig,
        checkpoint_dir: str | None,
        cluster: Cluster | None = None,
    ) -> EarlyStoppingTrainer:
        return EarlyStoppingTrainer(
            model,
            config,
            stopping,
            strategy=self.getStrategy(),
            cluster=cluster or settings.cluster(self),
            listeners=self.getListeners() or (),
            checkpoint_dir=checkpoint_dir,
            progress=self.getProgress(),
        )

    def _filled(
        self, model: Stage, result: EarlyStoppingResult, contents: Contents, remedy: str
    ) -> Stage:
        """An empty model, given this stage's Params, `contents`, and the story of the fit."""
        if result.best_score is None:
            error = TrainingError(f"no score was ever finite, so there is no model. {remedy}")
            error.result = result
            raise error
        facts = {"best_epoch": result.best_epoch, "best_score": result.best_score}
        model._held = replace(contents, history=result.history, facts=facts | contents.facts)
        model._result = result
        # As in Spark's own stages, so that a grid's Params apply to the model too.
        model._resetUid(self.uid)
        return self._copyValues(model)

    def _contents(self) -> Contents:
        names = filter(self.hasParam, PICKLED_PARAMS)
        objects = {name: self._value(name) for name in names if self.isSet(name)}
        if listeners := objects.get("listeners"):
            objects["listeners"] = [one for one in listeners if isinstance(one, TrainingListener)]
            if len(objects["listeners"]) < len(listeners):
                log.warning("listeners that run on the driver are not saved. Set them after load.")
        is_module = isinstance(objects.get("module"), nn.Module)
        return Contents(objects.pop("module") if is_module else None, objects=objects)

    def _adopt(self, contents: Contents) -> None:
        module = {} if contents.module is None else {"module": contents.module}
        self.setParams(**module | contents.objects)


class FittedStage(Model, CheckedParams, Persistent):
    """A trained module with the story of its fit. A subclass makes columns of its output."""

    def __init__(self) -> None:
        super().__init__()
        self._held = Contents()
        self._result: EarlyStoppingResult | None = None

    @property
    def history(self) -> list[Progress]:
        """Every round of the fit. Empty for a wrapped module."""
        return self._held.history

    @property
    def bestEpoch(self) -> int | None:
        """The epoch, from 0, that gave these weights. None for a wrapped module."""
        return self._held.facts.get("best_epoch")

    @property
    def bestScore(self) -> float | None:
        """The score of these weights. None for a wrapped module."""
        return self._held.facts.get("best_score")

    @property
    def result(self) -> EarlyStoppingResult | None:
        """The trainer's whole result, with `plot()`. It is not saved, so None after `load`."""
        return self._result

    def _new_columns(self, dataset: DataFrame, row: Column) -> dict[str, Column]:
        """By name, from the struct of the outputs."""
        added = {}
        taken = [name.lower() for name in dataset.columns]
        for param, column in self._columns(row).items():
            name = self._value(param)
            if name and name.lower() in taken:
                raise ConfigError(
                    f"{param}={name!r} is already a column. Drop that column, or set {param} to "
                    "another name."
                )
            if name:
                added[name] = column
                taken.append(name.lower())
        return added

    def _columns(self, row: Column) -> dict[str, Column]:
        """The new columns, by the Param that names each."""
        raise NotImplementedError
