"""One output of the model, with its labels and its loss."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sparktrain.config import Loss
from sparktrain.data.batch import Batch, both, widened
from sparktrain.data.plan import TablePlan
from sparktrain.errors import ConfigError, DataError
from sparktrain.worker.forward import named_outputs, select_output
from sparktrain.worker.labels import Labels, cleared, runs_cleanly, same_shape

_MARGIN: dict[type, Any] = {nn.MultiMarginLoss: F.multi_margin_loss}
_TAKES_CLASSES = {nn.CrossEntropyLoss: F.cross_entropy, nn.NLLLoss: F.nll_loss, **_MARGIN}
_TAKES_VALUES: dict[type, Any] = {
    nn.MSELoss: F.mse_loss,
    nn.L1Loss: F.l1_loss,
    nn.SmoothL1Loss: F.smooth_l1_loss,
    nn.HuberLoss: F.huber_loss,
    nn.BCELoss: F.binary_cross_entropy,
    nn.BCEWithLogitsLoss: F.binary_cross_entropy_with_logits,
    nn.PoissonNLLLoss: F.poisson_nll_loss,
    nn.KLDivLoss: F.kl_div,
    nn.SoftMarginLoss: F.soft_margin_loss,
    nn.HingeEmbeddingLoss: F.hinge_embedding_loss,
    nn.MultiLabelSoftMarginLoss: F.multilabel_soft_margin_loss,
}


def _is_among(loss: Any, table: Mapping[type, Callable[..., Any]]) -> bool:
    function = getattr(loss, "func", loss)
    return isinstance(loss, tuple(table)) or any(function is known for known in table.values())


def is_torch_loss(loss: Any) -> bool:
    return _is_among(loss, _TAKES_CLASSES) or _is_among(loss, _TAKES_VALUES)


def takes_probabilities(loss: Any) -> bool:
    return _is_among(loss, {nn.BCELoss: F.binary_cross_entropy})


def _unreduced(loss: Any) -> Any:
    if isinstance(loss, nn.Module) and hasattr(loss, "reduction"):
        loss = copy.copy(loss)
        loss.reduction = "none"
        return loss
    return partial(loss, reduction="none") if is_torch_loss(loss) else loss


def _are_probabilities(output: Tensor, labels: Tensor) -> bool:
    return labels.shape == output.shape and output.ndim > 1 and output.shape[-1] > 1


class Head:
    def __init__(self, name: Any, place: int, loss: Loss | None, plan: TablePlan) -> None:
        self.name, self._place = name, place
        self._loss: Any = loss
        self._unreduced = _unreduced(loss)
        self.takes_classes = _is_among(loss, _TAKES_CLASSES)
        self._takes_values = _is_among(loss, _TAKES_VALUES)
        self.gives_probabilities = takes_probabilities(loss)
        settings = getattr(loss, "keywords", None) or getattr(loss, "__dict__", {})
        self.labels = Labels(plan.titles("label", name), settings.get("ignore_index", -100))
        self._class_weights: Any = settings.get("weight", getattr(loss, "weight", None))
        self.is_plain_mean = (
            is_torch_loss(loss)
            and (type(loss).__module__.startswith("torch.") or not isinstance(loss, nn.Module))
            and settings.get("reduction", "mean") == "mean"
        )
        own = [field for field in plan.fields if field.role == "label" and field.key == name]
        self._as_given = plan.collate is not None or any(f.source.dtype for f in own)
        self._custom_form: str | None = None
        self._form_is_sure = False

    def output_of(self, output: Any) -> Tensor:
        selected = select_output(output, self.name, self._place)
        # Losses and metrics are taken in at least float32, as autocast does.
        return selected.float() if selected.element_size() < 4 else selected

    def labels_of(self, batch: Batch) -> Any:
        if self.name is None:
            return batch.labels
        if not isinstance(batch.labels, Mapping) or self.name not in batch.labels:
            raise ConfigError(f"no labels for {self.name!r}. Give labels as a dict with that key.")
        return batch.labels[self.name]

    def loss(self, output: Any, batch: Batch, each: bool, thorough: bool) -> Tensor:
        """With `each`, a torch loss gives one value a row or element, and 0 where it ignores."""
        pair = self._prepared(output, batch, thorough)
        try:
            return (self._unreduced if each else self._loss)(*pair)
        except IndexError:
            if all(isinstance(part, Tensor) for part in pair):
                self.labels.as_classes(*pair, batch.mask_for(self.name), thorough=True)
            raise

    def _prepared(self, whole: Any, batch: Batch, thorough: bool) -> tuple[Any, Any]:
        labels, known = self.labels_of(batch), self.takes_classes or self._takes_values
        takes_whole = not known and self.name is None and not isinstance(whole, Tensor)
        output, mask = whole if takes_whole else self.output_of(whole), batch.mask_for(self.name)
        if not isinstance(labels, Tensor):
            if known:
                raise ConfigError(
                    f"the loss needs labels as a tensor, but got {type(labels).__name__}. "
                    "Return a tensor from collate, or give loss as a dict by output name."
                )
            return output, labels
        if not known:
            return output, self._for_custom(output, cleared(labels, mask), thorough)
        if self._takes_values or _are_probabilities(output, labels):
            return output, self.labels.like(output, cleared(labels, mask), thorough)
        return self.labels.as_classes(output, labels, mask, thorough)

    def share(self, whole: Any, batch: Batch) -> float:
        """What the loss of a batch without masks was divided by, so that batches add up exactly."""
        if not (self.takes_classes and self.is_plain_mean):
            return float(batch.rows)
        labels = self.labels_of(batch)
        if _are_probabilities(self.output_of(whole), labels):
            return float(batch.rows)
        classes = labels[labels != self.labels.ignored].long()
        by_class = self._class_weights is not None and not _is_among(self._loss, _MARGIN)
        return float(self._class_weights[classes].sum()) if by_class else float(len(classes))

    def _for_custom(self, given: Any, labels: Tensor, thorough: bool) -> Tensor:
        """A function does not say what it needs, so the first batch tries the usual forms."""
        tensors = [t for t in named_outputs(given).values() if isinstance(t, Tensor)] or [labels]
        output = next((tensor for tensor in tensors if same_shape(tensor, labels)), tensors[0])
        forms: dict[str, Callable[[], Tensor]] = {}
        if same_shape(output, labels):
            keep = self._as_given or not output.is_floating_point()
            floats = labels if keep else self.labels.as_floats(output, labels, thorough)
            forms["reshaped"] = lambda: floats.reshape(output.shape)
            forms["floats"] = lambda: floats
        forms["given"] = lambda: labels
        forms["classes"] = lambda: self.labels.as_indices(labels)
        if self._custom_form not in forms or not self._form_is_sure:
            self._custom_form = self._first_clean(given, labels, forms)
            # One row hides broadcasting, and only a bare tensor's row can be doubled.
            self._form_is_sure = isinstance(given, Tensor) or labels.shape[:1] != (1,)
        return forms[self._custom_form or "given"]()

    def _first_clean(
        self, output: Any, labels: Tensor, forms: Mapping[str, Callable[[], Tensor]]
    ) -> str:
        for name, form in forms.items():
            with suppress(DataError):
                if runs_cleanly(self._loss, output, form()):
                    return name
        if runs_cleanly(self._loss, output, torch.zeros_like(labels, dtype=torch.int64)):
            # The loss takes class indices, so it is these labels that are at fault.
            self.labels.as_classes(self.output_of(output), labels, None, thorough=True)
        return next(iter(forms))

    def counted(self, whole: Any, batch: Batch) -> Tensor | None:
        """The labels that a loss over classes does not ignore; None for other losses."""
        labels = self.labels_of(batch)
        has_classes = self.takes_classes and isinstance(labels, Tensor)
        if has_classes and not _are_probabilities(self.output_of(whole), labels):
            return labels != self.labels.ignored
        return None

    def weights(self, whole: Any, batch: Batch) -> Tensor | None:
        """Each row's or element's weight, or None if all count the same."""
        mask = batch.mask_for(self.name)
        if mask is None and batch.weights is None:
            return None
        mask = both(mask, self.counted(whole, batch))
        if mask is None:
            return batch.weights
        if batch.weights is None:
            return mask.to(torch.float64)
        return mask * widened(batch.weights, mask.ndim)
