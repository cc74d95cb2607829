"""Finding out what a user's loss averaged over, by watching it being computed.

Steps and scores add up to the mean over all labels only if each batch weighs what its own mean was
divided by. Only the loss knows that: it may shift its labels, ignore some, or draw them itself.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sparktrain.model.loss.outputs import operation_name, reads_values, tensors_in
from sparktrain.model.weights import storage_of

IGNORE_INDEX = -100

_CLASS_LOSS_ARGUMENTS = (
    *("input", "target", "weight", "size_average", "ignore_index", "reduce", "reduction"),
)
_CASTS = {
    *("to", "type", "type_as", "float", "double", "long", "int", "detach", "clone", "contiguous"),
    *("view", "reshape", "flatten", "squeeze", "unsqueeze", "getitem", "expand", "expand_as"),
}
_KEEPS_STEPS = {"transpose", "permute", "movedim", "log_softmax"}
# They guard a count against zero, or scale it alike in every batch.
_KEEPS_COUNT = {"clamp", "clip", "clamp_min", "max", "maximum", "add", "mul", "rmul"}
_ADDS = {"add", "radd", "iadd", "sub", "rsub", "isub", "stack"}
_DIVIDES = {"div", "truediv", "divide", "true_divide", "itruediv"}
_ELEMENT_MEANS = {
    *("mean", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits", "kl_div"),
}


@dataclass(frozen=True)
class ClassCount:
    """The labels that a cross-entropy counts."""

    ignored: int = IGNORE_INDEX
    class_weights: Tensor | None = None  # On the CPU.

    def total(self, labels: Tensor) -> float:
        # On so few values NumPy is several times quicker than torch, and a list quicker still.
        if self.class_weights is None and labels.ndim == 1 and labels.numel() <= 256:
            values = labels.tolist()
            return float(len(values) - values.count(self.ignored))
        classes = (labels.float() if labels.dtype == torch.bfloat16 else labels).numpy(force=True)
        if self.class_weights is None:
            return float(np.count_nonzero(classes != self.ignored))
        counted = classes[classes != self.ignored].astype(np.int64)
        return float(self.class_weights.numpy().take(counted, mode="clip").sum())

    def weights_of(self, labels: Tensor) -> Tensor:
        """Each label's class weight. It is meaningless for labels that do not count."""
        assert self.class_weights is not None
        return self.class_weights[labels.long().clamp(0, len(self.class_weights) - 1)]

    @staticmethod
    def of(ignored: int, class_weights: Tensor | None) -> "ClassCount":
        on_cpu = None if class_weights is None else class_weights.detach().cpu().double()
        return ClassCount(ignored, on_cpu)


class ClassLoss(NamedTuple):
    """One call of a cross-entropy."""

    labels: Tensor
    ignored: int
    class_weights: Tensor | None
    is_shifted: bool
    classes_last: bool
    has_given_labels: bool  # All of them, or if it is shifted all but each row's first.

    def total(self) -> float:
        return ClassCount.of(self.ignored, self.class_weights).total(self.labels)


# None stands for a term of the loss that is no mean over some of the labels.
Divisor = ClassLoss | Tensor | float | None


