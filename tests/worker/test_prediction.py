"""Each output lands on its own row."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch import nn

import sparktrain as st
from sparktrain.worker.prediction import Prediction, Predictor
from tests.support.shards import CPU, Echo, pieces_of, table_of, task_of


def predicted(model, columns, outputs=None, rows=None, **settings):
    table = table_of(columns)
    task = task_of(model, table, **settings)
    loss_config = task.config if "labels" in settings else None
    job = Prediction(model, task.plan, outputs or {None: False}, 2, None, loss_config, "cpu")
    (piece,) = pieces_of(table)
    return Predictor(job, CPU).predict({name: array[:rows] for name, array in piece.items()})


@pytest.mark.parametrize(
    ("dtype", "kind"), [(torch.float32, pa.float32()), (torch.float64, pa.float64())]
)
def test_outputs_are_the_models_own_without_dropout(dtype, kind):
    model = nn.Sequential(nn.Linear(2, 3), nn.Dropout()).to(dtype)
    x = torch.randn(5, 2)
    (found,) = predicted(model, {"x": x})
    assert found.type == pa.list_(kind)
    torch.testing.assert_close(torch.tensor(found.to_pylist(), dtype=dtype), model[0](x.to(dtype)))


@pytest.mark.parametrize("max_tokens", [None, 12])
def test_rows_go_by_length_and_come_back_in_their_order(max_tokens):
    shapes = []
    model = Echo(lambda x: shapes.append(x.shape) or x)
    rows = [[float(index)] * length for index, length in enumerate([1, 6, 2, 6, 1, 2, 12, 1, 1])]
    sampler = st.LengthSampler("x", max_tokens)
    (found,) = predicted(model, {"x": rows}, features=st.Input("x", pad=-1), sampler=sampler)
    assert found.to_pylist() == rows
    assert {(1, 12), (2, 6)} <= set(shapes)
    assert max(shape.numel() for shape in shapes) == 12


def test_several_outputs_by_name():
    model = Echo(lambda x: {"low": x, "high": 10 * x})
    high, low = predicted(model, {"x": [1.0, 2.0, 3.0]}, {"high": False, "low": False})
    assert (high.to_pylist(), low.to_pylist()) == ([[10], [20], [30]], [[1], [2], [3]])


def test_sequences_come_back_without_padding_and_with_each_rows_loss():
    columns = {"x": [[1.0], [2.0, 4.0], []], "y": [[0.0], [0.0, 0.0], []], "w": [5, 5, 5]}
    padded = {"features": st.Input("x", pad=9), "labels": st.Input("y", pad=0)}
    steps, losses = predicted(Echo(), columns, {None: True}, loss=nn.L1Loss(), weight="w", **padded)
    assert steps.to_pylist() == [[[1]], [[2], [4]], []]
    assert losses.to_pylist() == [1, 3, 0]


def test_no_rows_give_empty_arrays_of_the_same_types():
    columns = {"x": [[1.0]], "y": [[0.0]]}
    settings = {"outputs": {None: True}, "labels": "y", "loss": nn.L1Loss()}
    empty, full = (predicted(Echo(), columns, rows=rows, **settings) for rows in (0, 1))
    assert [(len(array), array.type) for array in empty] == [(0, array.type) for array in full]


@pytest.mark.parametrize(
    ("wrap", "settings", "words"),
    [
        (lambda x: x[:1], {}, "one output a row"),
        (lambda x: x.long() + 2**24, {}, "cannot hold exactly"),
        (None, {"labels": "x", "loss": lambda o, y: (o - y).mean()}, "loss_col"),
    ],
)
def test_what_cannot_be_a_column_is_refused(wrap, settings, words):
    with pytest.raises(st.ConfigError, match=words):
        predicted(Echo(wrap), {"x": [1.0, 2.0]}, **settings)


class TwoInputs(nn.Module):
    def forward(self, question, context):
        return {"q": question, "c": context, "both": torch.cat([question, context], dim=1)}


# The rows' lengths differ, but each batch of two pads both inputs to one width.
PAIRS = {"q": [[1.0], [2.0, 3.0], [4.0, 5.0], [6.0]], "c": [[7.0, 8.0], [9.0], [1.0, 2.0], [3.0]]}


@pytest.mark.parametrize("has_steps", [False, True])
@pytest.mark.parametrize("name", ["q", "c", "both"])
def test_an_output_is_cut_by_the_input_that_it_follows(name, has_steps):
    features = {"question": st.Input("q", pad=0), "context": st.Input("c", pad=0)}
    (found,) = predicted(TwoInputs(), PAIRS, {name: has_steps}, features=features)
    rows = PAIRS.get(name) or [q + c for q, c in zip(*PAIRS.values(), strict=True)]
    assert found.to_pylist() == [[[v] for v in row] if has_steps else row for row in rows]


@pytest.mark.parametrize(
    "wrap", [lambda x: x[:, ::2], lambda x: x[:, :1].expand(-1, 4), lambda x: x.sum(dim=1)]
)
def test_an_output_of_another_length_is_that_of_its_row_alone(wrap):
    rows = [[1.0] * length for length in (4, 3, 4, 1, 2)]
    (found,) = predicted(Echo(wrap), {"x": rows}, features=st.Input("x", pad=0))
    assert found.to_pylist() == [wrap(torch.tensor([row])).flatten().tolist() for row in rows]


class Tokens(nn.Module):
    def forward(self, ids, attention_mask=None):
        return torch.stack([ids, -ids], dim=2)


@pytest.mark.parametrize("with_mask", [False, True])
@pytest.mark.parametrize("side", ["left", "right"])
def test_the_padding_that_collate_adds_is_not_returned(side, with_mask):
    def collate(columns):
        codes = [torch.tensor(list(text.encode())) for text in columns["x"]]
        width = max(map(len, codes))
        gaps = [(0, width - len(c))[:: 1 if side == "right" else -1] for c in codes]
        ids = torch.stack([nn.functional.pad(*pair) for pair in zip(codes, gaps, strict=True)])
        return {"ids": ids} | ({"attention_mask": (ids > 0).long()} if with_mask else {}), None

    texts = ["ab", "cd", "e", "fghi", "jkl"]
    (found,) = predicted(Tokens(), {"x": texts}, collate=collate)
    assert found.to_pylist() == [[s * c for c in text.encode() for s in (1, -1)] for text in texts]


def test_a_model_may_take_derivatives():
    def slope(x):
        return torch.autograd.grad(x.requires_grad_().square().sum(), x, create_graph=True)[0]

    (found,) = predicted(Echo(slope), {"x": [1.0, 2.0, 3.0]})
    assert found.to_pylist() == [[2], [4], [6]]


def exported(model, x):
    shapes = [{0: torch.export.Dim("rows")}]
    return torch.export.export(model, (x,), dynamic_shapes=shapes).module()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "convert",
    [
        lambda model, x: torch.jit.script(model),
        torch.jit.trace,
        pytest.param(exported, marks=pytest.mark.slow),
        pytest.param(
            lambda m, x: torch.export.export(m, (x[:3],)).module(), marks=pytest.mark.slow
        ),
    ],
)
def test_torchscript_and_exported_programs_predict(convert):
    model = nn.Sequential(nn.Linear(2, 3), nn.Dropout()).eval()
    x = torch.randn(5, 2)
    found, _ = predicted(convert(model, x), {"x": x}, labels="x", loss=lambda o, y: o.sum(dim=1))
    torch.testing.assert_close(torch.tensor(found.to_pylist()), model(x))


@pytest.mark.spark
@pytest.mark.on("local", "connect")
def test_integers_strings_and_lists_come_back_as_they_are(spark):
    def measure(columns):
        return torch.tensor([len(text) for text in columns["text"]]), None

    def forward(model, lengths):
        counts = lengths.tolist()
        assert 3 not in counts, "too long"
        rows = {"word": ["é" * n for n in counts], "steps": [list(range(n)) for n in counts]}
        rows["ids"] = [["a", "b"][:n] for n in counts]
        return {"id": model(lengths) + 2**53, "half": lengths / 2, **rows}

    frame = spark.range(0, 4, 1, 1).selectExpr("repeat('a', int(id)) AS text")
    types = {"id": "long", "word": "string", "steps": "long", "ids": "array<string>"}
    options = {"features": "text", "collate": measure, "forward": forward, "batch_size": 2}
    options["error_col"] = "error"
    found = st.predict(nn.Identity(), frame, outputs=[*types, "half"], output_type=types, **options)
    expected = [([2**53 + n], "é" * n, list(range(n)), ["a", "b"][:n], [n / 2]) for n in range(3)]
    *rows, failed = found.collect()
    assert [(tuple(row.prediction), row.error) for row in rows] == [(e, None) for e in expected]
    assert failed.prediction is None
    assert failed.error.startswith("AssertionError: too long")
    assert dict(found.dtypes)["prediction"] == (
        "struct<id:array<bigint>,word:string,steps:array<bigint>,ids:array<string>,half:array<float>>"
    )


@pytest.mark.parametrize(
    ("wrap", "kind", "words"),
    [
        (lambda x: ["a"] * len(x), "float", "returned strings. Pass output_type='string'"),
        (lambda x: x, "string", "returned numbers"),
        (lambda x: [[], ["1"]], "float", "lists of strings. Pass output_type='array<string>'"),
        (lambda x: [["a"], ["b"]], "string", "returned lists of strings"),
        (lambda x: ["a", "b"], "array<string>", "returned strings. Return one list for each row"),
        (lambda x: [[1], [2]], "array<string>", "returned numbers"),
        (lambda x: x, "long", "float32.*but output_type is 'long'"),
        (lambda x: ["a"], "string", "a list of 1 for 2 rows"),
    ],
)
def test_an_output_of_another_type_is_refused(wrap, kind, words):
    table = table_of({"x": [1.5, 2.5]})
    plan = task_of(Echo(), table).plan
    job = Prediction(Echo(wrap), plan, {None: False}, 2, None, None, "cpu", {None: kind})
    with pytest.raises(st.ConfigError, match=words):
        Predictor(job, CPU).predict(*pieces_of(table))


def test_an_error_in_collate_shows_the_batchs_types_and_shapes():
    columns = {"text": ["long " * 10_000, "short"], "x": [list(range(1000))] * 2}
    with pytest.raises(TypeError) as caught:
        predicted(Echo(), columns, features=[*columns], collate=lambda c: [*map(abs, c["text"])])
    (note,) = caught.value.__notes__
    assert note.splitlines() == [
        "collate was given 2 rows:",
        "  text: a list of str",
        "  x: a tensor of torch.int64 and shape [2, 1000]",
    ]


def outputs_of(model, columns, forward=None, kind="float", size=4, errors=False, **settings):
    table = table_of(columns)
    plan = task_of(Echo(), table, **settings).plan
    job = Prediction(
        model, plan, {None: False}, size, None, None, "cpu", {None: kind}, forward, errors
    )
    return [column.to_pylist() for column in Predictor(job, CPU).predict(*pieces_of(table))]


def test_a_numpy_array_of_ids_gives_arrays_of_strings():
    ids = np.array(["low", "middle", "high"])
    scores = {"x": [[1.0, 2.0, 3.0], [5.0, 0.0, 4.0]]}
    (found,) = outputs_of(Echo(), scores, lambda _, x: ids[x.topk(2).indices], "array<string>")
    assert found == [["high", "middle"], ["low", "high"]]


def test_a_row_that_fails_gets_null_and_its_reason_and_costs_only_its_batch():
    seen = []

    def parse(columns):
        return torch.tensor([[float(text)] for text in columns["x"]]), None

    def double(x):
        seen.extend(x.flatten().tolist())
        if 13 in x:
            raise KeyError("unlucky")
        return 2 * x

    texts = [str(number) for number in range(40)]
    texts[0], texts[30] = "corrupt", None
    found, errors = outputs_of(Echo(double), {"x": texts}, errors=True, collate=parse)
    assert found == [None if n in (0, 13, 30) else [2 * n] for n in range(40)]
    assert {row: error[:38] for row, error in enumerate(errors) if error} == {
        0: "ValueError: could not convert string t",
        13: "KeyError: 'unlucky'",
        30: "DataError: column 'x' holds nulls. Dro",
    }
    assert len(seen) <= 38 + 4 + 2


def test_a_first_row_of_the_wrong_length_fails_alone():
    model = nn.Linear(2, 1)
    rows = [[1.0], [1.0, 2.0], [3.0, 4.0], [float("nan"), 0.0]]
    found, errors = outputs_of(model, {"x": rows}, errors=True)
    assert [error and error.partition(":")[0] for error in errors] == [
        "BatchError",
        None,
        None,
        "DataError",
    ]
    torch.testing.assert_close(torch.tensor(found[1:3]), model(torch.tensor(rows[1:3])))


def test_a_wrong_setting_is_no_rows_fault():
    with pytest.raises(st.ConfigError, match="returned numbers"):
        outputs_of(Echo(), {"x": [1.0]}, kind="string", errors=True)


PROMPTS = [[3 + (7 * row + step) % 9 for step in range(1 + row % 4)] for row in range(8)]


def padded_prompts(side):
    def collate(columns):
        rows = [torch.as_tensor(row) for row in columns["x"]]
        gaps = [
            (0, max(map(len, rows)) - len(row))[:: 1 if side == "right" else -1] for row in rows
        ]
        ids = torch.stack([nn.functional.pad(*pair) for pair in zip(rows, gaps, strict=True)])
        return {"input_ids": ids, "attention_mask": (ids > 0).long()}, None

    return collate


def test_tokens_that_continue_a_prompt_do_not_run_each_row_alone():
    sizes = []

    def forward(_, input_ids, attention_mask):
        sizes.append(len(input_ids))
        return torch.cat([input_ids, input_ids[:, -1:] + torch.arange(3)], dim=1)

    (found,) = outputs_of(
        Echo(), {"x": PROMPTS}, forward, "long", 8, collate=padded_prompts("left")
    )
    assert found == [[*row, row[-1], row[-1] + 1, row[-1] + 2] for row in PROMPTS]
    assert sizes == [8, 1]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["whole", "new", "beams", "right", "seq2seq"])
def test_generated_tokens_are_each_rows_own_from_one_call(way):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    common = {"vocab_size": 12, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    if way == "seq2seq":
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 1}
        config = transformers.T5Config(decoder_start_token_id=0, **sizes, **common)
        model = transformers.T5ForConditionalGeneration(config)
    else:
        config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1, **common)
        model = transformers.GPT2LMHeadModel(config)
    for parameter in model.double().eval().parameters():
        nn.init.normal_(parameter)
    options = {"max_new_tokens": 6, "eos_token_id": [7, 8], "no_repeat_ngram_size": 1}
    options |= {"num_beams": 2, "num_return_sequences": 2} if way == "beams" else {}
    options["suppress_tokens"] = [0]
    calls = []

    def forward(model, input_ids, attention_mask):
        calls.append(len(input_ids))
        tokens = model.generate(input_ids, attention_mask=attention_mask, **options)
        tokens = tokens[:, input_ids.shape[1] :] if way == "new" else tokens
        return tokens.reshape(len(input_ids), 2, -1) if way == "beams" else tokens

    alone = (torch.tensor([row]) for row in PROMPTS)
    expected = [forward(model, ids, torch.ones_like(ids)).flatten().tolist() for ids in alone]
    calls.clear()
    collate = padded_prompts("left" if way in ("whole", "new", "beams") else "right")
    assert outputs_of(model, {"x": PROMPTS}, forward, "long", 8, collate=collate) == [expected]
    assert len(set(map(len, expected))) > 1
    assert calls == [8] or way == "right"
