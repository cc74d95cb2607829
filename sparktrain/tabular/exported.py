"""A fitted tabular model as two files, and scoring a pandas frame with them, without a JVM."""

import json
import os
import sys
from collections.abc import Mapping

import numpy as np
import pandas as pd
from safetensors import SafetensorError

from sparktrain.core import checks
from sparktrain.core.errors import ConfigError
from sparktrain.core.seeding import seeded_torch
from sparktrain.core.storage.directory import Directory
from sparktrain.driver.checkpoint import encoding
from sparktrain.tabular import onnx_model
from sparktrain.tabular.columns.drift import warn_of_drift
from sparktrain.tabular.columns.frames import to_arrow
from sparktrain.tabular.columns.schema import from_dict, to_dict
from sparktrain.tabular.learning.architecture import Architecture
from sparktrain.tabular.learning.network import TabularNetwork
from sparktrain.tabular.predictor import Predictor

DESCRIPTION = "model.json"
WEIGHTS = "weights.safetensors"
ONNX = "model.onnx"


def files(
    predictor: Predictor, onnx: bool = False, names: Mapping[str, str] | None = None
) -> dict[str, bytes]:
    """`names` are those of ONNX's outputs, where they differ from the usual ones."""
    graph = {ONNX: onnx_model.of(predictor, names).SerializeToString()} if onnx else {}
    described = to_dict(predictor.schema) | {
        "architecture": vars(predictor.network.architecture),
        "thresholds": predictor.thresholds,
        "lenient": predictor.encoder.lenient,
    }
    return graph | {
        DESCRIPTION: json.dumps(described, allow_nan=False).encode(),
        WEIGHTS: encoding.encode_tensors(predictor.network.state_dict(), {"format": "pt"}),
    }


def of_files(content: Mapping[str, bytes]) -> Predictor:
    described = json.loads(content[DESCRIPTION])
    schema = from_dict(described)
    with seeded_torch(0):
        network = TabularNetwork(schema, Architecture(**described["architecture"]))
    network.load_state_dict(encoding.decode_tensors(content[WEIGHTS]))
    return Predictor(network.eval(), described["thresholds"], described["lenient"], schema)


class ExportedModel:
    """A tabular model that scores pandas frames. `load_exported` gives one.

    Attributes:
        columns: The columns that it reads.
        classes: The label's values, in the order of `probability`. Empty for regression.
    """

    def __init__(self, _predictor: Predictor) -> None:
        label = _predictor.schema.label
        self.columns = _predictor.columns
        self.classes = list(label.classes)
        self._predictor = _predictor
        kind = object if any(isinstance(value, str) for value in self.classes) else None
        self._predictions = np.array(label.predictions, kind)

    def predict(self, frame: pd.DataFrame, contributions: bool = False) -> pd.DataFrame:
        """`prediction` for each row, and any array `probability` or `quantiles`, as `transform`.

        The result has the index of `frame`, and none of its columns. `contributions` adds a column
        of that name, with the maps of `contributionCol` as dicts.
        """
        wanted = "a pandas DataFrame, as from pd.DataFrame([record]) or Spark's toPandas()"
        checks.require(isinstance(frame, pd.DataFrame), "frame", frame, wanted)
        predictor = self._predictor
        arguments = predictor.encode(to_arrow(frame, self.columns, predictor.schema))
        warn_of_drift(predictor.schema, arguments, f"the {len(frame):,} rows")
        found = predictor.predict(arguments)
        explained = {}
        if contributions:
            maps = predictor.explain(arguments, found["prediction"]).to_pylist()
            is_one = len(predictor.schema.labels) == 1
            explained["contributions"] = [dict(m) if is_one else list(map(dict, m)) for m in maps]
        if self.classes:
            found["prediction"] = self._predictions[found["prediction"]]
            del found["rawPrediction"]
        columns = {name: each if each.ndim == 1 else list(each) for name, each in found.items()}
        return pd.DataFrame(columns | explained, frame.index)


def load_exported(path: str | os.PathLike[str]) -> ExportedModel:
    """Open the directory that a tabular model's `export` wrote. It needs no Spark, and no pickle.

    `path` may be a URI, as for `checkpoint_dir`.
    """
    directory = _directory(path)
    try:
        read = {name: directory.read(name) for name in (DESCRIPTION, WEIGHTS)}
        return ExportedModel(of_files({n: c for n, c in read.items() if c is not None}))
    except ConfigError:
        raise
    except (ValueError, LookupError, TypeError, RuntimeError, SafetensorError) as error:
        raise ConfigError(
            f"{directory} holds no whole exported model ({type(error).__name__}: {error}). Give "
            f"the directory in which export wrote {DESCRIPTION} and {WEIGHTS}, or export again."
        ) from error


def _directory(path: str | os.PathLike[str]) -> Directory:
    # A program that has not imported pyspark has no session, and may not have the package.
    if sys.modules.get("pyspark") is None:
        return Directory(path)
    from sparktrain.spark.files import directory_to_read

    return directory_to_read(path)


def write(directory: Directory, content: Mapping[str, bytes], overwrite: bool) -> None:
    if not overwrite and directory.listing().keys() & {DESCRIPTION, WEIGHTS, ONNX}:
        raise ConfigError(f"{directory} is taken. Give another directory, or overwrite=True.")
    # Without it, a reader cannot pair one model's weights with another's description.
    directory.delete(DESCRIPTION)
    directory.delete(ONNX)
    if ONNX in content:
        directory.write(ONNX, lambda: [content[ONNX]])
    directory.write(WEIGHTS, lambda: [content[WEIGHTS]])
    directory.write(DESCRIPTION, lambda: [content[DESCRIPTION]])
