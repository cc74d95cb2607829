"""Building the user's optimizer, and carrying its state as named tensors."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import (
    SGD,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    NAdam,
    Optimizer,
    RAdam,
    RMSprop,
    SparseAdam,
)

from sparktrain.core import checks, private_apis
from sparktrain.core.config import OptimizerFactory, TrainingConfig
from sparktrain.core.errors import ConfigError
from sparktrain.core.lightning.optimizers import ConfiguredOptimizers
from sparktrain.model.weights import LOSS_PARAMETER, as_real, from_real
from sparktrain.updates.optim.muon import Muon

# By the pattern of an `optimizer` dict. A single one has the key None.
Optimizers = dict[Any, Optimizer]

# These divide each step by the running size of the gradient.
ADAPTIVE = (Adam, AdamW, Adagrad, Adamax, Muon, NAdam, RAdam, RMSprop, SparseAdam)


def _matching(model: nn.Module, setting: str, pattern: str) -> list[nn.Parameter]:
    """A tied parameter answers to each of its names."""
    named = dict(model.named_parameters(remove_duplicate=False))
    found = [p for name, p in named.items() if name == pattern or fnmatchcase(name, pattern)]
    if not found:
        raise ConfigError(
            f"{setting}: {pattern!r} matches no parameter.{checks.near_misses(pattern, named)} "
            f"Use names or glob patterns over {checks.some_of(named)}."
        )
    return found


def mark_trainable(model: nn.Module, patterns: str | Sequence[str] | None) -> dict[str, Tensor]:
    """Set `requires_grad` from the patterns, and return the parameters that have it."""
    if patterns is not None:
        listed = [patterns] if isinstance(patterns, str) else patterns
        chosen = {p for pattern in listed for p in _matching(model, "trainable", pattern)}
        # The patterns choose among the model's own. A loss has its `requires_grad`.
        chosen |= {p for name, p in model.named_parameters() if name.startswith(LOSS_PARAMETER)}
        for parameter in model.parameters():
            has_gradient = parameter.is_floating_point() or parameter.is_complex()
            parameter.requires_grad_(parameter in chosen and has_gradient)
    trainable: dict[str, Tensor] = {n: p for n, p in model.named_parameters() if p.requires_grad}
    if not trainable:
        raise ConfigError("the model has no trainable parameter. Name some with trainable=.")
    if sparse := [name for name, p in trainable.items() if p.layout != torch.strided]:
        raise ConfigError(
            f"the trainable parameters {checks.some_of(sparse)} are sparse. Keep their values in "
            "a dense parameter and their indices in a buffer, and join them in forward."
        )
    # With master weights, each step would have to pass over the whole table.
    tables = sparse_parameters(model)
    if narrow := [name for name, p in trainable.items() if p in tables and has_16_bits(p)]:
        raise ConfigError(
            f"the sparse embeddings {checks.some_of(narrow)} have 16 bits, in which small steps "
            "are rounded away. Keep them in float32 with .float(), or set sparse=False."
        )
    return trainable


def has_16_bits(parameter: Tensor) -> bool:
    return parameter.dtype in (torch.float16, torch.bfloat16)


def sparse_parameters(model: nn.Module) -> set[Tensor]:
    embeddings = (m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    return {module.weight for module in embeddings if module.sparse}


def build_optimizer(
    setting: str, factory: OptimizerFactory, argument: list[Any], allowed: list[Tensor]
) -> Optimizer:
    private_apis.put_off_compiler_import()
    try:
        optimizer = factory(argument)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ConfigError(f"{setting} could not be built from the parameters: {error}") from error
    _check_optimizer(setting, optimizer, allowed)
    return optimizer


def _check_optimizer(setting: str, optimizer: Optimizer, allowed: Iterable[Tensor]) -> None:
    name = type(optimizer).__name__
    if not isinstance(optimizer, Optimizer):
        raise ConfigError(f"{setting} returned a {name}. Return a torch.optim.Optimizer.")
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise ConfigError(
            f"{setting}: {name} evaluates the loss again within a step, and its history cannot be "
            "averaged between workers. Use a first-order optimizer, such as Adam, SGD or Rprop."
        )
    if not set(parameters_of(optimizer)) <= set(allowed):
        raise ConfigError(
            f"{setting} built a {name} over other parameters than the ones it was given. Workers "
            "train copies, so use its argument; for groups by name, use parameter_groups=."
        )


def local_optimizers(
    model: nn.Module, trainable: list[Tensor], config: TrainingConfig
) -> Optimizers:
    if isinstance(config.optimizer, ConfiguredOptimizers):
        configured = config.optimizer(model)
        for optimizer in configured.values():
            _check_optimizer("configure_optimizers", optimizer, [*model.parameters()])
            _prepare("configure_optimizers", optimizer, model, config)
        return configured
    groups = config.parameter_groups or {}
    group_of = _first_matches(model, "parameter_groups", groups, trainable)
    factories: Mapping[Any, OptimizerFactory]
    if isinstance(config.optimizer, Mapping):
        factories = config.optimizer
        pattern_of = _first_matches(model, "optimizer", factories, trainable)
        _check_all_matched(model, [p for p in trainable if p not in pattern_of])
    else:
        factories = {None: config.optimizer}
        pattern_of = {}
    built: Optimizers = {}
    for pattern, factory in factories.items():
        # A pattern may name only frozen parameters, as in the first stage of a fine-tuning.
        if parameters := [p for p in trainable if pattern_of.get(p) == pattern]:
            setting = "optimizer" if pattern is None else f"optimizer[{pattern!r}]"
            argument = _grouped(parameters, groups, group_of)
            built[pattern] = optimizer = build_optimizer(setting, factory, argument, parameters)
            used = {group_of.get(parameter) for parameter in parameters}
            _check_group_settings(optimizer, {k: g for k, g in groups.items() if k in used})
            _prepare(setting, optimizer, model, config)
    return built


def _first_matches(
    model: nn.Module, setting: str, patterns: Iterable[str], trainable: list[Tensor]
) -> dict[Tensor, str]:
    """The first pattern of each trainable parameter that has one."""
    found: dict[Tensor, str] = {}
    for pattern in patterns:
        matched = set(trainable).intersection(_matching(model, setting, pattern))
        if matched and matched <= found.keys() and pattern != "*":
            raise ConfigError(
                f"{setting}: every parameter of {pattern!r} is taken by an earlier pattern. "
                "The first match wins, so list the narrower pattern first."
            )
        found = dict.fromkeys(matched, pattern) | found
    return found


def _check_all_matched(model: nn.Module, unmatched: list[Tensor]) -> None:
    left = set(unmatched)
    if names := [name for name, parameter in model.named_parameters() if parameter in left]:
        raise ConfigError(
            f"optimizer has no pattern for the trainable parameters {checks.some_of(names)}. Add "
            "'*' as its last key, or leave them out of trainable=."
        )


def _grouped(
    parameters: list[Tensor],
    groups: Mapping[str, Mapping[str, Any]],
    group_of: Mapping[Tensor, str],
) -> list[Any]:
    if not groups:
        return list(parameters)
    built = [
        {**settings, "params": [p for p in parameters if group_of.get(p) == pattern]}
        for pattern, settings in (*groups.items(), (None, {}))
    ]
    return [group for group in built if group["params"]]


def _check_group_settings(optimizer: Optimizer, groups: Mapping[str, Mapping[str, Any]]) -> None:
    """torch ignores a setting that it does not know. "name" is a common label for a group."""
    for pattern, settings in groups.items():
        for setting in settings:
            checks.one_of(f"parameter_groups[{pattern!r}]", setting, [*optimizer.defaults, "name"])


def _prepare(setting: str, optimizer: Optimizer, model: nn.Module, config: TrainingConfig) -> None:
    """Refuse what it cannot train, and choose its fastest kernels."""
    name = type(optimizer).__name__
    if config.ema is not None and has_modes(optimizer):
        raise ConfigError(
            f"ema={config.ema} cannot be used with {name}, whose eval() gives the weights to "
            "score. Remove ema, or use another optimizer."
        )
    sparse = sparse_parameters(model)
    for group in optimizer.param_groups:
        if sparse.isdisjoint(group["params"]):
            _fuse(optimizer, group)
        elif type(optimizer).__module__.startswith("torch.") and not isinstance(
            optimizer, SGD | Adagrad | SparseAdam
        ):
            raise ConfigError(
                f"{setting}: {name} cannot take the gradients of an embedding with sparse=True. "
                "Use SGD, Adagrad or SparseAdam, or set sparse=False. A dict gives the embedding "
                "an optimizer of its own, as in optimizer={'items.*': SparseAdam, '*': AdamW}."
            )
    is_fused = all(group.get("fused") for group in optimizer.param_groups)
    if config.precision == "fp16" and type(optimizer) in (Adam, AdamW) and is_fused:
        private_apis.skip_overflows_on_device(optimizer)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _fuse(optimizer: Optimizer, group: dict[str, Any]) -> None:
    chosen = group.get("fused") is not None or group.get("foreach") is not None
    if chosen or group.get("differentiable") or group.get("capturable"):
        return
    parameters = group["params"]
    # Not SGD: its fused form fails on sparse gradients, and when only some parameters have a
    # momentum buffer yet.
    has_kernel = type(optimizer) in (Adam, AdamW) or (
        type(optimizer) is Adagrad and all(p.is_cpu for p in parameters)
    )
    # The CPU kernels walk raw memory, so parameter and gradient must have the same layout.
    if has_kernel and all(p.is_contiguous() and not p.is_complex() for p in parameters):
        group["fused"] = True


def has_modes(optimizer: Optimizer) -> bool:
    """Whether it has train() and eval(), as schedule-free optimizers do."""
    return all(callable(getattr(optimizer, mode, None)) for mode in ("train", "eval"))


def scaled_rates(
    optimizer: Optimizer, group: Mapping[str, object], settings: Mapping[str, Any], scale: float
) -> dict[str, Any]:
    """Those of a group's new `settings` that `adaptive_lr_scale` changes.

    Decoupled weight decay keeps its strength, because averaging does not shrink it.
    """
    if scale == 1 or not settings or not isinstance(optimizer, ADAPTIVE):
        return {}
    scaled = {"lr": settings["lr"] * scale}
    is_decoupled = isinstance(optimizer, AdamW) or group.get("decoupled_weight_decay")
    if is_decoupled and "weight_decay" in settings:
        scaled["weight_decay"] = settings["weight_decay"] / scale
    return scaled


def encode_entry(entry: str, value: Tensor | int | float) -> tuple[str, Tensor]:
    """A kind and a real tensor. Step counts become integers, to merge by maximum."""
    if not isinstance(value, Tensor):
        dtype = torch.int64 if isinstance(value, int) else torch.float64
        return "flag" if isinstance(value, bool) else "number", torch.tensor(value, dtype=dtype)
    if entry == "step":
        return "count", value.long()
    return "complex" if value.is_complex() else "tensor", as_real(value.to_dense())


def decode_entry(kind: str, tensor: Tensor) -> Any:
    if kind in ("flag", "number"):
        return bool(tensor) if kind == "flag" else tensor.item()
    if kind == "complex":
        return from_real(tensor, tensor.dtype.to_complex())
    return tensor.float() if kind == "count" else tensor


def export_state(
    optimizer: Optimizer, named: Mapping[str, Tensor], whole: str = ""
) -> dict[str, Tensor]:
    """Keys are "parameter|class|entry|kind". Entries of the whole optimizer go under `whole`."""
    states = {name: optimizer.state.get(parameter, {}) for name, parameter in named.items()}
    # Some optimizers keep a count under a name, beside the parameters' states.
    shared: dict[Any, Any] = optimizer.state
    states[whole] = {key: value for key, value in shared.items() if isinstance(key, str)}
    exported = {}
    for name, state in states.items():
        for entry, value in state.items():
            if isinstance(value, Tensor | int | float):
                kind, tensor = encode_entry(entry, value)
                exported[f"{name}|{type(optimizer).__name__}|{entry}|{kind}"] = tensor
            elif value is not None:
                raise ConfigError(
                    f"optimizer: {type(optimizer).__name__} keeps a {type(value).__name__} in its "
                    f"state ({entry!r}), which cannot be averaged or stored. Use another "
                    "optimizer, or optimizer_state='reset'."
                )
    return exported


def import_state(
    optimizer: Optimizer,
    named: Mapping[str, Tensor],
    exported: Mapping[str, Tensor],
    whole: str = "",
) -> None:
    """The optimizer takes over the tensors. What is for another optimizer is left out."""
    indices = {parameter: index for index, parameter in enumerate(parameters_of(optimizer))}
    state: dict[int | str, Any] = {}
    for key, tensor in exported.items():
        name, owner, entry, kind = key.rsplit("|", 3)
        if owner != type(optimizer).__name__ or (name != whole and named.get(name) not in indices):
            continue
        entries = state if name == whole else state.setdefault(indices[named[name]], {})
        entries[entry] = decode_entry(kind, tensor)
    groups = optimizer.state_dict()["param_groups"]
    for group in groups:
        # torch searches these for each tensor, which in a list takes quadratic time.
        listed = group["params"]
        span = range(listed[0], listed[-1] + 1) if listed else range(0)
        group["params"] = span if listed == list(span) else listed
    optimizer.load_state_dict({"state": state, "param_groups": groups})
