"""Fashion-MNIST (Zalando Research, MIT licence), from Debian's dataset-fashion-mnist."""

import gzip
import os
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks import tables

PIXELS = 28 * 28
TRAIN_ROWS = 54_000  # the other 6,000 of the published training set are kept for validation


def splits(rows: int = TRAIN_ROWS) -> Path:
    """The first ``rows`` training images, a ninth as many to validate, and the whole test set."""
    rows = min(rows, TRAIN_ROWS)

    def build() -> dict[str, pa.Table]:
        published = _read("train")
        return {
            "train": published.slice(0, rows),
            "validation": published.slice(TRAIN_ROWS, max(rows // 9, tables.FILES)),
            "test": _read("t10k"),
        }

    return tables.cached(f"fashion-{rows}", build)


def _read(prefix: str) -> pa.Table:
    pixels = _idx(f"{prefix}-images-idx3-ubyte.gz", header=16).astype(np.float32) / 255
    labels = _idx(f"{prefix}-labels-idx1-ubyte.gz", header=8).astype(np.int64)
    offsets = np.arange(len(labels) + 1, dtype=np.int32) * PIXELS
    return pa.table({"pixels": pa.ListArray.from_arrays(offsets, pixels), "label": labels})


def _idx(name: str, header: int) -> np.ndarray:
    path = Path(os.environ.get("FASHION_MNIST_DIR", "/usr/share/datasets/fashion-mnist")) / name
    if not path.exists():
        raise SystemExit(
            f"{path} is missing. Run 'apt-get install dataset-fashion-mnist', or set "
            "FASHION_MNIST_DIR to a directory with the data set's four .gz files."
        )
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)
