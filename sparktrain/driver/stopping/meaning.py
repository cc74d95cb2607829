"""Whether two fits' scores mean the same, so that they can be ranked together."""

import hashlib
import inspect
from collections.abc import Iterator, Mapping
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from sparktrain.core.config import Input, TrainingConfig
from sparktrain.core.samplers import GroupSampler
from sparktrain.driver.stopping.config import (
    EarlyStoppingConfig,
    maximizes,
    score_name,
    worker_metrics,
)
from sparktrain.model.copying.skeleton import plain_attributes
from sparktrain.model.loss.objective import losses_by_head
from sparktrain.model.metrics.names import split
from sparktrain.model.weights import MODULE_MACHINERY


def direction_of(config: TrainingConfig, stopping: EarlyStoppingConfig) -> str:
    return "maximize" if maximizes(stopping, config.minimize) else "minimize"


def meaning_of_score(
    model: nn.Module, config: TrainingConfig, stopping: EarlyStoppingConfig, is_pruned: bool = False
) -> dict[str, str]:
    """A digest of each setting that decides what a score measures. A study stores them."""
    settings: dict[str, Any] = {"score": (direction_of(config, stopping), score_name(stopping))}
    # All lambdas have one name, as have the metrics of one class.
    scorer = worker_metrics(stopping).get(score_name(stopping), stopping.score)
    is_metric = isinstance(scorer, nn.Module)
    settings["way of scoring"] = (
        plain_attributes(scorer) if is_metric else getattr(scorer, "__code__", None)
    )
    if is_pruned:
        interval = stopping.every_steps or (stopping.every_epochs or 1, stopping.every_rounds)
        settings["interval between scores"] = interval
    if worker_metrics(stopping):
        settings |= {name: getattr(config, name) for name in ("labels", "label_masks", "weight")}
        settings["validation_step"] = config.validation_step
        sampler = config.sampler
        settings["GroupSampler"] = sampler.column if isinstance(sampler, GroupSampler) else None
    head, metric = split(score_name(stopping))
    if isinstance(stopping.score, str) and metric == "loss":
        losses = losses_by_head(config).items()
        settings["loss"] = [loss for name, loss in losses if head in (None, str(name))]
        settings["loss_weights"] = None if head else config.loss_weights
    return {name: _Digest(model).of(value) for name, value in settings.items()}


class _Digest:
    """By value, because each trainer makes its loss anew, and a closure's name hides its numbers.

    Fits differ in their models and settings, so of those that a loss refers to, only the
    attributes that its code names count.
    """

    def __init__(self, model: nn.Module) -> None:
        self._in_model = {id(module) for module in model.modules()}
        self._names: set[str] = set()
        # It holds the values too, so that no other object gets the same id.
        self._seen: dict[int, tuple[object, str]] = {}

    def of(self, value: object) -> str:
        if id(value) not in self._seen:
            self._seen[id(value)] = (value, "itself")
            text = repr(list(self._parts(value)))
            self._seen[id(value)] = (value, hashlib.sha256(text.encode()).hexdigest()[:16])
        return self._seen[id(value)][1]

    def _parts(self, value: object) -> Iterator[object]:
        if isinstance(value, nn.Parameter):
            return
        if isinstance(value, Tensor):
            yield self.of(value.to_dense().double().numpy(force=True))
        elif isinstance(value, np.ndarray | np.generic):
            yield (
                value.tolist()
                if value.dtype.hasobject
                else hashlib.sha256(value.tobytes()).digest()
            )
        elif isinstance(value, str | bytes | int | float | None):
            yield value
        elif isinstance(value, type | ModuleType) or inspect.isbuiltin(value):
            yield value.__name__
        elif isinstance(value, Mapping):
            yield from sorted(map(self.of, value.items()))
        elif isinstance(value, set | frozenset):
            yield from sorted(map(self.of, value))
        elif isinstance(value, list | tuple):
            yield from map(self.of, value)
        else:
            yield self.of(self._contents(value))

    def _contents(self, value: object) -> object:
        if isinstance(value, partial):
            return value.func, value.args, value.keywords
        if isinstance(value, MethodType):
            return value.__func__, value.__self__
        if isinstance(value, CodeType):
            self._names.update(value.co_names)
            return value.co_code, value.co_consts, value.co_names
        if isinstance(value, FunctionType):
            # The globals of an imported function are its library's own business.
            if value.__module__ != "__main__" and "<" not in value.__qualname__:
                self._names.update(value.__code__.co_names)
                return value.__qualname__
            used = inspect.getclosurevars(value)
            defaults = (value.__defaults__, value.__kwdefaults__)
            return value.__code__, defaults, used.nonlocals, used.globals
        if not hasattr(value, "__dict__"):
            has_repr = type(value).__repr__ is not object.__repr__
            return repr(value) if has_repr else type(value)
        own = {name: item for name, item in vars(value).items() if name not in MODULE_MACHINERY}
        if id(value) in self._in_model or not (callable(value) or isinstance(value, Input)):
            properties = {n for n, item in vars(type(value)).items() if isinstance(item, property)}
            return {name: getattr(value, name) for name in self._names & {*own, *properties}}
        if isinstance(value, nn.Module):
            own |= dict(value.named_buffers(recurse=False)) | dict(value.named_children())
        return type(value), own
