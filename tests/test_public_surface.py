"""The reference shows all that is public, and what a release's docs showed keeps working.

released_api.json holds the latter. At a release, add the new rows of docs/api.md to it.
"""

import ast
import dataclasses
import enum
import inspect
import json
import re
from functools import reduce
from pathlib import Path

import pytest
from pyspark.ml.param import Params

import sparktrain
import sparktrain.ml
from sparktrain.cli import main

ROOT = Path(__file__).parent.parent
RELEASED = json.loads(Path(__file__).with_name("released_api.json").read_text())
REFERENCE = ROOT / "docs" / "api.md"
EXPORTS = {
    f"{prefix}.{name}": getattr(module, name)
    for prefix, module in {"st": sparktrain, "st.reducers": sparktrain.reducers}.items()
    | {"ml": sparktrain.ml}.items()
    for name in module.__all__
}


def is_ours(thing):
    return str(getattr(thing, "__module__", "")).startswith("sparktrain")


@pytest.mark.parametrize("name", sorted(EXPORTS))
def test_every_name_is_documented(name):
    thing = EXPORTS[name]
    short = name.rpartition(".")[2]
    assert re.search(rf"\b{short}\b", REFERENCE.read_text())
    # A dataclass without a docstring gets its signature as one.
    assert thing.__doc__ and not thing.__doc__.startswith(f"{short}(")


class Shown(str):
    """A default as a user would write it."""

    __repr__ = str.__str__


def shown(default):
    if default is inspect.Parameter.empty:
        return default
    if inspect.isfunction(default):
        return Shown(default.__name__)
    return Shown(repr(default).replace("'", '"'))


def signature_of(function):
    parameters = [
        parameter.replace(annotation=parameter.empty, default=shown(parameter.default))
        for name, parameter in inspect.signature(function).parameters.items()
        if name not in ("self", "cls") and not name.startswith("_")
    ]
    return str(inspect.Signature(parameters))


def is_the_classifiers(thing, member):
    """The reference gives a method that fitted stages share once, under the classifier's model."""
    name = re.sub("Regression|Ranking", "Classification", thing.__name__)
    twin = getattr(sparktrain.ml, name, thing)
    method = inspect.getattr_static(thing, member)
    return twin is not thing and inspect.getattr_static(twin, member, None) is method


def signatures_of(name, thing):
    """Of a function, or of a class and its methods, apart from those that pyspark.ml lays down."""
    name = name.removeprefix("st.")
    if inspect.isfunction(thing):
        yield name + signature_of(thing)
    if not inspect.isclass(thing) or issubclass(thing, Exception | enum.Enum):
        return
    yield name + signature_of(thing)
    for member, method in inspect.getmembers(thing, inspect.isroutine):
        if member in inspect.signature(thing).parameters or is_the_classifiers(thing, member):
            continue
        is_sparks = issubclass(thing, Params) and re.match("[gs]et|copy|read|write", member)
        is_hook = member.startswith("on_") and thing.__bases__ != (object,)
        if is_ours(method) and not (member.startswith("_") or is_sparks or is_hook):
            yield f"{name}.{member}{signature_of(method)}"


def test_the_reference_gives_every_signature_and_default():
    actual = {line for name, thing in EXPORTS.items() for line in signatures_of(name, thing)}
    given = set(re.findall(r"^\| `([\w.]+\(.*?\))` \|", REFERENCE.read_text(), re.MULTILINE))
    missing = "\n".join(f"| `{line}` | |" for line in sorted(actual - given))
    assert not missing, f"docs/api.md needs these rows:\n{missing}"
    assert not given - actual, "docs/api.md has rows that the code does not."


@pytest.mark.parametrize("task", ["Classifier", "Regressor"])
@pytest.mark.parametrize(("family", "file"), [("Torch", "pipelines.md"), ("Tabular", "tables.md")])
def test_the_manual_gives_every_param_and_its_default(family, file, task):
    stage = getattr(sparktrain.ml, family + task)
    page = (ROOT / "docs" / file).read_text()
    cells = re.findall(r"^\| (`.*?`) \| (.*?) ?\|", page, re.MULTILINE)
    rows = {name: default for names, default in cells for name in re.findall(r"\w+", names)}
    defaults = {p.name: f"`{shown(value)}`" for p, value in stage().extractParamMap().items()}
    assert not {param.name for param in stage().params} - rows.keys()
    assert {name: rows[name] for name in defaults} == defaults


def named(path):
    return reduce(getattr, filter(None, path.split(".")), sparktrain)


def parameters_of(signature):
    """By name, its position and its default. Either may be None."""
    found = ast.parse(f"def f{signature}: ...".replace("<factory>", "...")).body[0].args
    places = {each.arg: place for place, each in enumerate(found.args)}
    defaults = [*[None] * (len(found.args) - len(found.defaults)), *found.defaults]
    pairs = zip([*found.args, *found.kwonlyargs], [*defaults, *found.kw_defaults], strict=True)
    plain = {p.arg: (places.get(p.arg), default and ast.unparse(default)) for p, default in pairs}
    stars = {"*": found.vararg, "**": found.kwarg}
    return plain | {star: (None, "...") for star, each in stars.items() if each}


def broken(old, new):
    """The parameters by which a call of the old signature fails, or means something else."""
    old, new = parameters_of(old), parameters_of(new)
    kept = {
        name
        for name in old.keys() & new.keys()
        if all(was in (None, now) for was, now in zip(old[name], new[name], strict=True))
    }
    required = {name for name, (_, default) in new.items() if default is None}
    return sorted((old.keys() | required) - kept)


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ("(a=0, b=1, c=2, *, d=3, **more)", []),
        ("(a, b=1, *, d)", ["d"]),
        ("(a, c=2, b=1)", ["b"]),
        ("(a, *, b=1)", ["b"]),
        ("(a, b)", ["b"]),
        ("(a, b=2)", ["b"]),
        ("(x, b=1)", ["a", "x"]),
    ],
)
def test_an_addition_is_told_from_a_break(new, expected):
    assert broken("(a, b=1)", new) == expected


def test_released_calls_keep_their_meaning():
    for line in RELEASED["signatures"]:
        name = line.partition("(")[0]
        assert not broken(line.removeprefix(name), signature_of(named(name))), line


def test_released_attributes_remain():
    for owner, names in RELEASED["attributes"].items():
        thing = named(owner)
        fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
        assert set(names.split()) <= {*dir(thing), *(field.name for field in fields)}, owner


@pytest.mark.parametrize("kind", RELEASED["params"])
def test_released_params_keep_their_accessors_and_defaults(kind):
    stage = getattr(sparktrain.ml, kind)()
    for name, default in RELEASED["params"][kind].items():
        title = name[0].upper() + name[1:]
        assert {name, f"get{title}", f"set{title}"} <= set(dir(stage))
        assert stage.extractParamMap().get(stage.getParam(name)) == default, name


@pytest.mark.parametrize("job", RELEASED["flags"])
def test_released_flags_remain(job, capsys):
    with pytest.raises(SystemExit, match="0"):
        getattr(main, job)(["--help"])
    shown = re.findall(r"^  (--[a-z-]+)", capsys.readouterr().out, re.MULTILINE)
    assert set(RELEASED["flags"][job].split()) <= set(shown)
