"""Warning when a column no longer looks as it did in training, as after a broken join."""

import math
from collections.abc import Iterator

import numpy as np

from sparktrain.core.log import log
from sparktrain.tabular.columns import nested
from sparktrain.tabular.columns.encoder import Arguments
from sparktrain.tabular.columns.schema import BAG_KINDS, Feature, TableSchema

_FEWEST_ROWS = 20
_MOST_NAMED = 20


def warn_of_drift(schema: TableSchema, arguments: Arguments, rows: str) -> None:
    """`arguments` are the encoder's, and `rows` says which rows these are."""
    if min(map(len, arguments.values())) < _FEWEST_ROWS:
        return
    changes = [
        f"{feature.name!r} {change}"
        for feature, values in _columns(schema, arguments)
        for change in _changes(feature, values)
    ]
    if changes:
        more = f"; and {len(changes) - _MOST_NAMED} more" * (len(changes) > _MOST_NAMED)
        log.warning("%s differ from training's: %s%s", rows, "; ".join(changes[:_MOST_NAMED]), more)


def _columns(schema: TableSchema, arguments: Arguments) -> Iterator[tuple[Feature, np.ndarray]]:
    for argument, features in schema.by_argument.items():
        values = arguments[argument]
        if argument == "vectors":
            ends = np.cumsum([feature.width for feature in features])
            yield from zip(features, np.split(values, ends[:-1], axis=1), strict=True)
        elif not isinstance(values, np.ndarray):
            yield features[0], nested.lengths(values)
        elif argument != "values":
            yield from zip(features, values.T, strict=True)


def _changes(feature: Feature, values: np.ndarray) -> Iterator[str]:
    if feature.kind == "category":
        has_missing = None in feature.categories
        is_missing = values == (feature.categories.index(None) + 1 if has_missing else -1)
        what = "is new" if has_missing else "is new or missing"
        yield from _risen(what, values == 0, feature.unseen)
    elif feature.kind == "vector":
        is_missing = (values == np.array(feature.centers, np.float32)).all(axis=1)
    elif feature.kind in BAG_KINDS:
        is_missing = values == 0
    else:
        is_missing = np.isnan(values)
        if feature.kind == "number":
            yield from _moved(feature, values[~is_missing])
    yield from _risen("is missing", is_missing, feature.missing)


def _risen(what: str, flags: np.ndarray, usual: float) -> Iterator[str]:
    """Halfway from training's share to all rows, and by more than chance."""
    share = flags.mean()
    if share - usual > max((1 - usual) / 2, 4 * math.sqrt(usual * (1 - usual) / len(flags))):
        yield f"{what} in {share:.0%} of them, against {usual:.0%}"


def _moved(feature: Feature, values: np.ndarray) -> Iterator[str]:
    """As by another unit. The first rows of a table that is sorted by a column are all small."""
    if len(values) < _FEWEST_ROWS:
        return
    low, high = feature.edges[0], feature.edges[-1]
    is_outside = ((values < low) | (values > high)).mean() > 0.5
    is_small = abs(values).max() < abs(feature.median) / 10 and (np.diff(values) < 0).any()
    if is_outside or is_small:
        yield f"runs from {values.min():.4g} to {values.max():.4g}, against {low:.4g} to {high:.4g}"
