"""What some weights compute on a few rows, by which a checkpoint recognises the code that made it.

Rows stay on their workers. They are known by their hashes, so a resume finds them wherever they
lie. They go through the model together, and some alone too, for when other workers part them.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from sparktrain.core import watchdog
from sparktrain.core.devices import borrowed_process
from sparktrain.core.log import log
from sparktrain.core.seeding import seed_everything
from sparktrain.data.shard import Shard, ShardWriter
from sparktrain.data.summary import hashes_of
from sparktrain.model.generators import all_seeded, reseeded
from sparktrain.model.loss.objective import Objective
from sparktrain.model.modes import Modes
from sparktrain.model.sketch import MadeUpCall, sketch
from sparktrain.model.weights import Tensors, load_weights
from sparktrain.worker.evaluation import objective_for
from sparktrain.worker.spec import WorkerSpec

# The rows are chosen among a worker's first.
_FIRST_ROWS = 64
_ROWS_TOGETHER = 8
_ROWS_ALONE = 4
_BYTES_HASHED_AT_ONCE = 2**22

# Numbers this close are the same. Others are held against the spread of some trials.
_SAME = 1e-4
_TRIALS = 8
_SPREADS = 10
# How far a trial moves each weight, to show what another machine's rounding can do.
_FLOAT32_ROUNDING = 1e-6
_TF32_ROUNDING = 2e-4
_CPU = "cpu"


class Reading(NamedTuple):
    """Stored in manifests, so its meaning never changes.

    Attributes:
        rows: The hashes of the batch's rows.
        numbers: Three that sum up the output, and the loss.
    """

    rows: Sequence[int]
    training: bool
    numbers: Sequence[float]


@dataclass(frozen=True)
class Witness:
    """`device` and `torch` say where else the same seed gives the same draws."""

    readings: Sequence[Reading]
    device: str
    torch: str
    made_up: MadeUpCall | None


class Verdict(NamedTuple):
    """`compared` counts the readings whose rows a worker has, and `changed` names what differs."""

    compared: int
    changed: frozenset[str]


class Subject(NamedTuple):
    """What a worker examines: the spec as its fit began, the present weights, and its rows."""

    spec: WorkerSpec
    weights: Tensors
    device: torch.device
    shards: Iterable[Shard]


T = TypeVar("T")
Examination = Callable[[Subject], T]


def take(subject: Subject) -> Witness:
    """Of the first training rows, among them those with the lowest and the highest label."""
    shard = next(iter(subject.shards))
    count = min(shard.rows, _FIRST_ROWS)
    decoded = shard.decoded(np.arange(count))
    first = Shard.of(subject.spec.plan, count, decoded)
    hashes = hashes_of(count, decoded)[-1].tolist()
    chosen = [hashes[row] for row in dict.fromkeys([*first.extreme_label_rows(), *range(count)])]
    together = chosen[: min(_ROWS_TOGETHER, subject.spec.config.batch_size)]
    if (batching := subject.spec.plan.batching) and batching.max_tokens:
        together = together[: batching.max_tokens // max(1, first.keys.max())]
    batches = dict.fromkeys([tuple(together), *((row,) for row in chosen[:_ROWS_ALONE])])
    wanted = [Reading(rows, training, ()) for training in (False, True) for rows in batches]
    found = _read(subject, first, hashes, wanted)
    readings = [r._replace(numbers=n) for r, n in zip(wanted, found, strict=True) if n]
    made_up = _made_up_call(subject, first)
    return Witness(readings, _device_name(subject.device), _torch_version(), made_up)


def _made_up_call(subject: Subject, shard: Shard) -> MadeUpCall | None:
    spec = _with_weights(subject)
    rows = np.resize(np.arange(shard.rows), spec.fewest_rows)
    with borrowed_process(torch.get_num_threads(), subject.device), suppress(Exception):
        with reseeded(spec.generators(spec.config.collate), 0):
            batch = shard.batch(rows)
        return MadeUpCall.like(batch, spec.model, subject.device)
    return None


def _with_weights(subject: Subject) -> WorkerSpec:
    """A copy, so that neither training nor an earlier call shows in what it computes."""
    spec = subject.spec.copy()
    load_weights(spec.model.to(subject.device), subject.weights)
    return spec


def compare(stored: Witness, all_rows: bool, subject: Subject) -> Verdict:
    """Take the stored readings again. Without `all_rows`, only the first rows are searched."""
    shard, hashes = _find(subject, {row for r in stored.readings for row in r.rows}, all_rows)
    readings = [reading for reading in stored.readings if set(reading.rows) <= set(hashes)]
    if not readings:
        return Verdict(0, frozenset())
    before = np.array([reading.numbers for reading in readings])

    def read(seed: int = 0, trial: int = 0, rounding: float = 0.0) -> np.ndarray:
        found = _read(subject, shard, hashes, readings, seed, trial, rounding)
        return np.array([numbers or [math.nan] * before.shape[1] for numbers in found])

    now = read()
    differs = ~np.isclose(now, before, rtol=_SAME, atol=0)
    training = np.array([reading.training for reading in readings])
    if differs.any():
        devices = {stored.device, _device_name(subject.device)}
        same_draws = len(devices) == 1 and stored.torch == _torch_version()
        rounding = _FLOAT32_ROUNDING if devices == {_CPU} else _TF32_ROUNDING
        trials = [read(0 if same_draws else trial, trial, rounding) for trial in range(_TRIALS)]
        spreads = np.ptp([now, *trials], axis=0)
        # The largest of a mode's, because a coin may fall the same way in all trials of one batch.
        for mode in (training, ~training):
            noise = np.nan_to_num(spreads[mode]).max(axis=0, initial=0)
            differs[mode] &= np.abs(now - before)[mode] > _SPREADS * noise
    changed = {
        f"the {part} in {'training' if mode else 'eval'} mode"
        for row, mode in zip(differs, training, strict=True)
        for part, is_changed in (("output", row[:-1].any()), ("loss", row[-1]))
        if is_changed
    }
    return Verdict(int(np.isfinite(now).all(axis=1).sum()), frozenset(changed))


def _find(subject: Subject, wanted: set[int], all_rows: bool) -> tuple[Shard, list[int]]:
    """Those of these rows that the worker has, and their hashes."""
    writer = ShardWriter(subject.spec.plan)
    found: list[int] = []
    for shard, rows in _row_ranges(subject.shards):
        hashes = hashes_of(len(rows), shard.decoded(rows))[-1]
        hits = np.flatnonzero(np.isin(hashes, np.array([*wanted - set(found)], np.uint64)))
        hits = hits[np.unique(hashes[hits], return_index=True)[1]]
        if len(hits):
            writer.write(len(hits), shard.decoded(rows[hits]))
            found += hashes[hits].tolist()
        if not all_rows or len(found) == len(wanted):
            break
    return writer.finish(), found


def _row_ranges(shards: Iterable[Shard]) -> Iterator[tuple[Shard, np.ndarray]]:
    """First `_FIRST_ROWS`, and then some megabytes at a time."""
    size = _FIRST_ROWS
    for shard in shards:
        start = 0
        while start < shard.rows:
            yield shard, np.arange(start, min(start + size, shard.rows))
            start += size
            size = max(_FIRST_ROWS, shard.rows_in(_BYTES_HASHED_AT_ONCE))
            shard.release()
            watchdog.tick()


def _read(
    subject: Subject,
    shard: Shard,
    hashes: list[int],
    readings: Sequence[Reading],
    seed: int = 0,
    trial: int = 0,
    rounding: float = 0.0,
) -> list[list[float]]:
    """Each one's numbers.

    A batch that the user's code cannot take has none: that must not end a fit that can train.
    `seed` is for the code's own draws, and `trial` for the `rounding` of the weights.
    """
    device = subject.device
    found: list[list[float]] = []
    with borrowed_process(torch.get_num_threads(), device):
        spec = _with_weights(subject)
        seed_everything(trial, device)
        _round_off(spec.model, rounding)
        modes = Modes(spec.model)
        config = spec.config
        generators = spec.generators(config.collate, config.train_collate)
        for reading in readings:
            plan = spec.training_plan if reading.training else spec.plan
            objective = objective_for(replace(spec, plan=plan), device)
            rows = np.array([hashes.index(row) for row in reading.rows])
            rows = np.resize(rows, max(len(rows), spec.fewest_rows))
            modes.enter_training()
            mode = nullcontext() if reading.training else objective.evaluating()
            try:
                with objective.undone(), mode, all_seeded(generators, seed, device):
                    found.append(_numbers(objective, replace(shard, plan=plan), rows))
            except Exception as error:
                log.debug("a batch gave no reading: %s", type(error).__name__)
                found.append([])
    return found


def _numbers(objective: Objective, shard: Shard, rows: np.ndarray) -> list[float]:
    batch = shard.batch(rows)
    if batch.groups is not None:
        batch.groups.zero_()  # A resume may find a row's copy, which is in another group.
    batch = batch.to(objective.device)

    def run() -> list[float]:
        output = objective.output(batch)
        loss = float(objective.loss(output, batch)[0].detach()) if objective.has_loss else 0.0
        return np.nan_to_num([*sketch(output), loss], posinf=0, neginf=0).tolist()

    return objective.forward.without_training(run)


@torch.no_grad()
def _round_off(model: torch.nn.Module, rounding: float) -> None:
    """Frozen parameters are left alone: they may be many, and share the worker's memory."""
    for parameter in model.parameters() if rounding else ():
        if parameter.requires_grad and parameter.layout == torch.strided:
            size = max(rounding, torch.finfo(parameter.dtype).eps / 2)
            parameter.addcmul_(parameter, torch.randn_like(parameter), value=size)


def _device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else _CPU


def _torch_version() -> str:
    return str(torch.__version__)
