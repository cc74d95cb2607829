"""The loss of a batch: its heads, masks and row weights."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from sparktrain.core.config import Key, Loss, TrainingConfig
from sparktrain.core.errors import ConfigError, DataError
from sparktrain.core.nested import map_leaves, to_device
from sparktrain.core.records import Position
from sparktrain.data.batch import Batch, narrowed
from sparktrain.data.schema import ReadPlan, float_type
from sparktrain.model.forward import Forward, describe, named_outputs, signature_of
from sparktrain.model.loss import loss_parameters
from sparktrain.model.loss.counting import IGNORE_INDEX
from sparktrain.model.loss.head import Head, is_torch_loss, with_row_weights
from sparktrain.model.loss.mean import Mean, reduced, reduced_by_row
from sparktrain.model.loss.probing import LABEL_ERRORS
from sparktrain.model.loss.scalars import ScalarMeans, scalars_in
from sparktrain.model.modes import set_training
from sparktrain.model.undo import restorer, undone


def losses_by_head(config: TrainingConfig) -> dict[Key, Loss | None]:
    if isinstance(config.loss, Mapping):
        # In the labels' order, which is how they meet a plain tuple of outputs.
        labels = config.labels if isinstance(config.labels, Mapping) else {}
        return {
            name: config.loss[name] for name in (labels if config.collate is None else config.loss)
        }
    if isinstance(config.labels, Mapping) and config.collate is None and is_torch_loss(config.loss):
        return dict.fromkeys(config.labels, config.loss)
    return {None: config.loss}


class Objective:
    """A model with its losses: the output of a batch, its loss, and the weight behind that.

    Attributes:
        scalars: What is added here, in a step or while scoring, reaches `Progress.metrics`.
    """

    def __init__(
        self, model: nn.Module, config: TrainingConfig, plan: ReadPlan, device: torch.device
    ) -> None:
        self.model = model
        self.device = device
        self.plan = plan
        self._config = config
        self.validation_step = config.validation_step
        # A step of the user's own needs no loss.
        self.has_loss = config.train_step is None or config.loss is not None
        self.forward = Forward(model, plan, device, config.precision)
        losses = losses_by_head(config)
        losses = losses if device.type == "cpu" else to_device(losses, device)
        self._loss_buffers = loss_parameters.bind(model, config.loss)
        self._untrained = loss_parameters.untrained_parameters(model, config.loss)
        self._checks_untrained = bool(self._untrained)
        self.heads = [
            Head(name, index, loss, plan, model)
            for index, (name, loss) in enumerate(losses.items())
        ]
        self.factors = [(config.loss_weights or {}).get(head.name, 1.0) for head in self.heads]
        self.scalars = ScalarMeans()
        self._arguments = signature_of(model).parameters
        # The types that the model's own loss needs its labels in, once a call has shown them.
        self._label_types: dict[str, torch.dtype] | None = None
        if any(field.role == "label" and field.source.dtype for field in plan.fields):
            self._label_types = {}
        self._is_untried = True
        self._loss_positions: dict[int, Key] = {}  # In the model's tuple, by its length.
        check_masks_apply(config, plan)
        if config.loss is None and isinstance(model, torch.jit.ScriptModule):
            _check_scripted_padding(plan)

    def move_to(self, position: Position, rank: int, workers: int) -> None:
        """Before a round or a score. Only a LightningModule can ask for these."""
        self._checks_untrained = bool(self._untrained)
        # A compiled model is watched uncompiled, which each round cannot afford.
        for head in self.heads if self._config.loss is not None or not self._config.compile else ():
            head.watcher.watch_again()

    def stepping(self, batch: Batch) -> AbstractContextManager[None]:
        """Surrounds a `train_step`, which calls the model itself."""
        return nullcontext()

    def undone(self) -> AbstractContextManager[None]:
        """What this block does to the model, the losses and random generators is taken back."""
        return undone([self.model, *(m for head in self.heads for m in head.modules)], self.device)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Put the model in eval mode, and the losses too until the block ends."""
        set_training(self.model, False)
        modules = [module for head in self.heads for module in head.modules]
        modes = [(part, part.training) for module in modules for part in module.modules()]
        for module in modules:
            set_training(module, False)
        try:
            yield
        finally:
            for part, mode in modes:
                part.training = mode

    def output(self, batch: Batch, call: Callable[..., Any] | None = None) -> Any:
        """`call` stands in for the model, as its compiled form does."""
        call = self.model if call is None else call
        if self._config.loss is not None:
            return self.forward(batch, {}, call)
        if call is not self.model and self._is_untried:
            self._is_untried = False
            with undone([self.model], self.device):
                self._total(self.output(batch), batch)
        labels = batch.labels
        if labels is not None and not isinstance(labels, Mapping):
            labels = {self._label_argument(batch): labels}
        if self._label_types is None:
            return self._output_trying_types(batch, labels or {})
        return self._own_output(batch, self._converted(labels or {}, self._label_types), call)

    def _own_output(self, batch: Batch, labels: Mapping[str, Any], call: Callable[..., Any]) -> Any:
        watcher = self.heads[0].watcher
        given = next(iter(labels.values())) if len(labels) == 1 else labels or None
        if isinstance(self.model, torch.jit.ScriptModule):
            watcher.assume_cross_entropy(batch.labels)
        call = self.model if watcher.is_watching else call
        output = watcher.watch(lambda: self.forward(batch, labels, call), batch.rows, given)
        if isinstance(output, Mean):
            return {"loss": output}
        if not isinstance(output, tuple | list) or "loss" in named_outputs(output):
            return output
        if len(output) not in self._loss_positions:
            telling = self._with_two_rows(batch, labels) if batch.rows == 1 else None
            self._loss_positions[len(output)] = _loss_position(telling or output)
        return _with_named_loss(output, self._loss_positions[len(output)])

    def _with_two_rows(self, batch: Batch, labels: Mapping[str, Any]) -> Any:
        """For one row, an output that ends in `squeeze()` is a scalar, as the loss is."""

        def doubled(leaf: object) -> Any:
            return torch.cat([leaf, leaf]) if isinstance(leaf, Tensor) else leaf

        with suppress(*LABEL_ERRORS), undone([self.model], self.device):
            args, kwargs = map_leaves(doubled, (batch.args, {**batch.kwargs, **labels}))
            return self.forward(Batch(2, args, kwargs), {}, self.model)
        return None

    def _output_trying_types(self, batch: Batch, labels: Mapping[str, Any]) -> Any:
        """Spark keeps classes as doubles and flags as integers, and a loss may need the other."""
        floats = torch.promote_types(float_type(self.model), torch.float32)
        others = {
            key: torch.int64 if value.is_floating_point() else floats
            for key, value in labels.items()
            if isinstance(value, Tensor)
        }
        choices = [{key: dtype} for key, dtype in others.items()] + [others] * (len(others) > 1)
        restore = restorer([self.model] if choices else [], self.device)
        try:
            output = self._own_output(batch, labels, self.model)
        except LABEL_ERRORS:
            for types in choices:
                restore()
                with suppress(*LABEL_ERRORS):
                    output = self._own_output(batch, self._converted(labels, types), self.model)
                    self._label_types = types
                    return output
            restore()
            raise
        if not self.heads[0].watcher.may_have_skipped_labels:
            self._label_types = {}
        return output

    def _converted(self, labels: Mapping[str, Any], types: Mapping[str, torch.dtype]) -> Any:
        as_indices = self.heads[0].labels.as_indices
        return {**labels} | {
            key: as_indices(labels[key]) if dtype == torch.int64 else labels[key].to(dtype)
            for key, dtype in types.items()
        }

    def _label_argument(self, batch: Batch) -> str:
        free = [
            name
            for name, argument in list(self._arguments.items())[len(batch.args) :]
            if name not in batch.kwargs and argument.kind != argument.VAR_POSITIONAL
        ]
        if not free:
            raise ConfigError(
                "without loss= the model computes its own, but its forward has no argument left "
                "for the labels. Give TrainingConfig(loss=...), or add a `labels` argument."
            )
        takes_any = self._arguments[free[0]].kind == inspect.Parameter.VAR_KEYWORD
        return "labels" if "labels" in free or takes_any else free[0]

    def loss(self, output: Any, batch: Batch) -> tuple[Tensor, float]:
        """The loss, and the weight of the rows or elements behind it."""
        loss, weight = self._total(output, batch)
        self.add_scalars(output, weight)
        return loss, weight

    def add_scalars(self, output: Any, weight: float) -> None:
        if not isinstance(output, Tensor):
            # For one row, a head that ends in `squeeze()` looks like a scalar.
            heads = ["logits", *(head.name for head in self.heads)]
            self.scalars.add(scalars_in(output, heads), weight)

    def parts(self, output: Any, batch: Batch) -> list[tuple[Tensor, float]]:
        """Each head's loss and weight."""
        parts = [
            head.plain_mean(output, batch) or self.mean(head, output, batch, thorough=False)
            for head in self.heads
        ]
        if self._checks_untrained and self.model.training:
            self._checks_untrained = False
            loss_parameters.refuse_gradients([loss for loss, _ in parts], self._untrained)
        return parts

    def _total(self, output: Any, batch: Batch) -> tuple[Tensor, float]:
        parts = self.parts(output, batch)
        if len(parts) == 1 and self.factors[0] == 1:
            return parts[0]
        terms = [factor * mean for factor, (mean, _) in zip(self.factors, parts, strict=True)]
        return torch.stack(terms).sum(), max(weight for _, weight in parts)

    def mean(self, head: Head, output: Any, batch: Batch, thorough: bool) -> tuple[Tensor, float]:
        losses = self._losses(head, output, batch, by_element=False, thorough=thorough)
        if isinstance(losses, Mean):
            return reduced(losses, with_row_weights(head.mask_of_mean(batch), batch))
        is_one_value = head.is_one_value(losses, batch)
        weights = None if is_one_value else head.loss_weights(losses, output, batch)
        if weights is None:
            share = head.share(losses, output, batch) if is_one_value else float(batch.rows)
            mean = losses.mean() if losses.ndim else losses
            # torch answers NaN for a batch all of whose labels it ignores.
            return mean if share else torch.zeros_like(mean), share
        total = head.total(weights, output, batch)
        return _weighted(losses, weights / (total or 1.0), head).sum(), total

    def per_row(self, output: Any, batch: Batch) -> Tensor:
        """Each row's loss: the mean over its unmasked elements, without its row weight."""
        rows = torch.zeros(batch.rows, dtype=torch.float64, device=self.device)
        for head, factor in zip(self.heads, self.factors, strict=True):
            losses = self._losses(head, output, batch, by_element=True, thorough=True)
            if isinstance(losses, Mean):
                mask = head.mask_of_mean(batch)
                mask = torch.ones_like(rows) if mask is None else mask
                rows += factor * reduced_by_row(losses, mask)
                continue
            mask = head.loss_weights(losses, output, batch)
            mask = torch.ones_like(rows) if mask is None else mask.to(self.device)
            sums = _weighted(losses, mask, head).reshape(batch.rows, -1).sum(dim=1)
            rows += factor * sums / mask.reshape(batch.rows, -1).sum(dim=1).clamp(min=1)
        return rows

    def _losses(
        self, head: Head, output: Any, batch: Batch, by_element: bool, thorough: bool
    ) -> Tensor | Mean:
        """`by_element` asks for one value a row or element, as masks and weights do."""
        if self._config.loss is None:
            losses = _own_loss(output)
        else:
            # Either side may have replaced a buffer: the loss in a step, the model in an exchange.
            for slot in self._loss_buffers:
                setattr(slot.module, slot.attribute, getattr(self.model, slot.key))
            losses = head.loss(output, batch, by_element or head.needs_elements(batch), thorough)
            for slot in self._loss_buffers:
                setattr(self.model, slot.key, slot.tensor)
        if isinstance(losses, Mean):
            return losses
        if not isinstance(losses, Tensor):
            raise ConfigError(f"the loss is {describe(losses)}. Return a tensor, or an st.Mean.")
        losses = head.by_row(losses, batch)
        if losses.shape[:1] != (batch.rows,) and (by_element or head.needs_elements(batch)):
            raise ConfigError(
                f"the loss is {describe(losses)} for a batch of {batch.rows} rows, but masks, "
                "padded labels, row weights and loss_col need one value a row or element. "
                "Return it with reduction='none', and have any collate return each row once."
            )
        return losses


