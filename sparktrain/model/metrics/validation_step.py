"""Scores that the user wrote: `TrainingConfig(validation_step=...)`."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from sparktrain.core import watchdog
from sparktrain.core.errors import ConfigError
from sparktrain.data.batch import Batch
from sparktrain.model.forward import describe
from sparktrain.model.loss.head import with_row_weights
from sparktrain.model.loss.mean import Mean, reduced
from sparktrain.model.loss.objective import Objective
from sparktrain.model.modes import set_training

# Past this many calls of one module for one batch, a loop that generates is taken to be endless.
MOST_CALLS = 2**15


def step_scores(objective: Objective, batch: Batch) -> dict[str, Mean]:
    """What the step returns for this batch, each as a total and a count."""

    def step(*_: object, **__: object) -> Any:
        assert objective.validation_step is not None
        return objective.validation_step(objective.model, batch)

    forward = objective.forward
    with _calls_as_progress():
        returned = forward.without_training(lambda: forward(batch, {}, step))
    set_training(objective.model, False)  # The step may have turned dropout on, to sample.
    if not isinstance(returned, Mapping) or not all(isinstance(key, str) for key in returned):
        raise ConfigError(
            f"validation_step returned {describe(returned)}. Return a dict whose keys are the "
            "scores' names, such as {'bleu': values}."
        )
    weights = _row_weights(batch.on_cpu)
    return {name: _mean(name, value, weights) for name, value in returned.items()}


@contextmanager
def _calls_as_progress() -> Iterator[None]:
    """Generating for one batch may take longer than the watchdog waits, but a token does not."""
    calls: Counter[int] = Counter()

    def tick(module: nn.Module, _: object) -> None:
        if not torch.compiler.is_compiling() and calls[id(module)] < MOST_CALLS:
            calls[id(module)] += 1
            watchdog.tick()

    with register_module_forward_pre_hook(tick):
        yield


def _row_weights(batch: Batch) -> Tensor:
    """A mask counts here only if it leaves out whole rows."""
    mask = batch.mask_columns.get(None)
    weights = with_row_weights(mask if mask is not None and mask.ndim == 1 else None, batch)
    return (torch.ones(batch.rows) if weights is None else weights).double()


def _mean(name: str, value: Any, weights: Tensor) -> Mean:
    if isinstance(value, Mean):
        parts = [_numbers(name, part) for part in (value.total, value.count)]
        is_by_row = all(part.shape[:1] == weights.shape for part in parts)
        mean, count = reduced(Mean(*parts), weights if is_by_row else None)
        return Mean(mean * count, count)
    values = _numbers(name, value)
    if values.ndim and not len(values) == values.numel() == len(weights):
        raise ConfigError(
            f"validation_step returned {name!r} with the shape {list(values.shape)}, for a batch "
            f"of {len(weights)} rows. Return one number a row, a scalar, or st.Mean(total, count)."
        )
    return Mean(torch.where(weights > 0, values.reshape(-1), 0) @ weights, weights.sum())


def _numbers(name: str, value: Any) -> Tensor:
    try:
        return torch.as_tensor(value, dtype=torch.float64, device="cpu").detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise ConfigError(
            f"validation_step returned {describe(value)} as {name!r}. Return one number a row, a "
            "scalar, or st.Mean(total, count)."
        ) from error
