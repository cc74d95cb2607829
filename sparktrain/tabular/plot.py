"""Figures of what a table's columns do for a model. They need matplotlib, but no Spark."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from sparktrain.core import checks, extras
from sparktrain.tabular.contributions import BASELINE

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_LONGEST_TEXT = 28
_OVER_LINES = {"color": "white", "pad": 0}


def plot_importances(importances: Mapping[str, float], top: int = 20) -> "Figure":
    """A bar for each of the `top` columns, from a dict such as `permutationImportance` gives."""
    _check("importances", importances, top)
    names = sorted(importances, key=lambda name: -importances[name])[:top]
    figure, axes = _chart("plot_importances()", [_short(name) for name in names])
    bars = axes.barh(range(len(names)), [importances[name] for name in names], height=0.7)
    axes.bar_label(bars, fmt="{:.4g}", padding=3)
    axes.set_xlabel("importance")
    return figure


def plot_contributions(
    contributions: Mapping[str, float], row: Any = None, top: int = 15
) -> "Figure":
    """A waterfall from the baseline to one row's raw prediction, by its map of `contributions`.

    With `row`, a Spark Row, a pandas Series or a dict, each column shows its value.

    The baseline is a row of training's medians and commonest categories. The raw prediction is the
    log odds of two classes, the predicted class's log-probability among more, the logarithm of a
    Poisson, gamma or Tweedie prediction, or else the prediction. Several labels have a map each.
    """
    _check("contributions", contributions, top)
    shares = dict(contributions)
    checks.require(BASELINE in shares, "contributions", shares, f"a map that has {BASELINE!r}")
    baseline = shares.pop(BASELINE)
    names = sorted(shares, key=lambda name: -abs(shares[name]))
    labels = [
        _short(name) + (f" = {_short(row[name])}" if row is not None and name in row else "")
        for name in names[:top]
    ]
    steps = [shares[name] for name in names[:top]]
    if others := names[top:]:
        labels.append(f"{len(others)} more")
        steps.append(sum(shares[name] for name in others))
    ends = baseline + np.cumsum([0, *steps])
    figure, axes = _chart("plot_contributions()", labels)
    colors = ["C3" if step > 0 else "C0" for step in steps]
    bars = axes.barh(range(len(steps)), steps, left=ends[:-1], height=0.7, color=colors)
    axes.bar_label(bars, [f"{step:+.4g}" for step in steps], padding=3, bbox=_OVER_LINES)
    axes.axvline(baseline, color="grey", linestyle=":", zorder=0, label=f"baseline {baseline:.6g}")
    axes.axvline(ends[-1], color="grey", zorder=0, label=f"this row {ends[-1]:.6g}")
    axes.set_xlabel("raw prediction")
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return figure


def _check(name: str, values: Mapping[str, float], top: int) -> None:
    usable = isinstance(values, Mapping) and all(map(checks.is_finite, values.values()))
    checks.require(usable and len(values) > 0, name, values, "a dict of finite numbers by column")
    checks.require(isinstance(top, int) and top > 0, "top", top, "a whole number above 0")


def _short(value: object) -> str:
    text = " ".join((f"{value:.6g}" if isinstance(value, float) else str(value)).split())
    return text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 1] + "…"


def _chart(caller: str, labels: Sequence[str]) -> tuple["Figure", "Axes"]:
    extras.require("matplotlib", "plot", caller)
    from sparktrain.driver.plot import NotebookFigure

    figure = NotebookFigure(figsize=(8, 1.2 + 0.32 * len(labels)), layout="constrained")
    axes = figure.add_subplot()
    axes.set_yticks(range(len(labels)), labels, parse_math=False)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    # Room for the number at the end of each bar.
    axes.use_sticky_edges = False
    axes.margins(x=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes
