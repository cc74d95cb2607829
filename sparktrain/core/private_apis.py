"""Every use of a private or undocumented API of torch and its libraries, with its reason.

`net`, `spark` and `tuning` each have such a file for their own library. Check it first when that
is upgraded. A test fails on a private name in any other module.
"""

import inspect
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_GUARD = "__dynamo_disable"
_OUTPUT_REGISTRY = "_CAN_RECORD_REGISTRY"
# The entries of a module's `vars` in which torch registers its tensors.
TENSOR_TABLES = ("_parameters", "_buffers", "_non_persistent_buffers_set")
# The key, in a GradScaler's state_dict, of its count towards a larger scale.
STEPS_SINCE_SCALED = "_growth_tracker"


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """They can be registered, but not listed. A wrapper around `step` counts as one."""
    hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(hooks) or "step" in vars(optimizer)


def step(optimizer: torch.optim.Optimizer) -> None:
    """`optimizer.step()`, which would import torch's compiler only to keep it out of the step.

    That import takes a second. Without hooks, the wrappers of torch's own steps do no more.
    """
    own = sys.modules[torch.optim.Optimizer.__module__]
    hooks = own._global_optimizer_pre_hooks or own._global_optimizer_post_hooks
    is_stock = type(optimizer).__module__.startswith("torch.optim.")
    if hooks or not is_stock or has_step_hooks(optimizer):
        optimizer.step()
        return
    with torch.set_grad_enabled(optimizer.defaults.get("differentiable", False)):
        inspect.unwrap(type(optimizer).step)(optimizer)


@cache
def put_off_compiler_import() -> None:
    """As `step`, for an optimizer's other methods, which keep the compiler's guard in a cache.

    Nothing is being compiled while the compiler is not imported. After that, the guard is back.
    """

    def call(guarded: Any, *args: Any, **kwargs: Any) -> Any:
        if "torch._dynamo" not in sys.modules:
            return guarded.__wrapped__(*args, **kwargs)
        vars(guarded.__wrapped__).pop(_GUARD, None)
        return guarded(*args, **kwargs)

    for name in ("add_param_group", "state_dict", "load_state_dict", "zero_grad"):
        guarded = getattr(torch.optim.Optimizer, name)
        if hasattr(guarded, "__wrapped__"):
            vars(guarded.__wrapped__).setdefault(_GUARD, partial(call, guarded))


def mark_stepped(optimizer: Any) -> None:
    """A scheduler warns if it steps before its optimizer has."""
    optimizer._opt_called = True


@contextmanager
def as_default_group(group: Any) -> Iterator[None]:
    """`init_process_group` would register a backend, and replace `sys.excepthook`, for good."""
    before = dist.GroupMember.WORLD
    dist.GroupMember.WORLD = group
    try:
        yield
    finally:
        dist.GroupMember.WORLD = before


def gloo_group(store: dist.Store, rank: int, size: int, address: str, timeout: float) -> Any:
    """A group outside torch's global state, which a reused Python worker must not inherit.

    The public constructor binds to whatever the host's name resolves to, often loopback. The
    public remedy needs an interface's name, where only an address is known.
    """
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._timeout = timedelta(seconds=timeout)
    options._threads = 1
    chosen = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    device = (
        gloo.create_device(interface=chosen) if chosen else gloo.create_device(hostname=address)
    )
    options._devices = [device]
    return gloo(store, rank, size, options)


def nccl_group(store: dist.Store, rank: int, size: int, timeout: float) -> Any:
    """As for gloo: `init_process_group` would leave global state in a reused Python worker."""
    nccl: Any = dist.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = timedelta(seconds=timeout)
    return nccl(dist.PrefixStore("nccl", store), rank, size, options)


def abort_nccl(group: Any) -> None:
    """`destroy_process_group` knows only global groups. Before torch 2.6 the method was private."""
    (getattr(group, "abort", None) or group._shutdown)()


def state_reductions(metric: Any) -> dict[str, Callable[[Any], Any] | None]:
    """`Metric.merge_state` refuses several stock metrics, such as Pearson's correlation."""
    return metric._reductions


def take_counts(metric: Any, counted: Any) -> None:
    """Without the value that `counted` may have cached. `compute` warns if no update is counted."""
    for name in (*state_reductions(counted), "_update_count"):
        if name in vars(counted):
            setattr(metric, name, getattr(counted, name))


def tensor_hooks(tensor: Tensor) -> dict[str, Any]:
    """By attribute. torch has no public way to read them, and its pickles leave them out."""
    return {name: hooks for name in _TENSOR_HOOKS if (hooks := getattr(tensor, name))}


