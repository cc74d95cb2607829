"""Refusing a loss that asks for the other workers' batches, as for more in-batch negatives.

Workers take their steps apart, in no group of torch.distributed. Such a loss would fail, wait, or
quietly make do with one batch.
"""

from collections.abc import Callable
from contextlib import suppress
from types import FunctionType
from typing import NoReturn

from torch import Tensor, nn

from sparktrain.core import private_apis
from sparktrain.core.config import TrainingConfig, by_head
from sparktrain.core.errors import ConfigError
from sparktrain.core.nested import leaves
from sparktrain.model.copying.references import codes_of, reachable
from sparktrain.model.loss.custom_loss import modules_of
from sparktrain.model.loss.head import is_torch_loss

# Those of sentence-transformers, open_clip and lightly.
_OPTIONS = ("gather_across_devices", "gather_with_grad", "gather_distributed")


def check_options(model: nn.Module, config: TrainingConfig) -> None:
    """Of the modules of the loss and of `train_step`, and of the model, which may have its own."""
    functions = (*by_head(config.loss).values(), config.train_step)
    held = [module for function in functions for module in modules_of(function)]
    for module in (part for whole in (model, *held) for part in whole.modules()):
        settings = vars(module)
        asking = [f"{name}=True" for name in _OPTIONS if settings.get(name) is True]
        is_loss = type(module).__name__.endswith("Loss")
        if is_loss and isinstance(size := settings.get("world_size"), int) and size > 1:
            asking.append(f"world_size={size}")
        if asking:
            _refuse(f"{type(module).__name__} has {asking[0]}", "Leave that option at its default")


def may_gather(model: nn.Module, config: TrainingConfig) -> bool:
    """A `train_step` may count its calls, so it is tried only if its code names a gathering."""
    if config.train_step is None:
        return not all(map(is_torch_loss, by_head(config.loss).values()))
    functions = (f for f in reachable([config.train_step, model]) if type(f) is FunctionType)
    return any("all_gather" in n for f in functions for code in codes_of(f) for n in code.co_names)


def check_calls(compute_loss: Callable[[], object], rows: int) -> None:
    """Compute the loss of so many rows as one of two ranks, because most code first asks."""
    group = _TwoRanks(rows)
    # What else goes wrong here is the pretence's fault, or shows again in a real call.
    with private_apis.as_default_group(group), suppress(Exception):
        compute_loss()
    if group.has_gathered_rows:
        _refuse("the loss gathers its batch with torch.distributed", "Remove that call")


def _refuse(cause: str, remedy: str) -> NoReturn:
    raise ConfigError(
        f"{cause}, but workers take their steps apart, so in-batch negatives are those of one "
        f"worker's batch. {remedy}, and for more negatives raise batch_size."
    )


class _TwoRanks:
    """Stands in for a process group whose other rank has the same tensors, and for its work."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self.has_gathered_rows = False

    def rank(self) -> int:
        return 0

    def size(self) -> int:
        return 2

    def __getattr__(self, name: str) -> Callable[..., "_TwoRanks"]:
        def collective(*arguments: object, **_: object) -> "_TwoRanks":
            if "gather" in name:
                *received, sent = (t.detach() for t in leaves(arguments) if isinstance(t, Tensor))
                # Sizes, a metric's counts and BatchNorm's statistics are gathered too.
                is_rows = sent.ndim > 1 or sent.numel() == self._rows
                self.has_gathered_rows |= is_rows and sent.is_floating_point()
                for tensor in received:
                    tensor.view(-1, sent.numel()).copy_(sent.flatten())
            return self

        return collective
