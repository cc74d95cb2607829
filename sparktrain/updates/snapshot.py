"""The state of a fit between two rounds, as named parts, and sending only what changed in it."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

from torch import Tensor

from sparktrain.model.inventory import FLAGS
from sparktrain.model.weights import Tensors
from sparktrain.updates import spill
from sparktrain.updates.optim.row_kernels import write_rows

# A parameter's values in training, where others are scored and returned.
IN_TRAINING = ":in_training"
# What a moving average needs beside the weights.
AVERAGE = ":average"
LOSS_SCALE = ":loss_scale"


@dataclass(frozen=True)
class Snapshot:
    """The tensors from which any worker can go on with a fit.

    Each part belongs to the class that writes and restores it. Engines and checkpoints carry the
    parts by name, without looking into them. On the driver, all but the weights may be spilled.

    Attributes:
        weights: The trainable parameters, the saved buffers, and whatever else training changed.
        optimizer: Its state, and what else only further training needs, such as modules' modes.
        outer: The outer optimizer's state.
    """

    weights: Tensors = field(default_factory=dict)
    optimizer: Mapping[str, Tensor] = field(default_factory=dict)
    outer: Mapping[str, Tensor] = field(default_factory=dict)

    @classmethod
    def part_names(cls) -> list[str]:
        return [part.name for part in fields(cls)]

    def parts(self) -> dict[str, Mapping[str, Tensor]]:
        """`Snapshot(**parts)` is the way back."""
        return {name: getattr(self, name) for name in self.part_names()}

    def without(self, *suffixes: str) -> "Snapshot":
        kept = (key for key in self.optimizer if not key.endswith(suffixes))
        return replace(self, optimizer=spill.subset(self.optimizer, kept))

    def only(self, *suffixes: str) -> Tensors:
        """These entries of the part `optimizer`."""
        return {key: self.optimizer[key] for key in self.optimizer if key.endswith(suffixes)}

    def raw_weights(self) -> Tensors:
        """The values that training goes on from, where they are not those of `weights`."""
        return {key.removesuffix(IN_TRAINING): t for key, t in self.only(IN_TRAINING).items()}

    def for_gradients(self) -> "Snapshot":
        """What a worker needs if it never steps an optimizer."""
        return Snapshot(self.weights, self.only(*FLAGS, IN_TRAINING, LOSS_SCALE))


class RowPatch(NamedTuple):
    """The changed rows of a table or of its optimizer state.

    `fill` is the value of all other rows, for a receiver that holds no earlier form of the tensor.
    """

    rows: Tensor
    values: Tensor
    length: int
    fill: float

    def onto(self, earlier: Tensor | None) -> Tensor:
        if earlier is None:
            result = self.values.new_full((self.length, self.values.shape[1]), self.fill)
        elif len(self.rows):
            result = earlier.to(self.values.dtype, copy=True)
        else:
            return earlier
        write_rows(result, self.rows, self.values)
        return result


class Held(NamedTuple):
    """For each wanted part, the tensors that the receiver has, and the round that they precede."""

    names: Mapping[str, Collection[str]]
    before_round: Mapping[str, int]


@dataclass(frozen=True)
class SnapshotPatch:
    """Some parts of the snapshot before `next_round`, less the rows that the receiver has.

    An entry is None if it was sent ahead.
    """

    parts: Mapping[str, dict[str, Tensor | RowPatch | None]]
    next_round: int

    def send_ahead(self, send: Callable[[object], None]) -> None:
        """Hand over what the receiver should spill, one tensor at a time."""
        for part, entries in self.parts.items():
            for name in spill.worth_spilling(entries) if part != "weights" else ():
                send(entries[name])
                entries[name] = None

    def onto(self, earlier: Snapshot, ahead: Iterable[Tensor | spill.Spilled] = ()) -> Snapshot:
        """A new snapshot. Parts that the patch lacks are the earlier one's."""
        parts = earlier.parts()
        ahead = iter(ahead)

        def whole(part: str, name: str) -> Tensor | spill.Spilled:
            if (entry := self.parts[part][name]) is None:
                return next(ahead)
            return entry.onto(parts[part].get(name)) if isinstance(entry, RowPatch) else entry

        patched: dict[str, Any] = {
            part: spill.as_tensors({name: whole(part, name) for name in entries})
            for part, entries in self.parts.items()
        }
        return replace(earlier, **patched)


class SnapshotMirror:
    """The driver's copy of the workers' state, which it brings up to date with patches.

    It begins as the snapshot that the workers started from, and stays true if they start again
    from that or a later one and replay the same rounds.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._before_round = dict.fromkeys(Snapshot.part_names(), 0)

    def held(self, parts: Iterable[str]) -> Held:
        """The request for these parts."""
        known = self.snapshot.parts()
        return Held({part: set(known[part]) for part in parts}, dict(self._before_round))

    def update(
        self, patch: SnapshotPatch, ahead: Iterable[Tensor | spill.Spilled] = ()
    ) -> Snapshot:
        self.snapshot = patch.onto(self.snapshot, ahead)
        self._before_round |= dict.fromkeys(patch.parts, patch.next_round)
        return self.snapshot
