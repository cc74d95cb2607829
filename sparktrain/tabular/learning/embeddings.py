"""From a row's encoded cells to the numbers that the MLPs read.

Numbers are embedded as in Gorishniy et al., "On Embeddings for Numerical Features in Tabular Deep
Learning" (2022).
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sparktrain.tabular.columns.schema import Feature
from sparktrain.tabular.learning.architecture import Architecture

YEAR = 365.2425
# The range and the bins of a date's place in the day, the week and the year.
_CYCLES = ((1.0, 24), (7.0, 7), (YEAR, 24))
# By the calendar: the time of day, the weekday, the day of the year and that of the month.
_CALENDAR = ((1.0, 24), (6.0, 6), (365.0, 24), (30.0, 30))
_DAY_OF_YEAR = 2
_DAYS_SINCE_MARCH_1968 = 671
# The share of training rows that stand in for later dates, and how much later, in the dates' range.
_TAKEN_FOR_LATER = 0.25
_HORIZON = 0.2
# So that a number's bins carry its level, which a new value, such as next year, will need.
_VALUES_REPLACED = 0.15
_DROPPED_WORDS = 0.5
_COMMON_ROWS = 50
_MOST_DIRECT_WEIGHTS = 2**22
_TRUSTED_ROWS = 20
SHARPNESS = 20.0


def register(module: nn.Module, **constants: Tensor) -> None:
    """These follow from the schema, so they are neither stored nor exchanged."""
    for name, tensor in constants.items():
        module.register_buffer(name, tensor, persistent=False)


def positive(weights: Tensor) -> Tensor:
    """Smooth, so that an average of weights acts as the weights that it averages."""
    return F.softplus(weights, beta=SHARPNESS)


def bins_below(edges: Tensor, values: Tensor) -> Tensor:
    """For `[F, N]` values, how many of their column's edges are less."""
    if torch.onnx.is_in_onnx_export():
        return (edges[:, None] < values[..., None]).sum(dim=2)
    return torch.searchsorted(edges, values)


class PiecewiseLinear(nn.Module):
    """`[N, F]` numbers to `[N, F, size]`, linear within each bin and level beyond the last.

    Attributes:
        weight: For each column, the rise over each bin, and last the embedding of a missing value.
        never_falls: Where `weight` goes through `positive`. None if that is nowhere.
    """

    edges: Tensor
    last_bins: Tensor
    medians: Tensor
    starts: Tensor
    at_medians: Tensor
    scale: Tensor
    never_falls: Tensor | None

    def __init__(
        self,
        edges: Sequence[Sequence[float]],
        medians: Sequence[float],
        size: int,
        monotone: Sequence[int] = (),
    ) -> None:
        super().__init__()
        most = max(map(len, edges)) - 1
        padded = [[*column, *[math.inf] * (most + 1 - len(column))] for column in edges]
        bins = torch.tensor([len(column) - 1 for column in edges])
        constants = {
            "edges": torch.tensor(padded, dtype=torch.float64),
            "last_bins": bins[:, None] - 1,
            "medians": torch.tensor(medians, dtype=torch.float64)[:, None],
            "starts": torch.arange(most + 1, dtype=torch.float32)[:, None],
        }
        register(self, **constants)
        register(self, at_medians=self._filled(self._ranks(self.medians)))
        # Adam moves every rise at one rate, so many bins would learn far faster than few.
        scale = bins[:, None, None] ** -0.5
        register(self, scale=F.pad(scale.expand(-1, most, -1), (0, 0, 0, 1), value=1))
        never_falls = torch.zeros(len(edges), most + 1, 1, dtype=torch.bool)
        never_falls[list(monotone), :-1] = True
        self.register_buffer("never_falls", never_falls if monotone else None, persistent=False)
        # Equal rises, so that each embedding begins as a linear function of the quantile.
        rises = torch.randn(len(edges), 1, size) / bins[:, None, None] / scale
        rises[list(monotone)] = rises[list(monotone)].abs()
        self.weight = nn.Parameter(F.pad(rises.expand(-1, most, -1), (0, 0, 0, 1)))
        self.bias = nn.Parameter(torch.zeros(len(edges), 1, size))

    def _ranks(self, values: Tensor) -> Tensor:
        """The bin's index, and the fraction of it that lies below the value."""
        index = (bins_below(self.edges, values) - 1).clamp(min=0).minimum(self.last_bins)
        low = self.edges.gather(1, index)
        high = self.edges.gather(1, index + 1)
        return index + ((values - low) / (high - low)).clamp(0, 1)

    def _filled(self, ranks: Tensor) -> Tensor:
        """`[F, bins, N]`. With the rows last, the products below are a fifth faster."""
        return (ranks.to(self.starts.dtype)[:, None] - self.starts).clamp_(0, 1)

    def forward(self, numbers: Tensor) -> Tensor:
        values = numbers.T.contiguous()
        is_known = values.isfinite()
        # The largest tensor of a step, so all else is done to the weights.
        filled = self._filled(self._ranks(values.where(is_known, self.medians)))
        filled[:, -1] = ~is_known
        weight: Tensor = self.weight
        if self.never_falls is not None:
            weight = positive(weight).where(self.never_falls, weight)
        weight = (weight * self.scale).transpose(1, 2)
        bias = torch.baddbmm(self.bias.transpose(1, 2), weight, self.at_medians, alpha=-1)
        return torch.baddbmm(bias, weight, filled).permute(2, 0, 1)


