"""What a user may choose of a table's network and its training, and what cannot go together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Self

from sparktrain.core import checks
from sparktrain.core.errors import ConfigError, DataError
from sparktrain.tabular.columns.schema import TableSchema
from sparktrain.tabular.learning.architecture import Architecture
from sparktrain.tabular.learning.objectives import OBJECTIVES, check_range

# What an earlier model's weights depend on, with the names that users know.
_FIXED = {
    "hidden_layers": "hiddenLayers",
    "embedding_size": "embeddingSize",
    "members": "ensembleSize",
    "quantiles": "quantiles",
    "monotone": "monotoneConstraints",
}
_LOG_LINKED = [name for name, objective in OBJECTIVES.items() if objective.has_log_link]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """None asks for the default, which follows from the table. A patience of 0 is none."""

    objective: str = "squared_error"
    tweedie_power: float = 1.5
    huber_delta: float | None = None
    quantiles: Sequence[float] = ()
    monotone: Mapping[str, int] = field(default_factory=dict)
    class_weights: str | Sequence[float] | None = None
    score: str | None = None
    seed: int = 0
    hidden_layers: Sequence[int] | None = None
    embedding_size: int | None = None
    members: int | None = None
    dropout: float | None = None
    learning_rate: float | None = None
    weight_decay: float | None = None
    batch_size: int | None = None
    max_epochs: int | None = None
    patience: int | None = None

    def __post_init__(self) -> None:
        checks.one_of("objective", self.objective, OBJECTIVES)
        power = self.tweedie_power
        wanted = "a number between 1 and 2, where 'poisson' and 'gamma' lie"
        checks.require(checks.is_finite(power) and 1 < power < 2, "tweediePower", power, wanted)
        if self.huber_delta is not None:
            checks.positive("huberDelta", self.huber_delta)
        for name, sign in self.monotone.items():
            checks.require(sign in (1, -1), f"monotoneConstraints[{name!r}]", sign, "1 or -1")
        self._check_quantiles()

    def _check_quantiles(self) -> None:
        levels = self.quantiles
        if self.objective != "quantile":
            wanted = f"left unset for objective={self.objective!r}, or objective='quantile'"
            checks.require(not levels, "quantiles", levels, wanted)
            return
        usable = levels and all(map(checks.is_finite, levels))
        usable = usable and all(low < high for low, high in pairwise([0, *levels, 1]))
        wanted = "rising numbers between 0 and 1, such as [0.1, 0.5, 0.9]"
        checks.require(usable, "quantiles", levels, wanted)
        if len(levels) > 1 and self.score not in (None, "loss"):
            raise ConfigError(
                f"score={self.score!r} cannot judge several quantiles. Leave it unset, and the "
                "pinball loss is the score."
            )

    def or_else(self, **defaults: object) -> Self:
        unset = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return replace(self, **unset)  # type: ignore[arg-type]

    def following(self, earlier: Architecture) -> Self:
        """With what the weights of an earlier model fix."""
        if self.objective not in (earlier.objective, "log_loss"):
            raise ConfigError(
                f"initialModel has objective={earlier.objective!r}, but this stage has "
                f"{self.objective!r}. Use the same, or leave initialModel unset."
            )
        for name, title in _FIXED.items():
            chosen, fixed = getattr(self, name), getattr(earlier, name)
            if chosen and _plain(chosen) != _plain(fixed):
                raise ConfigError(
                    f"initialModel has {title}={fixed}, but this stage has {chosen}. "
                    "Leave one of them unset."
                )
        return replace(self, **{name: getattr(earlier, name) for name in _FIXED})

    def check(self, schema: TableSchema) -> None:
        """Against what the survey found."""
        objective = OBJECTIVES[self.objective]
        for label in schema.labels if not schema.label.classes else ():
            check_range(self.objective, label.name, label.low)
            if objective.has_log_link and not label.mean > 0:
                raise DataError(
                    f"the label {label.name!r} is 0 in all training rows, so it has no rate to "
                    "learn. Give rows in which it is not."
                )
        if len(schema.labels) > 1 and (self.quantiles or not objective.deviance):
            raise ConfigError(
                f"the objective {self.objective!r} takes one label, but labelCol lists "
                f"{len(schema.labels)}. Fit a model for each."
            )
        if schema.exposure and not objective.has_log_link:
            raise ConfigError(
                f"exposureCol needs an objective of {_LOG_LINKED}, not {self.objective!r}. "
                "Choose one, or leave exposureCol unset."
            )
        self._check_monotone(schema)

    def _check_monotone(self, schema: TableSchema) -> None:
        ordered = [feature.name for feature in schema.scalars]
        for name in self.monotone:
            if name not in ordered:
                raise ConfigError(
                    f"monotoneConstraints names {name!r}, which the model does not read as a "
                    f"number, a boolean or a date.{checks.near_misses(name, ordered)} Choose from "
                    f"{checks.some_of(ordered)}."
                )
        if self.monotone and len(schema.label.classes) > 2:
            raise ConfigError(
                f"monotoneConstraints needs two classes, but there are {len(schema.label.classes)}"
                ", whose probabilities cannot all rise. Leave it unset, or merge classes."
            )


def _plain(value: object) -> object:
    return list(value) if isinstance(value, tuple) else value