def check_masks_apply(config: TrainingConfig, plan: ReadPlan) -> None:
    heads = losses_by_head(config)
    # One function that takes all labels may skip their padding itself, which is checked later.
    leaves_padding = config.loss is None or (None in heads and not is_torch_loss(config.loss))
    for field in plan.fields:
        pads = field.role == "label" and field.source.pad is not None and not leaves_padding
        if (pads or field.role == "label_mask") and field.key not in (None, *heads):
            raise ConfigError(
                f"{field.title} masks the labels {field.key!r}, but no loss has that key, so the "
                "mask would do nothing. Give loss as a dict with the keys of labels."
            )


def _check_scripted_padding(plan: ReadPlan) -> None:
    for field in plan.fields:
        if field.role == "label" and field.source.pad not in (None, IGNORE_INDEX):
            raise ConfigError(
                f"{field.title} is padded with {field.source.pad}, but TorchScript hides which "
                "labels the model's own loss counts. Pad with -100, or pass the model unscripted."
            )


def _loss_position(output: Sequence[Any]) -> Key:
    """A tuple's loss is its only scalar, as in `(logits, loss)`, or else its first element.

    None if that is in doubt, as in `(logits, loss, penalty)`.
    """
    named = named_outputs(output)
    means = [key for key, value in named.items() if isinstance(value, Mean)]
    dims = {key: value.ndim for key, value in named.items() if isinstance(value, Tensor)}
    scalars = means or [key for key, ndim in dims.items() if not ndim]
    first = next(iter(named), None)
    if len(scalars) == 1:
        return scalars[0]
    return first if first in scalars or (not scalars and dims.get(first) == 1) else None


