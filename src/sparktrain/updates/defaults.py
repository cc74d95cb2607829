"""The strategy for `strategy=None`."""

from sparktrain.updates.strategy import UpdatesStrategy


def longest_round(engine: str) -> int:
    return 512 if engine == "jobs" else 32


def default_strategy(engine: str, workers: int, steps_per_epoch: int) -> UpdatesStrategy:
    return UpdatesStrategy(local_steps=longest_round(engine))
