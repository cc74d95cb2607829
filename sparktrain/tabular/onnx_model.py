"""A fitted model as one ONNX graph: nodes that encode raw columns, and then the traced network."""

import io
import unicodedata
import warnings
from collections.abc import Mapping, Sequence
from itertools import count
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import torch

from sparktrain.core import checks, extras
from sparktrain.core.errors import ConfigError
from sparktrain.tabular.columns import formats
from sparktrain.tabular.columns.cells import Cells
from sparktrain.tabular.columns.schema import PREFIX, Feature, TableSchema
from sparktrain.tabular.predictor import Predictor, output_columns

if TYPE_CHECKING:
    import onnx

# The oldest that will do, so that older runtimes load the file. Lookups of doubles need ML's 4.
_OPSET = 17
_ML = "ai.onnx.ml"
_ML_OPSET = 4
_IR_VERSION = 9
_MINUTES_A_DAY = 1440


def of(predictor: Predictor, names: Mapping[str, str] | None = None) -> "onnx.ModelProto":
    """`names` renames outputs. An empty name leaves one out."""
    extras.require("onnx", "onnx", "onnx=True")
    import onnx

    schema = predictor.schema
    if schema.bags:
        listed = checks.some_of(feature.name for feature in schema.bags)
        raise ConfigError(
            f"ONNX cannot encode the free text or tags in {listed}. Fit a model with those columns "
            "in ignoredCols, or export without onnx=True."
        )
    graph = _Graph()
    arguments = _encoded(graph, schema)
    traced, shapes = _traced(predictor, list(arguments))
    traced = onnx.compose.add_prefix(traced, PREFIX)
    for name, value in arguments.items():
        graph.op("Identity", value, output=PREFIX + name)
    graph.nodes += traced.graph.node
    graph.constants += traced.graph.initializer
    outputs = []
    for column, found in zip(shapes, traced.graph.output, strict=True):
        if not (name := (names or {}).get(column, column)):
            continue
        if name in graph.inputs:
            raise ConfigError(f"an input and an output are both called {name!r}. Rename one.")
        shape = ["N", *shapes[column]]
        if column == "prediction" and schema.label.classes:
            classes = _tensor(schema.label.predictions)
            graph.op("Gather", classes, found.name, output=name)
            kind = onnx.helper.np_dtype_to_tensor_dtype(classes.dtype)
        else:
            graph.op("Cast", found.name, to=(kind := onnx.TensorProto.DOUBLE), output=name)
        outputs.append(onnx.helper.make_tensor_value_info(name, kind, shape))
    whole = onnx.helper.make_graph(
        graph.nodes, "sparktrain", list(graph.inputs.values()), outputs, graph.constants
    )
    opsets = [onnx.helper.make_opsetid("", _OPSET), onnx.helper.make_opsetid(_ML, _ML_OPSET)]
    return onnx.helper.make_model(whole, opset_imports=opsets, ir_version=_IR_VERSION)


def _tensor(values: Sequence[object]) -> np.ndarray:
    return np.array(values, object if isinstance(values[0], str) else None)


