"""Ids that are strings, and the rows of an embedding that they stand for."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor, nn

from sparktrain.core import checks
from sparktrain.core.errors import ConfigError, DataError

MOST_IDS = 10_000_000


class Vocabulary(nn.Module):
    """Gives each id a row from 1 on. Row 0 is for padding and unknown ids, and `len` counts it.

    Make it an attribute of your model, and it is stored with the weights. For that, give the
    trainer the model itself: what a function builds and does not train is never stored.

    Example:
        >>> movies = st.Vocabulary(["up", "jaws"]).extended(["heat", "up"])
        >>> len(movies), movies.rows(["heat", "alien"]), movies.ids(torch.tensor([[2, 1], [3, 0]]))
        (4, tensor([3, 0]), [['jaws', 'up'], ['heat']])
    """

    def __init__(self, known: Iterable[str]) -> None:
        super().__init__()
        distinct = _strings(known).unique().drop_null()
        if len(distinct) > MOST_IDS:
            raise DataError(
                f"a vocabulary holds at most {MOST_IDS:,} ids, and there are more. Leave out the "
                "rare ones, which then get row 0, or hash the ids into rows in Spark."
            )
        _, offsets, text = distinct.buffers()
        ends = np.frombuffer(offsets, np.int64, len(distinct) + 1)
        # Frozen parameters, because a buffer is compared with its copy in every round.
        self.offsets = _frozen(ends)
        self.text = _frozen(np.frombuffer(text, np.uint8, ends[-1]))

    @classmethod
    def from_state_dict(cls, state_dict: Mapping[str, Tensor], name: str) -> Self:
        """The one that a stored model has as its attribute `name`, to build that model with."""
        held = [key.removesuffix(".offsets") for key in state_dict if key.endswith(".offsets")]
        checks.one_of("name", name, held)
        ids = _array(state_dict[f"{name}.offsets"], state_dict[f"{name}.text"])
        ids.validate(full=True)
        return cls(ids)

    def __len__(self) -> int:
        return len(self.offsets)

    def to_arrow(self) -> pa.Array:
        """The ids in the order of their rows."""
        return _array(self.offsets, self.text)

    def extended(self, ids: Iterable[str]) -> Self:
        """A vocabulary in which the known ids keep their rows, and the others follow."""
        return type(self)(pa.concat_arrays([self.to_arrow(), _strings(ids)]))

    def rows(self, ids: Iterable[str]) -> Tensor:
        """Each call reads all known ids, so look up many at once."""
        found = pc.index_in(_strings(ids), self.to_arrow()).fill_null(-1)
        return torch.from_numpy(found.to_numpy().astype(np.int64) + 1)

    def ids(self, rows: Tensor) -> list[Any]:
        """A vector gives a list, with None for row 0. A matrix gives lists, which leave it out."""
        checks.require(rows.ndim in (1, 2), "rows", list(rows.shape), "a vector or a matrix")
        numbers = rows.numpy(force=True)
        if rows.ndim == 1:
            return self.to_arrow().take(pa.array(numbers - 1, mask=numbers == 0)).to_pylist()
        offsets = np.append(0, np.count_nonzero(numbers, axis=1).cumsum())
        ids = self.to_arrow().take(numbers[numbers != 0] - 1)
        return pa.LargeListArray.from_arrays(offsets, ids).to_pylist()


def check_extended(model: nn.Module, earlier: Mapping[str, Tensor]) -> None:
    """Refuse a vocabulary of the model's in which the earlier weights' ids have other rows."""
    for name, vocabulary in _vocabularies(model).items():
        if f"{name}.offsets" in earlier:
            known = Vocabulary.from_state_dict(earlier, name).to_arrow()
            if not vocabulary.to_arrow()[: len(known)].equals(known):
                raise ConfigError(
                    f"the vocabulary {name!r} gives the earlier model's ids other rows, so they "
                    "would get each other's weights. Make it with st.vocabulary_of(df, column, "
                    "earlier=that model's vocabulary)."
                )


def vocabulary_tensors(model: nn.Module) -> list[str]:
    return [f"{name}.{part}" for name in _vocabularies(model) for part in ("offsets", "text")]


def _vocabularies(model: nn.Module) -> dict[str, Vocabulary]:
    return {name: found for name, found in model.named_modules() if isinstance(found, Vocabulary)}


def _strings(ids: Any) -> pa.Array:
    checks.require(not isinstance(ids, str), "ids", ids, "a list of ids")
    return (ids if isinstance(ids, pa.Array) else pa.array(list(ids))).cast(pa.large_string())


def _frozen(values: np.ndarray) -> nn.Parameter:
    return nn.Parameter(torch.tensor(values), requires_grad=False)


def _array(offsets: Tensor, text: Tensor) -> pa.Array:
    buffers = [pa.py_buffer(tensor.numpy(force=True)) for tensor in (offsets, text)]
    return pa.LargeStringArray.from_buffers(len(offsets) - 1, *buffers)
