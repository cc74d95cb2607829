"""A run's directory of checkpoints."""

from os import PathLike

from torch.optim import Optimizer

from sparktrain.data.summary import ShardSummary
from sparktrain.stopping.config import EarlyStoppingConfig
from sparktrain.stopping.state import FitState
from sparktrain.updates.strategy import UpdatesStrategy
from sparktrain.worker.task import Task


class Checkpoints:
    def __init__(
        self,
        directory: str | PathLike[str],
        task: Task,
        optimizer: Optimizer,
        stopping: EarlyStoppingConfig,
        strategy: UpdatesStrategy | None,
    ) -> None:
        raise NotImplementedError

    def resume(self, beginning: FitState) -> FitState | None:
        """The newest whole state, if it is not older than `beginning`. Refuses another run's."""
        raise NotImplementedError

    def check_table(self, stored: FitState, loaded: ShardSummary) -> None:
        """Refuse rows that are not the stored run's."""
        raise NotImplementedError

    def save(self, state: FitState) -> None:
        raise NotImplementedError
