import dataclasses
import math

import pytest
import torch
from torch import nn

import sparktrain as st

USUAL = {"optimizer": torch.optim.Adam, "loss": nn.MSELoss(), "features": "x", "labels": "y"}
TWO_HEADS = {"labels": {"a": "y", "b": "z"}, "loss": {"a": nn.MSELoss(), "b": nn.L1Loss()}}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("features", value) for value in ("", [], {}, None, ["a", 1], {"x": []}, {"a", "b"})],
        ("labels", None),
        ("labels", []),
        ("feature_masks", st.Input("mask")),
        ("label_masks", {"a": "mask"}),
        ("weight", ""),
        ("weight", ["a", "b"]),
        ("weight", st.Input("a", "b")),
        ("collate", "tokenize"),
        ("loss", "mse"),
        ("loss", nn.MSELoss),
        ("loss", {}),
        ("loss_weights", {"a": 1.0}),
        ("loss_weights", [1.0]),
        ("optimizer", "adam"),
        ("optimizer", torch.optim.SGD(nn.Linear(1, 1).parameters())),
        *[("l2", value) for value in (-0.1, math.inf, math.nan, None)],
        ("l1", -1),
        ("clip_norm", 0),
        ("trainable", []),
        ("parameter_groups", [{"lr": 0.1}]),
        ("parameter_groups", {"head.*": 0.1}),
        ("parameter_groups", {("a", "b"): {"lr": 0.1}}),
        ("schedule", "cosine"),
        ("schedule_every", "step"),
        *[("batch_size", value) for value in (0, 32.0, True)],
        ("seed", None),
        ("seed", 2**63),
        ("precision", "fp8"),
        ("minimize", "no"),
        ("shuffle", 1),
        ("compile", None),
    ],
)
def test_a_bad_setting_is_named_with_its_value(name, value):
    with pytest.raises(st.ConfigError) as caught:
        st.TrainingConfig(**USUAL | {name: value})
    assert str(caught.value).startswith(f"{name}={value!r}"[:60])


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"labels": {"a": "y", "c": "z"}}, "same keys"),
        ({"labels": "y"}, "same keys"),
        ({"labels": None}, "for an autoencoder is the same as the features"),
        ({"loss_weights": {"c": 1.0}}, "keys of a loss dict"),
        ({"loss_weights": {"a": -1.0}}, r"loss_weights\['a'\]=-1.0"),
        ({"label_masks": {"c": "mask"}}, "keys of a labels dict"),
    ],
)
def test_heads_must_agree(settings, words):
    with pytest.raises(st.ConfigError, match=words):
        st.TrainingConfig(**USUAL | TWO_HEADS | settings)


@pytest.mark.parametrize(
    ("columns", "settings", "words"),
    [
        ((), {}, "one or more column names"),
        ((["a", "b"],), {}, "one or more column names"),
        (("a",), {"dtype": "float32"}, "dtype='float32'"),
        (("a",), {"dtype": torch.complex64}, "real torch dtype"),
        (("a",), {"shape": 784}, "shape=784"),
        (("a",), {"shape": (28, 0)}, "shape="),
        (("a",), {"shape": (-1, -1)}, "shape="),
        (("a",), {"fill": [0]}, "fill="),
        (("a",), {"pad": 0, "mask": ""}, "mask="),
        (("a",), {"pad": "0"}, "pad="),
        (("a",), {"pad": 0, "max_length": 0}, "max_length=0"),
        (("a",), {"mask": "attention"}, "Add pad=0"),
        (("a",), {"max_length": 5}, "Add pad=0"),
        (("a", "b"), {"pad": 0}, "one array column"),
        (("a",), {"pad": 0, "shape": (2,)}, "no shape="),
    ],
)
def test_a_bad_input_is_refused(columns, settings, words):
    with pytest.raises(st.ConfigError, match=words):
        st.Input(*columns, **settings)


def test_configs_are_frozen_values_and_replacing_checks_again():
    config = st.TrainingConfig(**USUAL | {"features": st.Input("x", shape=[2, -1])})
    assert config.features == st.Input("x", shape=(2, -1))
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.l2 = 1.0
    with pytest.raises(ValueError, match="batch_size=0"):
        dataclasses.replace(config, batch_size=0)
