"""A fit's state as safetensors and JSON, so that loading it runs no code."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from sparktrain.data.summary import TableSummary
from sparktrain.records import PHASES, Progress, Score
from sparktrain.stopping.state import Counters, FitState, weights_of
from sparktrain.updates.replica import Tensors

_PLAIN = (
    "score_name",
    "strategy",
    "optimizer",
    "outer_optimizer",
    "layout",
    "steps_per_epoch",
    "worker_timings",
)
_COLUMNS = {
    **dict.fromkeys(("epoch", "round", "iteration", "examples"), torch.int64),
    **dict.fromkeys(("loss", "elapsed"), torch.float64),
    **dict.fromkeys(("epoch_done", "maximize"), torch.bool),
}
_OPTIONAL_COLUMNS = ("score", "best_score")


def encode_tensors(tensors: Mapping[str, Tensor]) -> bytes:
    from safetensors.torch import save

    # safetensors refuses tensors that share memory, as tied weights do.
    layout = torch.contiguous_format
    return save({name: t.detach().clone(memory_format=layout) for name, t in tensors.items()})


def decode_tensors(content: bytes) -> Tensors:
    from safetensors.torch import load

    return load(content)


def encode_weights(model: nn.Module, weights: Tensors) -> bytes:
    """The whole state dict, with `weights` in place of the model's own."""
    own = weights_of(model)
    return encode_tensors({key: weights.get(n, own[n]) for key, n in stored_keys(model).items()})


def decode_weights(model: nn.Module, stored: Tensors) -> Tensors:
    return {name: stored[key] for key, name in stored_keys(model).items()}


def stored_keys(model: nn.Module) -> dict[str, str]:
    """For each key of a weights file, our name for its tensor. A tied tensor has several keys."""
    held = {id(t): name for name, t in (*model.named_parameters(), *model.named_buffers())}
    state = model.state_dict(keep_vars=True)
    keys = {key: held[id(tensor)] for key, tensor in state.items() if id(tensor) in held}
    # A state-dict hook can hide a parameter, which must not be lost for that.
    listed = set(keys.values())
    return keys | {name: name for name in weights_of(model) if name not in listed}


def encode_history(rounds: Sequence[Progress]) -> bytes:
    """As columns, which unlike JSON hold NaN and infinity."""
    columns = {
        name: torch.tensor([getattr(p, name) for p in rounds], dtype=dtype)
        for name, dtype in _COLUMNS.items()
    }
    for name in _OPTIONAL_COLUMNS:
        values = [getattr(p, name) for p in rounds]
        columns[f"has_{name}"] = torch.tensor([value is not None for value in values])
        columns[name] = torch.tensor([0 if v is None else v for v in values], dtype=torch.float64)
    for phase in PHASES:
        columns[phase] = torch.tensor([p.timings[phase] for p in rounds], dtype=torch.float64)
    return encode_tensors(columns)


def decode_history(content: bytes) -> list[Progress]:
    columns = {name: tensor.tolist() for name, tensor in decode_tensors(content).items()}
    return [
        Progress(
            **{name: columns[name][i] for name in _COLUMNS},
            **{name: columns[name][i] for name in _OPTIONAL_COLUMNS if columns[f"has_{name}"][i]},
            timings={phase: columns[phase][i] for phase in PHASES},
        )
        for i in range(len(columns["round"]))
    ]


def encode_plain(state: FitState) -> dict[str, Any]:
    """All of the state but its tensors and its history."""
    return {
        "counters": asdict(state.counters),
        "best": state.best._asdict() if state.best else None,
        "training": asdict(state.training),
        "validation": asdict(state.validation),
        **{name: getattr(state, name) for name in _PLAIN},
    }


def decode_plain(plain: Mapping[str, Any]) -> FitState:
    return FitState(
        counters=Counters(**plain["counters"]),
        best=Score(**plain["best"]) if plain["best"] else None,
        training=TableSummary(**plain["training"]),
        validation=TableSummary(**plain["validation"]),
        **{name: plain[name] for name in _PLAIN},
    )
