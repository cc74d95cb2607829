"""What a worker's listeners and the user's functions remember, carried from task to task."""

import hashlib
import io
import pickle
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from sparktrain.core.errors import ConfigError
from sparktrain.model.copying.references import share_state
from sparktrain.model.hooks import Step, moved_step
from sparktrain.net import pickling
from sparktrain.worker.spec import WorkerSpec

_FUNCTIONS = ("collate", "train_collate", "loss", "train_step", "validation_step")

Digests = dict[str, bytes]


def digests(spec: WorkerSpec, live: Collection[object] = ()) -> Digests:
    """Of the user's functions, by which `saved` tells those that change, as a counter does."""
    found = {}
    for name in _FUNCTIONS:
        function = getattr(spec.config, name)
        if not type(function).__module__.startswith(("sparktrain.", "torch.")):
            # One that has opened a file or a connection does so again in the next task.
            with suppress(TypeError, pickle.PicklingError):
                found[name] = hashlib.sha256(_pickled(function, spec.model, live)).digest()
    return found


def saved(
    spec: WorkerSpec, first: Digests, live: Collection[object], step: Step | None = None
) -> bytes:
    """`first` are the digests of the spec as it was sent, and `live` the worker's optimizers."""
    changed = {name for name, digest in digests(spec, live).items() if digest != first.get(name)}
    functions = {
        name: function
        for name in _FUNCTIONS
        if (function := getattr(spec.config, name)) is not None
        and (name in changed or (spec.listeners and share_state(function, spec.listeners)))
    }
    if not spec.listeners and not functions:
        return b""
    # The next task may have another GPU.
    light = step and moved_step(step, None, [], torch.device("cpu"))
    return _pickled((spec.listeners, functions, light), spec.model, live)


def _pickled(value: object, model: nn.Module, live: Collection[object]) -> bytes:
    """With names in place of the model's parts, since the next task has another copy."""
    names = {id(part): name for name, part in _parts_of(model).items()}

    def name_of(part: object) -> str | None:
        if any(part is optimizer for optimizer in live):
            raise ConfigError(
                "train_step or a listener keeps an optimizer between calls, but on the jobs engine "
                "each job has new ones. Use those that train_step is given, and for a scheduler "
                "TrainingConfig(schedule=)."
            )
        return names.get(id(part))

    return pickling.dumps(value, persistent_id=name_of)


def restored(spec: WorkerSpec, state: bytes | None) -> tuple[WorkerSpec, Step | None]:
    if not state:
        return spec, None
    unpickler = _Unpickler(io.BytesIO(state))
    unpickler.parts = _parts_of(spec.model)
    listeners, functions, step = unpickler.load()
    config = replace(spec.config, **functions) if functions else spec.config
    return spec.with_parts(spec.model, config, listeners), step


def _parts_of(model: nn.Module) -> dict[str, Any]:
    return dict([*model.named_modules(), *model.named_parameters()])


class _Unpickler(pickle.Unpickler):
    parts: dict[str, Any]

    def persistent_load(self, name: str) -> Any:
        return self.parts[name]
