"""Giving labels the dtype and the shape that their loss needs."""

import torch
from torch import Tensor, nn

from sparktrain.core.errors import ConfigError, DataError
from sparktrain.data.batch import narrowed, widened
from sparktrain.model.forward import describe


def same_shape(output: Tensor, labels: Tensor) -> bool:
    """Equal but for sizes of 1, as `[N]` and `[N, 1]` are."""
    if output.shape == labels.shape:
        return True
    sizes = [[size for size in t.shape[1:] if size != 1] for t in (output, labels)]
    return output.shape[:1] == labels.shape[:1] and sizes[0] == sizes[1]


def cleared(labels: Tensor, mask: Tensor | None) -> Tensor:
    """With 0 under the mask, where labels may hold what a loss refuses, such as a padding of -1."""
    if mask is None:
        return labels
    mask = narrowed(mask, labels.ndim)
    if mask.shape != labels.shape[: mask.ndim]:
        return labels
    return labels.masked_fill(~widened(mask, labels.ndim), 0)


class Labels:
    """Converts one head's labels. With `thorough` it also makes checks too slow for each step."""

    def __init__(self, title: str, ignored: int, model: nn.Module, has_collate: bool) -> None:
        self.title = title
        self.ignored = ignored
        self.likely_classes_last: bool | None = None  # As a loss of the user's own takes them.
        self._classes_last: bool | None = None
        self._model = model
        self._has_collate = has_collate

    def like(self, output: Tensor, labels: Tensor, thorough: bool) -> Tensor:
        if not same_shape(output, labels):
            raise self.mismatch(output, labels, "one label for each output")
        return self.as_floats(output, labels, thorough).reshape(output.shape)

    def as_floats(self, output: Tensor, labels: Tensor, thorough: bool) -> Tensor:
        exact = int(2 / torch.finfo(output.dtype).eps)
        if thorough and labels.dtype == torch.int64 and labels.abs().max() > exact:
            raise DataError(
                f"{self.title} holds integers as large as {labels.abs().max()}, which "
                f"{output.dtype} cannot hold exactly. Scale them, or accept rounding with "
                f"st.Input(dtype={output.dtype})."
            )
        return labels.to(output.dtype)

    def as_classes(
        self, output: Tensor, labels: Tensor, mask: Tensor | None, thorough: bool
    ) -> tuple[Tensor, Tensor]:
        """The output with its classes second, as torch's losses want it, and int64 labels.

        Labels on the CPU are checked there, and then sent to the output's device.
        """
        if labels.ndim == output.ndim > 1 and labels.shape[-1] == 1:
            labels = labels.squeeze(-1)
        if output.ndim != 2 or labels.ndim != 1:
            output = self._classes_second(output, labels, mask is not None or self._has_collate)
        if len(output) != len(labels) or (output.shape[1] < 2 and not self.is_alone(output)):
            raise self.mismatch(output, labels, "one output for each class, and at least two")
        classes = self.as_indices(cleared(labels, mask))
        # On a GPU a bad index would kill the process before it could be explained.
        if thorough or not output.is_cpu:
            self._check_range(classes, output.shape[1])
        return output, classes if output.is_cpu else classes.to(output.device, non_blocking=True)

    def is_alone(self, output: Tensor) -> bool:
        """With in-batch negatives, which `collate` labels, a batch of one row has one class."""
        return self._has_collate and output.shape == (1, 1)

    def as_indices(self, labels: Tensor) -> Tensor:
        classes = labels.long()
        if labels.is_floating_point() and not torch.equal(classes.to(labels.dtype), labels):
            raise DataError(
                f"{self.title} holds {labels[classes != labels][0].item():g}, which is no class "
                "index. Use whole numbers from 0, or a regression loss."
            )
        return classes

    def _classes_second(self, output: Tensor, labels: Tensor, varying: bool) -> Tensor:
        last = output.ndim > 2 and labels.shape == output.shape[:-1]
        second = output.ndim > 2 and labels.shape == (output.shape[0], *output.shape[2:])
        if not last and not second:
            raise self.mismatch(output, labels, "one output for each class, one label a row")
        if last != second:
            self._classes_last = last
        is_last = self._classes_last
        if is_last is None:
            is_last = output.stride(-1) == 1 and self._square_has_classes_last(output, varying)
        return output.movedim(-1, 1) if is_last else output

    def _square_has_classes_last(self, output: Tensor, varying: bool) -> bool:
        """For as many steps as classes. Of layers for any length, convolutions put them second."""
        if self.likely_classes_last is not None:
            return self.likely_classes_last
        layers = [
            m for m in self._model.modules() if next(m.parameters(recurse=False), None) is not None
        ]
        if layers and getattr(layers[-1], "out_channels", None) == output.shape[1]:
            return False
        if not varying:
            raise ConfigError(
                f"the model's output is {describe(output)}, so classes may come second or last. "
                "If they come last, return output.movedim(-1, 1). If they come second, give "
                "loss=lambda output, labels: F.cross_entropy(output, labels)."
            )
        return True

    def _check_range(self, classes: Tensor, count: int) -> None:
        counted = classes != self.ignored
        if (counted & ((classes < 0) | (classes >= count))).any():
            classes = classes[counted]
            raise DataError(
                f"{self.title} holds labels from {classes.min()} to {classes.max()}, but the "
                f"model has {count} outputs, for the labels 0 to {count - 1}. Number the classes "
                "from 0 (subtract, or use StringIndexer), or widen the last layer."
            )

    def mismatch(self, output: Tensor, labels: Tensor, wanted: str) -> DataError:
        return DataError(
            f"{self.title} is {describe(labels)}, but the model's output is {describe(output)}. "
            f"This loss or metric needs {wanted}: change the last layer, the loss or the labels."
        )