class _Graph:
    """Collects nodes. Each method returns the name of a value."""

    def __init__(self) -> None:
        self.inputs: dict[str, onnx.ValueInfoProto] = {}
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._names = (f"{PREFIX}{index}_encoded" for index in count())

    def input(self, name: str, kind: type = float, width: int = 0) -> str:
        """`[N]` or `[N, width]`, as a matrix."""
        from onnx import helper

        element = helper.np_dtype_to_tensor_dtype(np.dtype(kind))
        shape = ["N", width] if width else ["N"]
        self.inputs[name] = helper.make_tensor_value_info(name, element, shape)
        return name if width else self.op("Unsqueeze", name, np.array([1]))

    def op(self, kind: str, *inputs: str | np.ndarray, output: str = "", **settings: object) -> str:
        from onnx import helper, numpy_helper

        names = [each if isinstance(each, str) else next(self._names) for each in inputs]
        for name, value in zip(names, inputs, strict=True):
            if isinstance(value, np.ndarray):
                self.constants.append(numpy_helper.from_array(value, name))
        output = output or next(self._names)
        self.nodes.append(helper.make_node(kind, names, [output], **settings))
        return output

    def cast(self, value: str, kind: type) -> str:
        from onnx import helper

        return self.op("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(kind)))

    def lookup(self, value: str, places: Mapping[str, int] | Mapping[float, int]) -> str:
        """0 for what `places` lacks."""
        from onnx import numpy_helper

        tables: dict[str, list] = {
            "keys": list(places),
            "values": list(places.values()),
            "default": [0],
        }
        tensors = {f"{n}_tensor": numpy_helper.from_array(_tensor(t)) for n, t in tables.items()}
        return self.op("LabelEncoder", value, domain=_ML, **tensors)


def _encoded(graph: _Graph, schema: TableSchema) -> dict[str, str]:
    """The network's arguments, as `Encoder` gives them."""
    numbers = {feature.name: _number(graph, feature, schema) for feature in schema.scalars}
    columns = {
        "numbers": list(numbers.values()),
        "values": [_value(graph, feature, numbers[feature.name]) for feature in schema.repeating],
        "categories": [
            graph.lookup(graph.input(feature.name, object), _spellings(feature, schema))
            for feature in schema.categories
        ],
        "vectors": [_vector(graph, feature) for feature in schema.vectors],
        "exposure": [graph.input(schema.exposure.name)] if schema.exposure else [],
    }
    return {name: graph.op("Concat", *parts, axis=1) for name, parts in columns.items() if parts}


def _number(graph: _Graph, feature: Feature, schema: TableSchema) -> str:
    if feature.width:
        vector = graph.input(feature.name.rpartition("[")[0], width=feature.width)
        return graph.op("Gather", vector, np.array(feature.path[-1:]), axis=1)
    if feature.format == formats.EITHER_MARK:
        raise ConfigError(
            f"ONNX takes {feature.name!r} as a number, but its points in training may have marked "
            "thousands. Fit with decimalMark (--decimal-point or --decimal-comma)."
        )
    value = graph.input(feature.name)
    cells = Cells(feature.name, missing_values=schema.missing_values)
    codes = cells.missing_numbers()
    if feature.kind == "date":
        moments = cells.missing_seconds(feature.format, feature.zone, feature.utc)
        codes = [seconds / formats.DAY for seconds in moments]
    for code in codes:
        value = graph.op("Where", graph.op("Equal", value, np.array(code)), np.array(np.nan), value)
    if feature.kind == "date" and feature.zone is None:
        minutes = graph.op("Mul", value, a_day := np.array(float(_MINUTES_A_DAY)))
        # A whole minute may fall just short of itself as a fraction of a day.
        value = graph.op("Div", graph.op("Floor", graph.op("Add", minutes, np.array(1e-4))), a_day)
    return value


def _value(graph: _Graph, feature: Feature, number: str) -> str:
    key = graph.op("Floor", number)
    if feature.kind != "date":
        rounded = graph.cast(graph.cast(number, np.float32), float)
        key = graph.op("Where", graph.op("Equal", number, key), key, rounded)
    return graph.lookup(key, {value: place for place, value in enumerate(feature.values, 1)})


def _vector(graph: _Graph, feature: Feature) -> str:
    numbers = graph.cast(graph.input(feature.name, width=feature.width), np.float32)
    return graph.op("Where", graph.op("IsNaN", numbers), np.array(feature.centers, "f"), numbers)


def _spellings(feature: Feature, schema: TableSchema) -> dict[str, int]:
    """ONNX cannot tidy text, so it looks up the spellings of training, and other likely ones."""
    known = [text for text in feature.categories if text is not None]
    texts = [*known, *feature.spellings, *(unicodedata.normalize("NFD", text) for text in known)]
    texts += [f"{text}.0" for text in known if text.lstrip("-").isdigit()]
    words = ["", *schema.missing_values]
    words += [case(word) for word in words for case in (str.upper, str.title)]
    # A model of format 1 has kept no spellings.
    for text in words + known * (feature.format == "raw"):
        texts += [text, f" {text}", f"{text} "]
    cells = Cells(feature.name, missing_values=schema.missing_values)
    read, order = cells.categories(pa.array(texts), raw=feature.format == "raw")
    places = {text: place for place, text in enumerate(feature.categories, 1)}
    found = (places.get(text, 0) for text in read.take(order).to_pylist())
    return dict(zip(texts, found, strict=True))


class _Columns(torch.nn.Module):
    def __init__(self, predictor: Predictor, names: Sequence[str]) -> None:
        super().__init__()
        self.network = predictor.network
        self.thresholds = predictor.thresholds
        self.names = names

    def forward(self, *arguments: torch.Tensor) -> dict[str, torch.Tensor]:
        outputs = self.network(**dict(zip(self.names, arguments, strict=True)))
        return output_columns(self.network, outputs, self.thresholds)


def _traced(
    predictor: Predictor, arguments: Sequence[str]
) -> tuple["onnx.ModelProto", dict[str, torch.Size]]:
    """With the shape of a row of each output."""
    import onnx

    schema = predictor.schema
    widths = {name: len(features) for name, features in schema.by_argument.items()}
    widths |= {"vectors": sum(feature.width for feature in schema.vectors), "exposure": 1}
    kinds = {"values": torch.int64, "categories": torch.int64, "vectors": torch.float32}
    example = tuple(torch.ones(3, widths[n], dtype=kinds.get(n, torch.float64)) for n in arguments)
    module = _Columns(predictor, arguments).eval()
    shapes = {name: values.shape[1:] for name, values in module(*example).items()}
    content = io.BytesIO()
    with warnings.catch_warnings():
        # Of the tracer's own age, and of sizes that are fixed for a model.
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module,
            example,
            content,  # type: ignore[arg-type]
            input_names=arguments,
            output_names=list(shapes),
            dynamic_axes={name: {0: "N"} for name in (*arguments, *shapes)},
            opset_version=_OPSET,
            # The newer exporter needs onnxscript, and takes many seconds.
            **({"dynamo": False} if torch.__version__ >= "2.5" else {}),  # type: ignore[arg-type]
        )
    return onnx.load_from_string(content.getvalue()), shapes
