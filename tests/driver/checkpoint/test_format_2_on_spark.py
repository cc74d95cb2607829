"""Checkpoints of fits that drew their validation rows. Never rewrite them.

`write` made each folder, in the version of its name. Those of 0.3 also hold the split and the
evidence of what the model computes.
"""

import json
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import sparktrain as st

FIXTURES = Path(__file__).parents[2] / "fixtures"
STORED_EPOCHS, ALL_EPOCHS = 2, 4


class Shop(nn.Module):
    def __init__(self, users):
        super().__init__()
        self.users = st.Vocabulary(f"user {number}" for number in range(users))
        self.table = nn.Embedding.from_pretrained(torch.zeros(users + 1, 1), freeze=False)
        self.line = line()

    def forward(self, user, x):
        return self.table(user) + self.line(x)


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros(()))

    def forward(self, output, labels):
        return (output - labels).square().mean() / self.log_scale.exp() + self.log_scale


class Interrupting(st.EarlyStoppingListener):
    def on_round(self, progress):
        if progress.round == STORED_EPOCHS:
            raise KeyboardInterrupt


def line():
    layer = nn.Linear(1, 1)
    nn.utils.vector_to_parameters(torch.tensor([0.25, -0.5]), layer.parameters())
    return layer


def rows(spark, users=12):
    """Each row twice. Its values are exact in float32."""
    columns = (f"1 + id % 60 % {users} AS user", "id % 60 / 32 AS x", "id % 60 AS day")
    return spark.range(0, 120, 1, 1).selectExpr(*columns).selectExpr("*", "x * x + user / 8 AS y")


def trainer(model, stopping, directory, listeners=(), **settings):
    """An epoch is one batch, so the order of the rows does not count."""
    usual = {"features": ["x"], "labels": ["y"], "loss": nn.MSELoss(), "batch_size": 128}
    config = st.TrainingConfig(optimizer=partial(torch.optim.Adam, lr=0.1), **usual | settings)
    options = {"cluster": st.Cluster(1, "local"), "listeners": listeners}
    return st.EarlyStoppingTrainer(model, config, stopping, checkpoint_dir=directory, **options)


def fraction(spark, directory, epochs):
    stopping = st.EarlyStoppingConfig([st.MaxEpochs(epochs)])
    return trainer(line(), stopping, directory).fit(rows(spark), 0.25)


def groups(spark, directory, epochs, users=12, **options):
    stopping = st.EarlyStoppingConfig([st.MaxSteps(epochs)], score="mae")
    settings = {"features": {"user": "user", "x": ["x"]}, "sampler": st.GroupSampler("user")}
    fitting = trainer(Shop(users), stopping, directory, loss=Tempered(), **settings)
    return fitting.fit(rows(spark, users), st.Split(0.25, group="user"), **options)


def warm(spark, directory, epochs):
    return groups(spark, directory, epochs, 15, warm_start=FIXTURES / "checkpoints-0.3" / "groups")


def unscored(spark, directory, epochs):
    """It was interrupted before its first score."""
    stopping = st.EarlyStoppingConfig([st.MaxEpochs(ALL_EPOCHS)], every_epochs=ALL_EPOCHS)
    listeners = [Interrupting()] if epochs < ALL_EPOCHS else []
    fitting = trainer(line(), stopping, directory, listeners)
    return fitting.fit(rows(spark), st.Split(0.25, time="day"))


PROGRAMS = {"0.2": [fraction], "0.3": [fraction, groups, warm, unscored]}


def outcome(result):
    weights = result.last_model.state_dict().items()
    return {
        "scores": [score.value for score in result.scores],
        **{name: tensor.flatten().tolist() for name, tensor in weights},
    }


def write(spark, version):
    """Each fit's newest checkpoint, and what comes of the same fit when nothing stops it."""
    folder = FIXTURES / f"checkpoints-{version}"
    expected = {}
    for program in PROGRAMS[version]:
        directory = folder / program.__name__
        with suppress(KeyboardInterrupt):
            program(spark, directory, STORED_EPOCHS)
        newest = max(directory.glob("*.json"))
        for older in (path for path in directory.iterdir() if path.name not in newest.read_text()):
            if older != newest:
                older.unlink()
        expected[program.__name__] = outcome(program(spark, None, ALL_EPOCHS))
    (folder / "expected.json").write_text(json.dumps(expected))


@pytest.mark.spark
@pytest.mark.parametrize(
    ("version", "program"), [(version, each) for version in PROGRAMS for each in PROGRAMS[version]]
)
def test_it_resumes_and_ends_as_an_undisturbed_fit_did(spark, tmp_path, version, program):
    folder = FIXTURES / f"checkpoints-{version}"
    directory = shutil.copytree(folder / program.__name__, tmp_path / "run")
    result = program(spark, directory, ALL_EPOCHS)
    assert result.run.first_round >= STORED_EPOCHS
    expected = json.loads((folder / "expected.json").read_text())[program.__name__]
    torch.testing.assert_close(outcome(result), expected, rtol=1e-5, atol=1e-5)


def test_its_best_model_opens_with_its_vocabulary():
    model = Shop(15)
    model.users = st.Vocabulary(f"USER {number}" for number in range(15))
    loaded = st.load_best(FIXTURES / "checkpoints-0.3" / "warm", model)
    assert loaded.users.ids(torch.tensor([1, 15])) == ["user 0", "user 14"]
    assert loaded.table.weight.any()
