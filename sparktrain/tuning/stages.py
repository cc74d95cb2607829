"""What a search needs from a stage that it takes in place of a function."""

from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from pyspark.sql import DataFrame

from sparktrain.driver.result import EarlyStoppingResult
from sparktrain.spark.trainer import EarlyStoppingTrainer

if TYPE_CHECKING:
    import optuna


class Chosen(NamedTuple):
    """A stage's fitted model, and the Params that give it."""

    model: Any
    params: dict[str, Any]


class Trials(Protocol):
    """A stage's settings on rows that are prepared once.

    Attributes:
        first: The parameters of the first trial.
    """

    frame: DataFrame
    validation: str | None
    first: dict[str, Any]

    def trainer_for(self, trial: "optuna.trial.BaseTrial") -> EarlyStoppingTrainer: ...

    def chosen(self, trial: "optuna.trial.BaseTrial", result: EarlyStoppingResult) -> Chosen:
        """Of the best trial. The search has freed its task slots."""


class TunableStage:
    """A stage with a search space of its own."""

    def _trials(self, df: DataFrame) -> Trials:
        raise NotImplementedError


def trials_of(stage: TunableStage, df: DataFrame) -> Trials:
    return stage._trials(df)
