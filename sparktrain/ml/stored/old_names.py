"""Opening the pickles of saved stages after the code that they name has moved.

A pickle names each attribute, and each class and function by its module. From format 1.2 on, the
public ones go by `public_name`. When a name in tests/ml/stored/stored_names.json changes, add a
line to one of the tables here.

A user's own pickles open here too: `loads(content)`, or `torch.load(..., pickle_module=old_names)`.
"""

import dataclasses
import importlib
import io
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial, reduce
from types import FunctionType, ModuleType
from typing import Any

from sparktrain.core.errors import ConfigError
from sparktrain.driver.fit_config import FitConfig
from sparktrain.net import private_apis

_PUBLIC_MODULES = ("sparktrain", "sparktrain.ml", "sparktrain.reducers")

# "old.module:OldName": "new.module:Name", both without "sparktrain.". A class's line covers its
# methods. A name on the left can never be used for anything else.
MOVED: dict[str, str] = {
    "fitting.recipe:Recipe": "driver.fit_config:FitConfig",
    "listeners.score:_Tally": "listeners.score:_Throughput",
    "ml.params:_fraction": "ml.params:fraction",
    "ml.params:_rate": "ml.params:rate",
    "ml.table.stages:_as_is": "ml.stored.table_input:as_is",
    "stopping.history:History": "stopping.conditions:History",
    "stopping.listener:EarlyStoppingListener": "listeners.early_stopping:EarlyStoppingListener",
    "stopping.result:EarlyStoppingResult": "result:EarlyStoppingResult",
    "stopping.state:Counters": "state:Counters",
    "stopping.state:FitState": "state:FitState",
    "tabular.exported:Fitted": "ml.stored.tabular_objects:Attributes",
    "tabular.network:Ensemble": "ml.stored.tabular_objects:Weights",
    "tabular.network:Lookup": "ml.stored.tabular_objects:Weights",
    "tabular.network:PiecewiseLinear": "ml.stored.tabular_objects:Weights",
    "tabular.network:Scalars": "ml.stored.tabular_objects:Weights",
    "tabular.network:TabularNetwork": "ml.stored.tabular_objects:Weights",
    "tabular.pandas_encoding:PandasEncoder": "ml.stored.tabular_objects:Attributes",
    "tabular.schema:Architecture": "tabular.learning.architecture:Architecture",
    "updates.replica:Snapshot": "updates.snapshot:Snapshot",
    "worker.hooks:Step": "listeners.training:Step",
    "worker.hooks:TrainingListener": "listeners.training:TrainingListener",
    "worker.models:_rebuild": "model.building:_rebuild",
    "worker.models:private_copy": "model.building:private_copy",
    "worker.serialization:_empty_cell": "model.serialization:_empty_cell",
    "worker.serialization:_fill_cell": "model.serialization:_fill_cell",
    "worker.serialization:_load_script": "model.serialization:_load_script",
    "worker.serialization:_module": "model.serialization:_module",
    "worker.serialization:_set_attributes": "model.serialization:_set_attributes",
    "worker.serialization:_storage": "model.serialization:_storage",
    "worker.serialization:_tensor": "model.serialization:_tensor",
    "worker.serialization:_view": "model.serialization:_view",
    "worker.serialization:_weak_reference": "model.serialization:_weak_reference",
}

# Whole modules and packages, looked up after `MOVED`.
MOVED_MODULES = {
    "checkpoint": "driver.checkpoint",
    "checks": "core.checks",
    "cluster": "core.cluster",
    "config": "core.config",
    "devices": "core.devices",
    "driver.config": "driver.fit_config",
    "errors": "core.errors",
    "extras": "core.extras",
    "inference": "spark.inference",
    "lightning": "core.lightning",
    "listeners": "driver.listeners",
    "listeners.training": "model.hooks",
    "log": "core.log",
    "metrics": "model.metrics",
    "ml.old_names": "ml.stored.old_names",
    "ml.persistence": "ml.stored.persistence",
    "model.building": "model.copying.building",
    "model.copy_on_write": "model.copying.copy_on_write",
    "model.counting": "model.loss.counting",
    "model.custom_loss": "model.loss.custom_loss",
    "model.head": "model.loss.head",
    "model.labels": "model.loss.labels",
    "model.loss_parameters": "model.loss.loss_parameters",
    "model.objective": "model.loss.objective",
    "model.outputs": "model.loss.outputs",
    "model.padding": "model.loss.padding",
    "model.prediction": "worker.prediction",
    "model.probing": "model.loss.probing",
    "model.scalars": "model.loss.scalars",
    "model.serialization": "model.copying.serialization",
    "model.skeleton": "model.copying.skeleton",
    "nested": "core.nested",
    "optim": "updates.optim",
    "plot": "driver.plot",
    "private_apis": "core.private_apis",
    "records": "core.records",
    "reducers": "updates.reducers",
    "result": "driver.result",
    "simulation": "driver.simulation",
    "state": "driver.state",
    "stopping": "driver.stopping",
    "tabular.schema": "ml.stored.tabular_objects",
    "trainer": "spark.trainer",
    "watchdog": "core.watchdog",
}

