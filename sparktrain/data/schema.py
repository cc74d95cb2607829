"""Which columns become which tensors. Worked out on the driver, from the schema alone."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, Literal, NamedTuple

import pyarrow as pa
import torch

from sparktrain.core import checks
from sparktrain.core.config import Collate, Input, Key, Source, Sources, TrainingConfig
from sparktrain.core.errors import ConfigError, DataError
from sparktrain.core.samplers import GroupSampler, LengthSampler, Sampler
from sparktrain.data.batching import Batching

FieldRole = Literal[
    "feature", "feature_mask", "label", "label_mask", "weight", "group", "length", "class"
]
# A plan's last field has one of these if it has a sampler.
SAMPLER_ROLES = ("group", "length", "class")
# Scalar columns of one type that travel as one array, because Spark's cost grows with the columns.
Pack = tuple[str, ...]


_SMALLEST_PACK = 4


class ColumnKind(NamedTuple):
    """A column's innermost type, and how many arrays lie around it."""

    leaf: Literal["float", "integer", "vector", "other"]
    depth: int


@dataclass(frozen=True)
class Field:
    """One tensor of a batch, or one list if `dtype` is None."""

    role: FieldRole
    key: Key  # The forward argument or output name; None for the only one.
    source: Input
    dtype: torch.dtype | None
    joined: bool = False  # Flattened and set side by side as one matrix.
    for_collate: bool = False
    packs: tuple[Pack, ...] = ()

    @property
    def title(self) -> str:
        columns = self.source.columns
        return (
            f"column {columns[0]!r}" if len(columns) == 1 else f"columns {checks.some_of(columns)}"
        )

    @property
    def packed_columns(self) -> list[Pack | str]:
        """The packs, and the columns that are in none."""
        packed = {name for pack in self.packs for name in pack}
        return [*self.packs, *(name for name in self.source.columns if name not in packed)]


@dataclass(frozen=True)
class ReadPlan:
    """A `ReadSpec` resolved against a schema: all that a worker needs to load its rows."""

    fields: tuple[Field, ...]
    types: Mapping[str, str]
    collate: Collate | None
    shuffle: bool
    seed: int
    earlier_seed: int | None = None  # That of a continued fit's validation rows.
    memory: int | None = None  # If set, a task keeps its rows off the disk, in so many bytes.
    sampler: Sampler | None = None
    batching: Batching | None = None  # If the sampler decides where batches end.

    @property
    def group_column(self) -> str | None:
        return self.sampler.column if isinstance(self.sampler, GroupSampler) else None

    @property
    def split_seed(self) -> int:
        return self.seed if self.earlier_seed is None else self.earlier_seed

    @property
    def columns(self) -> list[str]:
        return list(self.types)

    @cached_property
    def packed_columns(self) -> list[Pack | str]:
        """What a fit reads from Spark: all packs, then the columns that travel alone."""
        found = dict.fromkeys(key for field in self.fields for key in field.packed_columns)
        return sorted(found, key=lambda key: isinstance(key, str))

    def with_collate(self, collate: Collate) -> "ReadPlan":
        """For the same stored rows, of which `collate` then gets all features and labels."""
        fields = [replace(f, for_collate=f.role in ("feature", "label")) for f in self.fields]
        return replace(self, fields=tuple(fields), collate=collate)

    def titles(self, role: FieldRole, key: Key = None) -> str:
        found = [f.title for f in self.fields if f.role == role and key in (None, f.key)]
        return "; ".join(found) or "the output of collate"


@dataclass(frozen=True)
class ReadSpec:
    """What to read from a table, and in which order. The fields are those of `TrainingConfig`."""

    features: Sources
    labels: Sources | None = None
    feature_masks: Any = None
    label_masks: Sources | None = None
    weight: Sources | None = None
    collate: Collate | None = None
    shuffle: bool = True
    seed: int = 0
    sampler: Sampler | None = None
    batch_size: int = 1

    @staticmethod
    def of(config: TrainingConfig) -> "ReadSpec":
        return ReadSpec(**{name: getattr(config, name) for name in ReadSpec.__match_args__})

    def plan(self, type_of: Callable[[str], pa.DataType], floats: torch.dtype) -> ReadPlan:
        """`type_of` gives a column's type, and `floats` is the model's floating type."""
        fields: list[Field] = []
        type_of = cache(type_of)
        for role, sources in self._by_role().items():
            for key, source in _keyed(sources):
                spec = _as_input(source)
                if self.collate is not None and role in ("feature", "label"):
                    fields += [
                        _field(role, key, part, False, type_of, floats, for_collate=True)
                        for part in _by_column(spec)
                    ]
                else:
                    joined = len(spec.columns) > 1 or not isinstance(source, str | Input)
                    fields.append(_field(role, key, spec, joined, type_of, floats))
        sampler = self.sampler
        fields += [_sampler_field(sampler, type_of(sampler.column), fields)] if sampler else []
        types = {name: str(type_of(name)) for field in fields for name in field.source.columns}
        plan = ReadPlan(tuple(fields), types, self.collate, self.shuffle, self.seed)
        if isinstance(sampler, GroupSampler | LengthSampler):
            plan = replace(plan, batching=Batching(sampler, self.batch_size))
        return replace(plan, sampler=sampler)

    def _by_role(self) -> dict[FieldRole, Sources | None]:
        masks = self.feature_masks
        if isinstance(masks, str | list | tuple):
            masks = {name: name for name in _as_input(masks).columns}
        return {
            "feature": self.features,
            "feature_mask": masks,
            "label": self.labels,
            "label_mask": self.label_masks,
            "weight": self.weight,
        }


