"""Finding each query's best items among all of them, and scoring what was found."""

import torch
from torch import Tensor

from sparktrain.core import checks
from sparktrain.model.loss.mean import Mean

_SCORES_AT_ONCE = 2**24


@torch.no_grad()
def top_k(
    queries: Tensor, items: Tensor, k: int, *, padding_idx: int, exclude: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each query's `k` highest dot products, and those items' rows. It is exact.

    The items are scored in blocks of 64 MiB, so there may be any number of them.

    Args:
        queries, items: A vector a row.
        padding_idx: The row that is no item: 0 with an `st.Vocabulary`, or -1 if all rows are
            items. It fills the places for which no item is left, with a score of `-inf`.
        exclude: For each query, the rows to leave out, padded with `padding_idx`.

    Example:
        >>> items = torch.tensor([[9.0], [3.0], [1.0], [2.0]])
        >>> st.top_k(torch.ones(1, 1), items, 2, padding_idx=0, exclude=torch.tensor([[1, 0]]))
        (tensor([[2., 1.]]), tensor([[3, 2]]))
    """
    checks.whole("k", k)
    fit = queries.ndim == items.ndim == 2 and queries.shape[1] == items.shape[1]
    shapes = (list(queries.shape), list(items.shape))
    checks.require(fit, "the shapes of queries and items", shapes, "matrices of one width")
    rows = torch.full((len(queries), k), padding_idx, device=queries.device)
    best = torch.full_like(rows, -torch.inf, dtype=torch.promote_types(items.dtype, torch.float32))
    exclude = rows[:, :1] if exclude is None else _by_query("exclude", exclude, rows)
    whose, left_out = (exclude != padding_idx).nonzero()[:, 0], exclude[exclude != padding_idx]
    step = max(k, _SCORES_AT_ONCE // max(1, len(queries)))
    for first in range(0, len(items), step):
        # Products of 16 bits would tie.
        with torch.autocast(queries.device.type, enabled=False):
            scores = queries.to(best.dtype) @ items[first : first + step].to(best.dtype).T
        is_here = (first <= left_out) & (left_out < first + scores.shape[1])
        scores[whose[is_here], left_out[is_here] - first] = -torch.inf
        if first <= padding_idx < first + scores.shape[1]:
            scores[:, padding_idx - first] = -torch.inf
        scores, places = scores.topk(min(k, scores.shape[1]))
        best, kept = torch.cat([best, scores], dim=1).topk(k)
        rows = torch.cat([rows, places + first], dim=1).gather(1, kept)
    return best, rows.masked_fill(best == -torch.inf, padding_idx)


def top_k_metrics(
    rows: Tensor, relevant: Tensor, mask: Tensor | None, *, padding_idx: int
) -> dict[str, Mean]:
    """ndcg@k, recall@k and map@k over the queries with a relevant item, for a `validation_step`.

    Args:
        rows: Each query's `k` items, the best first, as `top_k` returns them.
        relevant: The rows that each should have found. `padding_idx` stands for an id that the
            vocabulary lacks, which counts and is never found.
        mask: False where `relevant` is only padded, as in `batch.mask_for(None)`. None if nowhere.

    Example:
        >>> rows, relevant = torch.tensor([[3, 2]]), torch.tensor([[2, 0]])
        >>> found = st.top_k_metrics(rows, relevant, None, padding_idx=0)
        >>> list(found), found["recall@2"].total
        (['ndcg@2', 'recall@2', 'map@2'], tensor([0.5000], dtype=torch.float64))
    """
    relevant = _by_query("relevant", relevant, rows)
    is_unknown = relevant == padding_idx
    if mask is not None:
        is_real = _by_query("mask", mask, rows).bool()
        is_unknown &= is_real
        relevant = relevant.where(is_real, padding_idx)
    relevant = relevant.sort(dim=1).values
    is_first = torch.ones_like(relevant, dtype=torch.bool)
    is_first[:, 1:] = relevant[:, 1:] != relevant[:, :-1]
    counts = (is_first & (relevant != padding_idx)).sum(dim=1) + is_unknown.sum(dim=1)
    hits = ((rows[:, :, None] == relevant[:, None]).any(dim=2) & (rows != padding_idx)).double()
    k = rows.shape[1]
    ranks = torch.arange(1, k + 1, dtype=torch.float64, device=rows.device)
    discounts = 1 / (ranks + 1).log2()
    most_hits = counts.clamp(1, k)
    by_query = {
        "ndcg": hits @ discounts / discounts.cumsum(0)[most_hits - 1],
        "recall": hits.sum(dim=1) / counts.clamp(min=1),
        "map": (hits * hits.cumsum(dim=1) / ranks).sum(dim=1) / most_hits,
    }
    return {f"{name}@{k}": Mean(values, counts > 0) for name, values in by_query.items()}


def _by_query(name: str, items: Tensor, rows: Tensor) -> Tensor:
    fits = items.shape[:1] == rows.shape[:1] and items.ndim in (1, 2)
    wanted = f"integers, with a row for each of the {len(rows)} queries"
    checks.require(fits and not items.is_floating_point(), name, items, wanted)
    return (items if items.ndim == 2 else items[:, None]).to(rows)
