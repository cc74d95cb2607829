"""A tabular stage's search space, on a table that is surveyed once."""

from typing import TYPE_CHECKING, Any

from sparktrain.core.errors import ConfigError
from sparktrain.driver.result import EarlyStoppingResult
from sparktrain.ml.tabular.fitting import Training
from sparktrain.ml.tabular.preparing import PreparedTable
from sparktrain.ml.tabular.refitting import refit_if_asked
from sparktrain.ml.tabular.stage import TabularStage
from sparktrain.spark.trainer import EarlyStoppingTrainer
from sparktrain.tuning.stages import Chosen

if TYPE_CHECKING:
    from optuna.trial import BaseTrial


_SIZES = ("embeddingSize", "hiddenLayers")


class TableTrials:
    """Varies the Params that are not set, around the defaults that the table's size gives them."""

    def __init__(self, stage: TabularStage, table: PreparedTable) -> None:
        if not table.validation:
            raise ConfigError("a search needs validation rows. Set validationFraction above 0.")
        self._stage = stage
        self._table = table
        self.frame = table.frame
        self.validation: str | None = table.validation
        self._usual = usual = Training(stage, table).defaults
        self._varied = [
            name
            for name in ("learningRate", "weightDecay", "dropout", *_SIZES)
            if not stage.isSet(name) and not (name in _SIZES and stage.getInitialModel())
        ]
        if not self._varied:
            raise ConfigError(
                "the stage leaves nothing to search. Unset some of learningRate, weightDecay, "
                "dropout, embeddingSize and hiddenLayers."
            )
        self.first = {name: usual[name] for name in self._varied}
        if layers := self.first.pop("hiddenLayers", None):
            self.first |= {"width": max(layers), "depth": len(layers)}

    def trainer_for(self, trial: "BaseTrial") -> EarlyStoppingTrainer:
        return Training(self._stage_with(self._params(trial)), self._table).trainer()

    def chosen(self, trial: "BaseTrial", result: EarlyStoppingResult) -> Chosen:
        stage = self._stage_with(params := self._params(trial))
        model = Training(stage, self._table).model(result)
        return Chosen(refit_if_asked(stage, self._table, model), params)

    def _stage_with(self, params: dict[str, Any]) -> TabularStage:
        return self._stage.copy().setParams(**params)

    def _params(self, trial: "BaseTrial") -> dict[str, Any]:
        params = {name: self._suggested(trial, name) for name in self._varied}
        # It would follow a wide network's size, and then trials would not score at the same steps.
        return params | {"batchSize": self._usual["batchSize"]}

    def _suggested(self, trial: "BaseTrial", name: str) -> Any:
        usual = self._usual[name]
        if name == "learningRate":
            return trial.suggest_float(name, usual / 10, usual * 2.5, log=True)
        if name == "weightDecay":
            return trial.suggest_float(name, usual / 30, max(usual, min(usual * 30, 1)), log=True)
        if name == "dropout":
            return trial.suggest_float(name, 0, max(usual, 0.4))
        if name == "embeddingSize":
            return trial.suggest_categorical(name, _around(usual))
        width = trial.suggest_categorical("width", _around(max(usual)))
        return [width] * trial.suggest_int("depth", 1, len(usual) + 1)


def _around(size: int) -> list[int]:
    return [size // 2, size, 2 * size]


def check_searchable(stage: TabularStage) -> None:
    if stage.getCheckpointDir():
        raise ConfigError(
            "a search keeps no checkpoints of a stage. Leave checkpointDir unset, and to resume "
            "the search, give tune a study= in a storage."
        )
