"""Finding the padding in a model's outputs, which would make a row depend on its neighbours."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from sparktrain.core.config import Key
from sparktrain.data.batch import Batch

# Once a collate has padded none of this many rows of one shape, only the shortest are searched.
_ROWS_TO_SEARCH = 256


class OutputPadding:
    """Finds which steps of a batch's outputs are padding.

    Shapes may agree by chance, so the outputs are compared with those of the shortest rows alone.
    """

    def __init__(self, has_collate: bool, has_steps: list[bool]) -> None:
        self._has_collate = has_collate
        self._has_steps = has_steps
        self._harmless: set[Key] = set()  # Inputs whose length no output follows.
        self._searched: tuple[dict[Key, torch.Size], int] = ({}, 0)

    def masks(
        self,
        batch: Batch,
        outputs: list[Tensor],
        alone: Callable[[int], Batch],
        run: Callable[[Batch], list[Tensor]],
        lengths: list[np.ndarray],
    ) -> list[Tensor | None] | None:
        """Each output's real steps, None where all are. None alone if no mask fits an output.

        `lengths` are those of the rows' arrays and texts, before `collate`.
        """
        if all(output.ndim < 2 for output in outputs):
            return [None] * len(outputs)
        masks = self._input_masks(batch)
        shortest = self._shortest_rows(batch, masks, alone, lengths) if batch.rows > 1 else {}
        singles = {row: alone(row) for row in shortest.values()}
        single_outputs = {row: run(single) for row, single in singles.items()}
        found: list[Tensor | None] = []
        for index, output in enumerate(outputs):
            shapes = {row: single[index].shape[1:] for row, single in single_outputs.items()}
            fitting = [mask for mask in masks.values() if _mask_fits(mask, output, shapes)]
            agree = fitting and all(torch.equal(mask, fitting[0]) for mask in fitting)
            if all(shape == output.shape[1:] for shape in shapes.values()):
                # An empty array is padded to one step, even alone.
                has_steps = self._has_steps[index] or output.ndim > 2
                is_one_step = agree and has_steps and output.shape[1] == 1
                found.append(fitting[0] if is_one_step else None)
            elif agree:
                found.append(fitting[0])
            else:
                singly = {row: single[index] for row, single in single_outputs.items()}
                if (real := _continued(masks.values(), output, singly)) is None:
                    return None
                found.append(real)
        for key, row in shortest.items():
            is_same = all(
                a.shape[1:] == b.shape[1:]
                for a, b in zip(single_outputs[row], outputs, strict=True)
            )
            # A stride may give the same number of steps for lengths that are close.
            if is_same and 2 * _size(singles[row], key) <= _size(batch, key):
                self._harmless.add(key)
        return found

    def _input_masks(self, batch: Batch) -> dict[Key, Tensor]:
        if not self._has_collate:
            return batch.feature_padding
        return {
            key: value.bool()
            for key, value in batch.kwargs.items()
            if key.endswith("attention_mask") and isinstance(value, Tensor) and value.ndim == 2
        }

    def _shortest_rows(
        self,
        batch: Batch,
        masks: dict[Key, Tensor],
        alone: Callable[[int], Batch],
        lengths: list[np.ndarray],
    ) -> dict[Key, int]:
        """For each input that is padded here, and that an output may follow, its shortest row."""
        rows = {}
        for key, mask in masks.items():
            steps = mask.sum(dim=1).clamp(min=1)
            if key not in self._harmless and steps.min() < mask.shape[1]:
                rows[key] = int(steps.argmin())
        if masks or not self._has_collate:
            return rows
        shapes = {key: shape for key, shape in _shapes(batch).items() if key not in self._harmless}
        searched = self._searched[1] if shapes == self._searched[0] else 0
        shortest = [int(each.argmin()) for each in lengths if each.min() < each.max()]
        tried = range(batch.rows) if searched < _ROWS_TO_SEARCH else shortest
        if shapes and tried:
            by_row = [_shapes(alone(row)) for row in tried]
            for key, shape in shapes.items():
                sizes = [found.get(key, shape).numel() for found in by_row]
                if min(sizes) < shape.numel():
                    rows[key] = tried[sizes.index(min(sizes))]
        self._searched = (shapes, 0 if rows else searched + batch.rows)
        return rows


def _shapes(batch: Batch) -> dict[Key, torch.Size]:
    inputs = [*enumerate(batch.args), *batch.kwargs.items()]
    return {key: t.shape[1:] for key, t in inputs if isinstance(t, Tensor) and t.ndim > 1}


def _size(batch: Batch, key: Key) -> int:
    """Of one row of an input. The only positional input's padding has the key None."""
    return _shapes(batch)[0 if key is None else key].numel()


def _continued(masks: Iterable[Tensor], output: Tensor, alone: dict[int, Tensor]) -> Tensor | None:
    """The real steps of tokens that go on from a padded input, if each row alone has just those."""
    if output.ndim != 2 or output.is_floating_point():
        return None
    for mask in masks:
        if mask.ndim == 2 and mask.shape[1] < output.shape[1]:
            real = torch.cat([mask, mask.new_ones(len(mask), output.shape[1] - mask.shape[1])], 1)
            if all(torch.equal(output[row][real[row]], own[0]) for row, own in alone.items()):
                return real
    return None


def _mask_fits(mask: Tensor, output: Tensor, alone: dict[int, torch.Size]) -> bool:
    """Whether the output has the mask's steps, in the batch and in each row that ran alone."""
    return mask.shape == output.shape[:2] and all(
        shape == (max(1, int(mask[row].sum())), *output.shape[2:]) for row, shape in alone.items()
    )
