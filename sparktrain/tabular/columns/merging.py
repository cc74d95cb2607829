"""An earlier model's schema joined to today's, for a fit that starts from its weights."""

from collections.abc import Mapping
from dataclasses import replace

from sparktrain.tabular.columns.schema import SCALAR_KINDS, Feature, Role, TableSchema

_MOST_EDGES = 80


def merged(earlier: TableSchema, today: TableSchema, most_categories: int) -> TableSchema:
    """The earlier features, with today's new categories and wider ranges."""
    found = {(feature.name.lower(), feature.kind): feature for feature in today.features}
    features = [
        _merged(old, found.get((old.name.lower(), old.kind), old), most_categories)
        for old in earlier.features
    ]
    labels = today.labels
    if not today.label.classes:
        # The weights predict in the earlier scale.
        pairs = zip(earlier.labels, today.labels, strict=False)
        labels = [
            replace(new, mean=old.mean, spread=old.spread, quartiles=old.quartiles or new.quartiles)
            for old, new in pairs
        ]
        labels += today.labels[len(labels) :]
    exposure = today.exposure
    if exposure and earlier.exposure:
        exposure = replace(exposure, mean=earlier.exposure.mean)
    rows = max(earlier.rows, today.rows)
    return TableSchema(features, labels, exposure, rows, today.missing_values)


def roles(schema: TableSchema, today: Mapping[str, Role]) -> dict[str, Role]:
    """A column keeps its role, even if today's rows alone could not give it one."""
    found: dict[str, Role] = {}
    for feature in schema.features:
        is_element = bool(feature.width and feature.path) and feature.kind == "number"
        name = feature.name.rpartition("[")[0] if is_element else feature.name
        if name != feature.column:
            found.setdefault(feature.column, Role("map" if feature.keyed else "struct"))
        kind = found[name].kind if name in found else "vector" if is_element else feature.kind
        found[name] = today[name] if name in today and today[name].kind == kind else Role(kind)
    return found


def _merged(old: Feature, new: Feature, most_categories: int) -> Feature:
    if old.kind == "vector" or new is old:
        return old
    field = "values" if old.kind in SCALAR_KINDS else "categories"
    known = dict(zip(getattr(old, field), old.counts, strict=True))
    # Today's come first, so those that give way are the ones that no longer occur.
    pairs = zip(getattr(new, field), new.counts, strict=True)
    counts = {value: max(count, known.get(value, 0)) for value, count in pairs}
    counts |= {value: count for value, count in known.items() if value not in counts}
    kept = list(counts)[:most_categories]
    edges = sorted(old.edges + [e for e in new.edges if not old.edges[0] <= e <= old.edges[-1]])
    if len(edges) > _MOST_EDGES:
        edges = sorted({edges[0], edges[-1], *new.edges, *old.edges[::3]})
    return replace(
        old,
        **{field: kept},  # type: ignore[arg-type]
        counts=[counts[value] for value in kept],
        spellings=sorted({*old.spellings, *new.spellings}),
        edges=edges,
        missing=new.missing,
        unseen=new.unseen,
        format=new.format or old.format,
        unit=old.unit or new.unit,
    )
