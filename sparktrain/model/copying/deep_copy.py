"""A deep copy that also rebinds the functions which refer to what it copies.

`copy.deepcopy` shares functions, so `self.block = lambda x: self.inner(x)` would go on calling the
original's layer.
"""

import contextlib
import copy
import io
import pickle
import sys
from collections.abc import Callable, Iterable, Mapping
from types import (
    BuiltinFunctionType,
    FunctionType,
    MethodType,
)
from typing import Any

import torch
from torch import Tensor, fx, nn

from sparktrain.model.copying import serialization
from sparktrain.model.copying.copy_on_write import lazy_copy
from sparktrain.model.copying.references import (
    NEVER_COPIED,
    is_a,
    is_installed,
    shared_objects,
    user_globals,
    without_collections,
)
from sparktrain.model.copying.serialization import Reduced

ReduceRule = Callable[[Any], Reduced]

_FUNCTION_STATE = ("__defaults__", "__kwdefaults__", "__dict__", "__qualname__", "__module__")


@without_collections()
def deep_copy(
    value: object,
    *linked: object,
    share_memory: bool = False,
    lazy: Iterable[Tensor] = (),
    reducer: ReduceRule = lambda _: NotImplemented,
) -> tuple[Any, ...]:
    """Copies of `value`, and of as much of each linked object as refers to a part of it.

    Args:
        share_memory: New tensors, but on the same storage.
        lazy: Tensors whose memory is copied only when either side writes it.
        reducer: Goes before the other rules.
    """
    buffer = io.BytesIO()
    pickler = _Pickler(buffer, shared_objects(value, linked), share_memory, reducer)
    for storage in (t.untyped_storage() for t in lazy if serialization.has_plain_storage(t)):
        pickler.copy_lazily(storage)
    pickler.dump((value, *linked))
    unpickler = _Unpickler(io.BytesIO(buffer.getvalue()))
    unpickler.kept = pickler.kept
    return unpickler.load()


class _Pickler(pickle.Pickler):
    """Passes what is not copied around the pickle, in `kept`."""

    def __init__(
        self,
        file: io.BytesIO,
        shared: Mapping[int, object],
        share_memory: bool,
        reducer: ReduceRule,
    ) -> None:
        super().__init__(file, protocol=pickle.HIGHEST_PROTOCOL)
        self._shared = shared
        self._share_memory = share_memory
        self._reducer = reducer
        self._rebound: dict[int, dict[str, Any]] = {}
        self._originals: list[Any] = []  # An id is only unique while its object lives.
        self.kept: dict[int, Any] = {}

    def copy_lazily(self, storage: torch.UntypedStorage) -> None:
        memory = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        if (copied := lazy_copy(memory)) is not None:
            self.kept[id(storage)] = copied.untyped_storage()
            self._originals.append(storage)

    def persistent_id(self, value: object) -> int | None:
        key = id(value)
        if key in self.kept:
            return key
        is_code = is_a(value, NEVER_COPIED) or _is_plain_function(value)
        if key in self._shared or is_code:
            self.kept[key] = value
        elif type(value) is torch.UntypedStorage:
            self.kept[key] = value if self._share_memory else value.clone()
        elif type(value) is fx.Graph:
            self.kept[key] = copy.deepcopy(value)
        elif type(value) is _Kept:
            self.kept[key] = value.value
        else:
            return None
        self._originals.append(value)
        return key

    def reducer_override(self, value: object) -> Reduced:
        if (reduced := self._reducer(value)) is not NotImplemented:
            return reduced
        if type(value) is FunctionType:
            return self._reduce_function(value)
        if is_a(value, fx.GraphModule) and hasattr(value, "graph"):
            # Its own rule traces the generated code again, which loses the graph's metadata.
            state = (vars(value), value.graph)
            return _Kept(type(value).__new__), (type(value),), state, None, None, _set_graph
        if type(value) is MethodType:
            return MethodType, (value.__func__, value.__self__)
        reduced = serialization.reduce(value)
        return _reduce_as_deepcopy(value) if reduced is NotImplemented else reduced

    def _reduce_function(self, function: FunctionType) -> Reduced:
        used = user_globals(function)
        namespace = function.__globals__
        if any(id(value) not in self._shared and _may_change(value) for value in used.values()):
            namespace = self._rebound.setdefault(id(namespace), dict(namespace))
        else:
            used = {}
        arguments = (function.__code__, _Kept(namespace), function.__name__, None)
        state = ({name: getattr(function, name) for name in _FUNCTION_STATE}, used)
        return FunctionType, (*arguments, function.__closure__), state, None, None, _set_function


class _Unpickler(pickle.Unpickler):
    kept: Mapping[int, Any]

    def persistent_load(self, key: int) -> Any:
        return self.kept[key]


class _Kept:
    """Arrives as the object that it wraps, not copied."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __call__(self) -> None:
        """pickle wants a callable in a rule's first place."""


def _reduce_as_deepcopy(value: object) -> Reduced:
    """`deepcopy` also takes what pickle refuses or looks up by name, such as torch's operators."""
    with contextlib.suppress(TypeError, pickle.PicklingError):
        if not isinstance(reduced := value.__reduce_ex__(4), str):
            return reduced
    return _identity, (_Kept(copy.deepcopy(value)),)


def _identity(value: object) -> Any:
    return value


def _may_change(value: object) -> bool:
    return not (is_a(value, (str, int, float, bytes, *NEVER_COPIED)) or value is None)


def _is_plain_function(value: object) -> bool:
    """A library's top-level function, such as the ones that pickle rules name."""
    if type(value) is BuiltinFunctionType:
        return value.__self__ is None or is_a(value.__self__, NEVER_COPIED)
    if type(value) is not FunctionType or not is_installed(value.__module__):
        return False
    return getattr(sys.modules.get(value.__module__), value.__qualname__, None) is value


def _set_function(function: FunctionType, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    for name, value in state[0].items():
        setattr(function, name, value)
    function.__globals__.update(state[1])


def _set_graph(module: nn.Module, state: tuple[dict[str, Any], fx.Graph]) -> None:
    vars(module).update(state[0])
    module.graph = state[1]  # type: ignore[assignment]