class Lookup(nn.Module):
    """`[N, F]` ids to `[N, F, size]`. Id 0 is unknown, and takes row f of `weight` in column f.

    In training an id is now and then taken for unknown, the more often the rarer it is. So that row
    is learned too, and a rare id's own row cannot memorise its labels.
    """

    unknown: Tensor
    offsets: Tensor
    replaced: Tensor

    def __init__(
        self,
        counts: Sequence[Sequence[float]],
        size: int,
        spread: float,
        least_replaced: float = 0.002,
    ) -> None:
        super().__init__()
        columns = len(counts)
        lengths = torch.tensor([len(column) for column in counts])
        rows = torch.from_numpy(np.concatenate([np.zeros(columns), *counts])).float()
        register(
            self,
            unknown=torch.arange(columns),
            offsets=columns - 1 + lengths.cumsum(0) - lengths,
            replaced=(1 / (1 + rows)).clamp(min=least_replaced),
        )
        self.weight = nn.Parameter(spread * torch.randn(len(rows), size))

    def forward(self, ids: Tensor) -> Tensor:
        rows = ids + self.offsets
        is_known = ids > 0
        if self.training:
            is_known &= torch.rand(ids.shape, device=ids.device) >= self.replaced[rows]
        return F.embedding(rows.where(is_known, self.unknown), self.weight)


def calendar(days: Tensor) -> Tensor:
    """`_CALENDAR`'s parts, side by side. Years begin in March, so leap days shift no holiday."""
    whole = days.floor()
    of_four_years = (whole + _DAYS_SINCE_MARCH_1968) % 1461
    of_year = of_four_years - 365 * (of_four_years / 365).floor().clamp(max=3)
    month = ((5 * of_year + 2) / 153).floor()
    of_month = of_year - ((153 * month + 2) / 5).floor()
    return torch.stack([days - whole, (whole + 3) % 7, of_year, of_month], dim=2)


def date_parts(architecture: Architecture) -> Sequence[tuple[float, int]]:
    return _CALENDAR if architecture.calendar else _CYCLES


