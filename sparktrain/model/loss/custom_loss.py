"""Calling a user's own loss, which does not say what it needs."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sparktrain.core.config import Key
from sparktrain.core.errors import ConfigError, DataError
from sparktrain.data.batch import Batch
from sparktrain.data.schema import ReadPlan
from sparktrain.model.forward import named_outputs, select_output, signature_of
from sparktrain.model.loss.labels import Labels, cleared, same_shape
from sparktrain.model.loss.mean import Mean, reduced
from sparktrain.model.loss.probing import (
    LABEL_ERRORS,
    Trial,
    best_form,
    try_loss,
    with_one_more_step,
)
from sparktrain.model.loss.weighing import LossWatcher
from sparktrain.model.undo import undone

Forms = dict[str, Callable[[], Tensor]]
# The parameter by which a loss asks for `Batch.groups`.
_GROUPS = "groups"


def modules_of(loss: Any) -> list[nn.Module]:
    """The loss if it is a module, or else those that it is bound to or closes over."""
    return [value for value in held_by(loss) if isinstance(value, nn.Module)]


def held_by(loss: Any) -> list[Any]:
    if isinstance(loss, nn.Module):
        return [loss]
    if isinstance(loss, partial):
        held = [*held_by(loss.func), *loss.args, *loss.keywords.values()]
    elif inspect.ismethod(loss):
        held = [loss.__self__, *getattr(loss.__self__, "__dict__", {}).values()]
    elif inspect.isfunction(loss):
        held = [*map(loss.__globals__.get, loss.__code__.co_names), *(loss.__defaults__ or ())]
        for cell in loss.__closure__ or ():
            with suppress(ValueError):  # Not yet assigned.
                held.append(cell.cell_contents)
    else:
        held = list(getattr(loss, "__dict__", {}).values())
    return held


class CustomLoss:
    """Calls a loss that is not one of torch's own.

    It gets the labels as they are, unless a trial shows that to be a plain mistake. Trials go on
    until a batch brings labels and outputs together, so no worker settles on an empty one.
    """

    def __init__(
        self, loss: Any, unreduced: Any, labels: Labels, plan: ReadPlan, name: Key
    ) -> None:
        self._loss = loss
        self._unreduced = unreduced
        self._has_reduction = hasattr(loss, "reduction") and unreduced is not loss
        self._labels = labels
        self._name = name
        fields = [f for f in plan.fields if f.role == "label" and name in (None, f.key)]
        self._keeps_type = plan.collate is not None or any(f.source.dtype for f in fields)
        self._pads = {f.key: f.source.pad for f in fields if f.source.pad is not None}
        takes_groups = plan.group_column is not None and _GROUPS in _parameters_of(loss)
        self._without_groups = (loss, unreduced) if takes_groups else None
        self._arguments = _required_arguments(loss, given=_GROUPS if takes_groups else None)
        self._form: str | None = None
        self._form_is_sure = False
        # Whether it reduces padded labels itself, as a CTC loss does. None until that is tried.
        self.skips_padding: bool | None = None if self._pads else False

    def __call__(
        self,
        output: Any,
        labels: Any,
        batch: Batch,
        watcher: LossWatcher,
        by_element: bool,
        thorough: bool,
    ) -> Tensor | Mean:
        if self._without_groups is not None:
            bound = (partial(loss, groups=batch.groups) for loss in self._without_groups)
            self._loss, self._unreduced = bound
        if labels is None:
            loss = self._unreduced if by_element else self._loss
            return watcher.watch(lambda: self._without_labels(loss, output), batch.rows)
        if self._arguments > 2 and _GROUPS in _parameters_of(self._loss) and batch.groups is None:
            raise ConfigError(
                "the loss takes `groups`, which only a fit or evaluate with a GroupSampler has. "
                "Give TrainingConfig(sampler=st.GroupSampler(column)), and no loss_col to predict."
            )
        if self._arguments > 2:
            raise ConfigError(
                f"the loss needs {self._arguments} arguments, but it is called with the output and "
                "the labels. Wrap it in a function `(output, labels) -> loss`."
            )
        if self.skips_padding is None or (self._pads and self._form and not self._form_is_sure):
            self.skips_padding = self._tries_padding(output, labels, batch, thorough)
        if isinstance(labels, Tensor):
            labels = labels if self.skips_padding else cleared(labels, batch.mask_for(self._name))
            labels = self._in_form(output, labels, thorough)
        loss = self._unreduced if by_element else self._loss
        try:
            return watcher.watch(lambda: loss(output, labels), batch.rows, labels)
        except IndexError:
            if isinstance(output, Tensor) and isinstance(labels, Tensor):
                self._labels.as_classes(output, labels, None, thorough=True)
            raise

    def _without_labels(self, loss: Any, output: Any) -> Tensor:
        if self._arguments > 2 and isinstance(output, tuple | list):
            return loss(*output)
        if self._arguments < 2:
            return loss(output)
        try:
            return loss(output, None)
        except (TypeError, AttributeError) as error:
            raise ConfigError(
                f"the loss failed with None for its labels: {error}. Name their column with "
                "TrainingConfig(labels=...), or return them from collate."
            ) from error

    def _forms(self, returned: Any, labels: Tensor, thorough: bool) -> Forms:
        """In order of preference. Whole numbers are the same as floats, which more losses take."""
        tensors = [t for t in named_outputs(returned).values() if isinstance(t, Tensor)] or [labels]
        output = next((tensor for tensor in tensors if same_shape(tensor, labels)), None)
        forms: Forms = {}
        if output is not None:
            keep = self._keeps_type or not output.is_floating_point()
            floats = labels if keep else self._labels.as_floats(output, labels, thorough)
            forms["floats"] = lambda: floats
            forms["reshaped"] = lambda: floats.reshape(output.shape)
        forms["given"] = lambda: labels
        forms["classes"] = lambda: self._labels.as_indices(labels)
        return forms

    def _in_form(self, output: Any, labels: Tensor, thorough: bool) -> Tensor:
        forms = self._forms(output, labels, thorough)
        if self._form not in forms or not self._form_is_sure:
            trials = self._trials(output, forms)
            if not trials and self._try(output, torch.zeros_like(labels, dtype=torch.int64)):
                # The loss takes class indices, so it is these labels that are at fault.
                self._labels.as_classes(select_output(output, None), labels, None, thorough=True)
            self._form = best_form(trials, labels.numel()) if trials else next(iter(forms))
            # One row hides broadcasting, and only a bare tensor's row can be doubled.
            has_rows = isinstance(output, Tensor) or labels.shape[:1] != (1,)
            self._form_is_sure = has_rows and self._form in trials and trials[self._form].is_telling
        return forms[self._form or "given"]()

    def _trials(self, output: Any, forms: Forms) -> dict[str, Trial]:
        """Of the forms that the loss takes, up to the first that leaves no doubt."""
        trials = {}
        for name, form in forms.items():
            with suppress(DataError):
                if trial := self._try(output, form()):
                    trials[name] = trial
                    if not trial.is_mistaken and not trial.pairs_labels:
                        break
        return trials

    def _try(self, output: Any, labels: Tensor) -> Trial | None:
        with undone(modules_of(self._loss), labels.device):
            return try_loss(self._loss, output, labels)

    def _tries_padding(self, output: Any, labels: Any, batch: Batch, thorough: bool) -> bool:
        """False for a loss of each element, which is masked. Any other must ignore the padding."""
        masks = {key: batch.label_masks[key] for key in self._pads}
        if isinstance(labels, Tensor):
            blank = cleared(labels, batch.mask_for(self._name))
            longer = with_one_more_step((output, blank), {labels.shape[:2]})
            for outputs, given in ((output, blank), longer):
                trials = self._trials(outputs, self._forms(outputs, given, thorough)).values()
                if any(trial.is_by_element for trial in trials):
                    return False
            if self._has_reduction:
                return False
            labels = self._in_form(output, labels, thorough)
            longer = _padded_further(labels, next(iter(self._pads.values())))
        elif isinstance(labels, Mapping) and self._pads.keys() <= labels.keys():
            longer = {**labels, **{k: _padded_further(labels[k], v) for k, v in self._pads.items()}}
        else:
            return False
        device = next(iter(masks.values())).device
        shapes = {m.shape[:2] for m in masks.values()}
        modules = modules_of(self._loss)
        with undone(modules, device):
            loss = _value(self._loss(output, labels))
        for steps in (output, with_one_more_step(output, shapes)):
            with suppress(*LABEL_ERRORS), undone(modules, device):
                other = _value(self._loss(steps, longer))
                if other.shape == loss.shape and torch.allclose(other, loss, 1e-4, equal_nan=True):
                    return True
        raise ConfigError(
            f"the loss changes with the padding of {self._labels.title}, so it would depend on a "
            "row's neighbours. Skip the padding in it, as ignore_index does. Or return one value "
            "for each element, with reduction='none', and key a dict of losses like the labels."
        )


def _value(loss: Tensor | Mean) -> Tensor:
    return reduced(loss)[0] if isinstance(loss, Mean) else loss


def _padded_further(labels: Tensor, pad: float) -> Tensor:
    return (
        labels if labels.ndim < 2 else torch.cat([labels, torch.full_like(labels[:, :1], pad)], 1)
    )


def _parameters_of(loss: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return signature_of(loss).parameters
    except (TypeError, ValueError):  # Built-in functions have no signature.
        return {"args": inspect.Parameter("args", inspect.Parameter.VAR_POSITIONAL)}


def _required_arguments(loss: Any, given: str | None) -> int:
    parameters = [p for name, p in _parameters_of(loss).items() if name != given]
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    if any(p.kind == p.VAR_POSITIONAL for p in parameters):
        return 2
    return sum(p.kind in positional and p.default is p.empty for p in parameters)