class LossTracer(TorchFunctionMode):
    """Notes each cross-entropy, and the counts that each scalar was divided by.

    `by_element` says that a mask with several values a row may be one over labels. With one label
    a row it is over pairs of rows, whose mean no weight can make add up.

    Attributes:
        branches: Whether Python could see a tensor's values, and so may take another path next.
        branches_on_labels: The same, for values that came from the labels.
    """

    def __init__(self, by_element: bool, labels: Any) -> None:
        super().__init__()
        self.class_losses: list[ClassLoss] = []
        self.shifts_labels = False
        self.takes_probabilities = False
        self.branches = self.branches_on_labels = False
        self._by_element = by_element
        self._converts = False
        # By id, with the tensor, which keeps the id taken.
        self._given = {id(labels): labels}
        given = labels.values() if isinstance(labels, Mapping) else [labels]
        self._from_labels = {id(tensor): tensor for tensor in tensors_in(given)}
        self._measured: dict[int, Tensor] = {}
        self._shifted: dict[int, Tensor] = {}
        self._log_probabilities: dict[int, Tensor] = {}
        self._masks: dict[int, Tensor] = {}
        self._counts: dict[int, tuple[Tensor, Tensor]] = {}
        self._numbers: set[float] = set()  # Counts that were read out, as by `item`.
        self._selections: dict[int, Tensor] = {}
        self._means: dict[int, tuple[Tensor, list[Divisor]]] = {}

    def divisors(self, loss: Tensor) -> list[Divisor]:
        return self._means[id(loss)][1] if id(loss) in self._means else []

    def is_measured(self, loss: Tensor) -> bool:
        """Whether a scalar came from the batch's values, unlike `output.sum() * 0`."""
        return id(loss) in self._measured

    @property
    def has_divided(self) -> bool:
        return bool(self._means or self.class_losses)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not args:
            return result
        name = operation_name(func)
        first = args[0]
        if reads_values(name, args):
            self.branches = True
            self.branches_on_labels |= any(id(t) in self._from_labels for t in tensors_in(args))
        if name == "setitem" and self._shares_memory_with_labels(first):
            self._given.clear()
        if name in ("where", "nonzero") and len(args) == 1 and self._is_mask(first):
            self._selections |= {id(indices): indices for indices in tensors_in([result])}
        elif isinstance(result, Tensor):
            self._note(name, args, kwargs or {}, result)
        elif id(first) in self._counts and type(result) in (int, float):
            self._numbers.add(result)
        elif id(first) in self._selections and (
            name in ("len", "numel", "size") or isinstance(result, torch.Size)
        ):
            self._numbers.update(result[:1] if isinstance(result, torch.Size) else [result])
        return result

    def _note(self, name: str, args: Any, kwargs: Mapping[str, Any], result: Tensor) -> None:
        first = args[0]
        # What outgrows the labels, as their embedding does, would hold a model's activations.
        if id(first) in self._from_labels and result.numel() <= first.numel():
            self._from_labels[id(result)] = result
        if name in ("cross_entropy", "nll_loss"):
            self._note_class_loss(
                dict(zip(_CLASS_LOSS_ARGUMENTS, args, strict=False)), kwargs, result
            )
        elif name == "binary_cross_entropy":
            # Unless the loss made them itself, from the model's logits.
            self.takes_probabilities |= not self._converts
        elif name in ("sigmoid", "softmax", "exp", "expit"):
            self._converts = True
        elif name in ("gather", "take_along_dim"):
            is_next = (
                self._any_shifted((*args[1:], *kwargs.values())) and id(first) not in self._shifted
            )
            self.shifts_labels |= is_next and id(first) in self._log_probabilities
        elif name == "log_softmax" or (name in _CASTS and id(first) in self._log_probabilities):
            self._log_probabilities[id(result)] = result
        if id(first) in self._given and self._keeps_labels(name, args):
            self._given[id(result)] = result
        elif result is first and id(first) in self._given:  # They were changed in place.
            self._given.clear()
        keeps_steps = not result.is_floating_point() or name in _CASTS or name in _KEEPS_STEPS
        if _drops_first_step(name, args) or (keeps_steps and self._any_shifted(args)):
            self._shifted[id(result)] = result
        if result.numel() == 1 or name in _DIVIDES or name == "stack":
            self._note_scalar(name, args, result)
        if result.is_floating_point() and self._makes_mask(name, args):
            self._masks[id(result)] = result
        elif self._selects(name, args, result):
            self._selections[id(result)] = result

    def _note_class_loss(self, given: dict[str, Any], kwargs: Any, result: Tensor) -> None:
        given |= kwargs
        output = given["input"]
        labels = given["target"]
        is_mean = given.get("reduction", "mean") == "mean"
        if labels.is_floating_point():
            if is_mean and id(output) in self._selections:
                self._means[id(result)] = (result, [len(output)])
            return
        # Dropping the first step of both, such as a class token, shifts nothing.
        is_shifted = id(labels) in self._shifted and id(output) not in self._shifted
        loss = ClassLoss(
            labels,
            given.get("ignore_index", IGNORE_INDEX),
            given.get("weight"),
            is_shifted,
            output.ndim < 3 or output.stride(1) == 1,
            id(labels) in self._given and is_shifted == (id(labels) in self._shifted),
        )
        self.class_losses.append(loss)
        self.shifts_labels |= loss.is_shifted
        if is_mean:
            self._means[id(result)] = (result, [loss])

    def _note_scalar(self, name: str, args: Any, result: Tensor) -> None:
        first = args[0]
        divisors = [divisor for tensor in tensors_in(args) for divisor in self.divisors(tensor)]
        is_zeroed = name.startswith("new_") or (
            name in ("mul", "rmul") and type(args[-1]) in (int, float) and args[-1] == 0
        )
        if not is_zeroed and any(t.ndim or self.is_measured(t) for t in tensors_in(args)):
            self._measured[id(result)] = result
        if name in ("sum", "count_nonzero") and not result.ndim and self._is_mask(first):
            self._counts[id(result)] = (result, result)
        elif id(first) in self._counts and (name in _CASTS or name in _KEEPS_COUNT):
            self._counts[id(result)] = (result, self._counts[id(first)][1])
        elif name in _DIVIDES and len(args) == 2 and id(args[1]) in self._counts:
            divisors = [self._counts[id(args[1])][1]]
        elif name in _DIVIDES and type(args[-1]) in (int, float) and args[-1] in self._numbers:
            divisors = divisors or [args[-1]]
        elif name == "nanmean" and not result.ndim and self._is_mask(known := ~first.isnan()):
            divisors = [known.sum()]
        elif name in _ELEMENT_MEANS and not result.ndim and id(first) in self._selections:
            divisors = [first.numel()]
        elif divisors and name in _ADDS and not all(map(self.divisors, tensors_in(args))):
            divisors.append(None)
        if divisors:
            self._means[id(result)] = (result, divisors)

    def _shares_memory_with_labels(self, tensor: Tensor) -> bool:
        given = tensors_in(self._given.values())
        return any(storage_of(tensor) is storage_of(labels) for labels in given)

    def _keeps_labels(self, name: str, args: Any) -> bool:
        if name != "getitem":
            return name in _CASTS or name == "pad"
        indices = args[1] if isinstance(args[1], tuple) else (args[1],)
        kept = (Ellipsis, slice(None), slice(1, None))
        keeps_all = all(
            isinstance(index, slice | EllipsisType) and index in kept for index in indices
        )
        return keeps_all and id(args[0]) not in self._shifted

    def _any_shifted(self, args: Any) -> bool:
        return bool(self._shifted) and any(id(t) in self._shifted for t in tensors_in(args))

    def _is_mask(self, value: object) -> bool:
        if not isinstance(value, Tensor) or not (self._by_element or value.shape[1:].numel() == 1):
            return False
        keeps_all = value.dtype == torch.bool or (
            self._by_element and not value.is_floating_point()
        )
        return keeps_all or id(value) in self._masks

    def _makes_mask(self, name: str, args: Any) -> bool:
        """`mask.float()`, `1 - mask` or `mask * other_mask`."""
        if name == "mul":
            return all(map(self._is_mask, args))
        return (name in _CASTS or name == "rsub") and self._is_mask(args[0])

    def _selects(self, name: str, args: Any, result: Tensor) -> bool:
        """Whether the result has one value for each element that a mask picked."""
        if name in ("getitem", "masked_select") and len(args) == 2:
            picks = isinstance(args[1], Tensor) and args[1].dtype == torch.bool
            if picks and self._is_mask(args[1]):
                return True
        return bool(self._selections) and any(
            id(tensor) in self._selections and tensor.numel() == result.numel()
            for tensor in tensors_in(args)
        )


def _drops_first_step(name: str, args: Any) -> bool:
    """`labels[:, 1:]` or `labels.roll(-1, 1)`, which set each output against the next token."""
    if name == "roll":
        return len(args) > 1 and isinstance(args[1], int) and args[1] == -1
    if name != "getitem" or not isinstance(args[1], tuple):
        return False
    slices = [index for index in args[1][1:] if isinstance(index, slice) and index.step is None]
    return any(isinstance(index.start, int) and index.start == 1 for index in slices)