def alias(index: int, name: Pack | str) -> str:
    """The name under which a column or a pack travels."""
    return f"{'c' if isinstance(name, str) else 'p'}{index}"


def is_list(arrow_type: pa.DataType) -> bool:
    return isinstance(arrow_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_number(arrow_type: pa.DataType) -> bool:
    return pa.types.is_floating(arrow_type) or pa.types.is_integer(arrow_type)


def kind_of(arrow_type: pa.DataType) -> ColumnKind:
    depth = 0
    while is_list(arrow_type):
        arrow_type = arrow_type.value_type
        depth = depth + 1
    if pa.types.is_floating(arrow_type) or pa.types.is_decimal(arrow_type):
        return ColumnKind("float", depth)
    if pa.types.is_integer(arrow_type) or pa.types.is_boolean(arrow_type):
        return ColumnKind("integer", depth)
    names = [child.name for child in arrow_type] if pa.types.is_struct(arrow_type) else []
    is_vector = names == ["type", "size", "indices", "values"] and depth == 0
    return ColumnKind("vector" if is_vector else "other", depth)


def float_type(model: torch.nn.Module) -> torch.dtype:
    # A loss module's tensors, which have a slash in their names here, may be of another type.
    named = (*model.named_parameters(), *model.named_buffers())
    tensors = (t for name, t in named if not name.startswith(("loss/", "loss_buffer/")))
    return next((t.dtype for t in tensors if t.is_floating_point()), torch.float32)


def column_names(sources: Sources | None) -> list[str]:
    return [name for _, source in _keyed(sources) for name in _as_input(source).columns]


def _keyed(sources: Sources | None) -> list[tuple[Any, Source]]:
    if sources is None:
        return []
    return list(sources.items()) if isinstance(sources, Mapping) else [(None, sources)]


def _as_input(source: Source) -> Input:
    if isinstance(source, Input):
        return source
    return Input(source) if isinstance(source, str) else Input(*source)


def _by_column(spec: Input) -> list[Input]:
    if len(spec.columns) == 1:
        return [spec]
    if spec.shape is not None:
        raise ConfigError(
            f"Input{spec.columns}: collate receives each column apart, so shape= has nothing to "
            "shape. Join and reshape them in collate."
        )
    return [Input(name, dtype=spec.dtype, fill=spec.fill) for name in spec.columns]


def _field(
    role: FieldRole,
    key: Key,
    spec: Input,
    joined: bool,
    type_of: Callable[[str], pa.DataType],
    floats: torch.dtype,
    for_collate: bool = False,
) -> Field:
    field = Field(role, key, spec, None, joined, for_collate)
    kinds = {name: kind_of(type_of(name)) for name in spec.columns}
    for name, kind in kinds.items():
        if kind.leaf == "other" and for_collate:
            if (spec.dtype, spec.shape, spec.pad) != (None, None, None):
                raise DataError(
                    f"column {name!r} is {type_of(name)}, which collate receives as a list. "
                    "Drop dtype=, shape= and pad= from its st.Input."
                )
            return field
        if kind.leaf == "other":
            raise DataError(
                f"column {name!r} is {type_of(name)}, which a tensor cannot hold. Make it numeric "
                "in Spark (StringIndexer, a cast, or 'struct.field' for a struct's field), or "
                "convert it per batch with TrainingConfig(collate=...)."
            )
        if spec.pad is not None and kind.depth == 0:
            raise DataError(f"pad= needs an array, but column {name!r} is {type_of(name)}.")
    if isinstance(spec.fill, str | bytes):
        raise DataError(f"{field.title} holds numbers, so fill={spec.fill!r} must be a number.")
    integers = not joined and kinds[spec.columns[0]].leaf == "integer"
    scalars: dict[pa.DataType, list[str]] = {}
    for name, kind in kinds.items():
        if kind.depth == 0 and kind.leaf != "vector":
            scalars.setdefault(type_of(name), []).append(name)
    packs = tuple(tuple(names) for names in scalars.values() if len(names) >= _SMALLEST_PACK)
    return replace(field, dtype=spec.dtype or _default_dtype(role, integers, floats), packs=packs)


def _sampler_field(sampler: Sampler, kind: pa.DataType, fields: list[Field]) -> Field:
    name = sampler.column
    if not isinstance(sampler, LengthSampler):
        if pa.types.is_nested(kind) or pa.types.is_null(kind):
            raise DataError(
                f"column {name!r} is {kind}, but {type(sampler).__name__} needs one value a row, "
                "such as a number or a string. Pick one of its parts, or join them with concat_ws."
            )
        role: FieldRole = "group" if isinstance(sampler, GroupSampler) else "class"
        return Field(role, None, Input(name), torch.int64)
    if not is_list(kind) and not pa.types.is_integer(kind):
        raise DataError(
            f"column {name!r} is {kind}, but LengthSampler needs an integer column or an array. "
            "Add a column of lengths, such as a count of tokens or F.length of a text."
        )
    # An array is as long as the model sees it, after its Input has filled and cut it.
    readers = (f.source for f in fields if is_list(kind) and f.source.columns == (name,))
    return Field("length", None, next(readers, Input(name)), torch.int64)


def _default_dtype(role: FieldRole, integers: bool, floats: torch.dtype) -> torch.dtype:
    if role in ("feature_mask", "label_mask"):
        return torch.bool
    if role == "weight":
        return torch.float64
    if integers:
        return torch.int64
    # Half-precision labels would merge class indices above 256.
    return torch.promote_types(floats, torch.float32) if role == "label" else floats