class Calendar(nn.Module):
    """What lets a model that learned from past dates predict for later ones.

    A date after the last that training saw gets the last one's embedding, and `later`. To learn
    what that means, training gives some rows `later` and a date from a while before theirs. Their
    season and weekday stay true, so those must explain what they can. Holidays have embeddings.
    """

    ends: Tensor
    horizons: Tensor

    def __init__(self, features: Sequence[Feature], size: int) -> None:
        super().__init__()
        ends = torch.tensor([(f.edges[0], f.edges[-1]) for f in features], dtype=torch.float64)
        spans = ends.diff()[:, 0]
        register(self, ends=ends[:, 1].clone(), horizons=_HORIZON * spans)
        self.later = nn.Parameter(torch.zeros(len(features), size))
        # However many rows a day of the year has, it has occurred only once a year.
        self.days = Lookup([[span / YEAR] * 366 for span in spans.tolist()], size, 0.0)

    def forward(self, days: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The dates to embed, their parts, and what to add to those of the dates and their days."""
        parts = calendar(days)
        is_known = days.isfinite()
        is_later = is_known & (days > self.ends)
        if self.training:
            draws = torch.rand(days.shape, device=days.device) / _TAKEN_FOR_LATER
            is_later = is_known & (draws < 1)
            days = days - is_later * draws * self.horizons
        of_year = (parts[..., _DAY_OF_YEAR] + 1).where(is_known, 0).long().clamp(0, 366)
        added = torch.cat([is_later[..., None] * self.later, self.days(of_year)], dim=1)
        return days, parts, added


class Scalars(nn.Module):
    """Embeds numbers, booleans and dates. A value that repeats may add an embedding of its own.

    Attributes:
        places: The features whose values have embeddings.
    """

    dates: Tensor
    periods: Tensor
    read: Tensor
    places: Tensor
    calendar_places: Tensor

    def __init__(self, features: Sequence[Feature], architecture: Architecture) -> None:
        super().__init__()
        size, monotone = architecture.embedding_size, architecture.monotone
        dates = dates_with_parts(features, architecture)
        parts = list(date_parts(architecture)) * len(dates)
        self.bins = PiecewiseLinear(
            [f.edges for f in features] + [np.linspace(0, n, k + 1).tolist() for n, k in parts],
            [f.median for f in features] + [length / 2 for length, _ in parts],
            size,
            [index for index, feature in enumerate(features) if feature.name in monotone],
        )
        by_calendar = dates and architecture.calendar
        self.calendar = Calendar([features[i] for i in dates], size) if by_calendar else None
        given = [index for index, feature in enumerate(features) if feature.values]
        read = [pair for pair in enumerate(given) if features[pair[1]].name not in monotone]
        counts = [features[index].counts for _, index in read]
        self.values = Lookup(counts, size, 0.0, _VALUES_REPLACED) if read else None
        days = range(len(features) + _DAY_OF_YEAR, len(features) + len(parts), len(_CALENDAR))
        register(
            self,
            dates=torch.tensor(dates, dtype=torch.int64),
            periods=torch.tensor([days for days, _ in _CYCLES], dtype=torch.float64),
            read=torch.tensor([position for position, _ in read], dtype=torch.int64),
            places=torch.tensor([index for _, index in read], dtype=torch.int64),
            calendar_places=torch.tensor([*dates, *days], dtype=torch.int64),
        )

    def forward(self, numbers: Tensor, values: Tensor | None) -> Tensor:
        if self.calendar is not None:
            days, parts, added = self.calendar(numbers[:, self.dates])
            numbers = torch.cat([numbers, parts.flatten(1)], dim=1)
            numbers[:, self.dates] = days
            embedded = self.bins(numbers).index_add(1, self.calendar_places, added)
        elif len(self.dates):
            phases = numbers[:, self.dates, None] % self.periods
            embedded = self.bins(torch.cat([numbers, phases.flatten(1)], dim=1))
        else:
            embedded = self.bins(numbers)
        if self.values is not None and values is not None:
            embedded = embedded.index_add(1, self.places, self.values(values[:, self.read]))
        return embedded.flatten(1)


def dates_with_parts(scalars: Sequence[Feature], architecture: Architecture) -> list[int]:
    """A monotone date has none, as a weekday or a season would rise and fall with it."""
    return [
        index
        for index, feature in enumerate(scalars)
        if feature.kind == "date" and feature.name not in architecture.monotone
    ]


class Bag(nn.Module):
    """`[N, L]` tokens, padded with 0, to `[N, size]`: a linear function of the row's TF-IDF.

    The MLPs would memorise rows by their rare tokens, so those count only in `linear`.

    Attributes:
        direct: What each token adds to the outputs, as in a ridge or a logistic regression.
    """

    idf: Tensor
    trust: Tensor
    pace: Tensor
    repeats: Tensor

    def __init__(self, feature: Feature, rows: int, size: int, outputs: int) -> None:
        super().__init__()
        counts = torch.tensor(feature.counts, dtype=torch.float32)
        idf = 1 + ((1 + rows) / (1 + counts)).log().clamp(min=0)
        # Adam would learn a rare token as fast as a common one, from far less evidence.
        common = min(_COMMON_ROWS, rows / 100)
        trust = (counts / (counts + _TRUSTED_ROWS)).sqrt() * (counts >= common)
        # Plain gradient steps would overshoot on a token that many rows of a batch have.
        pace = (4 * common / counts).clamp(max=1).sqrt()
        pace[(most := _MOST_DIRECT_WEIGHTS // outputs) :] = 0
        constants = {"idf": idf, "trust": trust, "pace": pace, "repeats": counts > 1}
        register(self, **{name: F.pad(values, (1, 0)) for name, values in constants.items()})
        self.weight = nn.Parameter(torch.zeros(len(self.idf), size))
        self.direct = nn.Parameter(torch.zeros(min(len(self.idf), most + 1), outputs))
        # Or a row's rare words would memorise its label.
        self.dropout = _DROPPED_WORDS if feature.kind == "text" else 0.0

    def _shares(self, tokens: Tensor) -> Tensor:
        """A word that only its own row has is unknown in a new row, so it dilutes no other."""
        idf, repeats = self.idf[tokens], self.repeats[tokens]
        return F.normalize(idf * repeats, dim=1).where(repeats, F.normalize(idf, dim=1))

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens.long()
        shares = self._shares(tokens) * self.trust[tokens]
        shares = F.dropout(shares, self.dropout, self.training)
        return torch.bmm(shares[:, None], F.embedding(tokens, self.weight))[:, 0]

    def linear(self, tokens: Tensor) -> Tensor:
        """`[N, outputs]`."""
        tokens = tokens.long()
        shares = self._shares(tokens) * self.pace[tokens]
        weights = F.embedding(tokens.clamp(max=len(self.direct) - 1), self.direct)
        return torch.bmm(shares[:, None], weights)[:, 0]
