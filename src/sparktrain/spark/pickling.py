"""Pickling users' models and functions for the executors."""

import contextlib
import copyreg
import io
import sys
import threading
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from sparktrain import private_apis
from sparktrain.errors import ConfigError

_cloudpickle = private_apis.pickling()
_registry_lock = threading.RLock()
_ON_EXECUTORS = sys.stdlib_module_names | {"sparktrain", "pyspark", "py4j", "torch", "__main__"}


class Pickler(_cloudpickle.CloudPickler):  # type: ignore[name-defined]
    """With `by_value`, the user's own modules travel too, and are listed there."""

    by_value: list[ModuleType] | None = None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, nn.Module) and is_parametrized(value):
            # torch refuses these only because plain pickle cannot find their generated class.
            return copyreg.__newobj__, (type(value),), vars(value)  # type: ignore[attr-defined]
        if self.by_value is not None and isinstance(value, type | FunctionType | ModuleType):
            name = value.__name__ if isinstance(value, ModuleType) else value.__module__
            if _is_users_own(name) and name not in _cloudpickle.list_registry_pickle_by_value():
                _cloudpickle.register_pickle_by_value(sys.modules[name])
                self.by_value.append(sys.modules[name])
        return super().reducer_override(value)


def _is_users_own(name: str | None) -> bool:
    """Whether a module is a plain source file that no installer or --py-files put there."""
    if name is None or name.partition(".")[0] in _ON_EXECUTORS:
        return False
    file = Path(getattr(sys.modules.get(name), "__file__", None) or "")
    installed = {"site-packages", "dist-packages"} & set(file.parts)
    return file.suffix == ".py" and not installed and file.is_file()


def dumps(value: Any, by_value: list[ModuleType] | None = None) -> bytes:
    pickler = Pickler(buffer := io.BytesIO())
    pickler.by_value = by_value
    pickler.dump(value)
    return buffer.getvalue()


def dumps_with_code(value: Any) -> bytes:
    """Executors need not have the files that sit beside the user's script."""
    registered: list[ModuleType] = []
    with _registry_lock, contextlib.suppress(Exception):
        try:
            return dumps(value, registered)
        finally:
            for module in registered:
                _cloudpickle.unregister_pickle_by_value(module)
    # A module with a global that cannot be pickled may still be importable there.
    return dumps(value)


def check_picklable(parts: dict[str, Any]) -> None:
    """Name the part that cannot travel."""
    for name, part in parts.items():
        try:
            dumps(part)
        except Exception as error:
            raise ConfigError(
                f"{name} cannot be sent to the executors: {error}. Keep Spark sessions, "
                "DataFrames, locks and open files out of it and out of the globals that it uses."
            ) from error
