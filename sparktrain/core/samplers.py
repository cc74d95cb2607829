"""Which rows share a batch: `TrainingConfig(sampler=...)`."""

from dataclasses import dataclass

from sparktrain.core import checks


@dataclass(frozen=True)
class Sampler:
    """Chooses a batch's rows by one column."""

    column: str

    def __post_init__(self) -> None:
        is_name = isinstance(self.column, str) and self.column
        checks.require(is_name, "column", self.column, "a column's name")


@dataclass(frozen=True)
class GroupSampler(Sampler):
    """Keeps the rows with one value of `column`, such as a query's, in one batch on one worker.

    `batch_size` is the most rows of a batch, but a larger group goes whole, up to a million rows. A
    validation fraction holds out whole groups. `Batch.groups` numbers a batch's groups, and a loss
    with a parameter called `groups` gets that tensor. `predict` does not keep groups together.
    """


@dataclass(frozen=True)
class LengthSampler(Sampler):
    """Batches rows of like length, so that under a tenth of an epoch is padding.

    For that, some batches are smaller. They are new in each epoch. `evaluate` and `predict` batch
    by length too, and predictions stay with their rows.

    Args:
        column: An integer column of lengths, or an array column.
        max_tokens: The limit on a batch's rows times its longest, in place of `batch_size`. A
            longer row is an error.
    """

    max_tokens: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.whole("max_tokens", self.max_tokens, optional=True)


@dataclass(frozen=True)
class BalancedSampler(Sampler):
    """Draws each value of `column` equally often in training, of at most 100,000 values.

    An epoch keeps its steps, so rare rows repeat in it. Validation is not resampled.
    """