# A class, under any name that it has had: {old attribute: new attribute, or None if it is gone}.
# A new field of a dataclass needs no line, only a default.
RENAMED_FIELDS: dict[str, dict[str, str | None]] = {
    "trainer:EarlyStoppingTrainer": {"_recipe": "_fit_config"},
    "data.summary:TableSummary": {"marks": "squares"},
}


def public_name(value: Any) -> tuple[str, str] | None:
    """The module and the name that users know a class, a method or a function of ours by.

    As a pickle's persistent id, it holds wherever the code moves.
    """
    if not issubclass(type(value), type | FunctionType) or not _is_ours(str(value.__module__)):
        return None
    name = value.__qualname__
    for module in _PUBLIC_MODULES:
        with suppress(AttributeError):
            is_public = name.partition(".")[0] in resolve(module, "__all__")
            if is_public and resolve(module, name) is value:
                return module, name
    return None


def loads(content: bytes, storage_of: Callable[[str], Any] | None = None) -> Any:
    """`pickle.loads`, for a pickle from this or any earlier version.

    A persistent id is a `public_name`, or the key of a weight, which `storage_of` gives.
    """
    unpickler = Unpickler(io.BytesIO(content))

    def persistent_load(key: str | tuple[str, str]) -> Any:
        if isinstance(key, tuple):
            return unpickler.find_class(*key)
        if storage_of is None:
            raise pickle.UnpicklingError("the pickle refers to the weights of a saved stage")
        return storage_of(key)

    unpickler.persistent_load = persistent_load  # type: ignore[method-assign]
    return unpickler.load()


def resolve(module: str, name: str) -> Any:
    """What a stored name means today."""
    path, _, name = _present(_key(module, name)).partition(":")
    home = importlib.import_module(f"sparktrain.{path}".rstrip("."))
    return reduce(getattr, name.split("."), home)


def renamed_fields(kind: type) -> dict[str, str | None]:
    present = _key(kind.__module__, kind.__qualname__)
    tables = (table for key, table in RENAMED_FIELDS.items() if _present(key) == present)
    return {old: new for table in tables for old, new in table.items()}


def _key(module: str, name: str) -> str:
    return f"{module.partition('.')[2]}:{name}"


def _present(key: str) -> str:
    module, _, name = key.partition(":")
    top, dot, member = name.partition(".")
    renamed = MOVED.get(key) or MOVED.get(f"{module}:{top}", f"{module}:{top}") + dot + member
    module, _, name = renamed.partition(":")
    package, dot, inner = module.partition(".")
    return (
        f"{MOVED_MODULES.get(module) or MOVED_MODULES.get(package, package) + dot + inner}:{name}"
    )


class Unpickler(pickle.Unpickler):
    def load(self) -> Any:
        loaded = super().load()
        # The memo lists every object that was built, also those deep in a user's closure.
        built = list(self.memo.copy().values())
        for value in built:
            _update_fields(value)
        for value in built:
            # Format 1 stored a trainer's arguments as they were given.
            if type(value) is FitConfig and "listeners" in vars(value):
                value.__dict__ = vars(FitConfig(**vars(value)))
        # Only a pickle that names one of its classes imports it.
        if tabular := sys.modules.get("sparktrain.ml.stored.tabular_objects"):
            for value in built:
                tabular.renew(value)
        return loaded

    def find_class(self, module: str, name: str) -> Any:
        if not _is_ours(module):
            found = super().find_class(private_apis.home_of(module, name), name)
            return partial(_import, found) if private_apis.is_subimport(module, name) else found
        try:
            return resolve(module, name)
        except (ImportError, AttributeError) as error:
            raise ConfigError(
                f"the stage refers to {module}.{name}, which this version of sparktrain does not "
                "have. Load it with the version that saved it."
            ) from error


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == "sparktrain"


def _import(import_module: Callable[[str], ModuleType], name: str) -> ModuleType:
    """A module of ours that has gone, or has lost a name, gets a stand-in."""
    if not _is_ours(name):
        return import_module(name)
    if not any(key.startswith(_key(name, "")) for key in MOVED):
        try:
            return import_module(name)
        except ModuleNotFoundError:
            # With `st`, cloudpickle also stores each submodule whose name a function merely
            # contains, such as sparktrain.worker for `step.worker`.
            pass
    # Under a name that cannot be imported, so that it travels to the executors by value.
    stand_in = ModuleType(f"{name} (as stored)")
    vars(stand_in)["__getattr__"] = partial(_attribute, name)
    return stand_in


def _attribute(module: str, name: str) -> Any:
    try:
        if not name.startswith("__"):
            return resolve(module, name)
    except ImportError:
        pass
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def _update_fields(value: Any) -> None:
    """Also for a user's subclass of one of our classes."""
    for kind in (kind for kind in type(value).__mro__ if _is_ours(str(kind.__module__))):
        for old, new in renamed_fields(kind).items():
            if old in vars(value):
                stored = vars(value).pop(old)
                vars(value).update({new: stored} if new else {})
        for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
            if hasattr(value, field.name):
                continue
            if field.default_factory is not dataclasses.MISSING:
                object.__setattr__(value, field.name, field.default_factory())
            elif field.default is not dataclasses.MISSING:
                object.__setattr__(value, field.name, field.default)