def _with_named_loss(output: Sequence[Any], position: Key) -> Any:
    if position is None:
        return output
    named = dict(named_outputs(output))
    loss = named.pop(position)
    main = next((t for t in named.values() if isinstance(t, Tensor) and t.ndim), None)
    return {"logits": main, **named, "loss": loss}


def _own_loss(output: Any) -> Any:
    is_alone = isinstance(output, Tensor) and output.ndim <= 1
    loss = output if is_alone else named_outputs(output).get("loss")
    if not isinstance(loss, Tensor | Mean):
        raise ConfigError(
            f"without loss= the model must return its own, but it returned {describe(output)}. "
            "Give TrainingConfig(loss=...), or return the loss alone, in a tuple, or as 'loss', "
            "also in eval mode. Name it 'loss' if it has a value for each element, or is one of "
            "several scalars."
        )
    return loss


def _weighted(losses: Tensor, weights: Tensor, head: Head) -> Tensor:
    """The losses, averaged down to the shape of the weights, times the weights."""
    weights = narrowed(weights, losses.ndim).to(losses.device, non_blocking=True)
    if losses.shape[: weights.ndim] != weights.shape:
        raise DataError(
            f"the mask of {head.labels.title} has the shape {list(weights.shape)}, but the loss "
            f"has {list(losses.shape)}. Give one mask value a row, or one for each loss value."
        )
    if losses.ndim > weights.ndim:
        losses = losses.flatten(weights.ndim).mean(dim=-1)
    return torch.where(weights > 0, losses, 0) * weights.to(losses.dtype)
