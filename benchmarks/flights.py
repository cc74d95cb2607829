"""The flight-delay demo's own features and model, as a benchmark table."""

import importlib.util
import json
from functools import cache
from pathlib import Path
from types import ModuleType

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import ROOT, tables
from benchmarks.session import local_session


@cache
def demo() -> ModuleType:
    # Kept out of sys.modules, so that cloudpickle sends the model's class by value and no peer
    # pays for importing the script, with Spark and sparktrain behind it.
    path = ROOT / "spark-jobs" / "flight_delays.py"
    spec = importlib.util.spec_from_file_location("flight_delays", path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def splits(rows: int | None = None) -> Path:
    """The demo's three splits, from a sample of ``rows`` flights or from all of them."""

    def build() -> dict[str, pa.Table]:
        with local_session() as spark:
            prepared = demo().prepare(spark, rows)
            names = ["train", "validation", "test"]
            frames = {name: getattr(prepared, name).toPandas() for name in names}
        metadata = {"cardinalities": json.dumps(prepared.cardinalities)}
        # The flights come in date order, and DDP's ranks only shuffle within their own files.
        shuffle = np.random.default_rng(0).permutation
        return {
            name: pa.table(frame).take(shuffle(len(frame))).replace_schema_metadata(metadata)
            for name, frame in frames.items()
        }

    return tables.cached(f"flights-{rows or 'all'}", build)


def cardinalities(data: Path) -> list[int]:
    schema = pq.read_schema(data / "train" / "part-0.parquet")
    return list(json.loads(schema.metadata[b"cardinalities"]))
