"""Scoring batches, for validation and for `evaluate` alike."""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparktrain.core.errors import ConfigError, DataError
from sparktrain.data.batch import Batch, narrowed, widened
from sparktrain.model.loss.head import Head, next_tokens, with_row_weights
from sparktrain.model.loss.labels import same_shape
from sparktrain.model.loss.objective import Objective
from sparktrain.model.loss.outputs import as_logits, with_output_kinds
from sparktrain.model.loss.scalars import ScalarMeans
from sparktrain.model.metrics import accumulators, names
from sparktrain.model.metrics.custom import TorchMetric
from sparktrain.model.metrics.validation_step import step_scores

Scored = tuple[Any, Batch]
# For each head, its output, labels and mask; then the row weights and the groups.
_Parts = list[Tensor | None]

# Small batches cost as much to score as large ones, so they are joined into chunks of this size.
_OUTPUTS_PER_CHUNK = 2**16
# Metrics take a large batch's outputs in slices of this size, so that their copies stay small.
_OUTPUTS_PER_SLICE = 2**22


class Scores:
    """The states of some metrics over some rows. Merges with those of other rows.

    A name means what `validation_step` returns under it, or else our metric, or else a scalar
    that the model returns.

    Attributes:
        warnings: What its workers were warned of.
    """

    def __init__(self, metrics: Mapping[str, object]) -> None:
        self.rows = 0
        self._of_step = ScalarMeans()
        self._of_model = ScalarMeans()
        self.warnings: list[str] = []
        self._names = {key: m if isinstance(m, str) else key for key, m in metrics.items()}
        self._by_name = {key: m for key, m in metrics.items() if isinstance(m, str)}
        self._accumulators: dict[str, Any] = {
            key: _accumulator(metric)
            for key, metric in metrics.items()
            if not names.is_scalar(metric)
        }
        self._updated: set[str] = set()
        self._factors: list[float] = []

    def observe(self, objective: Objective, batches: Iterable[Batch]) -> "Scores":
        self._factors = objective.factors
        with objective.evaluating(), torch.no_grad():
            stepped = self._stepped(objective, batches)
            # The first batch shows which names the step returns.
            if (first := next(stepped, None)) is not None:
                if keys := [key for key in self._names if not self._is_of_step(key)]:
                    self._observe_outputs(objective, keys, chain([first], stepped))
                for _ in stepped:
                    pass
        for accumulator in self._accumulators.values():
            if isinstance(accumulator, TorchMetric):
                accumulator.to_cpu()
        self._of_step = self._of_step.take()
        self._of_model.merge(objective.scalars.take())
        return self

    def _stepped(self, objective: Objective, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Each batch on the device, after any `validation_step` has scored it."""
        for given in batches:
            batch = given.to(objective.device)
            self.rows += batch.rows
            if objective.validation_step is not None:
                self._of_step.add(step_scores(objective, batch), batch.rows)
            yield batch

    def _is_of_step(self, key: str) -> bool:
        return self._by_name.get(key) in self._of_step.names

    def _observe_outputs(
        self, objective: Objective, keys: list[str], batches: Iterable[Batch]
    ) -> None:
        scalars = [self._names[key] for key in keys if key not in self._accumulators]
        keys = [key for key in keys if key in self._accumulators]
        for key in keys:
            names.check_head("score", self._names[key], [head.name for head in objective.heads])
        losses = [key for key in keys if type(self._accumulators[key]) is accumulators.Sums]
        # Another loss may compare a batch's rows with each other, so it sees each batch as it is.
        by_batch = [] if all(head.is_plain_mean for head in objective.heads) else losses
        by_chunk = [key for key in keys if key not in by_batch]
        scored = self._outputs(objective, batches, by_batch, set(keys) - set(losses), scalars)
        for output, batch in _in_chunks(objective.heads, scored) if by_chunk else scored:
            for key in by_chunk:
                if key in losses:
                    self._add_loss(key, self._loss(key, objective, output, batch))
                else:
                    self._add_outputs(key, self._heads(key, objective)[0], output, batch)

    def _outputs(
        self,
        objective: Objective,
        batches: Iterable[Batch],
        losses: list[str],
        others: set[str],
        scalars: list[str],
    ) -> Iterator[Scored]:
        """Each batch with its output, after adding it to these `losses` and `scalars`."""
        unread = [head for key in others for head in self._heads(key, objective)]

        def run(batch: Batch) -> tuple[Any, list[np.ndarray]]:
            output = _read(objective, unread, batch) if unread else objective.output(batch)
            sums = [self._loss(key, objective, output, batch) for key in losses]
            if scalars and objective.has_loss:
                # The loss adds them with its own weight, as in training.
                objective.loss(output, batch)
            elif scalars:
                objective.add_scalars(output, batch.rows)
            return output, sums

        for batch in batches:
            unread = [head for head in unread if not head.is_understood]
            output, sums = objective.forward.without_training(partial(run, batch))
            if unknown := [name for name in scalars if name not in objective.scalars.names]:
                names.refuse_unknown(unknown[0], [*self._of_step.names, *objective.scalars.names])
            for key, pairs in zip(losses, sums, strict=True):
                self._add_loss(key, pairs)
            # Shapes let short batches be left out. A sampler may make all but one of them short.
            for key in others if objective.plan.batching is None else ():
                if isinstance(ranks := self._accumulators[key], accumulators.Ranks):
                    ranks.shapes.add(tuple(self._heads(key, objective)[0].select(output).shape))
            yield output, batch

    def _heads(self, key: str, objective: Objective) -> list[Head]:
        wanted = names.split(self._names[key])[0]
        return [head for head in objective.heads if wanted in (None, str(head.name))]

    def merge(self, other: "Scores") -> "Scores":
        self.rows += other.rows
        self._of_step.merge(other._of_step)
        self._of_model.merge(other._of_model)
        self.warnings += [text for text in other.warnings if text not in self.warnings]
        self._factors = self._factors or other._factors
        self._updated |= other._updated
        for key, accumulator in self._accumulators.items():
            accumulator.merge(other._accumulators[key])
        return self

    def compute(self) -> dict[str, Any]:
        """The metrics that were asked for. NaN for one all of whose rows were masked."""
        scalars = self.scalars()
        return {
            key: scalars.get(name, math.nan) if self.is_scalar(key) else self._value(key)
            for key, name in self._names.items()
        }

    def scalars(self) -> dict[str, float]:
        """All that the step and the model returned, whether asked for or not."""
        of_step = dict.fromkeys(self._of_step.names, math.nan) | self._of_step.compute()
        return self._of_model.compute() | of_step

    def is_scalar(self, key: str) -> bool:
        return key not in self._accumulators or self._is_of_step(key)

    def _value(self, key: str) -> Any:
        if key not in self._updated:
            return math.nan
        head, name = names.split(self._names[key])
        accumulator = self._accumulators[key]
        if type(accumulator) is not accumulators.Sums:
            return accumulator.compute(name)
        weights = accumulator.sums["weights"]
        means = accumulator.sums["losses"] / np.where(weights > 0, weights, 1)
        return float(means[0] if head else means @ self._factors)

    def _loss(self, key: str, objective: Objective, output: Any, batch: Batch) -> np.ndarray:
        """Each head's sum of losses, and its weight."""
        heads = self._heads(key, objective)
        parts = [objective.mean(head, output, batch, thorough=True) for head in heads]
        return np.array([(mean.item() * weight, weight) for mean, weight in parts])

    def _add_loss(self, key: str, sums: np.ndarray) -> None:
        if sums[:, 1].any():
            self._accumulators[key].add(losses=sums[:, 0], weights=sums[:, 1])
            self._updated.add(key)

    def _add_outputs(self, key: str, head: Head, output: Any, batch: Batch) -> None:
        accumulator = self._accumulators[key]
        if isinstance(accumulator, accumulators.Observer):
            self._updated.add(key)
            return accumulator.observe(head.select(output), batch)
        is_custom = isinstance(accumulator, TorchMetric)
        is_by_row = batch.groups is not None and head.select(output).numel() == batch.rows
        if accumulator.takes_groups if is_custom else is_by_row and _is_rank(accumulator):
            self._add_groups(key, head, output, batch)
            return
        regresses = isinstance(accumulator, accumulators.Errors)
        classifies = accumulator.classifies or None if is_custom else not regresses
        for outputs, labels, weights in _elements(head, output, batch, classifies):
            self._updated.add(key)
            if is_custom:
                values = head.as_values(outputs) if accumulator.regresses else outputs
                accumulator.update(values, labels)
                continue
            outputs = head.as_values(outputs.double()) if regresses else outputs
            rows = accumulator.on_device(outputs, labels)
            accumulator.update(*(t.numpy(force=True) for t in (rows, labels, weights)))

    def _add_groups(self, key: str, head: Head, returned: Any, batch: Batch) -> None:
        batch = batch.on_cpu
        assert batch.groups is not None
        output, labels, mask = _aligned(head, returned, batch)
        weights = with_row_weights(mask, batch)
        weights = torch.ones(batch.rows) if weights is None else weights
        columns = (output, labels, weights)
        if any(column.numel() != batch.rows for column in columns):
            raise ConfigError(
                f"{key} ranks the rows of each group, so it needs one output and one label a row, "
                f"but their shapes are {list(output.shape)} and {list(labels.shape)}."
            )
        kept = weights.reshape(-1).cpu() > 0
        output, labels, weights = (column.reshape(-1).cpu().double()[kept] for column in columns)
        if not len(labels):
            return
        self._updated.add(key)
        groups = batch.groups.cpu()[kept]
        if isinstance(accumulator := self._accumulators[key], TorchMetric):
            accumulator.update_groups(output, labels, groups)
        elif labels.min() >= 0:
            accumulator.by_group.update(output, labels, weights, groups)
        else:
            raise DataError(
                f"{head.labels.title} holds {labels.min():g}, but {key} needs grades of 0 or more. "
                "Give 0 to a row that is not relevant, or leave it out with label_masks=."
            )


def _accumulator(metric: object) -> object:
    if isinstance(metric, accumulators.Observer):
        return copy.deepcopy(metric)
    return names.accumulator_for(metric) if isinstance(metric, str) else TorchMetric(metric)


def _is_rank(accumulator: object) -> bool:
    return type(accumulator) is accumulators.Ranks


def flattened(values: Mapping[Any, Any], prefix: str = "") -> dict[str, float]:
    """Metrics' values as single numbers. Those of a list or a dict are named "metric/key"."""
    numbers: dict[str, float] = {}
    for key, value in values.items():
        if isinstance(value, list | Mapping):
            items = value if isinstance(value, Mapping) else dict(enumerate(value))
            numbers |= flattened(items, f"{prefix}{key}/")
        else:
            numbers[f"{prefix}{key}"] = float(value)
    return numbers


def _read(objective: Objective, heads: list[Head], batch: Batch) -> Any:
    """The model's output, after learning from it what these heads' outputs and labels mean."""
    for head in heads:
        head.watcher.watch_again()
    output, kind_of = with_output_kinds(objective.model, lambda: objective.output(batch))
    for head in heads:
        head.watch_loss(output, batch)
    for head in heads:
        head.output_kind = kind_of(head.select(output))
    return output


def _elements(
    head: Head, returned: Any, batch: Batch, classifies: bool | None
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """What counts, in slices on the output's device: `[M, K]` outputs, labels, and `[M]` weights.

    Labels are `[M]` classes, `[M, K]` flags or `[M, K]` values. A single logit becomes two.
    """
    batch = batch.on_cpu
    output, labels, mask = _aligned(head, returned, batch)
    weights = with_row_weights(mask, batch)
    if classifies and head.takes_classes and labels.shape == output.shape:
        labels = labels.argmax(dim=1)
    has_one_class = head.takes_classes and head.labels.is_alone(output)
    if (same_shape(output, labels) and not has_one_class) or classifies is False:
        if not same_shape(output, labels):
            raise head.labels.mismatch(output, labels, "one label for each output")
        units = labels.shape[: 1 if weights is None else weights.ndim]
        output = output.reshape(*units, -1)
        labels = labels.reshape(units.numel(), -1).to(output.device)
        counted = torch.ones(len(labels), dtype=torch.bool, device=labels.device)
    else:
        output, labels = head.labels.as_classes(output, labels, mask, True)
        units = labels.shape
        output = output.movedim(1, -1)
        labels = labels.reshape(-1)
        counted = labels != head.labels.ignored
    spread = 1.0 if weights is None else _spread(weights, units, head).to(counted.device)
    weights = counted.double() * spread
    kept = weights.reshape(units) > 0
    # By position, because flattening a sliced or transposed output would copy all of it.
    positions = kept.nonzero()
    labels = labels[kept.reshape(-1)]
    weights = weights[kept.reshape(-1)]
    step = max(1, _OUTPUTS_PER_SLICE // max(1, output.shape[-1]))
    for start in range(0, len(labels), step):
        part = slice(start, start + step)
        outputs = output[positions[part].unbind(dim=1)]
        outputs = outputs.float() if outputs.element_size() < 4 else outputs
        yield *_converted(head, outputs, labels[part], classifies), weights[part]


def _converted(
    head: Head, output: Tensor, labels: Tensor, classifies: bool | None
) -> tuple[Tensor, Tensor]:
    if labels.ndim == 1:
        return as_logits(output, head.kind, exclusive=True) if classifies else output, labels
    if not classifies:
        return output, labels.double() if classifies is False else labels.to(output)
    return _as_flags(head, output, labels)


def _aligned(head: Head, returned: Any, batch: Batch) -> tuple[Tensor, Tensor, Tensor | None]:
    """The output, and the labels and mask that the loss sets against it."""
    output = head.select(returned).detach()
    labels = head.labels_of(batch)
    if labels is None:
        labels = batch.kwargs.get("labels")  # A Hugging Face collator puts them among the inputs.
    if isinstance(labels, Mapping) and len(labels) == 1:
        (labels,) = labels.values()
    if not isinstance(labels, Tensor):
        raise ConfigError(
            "this metric needs one tensor of labels. Name a column with TrainingConfig(labels=...) "
            "or return one from collate; for several outputs give labels and loss as dicts."
        )
    mask = batch.mask_for(head.name)
    form = head.form
    if form.classes is not None:
        head.labels.ignored = form.classes.ignored
    if form.classes is not None or form.is_shifted:
        head.labels.likely_classes_last = form.classes_last or form.is_shifted
    if form.is_shifted and labels.ndim == 2 and output.ndim == 3:
        steps = output.shape[1 if labels.shape[1] - output.shape[1] in (0, 1) else 2]
        labels = next_tokens(labels, steps, head.labels.ignored)
        mask = next_tokens(mask, steps, False) if mask is not None and mask.ndim == 2 else mask
    return output, labels, mask


def _spread(weights: Tensor, units: torch.Size, head: Head) -> Tensor:
    weights = narrowed(weights, len(units))
    if weights.shape != units[: weights.ndim]:
        raise DataError(
            f"the mask of {head.labels.title} has the shape {list(weights.shape)}, but the labels "
            f"have {list(units)}. Give one mask value a row, or one for each label."
        )
    return widened(weights, len(units)).expand(units).reshape(-1)


def _as_flags(head: Head, output: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    if (odd := labels[(labels != 0) & (labels != 1)]).numel():
        raise DataError(
            f"{head.labels.title} holds {odd[0].item():g}, but a binary metric needs 0 or 1. "
            "Recode the labels, or choose a regression metric such as 'mse'. To rank rows by "
            "graded labels, set TrainingConfig(sampler=st.GroupSampler(column))."
        )
    logits = as_logits(output, head.kind, exclusive=False)
    if logits.shape[1] > 1:
        return logits, labels.bool()
    # A logit of 0 predicts class 0, and is no tie.
    threshold = torch.full_like(logits, torch.finfo(torch.float32).tiny, dtype=torch.float32)
    return torch.cat([threshold, logits.clamp(-1e30, 1e30)], 1), labels[:, 0].long()


def _in_chunks(heads: list[Head], scored: Iterable[Scored]) -> Iterator[Scored]:
    """The same outputs and labels, with neighbours of one shape joined. Features are left out."""
    held: list[_Parts] = []
    held_form = None
    size = 0
    for output, batch in scored:
        parts = _parts(heads, output, batch)
        form = [None if part is None else (part.shape[1:], part.dtype) for part in parts]
        if held and (form != held_form or size >= _OUTPUTS_PER_CHUNK):
            yield _joined(heads, held)
            held = []
            size = 0
        if parts:
            held.append(parts)
            held_form = form
            size = size + sum(p.numel() for p in parts[:-2:3] if p is not None)
        else:
            yield output, batch
    if held:
        yield _joined(heads, held)


def _parts(heads: list[Head], returned: Any, batch: Batch) -> _Parts:
    """Nothing for a batch that must be scored alone."""
    parts: _Parts = []
    for head in heads:
        output = head.select(returned)
        labels = head.labels_of(batch)
        by_row = isinstance(labels, Tensor) and (
            output.shape[:1] == labels.shape[:1] == (batch.rows,)
        )
        if not by_row or output.ndim > 2:
            return []
        parts += [head.output_of(returned), labels, batch.mask_for(head.name)]
    return [*parts, batch.weights, batch.groups]


def _joined(heads: list[Head], held: list[_Parts]) -> Scored:
    columns: list[Any] = list(zip(*held, strict=True))
    joined: list[Any] = [None if column[0] is None else torch.cat(column) for column in columns]
    names = [head.name for head in heads]
    outputs, labels, masks = (
        dict(zip(names, joined[index:-2:3], strict=True)) for index in range(3)
    )
    batch = Batch(len(joined[0]), (), {}, labels.get(None, labels), masks, joined[-2])
    if joined[-1] is not None:
        counts = torch.stack([groups[-1] + 1 for groups in columns[-1]])
        rows = torch.tensor([len(groups) for groups in columns[-1]], device=counts.device)
        batch.groups = joined[-1] + (counts.cumsum(0) - counts).repeat_interleave(rows)
    return outputs.get(None, outputs), batch
