"""Public names load lazily, so each process imports only what it runs."""

import ast
import inspect
import json
import pickle
import pydoc
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import sparktrain as st
import sparktrain.ml
from tests.support.customers import customers


@pytest.mark.parametrize("package", [st, sparktrain.ml])
def test_type_checkers_dir_and_help_see_the_names_that_load(package):
    (checking,) = (n for n in ast.parse(inspect.getsource(package)).body if isinstance(n, ast.If))
    homes = {alias.asname: line.module for line in checking.body for alias in line.names}
    assert sorted(homes) == package.__all__
    assert homes.keys() <= set(dir(package))
    page = pydoc.render_doc(package, renderer=pydoc.plaintext)
    for name, home in homes.items():
        assert getattr(package, name) is getattr(import_module(home), name)
        assert name in page
    with pytest.raises(AttributeError, match="has no attribute 'Trainer'"):
        package.Trainer  # noqa: B018


WORKER = """
import json, sys
import torch
of_torch = set(sys.modules)

import sparktrain as st
st.Mean, st.TrainingListener, st.reducers.median  # As a user's own code on a worker does.
for name in {tasks}:
    __import__("sparktrain." + name)
in_tasks = sys.modules.keys() - of_torch
for name in {stages}:
    __import__("sparktrain." + name)
print(json.dumps([sorted(in_tasks), sorted(sys.modules.keys() - of_torch)]))
"""
# The modules whose functions Spark's tasks call, and those that a stage's pickles name.
TASKS = ["resident.task", "spark.resident.scheduler", "spark.jobs.gang_task"]
TASKS += ["spark.jobs.round_task", "spark.applying", "spark.probe"]
STAGES = ["ml.networks", "ml.outputs", "tabular.metrics", "tabular.outputs", "spark.rows.raw"]


def among(modules, *packages):
    return [name for name in modules if f"{name}.".startswith(tuple(f"{p}." for p in packages))]


@pytest.mark.slow
def test_a_worker_imports_nothing_of_the_drivers():
    command = [sys.executable, "-c", WORKER.format(tasks=TASKS, stages=STAGES)]
    in_tasks, with_stages = json.loads(subprocess.check_output(command, timeout=120))
    assert "sparktrain.worker.worker" in in_tasks
    assert not among(in_tasks, "sparktrain.ml", "sparktrain.tabular")
    ours = ["driver", "tuning", "cli", "spark.trainer", "ml.stages", "tabular.exported"]
    assert not among(with_stages, *(f"sparktrain.{name}" for name in ours))
    assert not among(with_stages, "tqdm", "safetensors", "cryptography", "duckdb", "pyspark.ml")


PLAIN_FIT = """
import sys, torch
import sparktrain as st
from sparktrain.driver.simulation import simulate
from tests.support import blobs

for strategy in (None, st.UpdatesStrategy.gradient_averaging()):
    config = blobs.config(schedule=lambda o, run: torch.optim.lr_scheduler.StepLR(o, 1))
    rows = blobs.table(200), blobs.table(50, 1)
    simulate(blobs.model(), config, blobs.epochs(2), *rows, workers=2, strategy=strategy)
assert not {"torch._dynamo", "sympy"} & sys.modules.keys()

weight = torch.nn.Parameter(torch.ones(1))
optimizer = torch.optim.SGD([weight], lr=0.5)

@torch.compile(backend="eager")
def step():
    optimizer.zero_grad()
    weight.square().sum().backward()
    optimizer.step()

step()
assert weight.item() == 0
"""


@pytest.mark.slow
def test_a_plain_fit_does_without_torchs_compiler_and_leaves_it_working():
    root = Path(__file__).parents[1]
    subprocess.run([sys.executable, "-c", PLAIN_FIT], cwd=root, check=True, timeout=120)


@pytest.mark.slow
def test_an_export_predicts_where_pyspark_is_not_installed():
    stored = Path(__file__).parent / "fixtures" / "tabular-v1"
    program = (
        "import pickle, sys; sys.modules['pyspark'] = sys.modules['py4j'] = None\n"
        "import sparktrain as st\n"
        "rows = pickle.load(sys.stdin.buffer)\n"
        "print(st.load_exported(sys.argv[1]).predict(rows).prediction.to_json(orient='values'))"
    )
    command = [sys.executable, "-c", program, stored / "export"]
    rows = pickle.dumps(customers(30, seed=3))
    printed = subprocess.check_output(command, input=rows, timeout=120)
    assert json.loads(printed) == json.loads((stored / "expected.json").read_text())["class"]
