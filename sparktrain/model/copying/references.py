"""What a user's object refers to: through attributes, containers, closures and globals."""

import dis
import gc
import sys
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from logging import Logger
from pathlib import Path
from types import (
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    ModuleType,
)
from typing import Any

import torch
from torch import Tensor, fx

from sparktrain.core.errors import ConfigError
from sparktrain.model.copying import serialization

_WEAK = (weakref.ref, *weakref.ProxyTypes)
NEVER_COPIED = (type, ModuleType, CodeType, FrameType, Enum, Logger, torch.jit.ScriptFunction)
_CODE = (FunctionType, *NEVER_COPIED)
# Most of a model is these: each module has a dozen.
_CONTAINERS = (OrderedDict, dict, set, list, tuple)
_ALWAYS_INSTALLED = sys.stdlib_module_names | {"sparktrain", "pyspark", "py4j", "torch"}


@contextmanager
def without_collections() -> Iterator[None]:
    """For work that makes many objects and no garbage. Each full collection reads them all."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


def refers_to(root: object, objects: Iterable[object]) -> bool:
    seen, _ = _walk([root], through_code=True)
    return any(id(value) in seen for value in objects)


@without_collections()
def reachable(roots: Iterable[object]) -> list[Any]:
    """All that `roots` lead to, and the global variables of the packages whose code they use."""
    seen, _ = _walk([*roots], through_code=True)
    modules = {value for value in seen.values() if is_a(value, ModuleType)}
    # The walk has followed the user's own functions to the variables that they read.
    homes = {value.__module__ for value in seen.values() if is_a(value, (type, FunctionType))}
    modules |= {sys.modules[name] for name in homes if name in sys.modules and is_installed(name)}
    for module in modules:
        if module.__name__.partition(".")[0] not in _ALWAYS_INSTALLED:
            seen |= {id(value): value for value in list(vars(module).values())}
    return list(seen.values())


def share_state(first: object, second: object) -> bool:
    """Whether the two lead to one object that either could change for the other."""
    ours, theirs = (_walk([root], through_code=True)[0] for root in (first, second))
    shared = (ours[key] for key in ours.keys() & theirs.keys())
    return any(
        is_a(value, CellType) or (_has_identity(value) and not is_a(value, _CODE))
        for value in shared
    )


def is_installed(module: str | None) -> bool:
    """Whether a module is a library's, as opposed to the user's own script or notebook."""
    if module is not None and module.partition(".")[0] in _ALWAYS_INSTALLED:
        return True
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return module != "__main__" and bool({"site-packages", "dist-packages"} & set(Path(file).parts))


def globals_of(function: FunctionType) -> dict[str, Any]:
    """The global variables that a function reads."""
    instructions = (i for code in codes_of(function) for i in dis.get_instructions(code))
    names = [i.argval for i in instructions if i.opname == "LOAD_GLOBAL"]
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


def codes_of(function: FunctionType) -> list[CodeType]:
    """Its own code, and that of the functions within it."""
    codes = [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return codes


def shared_objects(value: object, linked: Iterable[object]) -> dict[int, Any]:
    """By id, the objects that are no part of `value`, and do not lead to one."""
    parts, _ = _walk([value], through_code=False)
    seen, referrers = _walk([value, *linked], through_code=True)
    copied = _ancestors([i for i, part in parts.items() if _has_identity(part)], referrers, seen)
    trained = [i for i, part in parts.items() if is_a(part, Tensor) and part.requires_grad]
    _refuse_classes(trained, referrers, seen)
    return {i: found for i, found in seen.items() if i not in copied and i not in parts}


def _walk(roots: list[Any], through_code: bool) -> tuple[dict[int, Any], dict[int, list[int]]]:
    seen = {id(root): root for root in roots}
    referrers = defaultdict(list)
    while roots:
        parent = roots.pop()
        for child in _referents(parent, through_code):
            if type(child) in (str, int, float, bool, bytes) or child is None:
                continue
            if through_code or type(child) in _CONTAINERS or not is_a(child, _CODE):
                referrers[id(child)].append(id(parent))
                if id(child) not in seen:
                    seen[id(child)] = child
                    roots.append(child)
    return seen, referrers


def _referents(value: object, through_code: bool) -> list[Any]:
    if type(value) in _CONTAINERS:
        return gc.get_referents(value)
    if type(value) in _WEAK:
        try:
            return [serialization.referent(value)] if through_code else []
        except ReferenceError:
            return []
    if isinstance(value, FunctionType):
        found = [*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__, vars(value)]
        return [*found, *user_globals(value).values()]
    if isinstance(value, type):
        return [] if is_installed(value.__module__) else [*vars(value).values(), *value.__bases__]
    if isinstance(value, (*NEVER_COPIED, fx.Graph)):
        return []
    if isinstance(value, Tensor):
        plain = serialization.has_plain_storage(value)
        storage = value.untyped_storage() if plain else None
        return [*serialization.tensor_state(value).values(), storage]
    # Asking for the dict first gives it an identity, which it may not have yet.
    return [getattr(value, "__dict__", None), *gc.get_referents(value)]


def user_globals(function: FunctionType) -> dict[str, Any]:
    return {} if is_installed(function.__globals__.get("__name__")) else globals_of(function)


def is_a(value: Any, kinds: Any) -> bool:
    """`isinstance` would take a weak proxy for its object."""
    return issubclass(type(value), kinds)


def _has_identity(value: object) -> bool:
    """Whether a copy can be told from the original. Unrelated code shares constants."""
    is_mutable = is_a(value, (list, dict, set, Tensor, torch.UntypedStorage))
    return is_mutable or (type(value) not in _WEAK and hasattr(value, "__dict__"))


def _ancestors(
    start: list[int], referrers: Mapping[int, list[int]], seen: Mapping[int, object]
) -> set[int]:
    """What leads to `start`, up to and including the first class."""
    found = set(start)
    for key in start:
        if not is_a(seen[key], type):
            new = set(referrers.get(key, ())) - found
            found |= new
            start += new
    return found


def _refuse_classes(
    trained: list[int], referrers: Mapping[int, list[int]], seen: Mapping[int, Any]
) -> None:
    """A class is not copied, so its methods would go on using the original's parameters."""
    ancestors = _ancestors(trained, referrers, seen)
    for kind in (seen[i] for i in ancestors if is_a(seen[i], type)):
        member = next((n for n, v in vars(kind).items() if id(v) in ancestors), "__bases__")
        raise ConfigError(
            f"{kind.__name__}.{member} reaches the model's parameters through a variable outside "
            "its instance, so it would not use the copy that is trained. Keep them in an "
            "attribute of the instance, or give the model as a function that builds it."
        )
