"""Only a private_apis.py uses a private name of another library."""

import ast
import re
from pathlib import Path

import pytest

from sparktrain.spark import private_apis

SOURCE = Path(private_apis.__file__).parents[1]
EXEMPT = {SOURCE / floor / "private_apis.py" for floor in ("core", "net", "spark", "tuning")}
# Documented, in spite of the underscore.
STANDARD_LIBRARY = {"_asdict", "_current_frames", "_field_defaults", "_fields", "_make", "_replace"}
BY_NAME = {"getattr", "hasattr", "setattr", "delattr"}


def is_private(name):
    return isinstance(name, str) and re.fullmatch(r"_[A-Za-z]\w*", name) is not None


def defined(tree):
    """The names that a module defines, and the attributes that it sets on its own objects."""
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                yield name
            case ast.Attribute(ast.Name("self" | "cls"), name, ast.Store()):
                yield name


def imported(tree):
    """Dotted paths."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def accessed(tree):
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(_, name) | ast.Subscript(_, ast.Constant(name)):
                yield name
            case ast.Call(ast.Name(function), [_, ast.Constant(name), *_]) if function in BY_NAME:
                yield name
            case ast.Call(ast.Attribute(_, "get" | "pop"), [ast.Constant(name), *_]):
                yield name


def inherited(path, ours):
    """What a module defines, and the modules of its classes' bases."""
    tree = ours[path]
    classes = (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    bases = {base.id for node in classes for base in node.bases if isinstance(base, ast.Name)}
    homes = (name.rpartition(".") for name in imported(tree))
    above = (home for home, _, name in homes if name in bases and home in ours)
    return {*defined(tree), *(name for home in above for name in inherited(home, ours))}


def foreign_names(tree, ours):
    """Private names that neither this module defines, nor one of `ours` that it imports."""
    known = {*defined(tree), *STANDARD_LIBRARY}
    found = set()
    for path in imported(tree):
        if path in ours:
            known.update(inherited(path, ours))
        elif not path.startswith("sparktrain"):
            found.update(path.split("."))
    found |= set(accessed(tree)) - known
    return set(filter(is_private, found))


def test_no_other_module_uses_a_private_name_of_another_library():
    ours = {
        ".".join(file.relative_to(SOURCE.parent).with_suffix("").parts): ast.parse(file.read_text())
        for file in SOURCE.rglob("*.py")
        if file not in EXEMPT
    }
    uses = {(module, name) for module, tree in ours.items() for name in foreign_names(tree, ours)}
    of_stages = {name for module, name in uses if module.startswith("sparktrain.ml.")}
    assert of_stages == set(private_apis.PARAMS_MEMBERS)
    others = sorted(use for use in uses if not use[0].startswith("sparktrain.ml."))
    assert not others, "Give each a function in private_apis.py, with its reason."


@pytest.mark.parametrize(
    ("code", "names"),
    [
        ("frame._jdf.show()", {"_jdf"}),
        ("getattr(module, '_buffers', None)", {"_buffers"}),
        ("vars(module)['_modules']", {"_modules"}),
        ("from torch._dynamo import config", {"_dynamo"}),
        ("from torch.nn.modules.batchnorm import _BatchNorm", {"_BatchNorm"}),
        ("class A(nn.Module):\n def f(self): return self._parameters", {"_parameters"}),
        ("class A:\n def f(self, other): self._rows = other._rows", set()),
    ],
)
def test_a_new_use_is_found(code, names):
    assert foreign_names(ast.parse(code), {}) == names
