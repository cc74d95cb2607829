"""An exported model as an MLflow pyfunc. It names this module as its loader, so keep the name."""

import re
import tempfile
from collections.abc import Mapping
from importlib import import_module, resources
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from sparktrain.core import extras
from sparktrain.core.errors import ConfigError
from sparktrain.core.storage.directory import Directory
from sparktrain.tabular import exported
from sparktrain.tabular.columns.formats import DATE_ORDERS
from sparktrain.tabular.columns.schema import Feature
from sparktrain.tabular.predictor import Predictor

if TYPE_CHECKING:
    from mlflow.models import ModelSignature

# A category that may come as a number, a boolean or a date.
_TYPED = re.compile(r"(-?(0|[1-9]\d*)(\.\d+)?|true|false|\d{4}-\d\d-\d\d.*)$")
_NEEDED = ("numpy", "pandas", "pyarrow", "safetensors", "torch", "tqdm")


def log(files: Mapping[str, bytes], name: str, options: Mapping[str, Any]) -> Any:
    """ONNX's flavour if the files have it, or else a pyfunc that carries this package's code."""
    extras.require("mlflow", "mlflow", "logToMlflow")
    import mlflow.pyfunc

    if mlflow.__version__.startswith("2."):
        raise ConfigError(
            f"logToMlflow needs MLflow 3, but this is {mlflow.__version__}. Upgrade it."
        )
    if exported.ONNX in files:
        return _log_onnx(files[exported.ONNX], name, options)
    defaults = {
        "code_paths": [str(resources.files("sparktrain"))],
        "pip_requirements": _pinned(*_NEEDED),
        "signature": _signature(exported.of_files(files)),
    }
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "exported")
        exported.write(Directory(folder), files, overwrite=False)
        return mlflow.pyfunc.log_model(
            name=name, loader_module=__name__, data_path=str(folder), **defaults | dict(options)
        )


def _pinned(*packages: str) -> list[str]:
    # From the modules, because one that is only on the path has no package metadata.
    versions = {package: import_module(package).__version__ for package in packages}
    # Without a suffix such as "+cpu", which no index but the maker's own has.
    return [f"{package}=={found.partition('+')[0]}" for package, found in versions.items()]


def _signature(predictor: Predictor) -> "ModelSignature":
    from mlflow.models import ModelSignature, infer_signature
    from mlflow.types.schema import AnyType, ColSpec, Schema

    types = {feature.column: _type_of(feature) for feature in predictor.schema.features}
    inputs = Schema([ColSpec(types.get(name) or AnyType(), name) for name in predictor.columns])
    empty = pd.DataFrame({name: [None] for name in predictor.columns})
    if exposure := predictor.schema.exposure:
        empty[exposure.name] = "1%" if exposure.unit == "%" else 1.0
    outputs = exported.ExportedModel(predictor).predict(empty)
    return ModelSignature(inputs, infer_signature(outputs).inputs)


def _type_of(feature: Feature) -> str | None:
    """None where each of MLflow's types would refuse or change cells that the model reads.

    Its double takes no integers, its long no null, and its boolean reads "false" as true.
    """
    if feature.path or feature.kind in ("boolean", "vector", "tags"):
        return None
    if feature.kind == "category":
        is_typed = all(text is None or _TYPED.match(text) for text in feature.categories)
        return None if is_typed else "string"
    if feature.kind == "text" or feature.unit or feature.format in ("comma", *DATE_ORDERS):
        return "string"
    has_fractions = feature.kind == "number" and any(edge % 1 for edge in feature.edges)
    return "double" if has_fractions and not feature.format else None


def _log_onnx(content: bytes, name: str, options: Mapping[str, Any]) -> Any:
    extras.require("onnxruntime", "onnx", "logToMlflow(onnx=True)")
    import mlflow.onnx
    import onnx
    from mlflow.models import ModelSignature
    from mlflow.types.schema import Schema, TensorSpec

    def spec(value: onnx.ValueInfoProto) -> TensorSpec:
        tensor = value.type.tensor_type
        kind = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        return TensorSpec(kind, [size.dim_value or -1 for size in tensor.shape.dim], value.name)

    model = onnx.load_from_string(content)
    sides = (Schema(list(map(spec, side))) for side in (model.graph.input, model.graph.output))
    defaults = {
        "pip_requirements": _pinned("onnx", "onnxruntime"),
        "signature": ModelSignature(*sides),
        "onnx_execution_providers": ["CPUExecutionProvider"],
    }
    return mlflow.onnx.log_model(model, name=name, **defaults | dict(options))


def _load_pyfunc(path: str) -> exported.ExportedModel:
    return exported.load_exported(path)
