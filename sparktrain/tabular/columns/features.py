"""From the survey's tallies to each column's role and features."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain.core.errors import DataError
from sparktrain.core.log import log
from sparktrain.tabular.columns import nested, tallies
from sparktrain.tabular.columns.cells import Cells, as_ids, doubles, scalar_kind
from sparktrain.tabular.columns.counts import Sample
from sparktrain.tabular.columns.formats import DAY, DECIMAL_MARKS, EITHER_MARK, holds
from sparktrain.tabular.columns.forms import Forms, in_doubt
from sparktrain.tabular.columns.request import Request
from sparktrain.tabular.columns.schema import BAG_KINDS, Feature, Label, Role
from sparktrain.tabular.columns.tallies import Path, Tally

BINS = 32
_FEW_VALUES = 128
_ROWS_A_COMMON_VALUE = 100
_MUCH_EXPLAINED = 0.05
_TAILS = (0.001, 0.004, 0.012)
_LEVELS = sorted([*(step / BINS for step in range(1, BINS)), *_TAILS, *(1 - t for t in _TAILS)])
_FEWEST_ROWS_A_CATEGORY = 2
_FEWEST_ROWS_A_VALUE = 5
_MOST_CATEGORIES = 100_000
_MOST_EMBEDDINGS = 500_000
_MOST_KEYS = 64
_LEAST_SHARE_OF_A_KEY = 0.02
_LEAST_REPEATED_SHARE = 0.05
_DEVIATIONS = 3
_CONSTANT = "the same in all training rows"
_EMPTY = "empty"

# A feature, or the reason why there is none.
Found = Feature | str


class Describer:
    """Describes the columns of a survey that has `rows` training rows."""

    def __init__(
        self,
        request: Request,
        rows: int,
        columns: Mapping[Path, Tally],
        amounts: Mapping[str, Tally],
    ) -> None:
        self.rows = rows
        self.most_categories = request.most_categories or _MOST_CATEGORIES
        self._request = request
        self._columns = columns
        self._amounts = amounts
        known = request.earlier.features + request.earlier.labels if request.earlier else []
        self._earlier_formats = {each.name.lower(): each.format for each in known}
        self._samples = {path: tally.counts.sample() for path, tally in columns.items()}
        self._proven = {form for t in amounts.values() for form in t.forms.proven("number")}
        for path, tally in columns.items():
            if tally.kind == "text":
                kind = self._text_kind(self._blank(path), tally.forms, self._samples[path])
                self._proven |= tally.forms.proven(kind)

    def amount(self, name: str) -> Label:
        """A label or an exposure, which is a number."""
        tally = self._amounts[name]
        feature, sample = Feature(name, "number"), tally.counts.sample()
        if tally.kind == "text":
            if name in self._request.labels:
                _check_has_numbers(name, tally.forms)
            feature, sample = self._parsed(feature, tally.forms, sample, lenient=False)
        if not len(values := doubles(sample.values)):
            raise DataError(f"column {name!r} is empty in all training rows.")
        with np.errstate(over="ignore", invalid="ignore"):
            mean = np.average(values, weights=sample.rows)
            spread = math.sqrt(np.average((values - mean) ** 2, weights=sample.rows))
        if not math.isfinite(spread):
            raise DataError(
                f"the values of {name!r} are too large to square. Take their logarithm."
            )
        low, high = min(tally.low, float(values[0])), max(tally.high, float(values[-1]))
        mean, spread = _rounded(mean, spread or 1.0)
        quartiles = _quantiles(values, sample.rows, [0.25, 0.5, 0.75]).tolist()
        return Label(name, [], [], mean, spread, low, high, quartiles, feature.format, feature.unit)

    def features(self) -> tuple[list[Feature], dict[str, Role]]:
        paths = sorted(self._columns, key=lambda path: tallies.name_of(path).lower())
        found = {path: dict(self._of_tally(path, self._columns[path])) for path in paths}
        sizes = [
            len(f.counts) for of in found.values() for f in of.values() if isinstance(f, Feature)
        ]
        while not self._request.most_categories and self.most_categories > BINS:
            if np.minimum(sizes, self.most_categories).sum() <= _MOST_EMBEDDINGS:
                break
            self.most_categories //= 2
        features = []
        roles: dict[str, Role] = {}
        for path, parts in found.items():
            if len(path) > 1:
                roles.setdefault(str(path[0]), Role("struct"))
            for name, part in parts.items():
                if isinstance(part, str):
                    roles[name] = Role("ignored", part)
                    continue
                features.append(feature := self._trimmed(part))
                whole = tallies.name_of(path) if feature.width else name
                roles[whole] = self._role(feature)
            if self._columns[path].kind == "map" and self._columns[path].filled:
                name = tallies.name_of(path)
                roles[name] = Role("map", roles[name].reason if name in roles else "")
        used = {feature.column for feature in features}
        for name in self._request.names:
            if name not in used and roles.get(name, Role("struct")).kind != "ignored":
                roles[name] = Role("ignored", "nothing in it can be used")
        if not self._request.earlier:
            self._report(roles, bool(features))
        return features, roles

    def _report(self, roles: Mapping[str, Role], has_features: bool) -> None:
        request = self._request
        asked = {name.lower() for name in (*request.required, *request.categorical, *request.text)}
        ignored = {name: role.reason for name, role in roles.items() if role.kind == "ignored"}
        for name, reason in ignored.items():
            if name.lower() in asked:
                raise DataError(
                    f"column {name!r} was asked for, but cannot be used: {reason}. Convert it, or "
                    "leave it out."
                )
        by_reason = defaultdict(list)
        for name, reason in ignored.items():
            by_reason[reason].append(repr(name))
        listed = "; ".join(f"{', '.join(names)}: {reason}" for reason, names in by_reason.items())
        if not has_features:
            raise DataError(f"no column is left to learn from. {listed[:2000]}")
        if ignored:
            log.warning("these columns are not used (name them in ignoredCols): %s", listed)

    def _blank(self, path: Path) -> Feature:
        return Feature(tallies.name_of(path), "", str(path[0]), list(path[1:]))

    def _cells(self, feature: Feature) -> Cells:
        return Cells(feature.name, self._request.lenient, self._request.missing)

    def _of_tally(self, path: Path, tally: Tally) -> Iterator[tuple[str, Found]]:
        blank = replace(self._blank(path), missing=1 - tally.filled / self.rows)
        sample = self._samples[path]
        given = self._request.kind_of(blank.name, blank.column)
        is_vector = tally.kind == "vector" and tally.low == tally.high > 0
        if tally.kind == "unsupported":
            yield blank.name, f"{tally.type} is not supported"
        elif not tally.filled:
            yield blank.name, _EMPTY
        elif tally.kind == "map":
            yield from self._of_map(blank, tally, sample)
        elif tally.may_hold_tags and (not is_vector or given in ("category", "tags")):
            yield blank.name, self._bag(replace(blank, kind="tags"), sample.read_as(sample.values))
        elif is_vector and given not in ("category", "text"):
            yield from self._of_vector(blank, tally)
        elif tally.kind == "vector":
            yield blank.name, "arrays of fractions must be numbers, and of one length"
        elif tally.kind in ("text", "category"):
            yield blank.name, self._of_text(blank, tally.forms, sample)
        else:
            zone = self._request.zone if tally.kind == "date" else None
            feature = replace(blank, kind=tally.kind, zone=zone, utc=tally.has_instants)
            yield blank.name, _scalar(feature, sample, (tally.low, tally.high))

    def _text_kind(self, blank: Feature, forms: Forms, sample: Sample) -> str:
        given = self._request.kind_of(blank.name, blank.column)
        if given and given not in ("vector", "tags"):
            return given
        kind = forms.kind(len(sample.values))
        return "text" if kind == "category" and _is_free_text(sample) else kind

    def _of_text(self, blank: Feature, forms: Forms, sample: Sample) -> Found:
        feature = replace(blank, kind=self._text_kind(blank, forms, sample))
        cells = self._cells(feature)
        if feature.kind == "text":
            owners, words, places = nested.words(cells, sample.values)
            owners, places = nested.once(owners, places)
            return self._bag(feature, sample.read_as(words.take(places), owners))
        if feature.kind == "category":
            text, places = cells.categories(sample.values)
            return self._category(feature, sample, text.take(places))
        feature, read = self._parsed(feature, forms, sample, self._request.lenient)
        known = read.rows.sum() / max(sample.rows.sum(), 1)
        return _scalar(replace(feature, missing=1 - (1 - blank.missing) * float(known)), read)

    def _parsed(
        self, feature: Feature, forms: Forms, sample: Sample, lenient: bool
    ) -> tuple[Feature, Sample]:
        """With the format of its numbers or dates."""
        name, request = feature.name, self._request
        if feature.kind != "boolean":
            hints = [{self._earlier_formats.get(name.lower(), "")}, self._proven]
            form = forms.format(name, feature.kind, request.formats, hints, lenient)
            # The unit matters to a prediction, and to weights that have learned the column.
            is_known = self._earlier_formats.get(name.lower(), EITHER_MARK) != EITHER_MARK
            if form == EITHER_MARK and (is_known or name in self._amounts):
                raise in_doubt(name, "number", forms.example(forms.lacking()))
            feature = replace(feature, format=form)
        cells = Cells(name, lenient, request.missing)
        if feature.kind == "date":
            feature = replace(feature, zone=request.zone, utc=bool(forms.count("offset")))
            values = cells.seconds(sample.values, feature.format, feature.zone, feature.utc) / DAY
        else:
            feature = replace(feature, unit=forms.unit(name))
            values = cells.numbers(sample.values, feature.format, feature.unit) + 0.0
        return feature, sample.read_as(values)

    def _category(self, feature: Feature, written: Sample, text: pa.Array) -> Found:
        sample = written.read_as(text)
        categories, counts = _commonest(sample, _FEWEST_ROWS_A_CATEGORY)
        filled = sample.rows.sum() * sample.scale
        is_given = self._request.kind_of(feature.name, feature.column)
        if not counts or (sum(counts) < _LEAST_REPEATED_SHARE * filled and not is_given):
            return "its values hardly repeat"
        if len(sample.values) == 1 and not feature.missing and not self._request.earlier:
            return _CONSTANT
        unseen = (1 - feature.missing) * (1 - sum(counts) / float(filled))
        if missing := round(feature.missing * self.rows):
            place = sum(count > missing for count in counts)
            categories.insert(place, None)
            counts.insert(place, missing)
        differs = pc.and_(pc.not_equal(written.values, text), pc.is_in(text, pa.array(categories)))
        spellings = sorted(written.values.filter(differs).to_pylist())[:_MOST_CATEGORIES]
        feature = replace(feature, categories=categories, counts=counts, spellings=spellings)
        return replace(feature, unseen=unseen, zone=self._request.zone)

    def _bag(self, feature: Feature, sample: Sample) -> Found:
        # Of short texts, the words that training met just once still tell much.
        tokens, counts = _commonest(
            sample, 1 if feature.kind == "text" else _FEWEST_ROWS_A_CATEGORY
        )
        if sample.rows.max(initial=0) < _FEWEST_ROWS_A_CATEGORY:
            return f"no {'word' if feature.kind == 'text' else 'tag'} in it repeats"
        return replace(feature, categories=tokens, counts=[min(n, self.rows) for n in counts])

    def _of_vector(self, blank: Feature, tally: Tally) -> Iterator[tuple[str, Found]]:
        width = int(tally.high)
        if width > tallies.WIDEST_VECTOR:
            raise DataError(
                f"column {blank.name!r} holds vectors of {width:,} numbers, past the limit of "
                f"{tallies.WIDEST_VECTOR:,}. Give text or tags as they are, or leave it out."
            )
        if tally.moments is not None:
            rows, means, squares = tally.moments
            spreads = _DEVIATIONS * np.sqrt(squares / rows.clip(min=1))
            # Sums leave a constant a little spread, in their last digits.
            spreads[spreads <= 1e-9 * abs(means)] = 1
            centers, rounded = map(list, zip(*map(_rounded, means, spreads), strict=True))
            vector = replace(blank, kind="vector", width=width, centers=centers, spreads=rounded)
            yield blank.name, vector
        for index, element in enumerate(tally.elements):
            feature = self._blank((blank.column, *blank.path, index))
            missing = 1 - element.filled / self.rows
            feature = replace(feature, kind="number", width=width, missing=missing)
            found = _scalar(feature, element.counts.sample(), (element.low, element.high))
            if isinstance(found, Feature):
                yield feature.name, found

    def _of_map(self, blank: Feature, tally: Tally, sample: Sample) -> Iterator[tuple[str, Found]]:
        """Its common keys are columns. If it has others, all its keys are tags too."""
        pairs = pc.split_pattern(sample.values, tallies.SEPARATOR, max_splits=1)
        keys, values = (pc.list_element(pairs, index) for index in (0, 1))
        all_keys, counts = _commonest(sample.read_as(keys), _FEWEST_ROWS_A_CATEGORY)
        common = min(
            sum(count >= _LEAST_SHARE_OF_A_KEY * self.rows for count in counts), _MOST_KEYS
        )
        for key, count in zip(all_keys[:common], counts, strict=False):
            feature = self._blank((blank.column, *blank.path, str(key)))
            feature = replace(feature, keyed=True, missing=max(0.0, 1 - count / self.rows))
            (rows,) = holds(pc.equal(keys, key)).nonzero()
            own = sample.read_as(values.take(rows), rows)
            is_category = self._request.kind_of(feature.name, feature.column) == "category"
            if scalar_kind(tally.type.item_type) == "number" and not is_category:
                own = own.read_as(own.values.cast(pa.float64()))
                yield feature.name, _scalar(replace(feature, kind="number"), own)
            else:
                forms = Forms()
                forms.add(own.values, own.rows)
                yield feature.name, self._of_text(feature, forms, own)
        if common < len(all_keys):
            text, places = self._cells(blank).categories(keys)
            yield (
                blank.name,
                self._bag(replace(blank, kind="tags"), sample.read_as(text.take(places))),
            )

    def _trimmed(self, feature: Feature) -> Feature:
        most = self.most_categories
        if len(feature.counts) <= most:
            return feature
        unseen = feature.unseen + sum(feature.counts[most:]) / self.rows
        return replace(
            feature,
            categories=feature.categories[:most],
            values=feature.values[:most],
            counts=feature.counts[:most],
            unseen=unseen if feature.kind == "category" else 0.0,
        )

    def _role(self, feature: Feature) -> Role:
        size = len(feature.counts)
        if feature.width:
            return Role("vector", f"{feature.width} numbers")
        if feature.kind in BAG_KINDS:
            return Role(feature.kind, f"{size:,} {'words' if feature.kind == 'text' else 'tags'}")
        if feature.kind == "category":
            reason = f"{size:,} values" + ", one for missing" * (None in feature.categories)
            rare = round(feature.unseen * self.rows)
            return Role("category", reason + f"; {rare:,} rows have rarer ones" * bool(rare))
        missing = round(feature.missing * self.rows)
        reasons = [f"missing in {missing:,} training rows"] * bool(missing)
        reasons += [f"{size:,} repeated values"] * bool(size)
        return Role(feature.kind, ", ".join(reasons))


def _check_has_numbers(label: str, forms: Forms) -> None:
    if not forms.count(*DECIMAL_MARKS, "boolean") and (cell := forms.example(forms.lacking())):
        raise DataError(
            f"the label {label!r} holds text, such as {cell!r}, and no number. Convert it, or use "
            "TabularClassifier (--task classification) for classes."
        )


def _rounded(mean: float, spread: float) -> tuple[float, float]:
    """A resume needs the same schema, and sums vary in their last digits."""
    spread = float(f"{spread:.6g}")
    return round(float(mean), 5 - math.floor(math.log10(spread))) + 0.0, spread


def _commonest(sample: Sample, fewest: int) -> tuple[list, list[int]]:
    """The values that so many counted rows have, and their training rows."""
    order = np.argsort(-sample.rows, kind="stable")[: (sample.rows >= fewest).sum()]
    counts = sample.rows[order].astype(int) * sample.scale
    return sample.values.take(order).to_pylist(), counts.tolist()


def _is_free_text(sample: Sample) -> bool:
    """Phrases that often occur just once, or many sentences."""
    if not len(sample.values):
        return False
    gaps = doubles(pc.count_substring_regex(sample.values, rf"\S\s+\S|{nested.UNSPACED}")).mean()
    is_varied = (sample.rows == 1).sum() >= 0.3 * sample.rows.sum()
    return len(sample.values) > BINS and gaps >= (1 if is_varied else 5)


def _scalar(feature: Feature, sample: Sample, ends: tuple[float, ...] = ()) -> Found:
    values = doubles(sample.values)
    if not len(values):
        return _EMPTY
    edges = values
    if len(values) > BINS:
        # A value that many rows share, as 0 often is, takes fewer of the bins than its share.
        edges = _quantiles(values, np.ceil(np.sqrt(sample.rows)), _LEVELS)
    edges = np.unique([*edges, *(ends or values[[0, -1]])]) + 0.0
    if len(edges) == 1 and not feature.missing:
        return _CONSTANT
    if len(edges) == 1:
        edges = np.array([edges[0], edges[0] + max(1, abs(edges[0]))])
    median = float(_quantiles(values, sample.rows, [0.5])[0])
    feature = replace(feature, edges=edges.tolist(), median=median)
    # The days that a model is asked about are seldom those of training.
    if feature.kind == "date" or not BINS < len(values) <= sample.rows.sum() / 2:
        return feature
    ids = sample.read_as(as_ids(values, feature.kind))
    if not _act_as_ids(ids):
        return feature
    repeated, counts = _commonest(ids, _FEWEST_ROWS_A_VALUE)
    return replace(feature, values=repeated, counts=counts)


def _quantiles(values: np.ndarray, masses: np.ndarray, levels: list[float]) -> np.ndarray:
    return values[np.searchsorted(np.cumsum(masses), np.array(levels) * masses.sum())]


def _act_as_ids(sample: Sample) -> bool:
    """Whether neighbouring values differ in their mean label by clearly more than chance.

    So do a few common values that explain much of the label, as years may: there the rest of the
    row can hide how neighbours differ. Bins serve any other number better, because an embedding
    for each value would fit noise.
    """
    rows, means, squares = sample.labels.take(sample.rows >= _FEWEST_ROWS_A_VALUE)
    if len(rows) <= BINS:
        return False
    between = rows @ (means - rows @ means / rows.sum()) ** 2
    is_common = len(rows) <= min(_FEW_VALUES, rows.sum() / _ROWS_A_COMMON_VALUE)
    if is_common and between > _MUCH_EXPLAINED * (between + squares.sum()):
        return True
    variances = squares / rows / (rows - 1)
    weights = 1 / (1 / rows[1:] + 1 / rows[:-1])
    by_chance = weights @ (variances[1:] + variances[:-1] + (1e-12 * means[1:]) ** 2)
    # The ratio of the two has a spread of about sqrt(3 / n).
    return weights @ np.diff(means) ** 2 > (1.25 + 3 * math.sqrt(3 / len(rows))) * by_chance
