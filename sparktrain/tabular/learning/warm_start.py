"""Starting from an earlier model's weights, under a schema that has grown since."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from sparktrain.core.errors import ConfigError
from sparktrain.tabular.columns.schema import Feature
from sparktrain.tabular.learning.embeddings import SHARPNESS, Bag, PiecewiseLinear
from sparktrain.tabular.learning.network import TabularNetwork

_LEAST_RISE = 1e-6


@torch.no_grad()
def carry_over(old: TabularNetwork, new: TabularNetwork) -> None:
    """Makes `new` predict as `old` does. A new category or token begins as an unknown one."""
    _check_outputs(old, new)
    if new.scalars is not None and old.scalars is not None:
        _carry_bins(old.scalars.bins, new.scalars.bins)
        if new.scalars.calendar is not None and old.scalars.calendar is not None:
            new.scalars.calendar.load_state_dict(old.scalars.calendar.state_dict())
        if new.scalars.values is not None and old.scalars.values is not None:
            names = (
                _row_names([network.schema.scalars[index] for index in scalars.places.tolist()])
                for network, scalars in ((old, old.scalars), (new, new.scalars))
            )
            _carry_rows(old.scalars.values.weight, new.scalars.values.weight, *names)
    if new.categories is not None and old.categories is not None:
        names = (_row_names(network.schema.categories) for network in (old, new))
        _carry_rows(old.categories.weight, new.categories.weight, *names)
    for index, (old_bag, bag) in enumerate(zip(old.bags, new.bags, strict=True)):
        assert isinstance(old_bag, Bag) and isinstance(bag, Bag)
        names = (_row_names([network.schema.bags[index]]) for network in (old, new))
        known, tokens = names
        _carry_rows(old_bag.weight, bag.weight, known, tokens)
        direct: Tensor = old_bag.direct
        if new.has_classes and not new.holds_first:
            classes = old.schema.label.classes
            places = [classes.index(c) if c in classes else -1 for c in new.schema.label.classes]
            direct = torch.nn.functional.pad(direct, (0, 1))[:, places]
        _carry_rows(direct, bag.direct, known[: len(direct)], tokens[: len(bag.direct)])
        # So that a token adds what it did, though its pace follows today's counts.
        paces = torch.empty_like(bag.pace)
        _carry_rows(old_bag.pace, paces, known, tokens)
        bag.direct.mul_((paces / bag.pace).nan_to_num(0, 0)[: len(bag.direct), None])
    new.ensemble.layers.load_state_dict(old.ensemble.layers.state_dict())
    new.ensemble.factors.copy_(old.ensemble.factors)
    if new.has_classes:
        _carry_classes(old, new)
    else:
        new.ensemble.heads.copy_(old.ensemble.heads)
        new.ensemble.bias.copy_(old.ensemble.bias)
        if new.objective.has_log_link:
            new.ensemble.bias.add_((old.label_centers / new.label_centers).log())


def _check_outputs(old: TabularNetwork, new: TabularNetwork) -> None:
    """A label may have another name, but each output must keep its meaning."""

    def refuse(had: str, remedy: str) -> None:
        raise ConfigError(f"initialModel has {had}. {remedy}, or leave initialModel unset.")

    known, names = ([label.name for label in each.schema.labels] for each in (old, new))
    has_moved = any(name in known and name != own for name, own in zip(names, known, strict=False))
    if len(names) != len(known) or has_moved:
        refuse(f"the labels {known}, but this stage has {names}", "List the same, in that order")
    if old.schema.exposure and not new.schema.exposure:
        refuse(f"the exposure {old.schema.exposure.name!r}", "Name it in exposureCol (--exposure)")
    if new.holds_first and (classes := old.schema.label.classes) != new.schema.label.classes:
        refuse(f"monotoneConstraints for the second of {classes}", "Keep that classOrder")


def _carry_classes(old: TabularNetwork, new: TabularNetwork) -> None:
    known = old.schema.label.classes
    if new.holds_first:
        new.ensemble.heads.copy_(old.ensemble.heads)
        new.ensemble.bias.copy_(old.ensemble.bias + (old.offsets - new.offsets).diff())
        return
    new.ensemble.heads.zero_()
    for place, value in enumerate(new.schema.label.classes):
        if value in known:
            index = known.index(value)
            new.ensemble.heads[..., place] = old.ensemble.heads[..., index]
            logit = old.ensemble.bias[index] + old.offsets[index]
            new.ensemble.bias[place] = logit - new.offsets[place]


def _carry_bins(old: PiecewiseLinear, new: PiecewiseLinear) -> None:
    at_edges = old(new.edges.T).transpose(0, 1)
    is_bin = new.edges[:, 1:, None].isfinite()
    new.weight[:, :-1] = at_edges.diff(dim=1) * is_bin / new.scale[:, :-1]
    new.weight[:, -1] = old.weight[:, -1]
    if new.never_falls is not None:
        rises = new.weight.clamp(min=_LEAST_RISE)
        inverse = rises + (-(-SHARPNESS * rises).expm1()).log() / SHARPNESS
        new.weight.copy_(inverse.where(new.never_falls, new.weight))
    new.bias.copy_(old.bias)


RowName = tuple[str, *tuple[Hashable, ...]]


def _carry_rows(
    old: Tensor, new: Tensor, old_names: Sequence[RowName], names: Sequence[RowName]
) -> None:
    sources = {name: row for row, name in enumerate(old_names)}
    rows = [sources.get(name, sources.get(name[:1], -1)) for name in names]
    # A column that had no embeddings takes zeros, from the end.
    new.copy_(torch.cat([old, torch.zeros_like(old[:1])])[rows])


def _row_names(features: Sequence[Feature]) -> list[RowName]:
    """As `Lookup` and `Bag` order their rows: the unknown ones first."""
    unknown: list[RowName] = [(feature.name,) for feature in features]
    return unknown + [(f.name, value) for f in features for value in f.categories or f.values]