def skip_overflows_on_device(optimizer: Any) -> None:
    """Spare `GradScaler` a read of the device, as Adam does if it is built with fused=True."""
    optimizer._step_supports_amp_scaling = True


def lazy_clone(tensor: Tensor) -> Tensor:
    """torch's copy-on-write clone has no public name yet."""
    return torch._lazy_clone(tensor)


def data_address(tensor: Tensor) -> int:
    """The public `data_ptr` counts as a write, and so ends a lazy clone's sharing."""
    return torch._C._data_address(tensor)  # type: ignore[attr-defined]


def version(tensor: Tensor) -> int:
    """How often the tensor was written in place."""
    return tensor._version


def direct_parameters(module: nn.Module) -> Mapping[str, Tensor | None]:
    """The live table. The public iterators skip None, and are too slow for every round."""
    return module._parameters


def direct_buffers(module: nn.Module) -> Mapping[str, Tensor | None]:
    """As `direct_parameters`."""
    return module._buffers


def direct_modules(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """As `direct_parameters`."""
    return module._modules


def non_persistent_buffers(module: nn.Module) -> Collection[str]:
    """Only `state_dict` tells in public, and it runs hooks. A scripted module has none."""
    return getattr(module, "_non_persistent_buffers_set", ())


def has_forward_pre_hooks(module: nn.Module) -> bool:
    """torch has no public way to list a module's hooks."""
    return bool(module._forward_pre_hooks)


def view_base(tensor: Tensor) -> Tensor | None:
    """The tensor that gradients reach through a view."""
    return tensor._base


def as_leaf_of_class(kind: type[Tensor], tensor: Tensor, requires_grad: bool) -> Tensor:
    """As `nn.Parameter` does it. The public `as_subclass` makes a view."""
    return Tensor._make_subclass(kind, tensor, requires_grad)


def last_hook_id(module: nn.Module) -> int | None:
    """Hooks are keyed by a counter of the process, so in another a new one could replace them."""
    held = [hooks for name, hooks in vars(module).items() if name.endswith("_hooks")]
    held += [
        h for p in module._parameters.values() if p is not None for h in tensor_hooks(p).values()
    ]
    keys = (key for hooks in held if isinstance(hooks, dict) for key in hooks)
    return max((key for key in keys if isinstance(key, int)), default=None)


def reserve_hook_ids(last: int) -> None:
    RemovableHandle.next_id = max(RemovableHandle.next_id, last + 1)


def exported_state(module: nn.Module) -> dict[str, Any] | None:
    """What an exported program needs to run: not its graph, or the hooks that read that."""
    # A branch of torch.cond is a module of its own, which only its tracer marks as exported.
    tracer = getattr(vars(module).get("_tracer_cls"), "__name__", None)
    if "_in_spec" not in vars(module) and tracer != "_ModuleStackTracer":
        return None
    unused = ("_graph", "meta", "shape_env", "range_constraints")
    hooks = module._forward_pre_hooks.copy()
    for key, hook in module._forward_pre_hooks.items():
        if getattr(hook, "__module__", None) == "torch.export._unlift":
            del hooks[key]
    state = {name: value for name, value in vars(module).items() if name not in unused}
    children = {name: _unwrapped_guards(child) for name, child in module._modules.items()}
    return state | {"_forward_pre_hooks": hooks, "_modules": children}


def _unwrapped_guards(module: Any) -> Any:
    """An exported program's input checks, without a compiler setting that cannot be pickled."""
    if type(module).__name__ != "GuardsFn" or not module.forward.__closure__:
        return module
    guards = type(module)()
    enclosed = (cell.cell_contents for cell in module.forward.__closure__)
    guards.forward = next(value for value in enclosed if isinstance(value, FunctionType))
    return guards


def records_outputs(module: nn.Module) -> bool:
    """Whether this is a model of transformers, whose `__init__` registers the outputs it has."""
    library = sys.modules.get("transformers.modeling_utils")
    return hasattr(library, _OUTPUT_REGISTRY) and isinstance(module, library.PreTrainedModel)  # type: ignore[union-attr]


def register_recorded_outputs(module: Any) -> None:
    """Without this, `hidden_states` and `attentions` are None in a process that only unpickled."""
    registry: Any = getattr(sys.modules["transformers.modeling_utils"], _OUTPUT_REGISTRY, {})
    key = str(type(module)) if type(registry) is dict else module
    registry[key] = module._can_record_outputs


def sparse_entries(tensor: Any) -> tuple[Any, Any]:
    """A sparse tensor's indices and values. The public methods insist on a costly coalesce()."""
    return tensor._indices(), tensor._values()
