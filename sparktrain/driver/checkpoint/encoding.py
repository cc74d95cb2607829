"""A fit's state as safetensors and JSON, so that loading it runs no code."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from sparktrain.core.records import Progress, Score
from sparktrain.data.split import Draw, Method, Split
from sparktrain.data.summary import TableSummary
from sparktrain.driver.state import Counters, FitState
from sparktrain.model.weights import Tensors, memory_of
from sparktrain.updates import spill


def _as_attributes(keys: str) -> dict[str, str]:
    return {key: key for key in keys.split()}


# The manifest's keys, which never change, and the attributes that they are read into.
_PLAIN = _as_attributes(
    "score_name strategy optimizer outer_optimizer layout steps_per_epoch worker_timings"
)
_COUNTERS = _as_attributes(
    "epoch step round iteration examples optimizer_steps epoch_optimizer_steps unscored_loss "
    "unscored_weight bytes_exchanged"
)
_DRAW = _as_attributes("seed columns cut")
_SCORE = _as_attributes("epoch round value")
_TABLE = {"rows": "rows", "checksums": "checksums", "marks": "squares", "split": "split"}

# The columns of a history file, which are stored keys too.
_COLUMNS = {
    **dict.fromkeys(("epoch", "round", "iteration", "examples"), torch.int64),
    **dict.fromkeys(("loss", "elapsed"), torch.float64),
    **dict.fromkeys(("epoch_done", "maximize"), torch.bool),
}
_OPTIONAL_COLUMNS = ("score", "best_score")
_TIMING_COLUMNS = ("data", "compute", "exchange", "waiting", "scoring")
_METRIC_COLUMN = re.compile(r"metric (?P<index>\d+) \[(?P<name>.*)\]", re.DOTALL)


# safetensors holds only dense, real tensors. Others are stored in parts, as "NAME::PART".
_PART = re.compile(r"(?P<name>.*)::(?P<part>complex|indices|blocksize|values|sparse_[a-z]{3})")


def encode_tensors(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    return b"".join(stream_tensors(tensors, metadata))


def stream_tensors(
    tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None
) -> Iterator[bytes | memoryview]:
    """The bytes of `safetensors.torch.save`, which would hold the whole file in memory."""
    from safetensors.torch import save

    forms = spill.forms(tensors)
    parts = dict(part for name, form in forms.items() for part in _parts(name, form.detach()))
    # From empty tensors, the library gives each entry's type, order and values to an element.
    empty = {name: torch.empty(0, 1, dtype=part.dtype) for name, part in parts.items()}
    header = json.loads(save(empty, metadata)[8:])
    names = [name for name in header if name in parts]
    end = 0
    for name in names:
        part = parts[name]
        shape = [*part.shape[:-1], *(size * header[name]["shape"][1] for size in part.shape[-1:])]
        header[name].update(shape=shape, data_offsets=[end, end + part.nbytes])
        end += part.nbytes
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    yield from (memory_of(tensors[name] if parts[name].is_meta else parts[name]) for name in names)


def _parts(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    if tensor.layout != torch.strided:
        entries = tensor.to_sparse_coo().coalesce()
        yield f"{name}::{str(tensor.layout).removeprefix('torch.')}", torch.tensor(tensor.shape)
        yield f"{name}::indices", entries.indices()
        yield from _parts(f"{name}::values", entries.values())
        if tensor.layout in (torch.sparse_bsr, torch.sparse_bsc):
            yield f"{name}::blocksize", torch.tensor(tensor.values().shape[1:3])
    elif tensor.is_complex():
        yield f"{name}::complex", torch.view_as_real(tensor.resolve_conj())
    else:
        yield name, tensor


def decode_tensors(content: bytes) -> Tensors:
    from safetensors.torch import load

    tensors = load(content)
    # Longest first, so that complex values are whole before the sparse tensor that holds them.
    for key in sorted(tensors, key=lambda key: key.count("::"), reverse=True):
        if not (match := _PART.fullmatch(key)):
            continue
        name, part = match.groups()
        if part == "complex":
            tensors[name] = torch.view_as_complex(tensors.pop(key))
        elif part.startswith("sparse_"):
            indices = tensors.pop(f"{name}::indices")
            values = tensors.pop(f"{name}::values")
            shape = tensors.pop(key).tolist()
            block = tensors.pop(f"{name}::blocksize", None)
            entries = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
            tensors[name] = entries.coalesce().to_sparse(
                layout=getattr(torch, part), blocksize=None if block is None else block.tolist()
            )
    return tensors


def encode_history(rounds: Sequence[Progress]) -> bytes:
    return encode_tensors(history_columns(rounds))


def history_columns(rounds: Sequence[Progress]) -> Tensors:
    """Tensors, which unlike JSON hold NaN and infinity."""
    columns = {
        name: torch.tensor([getattr(p, name) for p in rounds], dtype=dtype)
        for name, dtype in _COLUMNS.items()
    }
    for name in _OPTIONAL_COLUMNS:
        values = [getattr(p, name) for p in rounds]
        columns[f"has_{name}"] = torch.tensor([value is not None for value in values])
        columns[name] = torch.tensor([0 if v is None else v for v in values], dtype=torch.float64)
    for phase in _TIMING_COLUMNS:
        columns[phase] = torch.tensor([p.timings[phase] for p in rounds], dtype=torch.float64)
    for index, name in enumerate(dict.fromkeys(name for p in rounds for name in p.metrics)):
        present = [(i, p.metrics[name]) for i, p in enumerate(rounds) if name in p.metrics]
        columns[f"metric {index} [{name}]"] = torch.tensor(present, dtype=torch.float64)
    rates = [(i, rate) for i, p in enumerate(rounds) for rate in p.learning_rates]
    columns["learning_rates"] = torch.tensor(rates, dtype=torch.float64)
    return columns


def decode_history(content: bytes) -> list[Progress]:
    columns = {name: tensor.tolist() for name, tensor in decode_tensors(content).items()}
    # These columns hold pairs of a row and a value. Version 0.1 wrote none of them.
    metrics: defaultdict[float, dict[str, float]] = defaultdict(dict)
    matches = filter(None, map(_METRIC_COLUMN.fullmatch, columns))
    for match in sorted(matches, key=lambda match: int(match["index"])):
        for row, value in columns[match[0]]:
            metrics[row][match["name"]] = value
    rates: defaultdict[float, list[float]] = defaultdict(list)
    for row, rate in columns.get("learning_rates", ()):
        rates[row].append(rate)
    return [
        Progress(
            **{name: columns[name][i] for name in _COLUMNS},
            **{name: columns[name][i] for name in _OPTIONAL_COLUMNS if columns[f"has_{name}"][i]},
            timings={phase: columns[phase][i] for phase in _TIMING_COLUMNS},
            metrics=metrics[i],
            learning_rates=tuple(rates[i]),
        )
        for i in range(len(columns["round"]))
    ]


def encode_plain(state: FitState) -> dict[str, Any]:
    """All of the state but its tensors and its history."""
    return {
        "counters": _encoded(state.counters, _COUNTERS),
        "best": _encoded(state.best, _SCORE) if state.best else None,
        "training": _encoded(state.training, _TABLE),
        "validation": _encoded(state.validation, _TABLE) | _encoded_draw(state.validation.draw),
        **_encoded(state, _PLAIN),
    }


def decode_plain(plain: Mapping[str, Any]) -> FitState:
    return FitState(
        counters=Counters(**_decoded(plain["counters"], _COUNTERS)),
        best=Score(**_decoded(plain["best"], _SCORE)) if plain["best"] else None,
        training=_table(plain["training"]),
        validation=_table(plain["validation"]),
        **_decoded(plain, _PLAIN),
    )


def _encoded_draw(draw: Draw | None) -> dict[str, Any]:
    return {"draw": {"split": asdict(draw.split), **_encoded(draw, _DRAW)}} if draw else {}


def _table(stored: Mapping[str, Any]) -> TableSummary:
    table = TableSummary(**_decoded(stored, _TABLE))
    if not table.split:
        return table
    table.split = Method(table.split)
    if draw := stored.get("draw"):
        table.draw = Draw(Split(**draw["split"]), table.split, **_decoded(draw, _DRAW))
    return table


def _encoded(record: object, attributes: Mapping[str, str]) -> dict[str, Any]:
    return {key: getattr(record, attribute) for key, attribute in attributes.items()}


def _decoded(stored: Mapping[str, object], attributes: Mapping[str, str]) -> dict[str, Any]:
    """What an older checkpoint lacks keeps its default."""
    return {attribute: stored[key] for key, attribute in attributes.items() if key in stored}
