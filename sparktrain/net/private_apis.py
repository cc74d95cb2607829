"""Every use of a private or undocumented API of pickle or cloudpickle, with its reason."""

import pickle
from typing import Any

import pyspark.cloudpickle

# PySpark's own copy is the only one that every executor is sure to have.
cloudpickle: Any = pyspark.cloudpickle
# The public pickler is written in C, and lets no subclass choose the name of a class or function.
PythonPickler: Any = pickle._Pickler


def holds_code(content: bytes) -> bool:
    """Whether a pickle has a function's bytecode, which cloudpickle loads through this name."""
    return b"_make_function" in content


def is_subimport(module: str, name: str) -> bool:
    """cloudpickle stores a module that a function uses as a call of this."""
    return name == "subimport" and "cloudpickle" in module.split(".")


def home_of(module: str, name: str) -> str:
    """PySpark 3.5 has some of the functions that PySpark 4's pickles name in another module."""
    is_elsewhere = module == cloudpickle.cloudpickle.__name__ and name.endswith("_setstate")
    return cloudpickle.CloudPickler.__module__ if is_elsewhere else module


def rescoped(reduced: Any, closure: Any, module_globals: Any) -> Any:
    """cloudpickle's rule for a function, with these cells and, unless None, these globals."""
    create, (code, namespace, name, defaults, _), (attributes, slots), *rest = reduced
    if module_globals is not None:
        namespace = module_globals
        slots = slots | {"__globals__": {}}
    slots = slots | {"__closure__": None}
    return create, (code, namespace, name, defaults, closure), (attributes, slots), *rest
