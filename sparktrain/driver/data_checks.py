"""Checking the loaded rows, and comparing them with those that a fit's state was reached on."""

from collections.abc import Sequence

from sparktrain.core.errors import DataError
from sparktrain.core.log import log
from sparktrain.data.sampler import SamplerConfig
from sparktrain.data.schema import ReadPlan
from sparktrain.data.split import Draw, Method, first_method, is_small
from sparktrain.data.summary import ShardSummary, union
from sparktrain.driver.fit_config import FitConfig
from sparktrain.driver.state import FitState
from sparktrain.driver.stopping.config import maximizes, score_name


def method_to_reload_with(draw: Draw, total: ShardSummary) -> Method | None:
    """None if the fraction was drawn well. The last method depends on the rows alone."""
    table = union(total.training, total.validation)
    was_guess, draw.is_guess = draw.is_guess, False
    first = first_method(draw.split, is_small(table.size, table.rows))
    if was_guess and table.rows and first != draw.method:
        return first
    repeated_share = table.repeated / max(1, table.sampled)
    return draw.better_method(table.rows, total.validation.rows, repeated_share)


def check_rows(total: ShardSummary, validates: bool) -> None:
    if not total.training.rows:
        raise DataError(
            "there are no training rows: the DataFrame is empty"
            + (", or all of it is validation data" if validates else "")
            + ". Check the filters and joins that made it."
        )
    if validates and not total.validation.rows:
        raise DataError(
            f"there are {total.training.rows:,} training rows but no validation rows. Give a "
            "larger fraction, a column that is True somewhere, or a DataFrame with rows."
        )


def check_row_weights(total: ShardSummary, plan: ReadPlan) -> None:
    """Refuse a side on which no row counts."""
    masks = [field for field in plan.fields if field.role == "label_mask"]
    for side, table in (("training", total.training), ("validation", total.validation)):
        pairs = zip(plan.fields, table.squares, strict=False)
        all_zero = [field for field, squares in pairs if not squares]
        for field in all_zero:
            if field.role == "weight":
                raise DataError(
                    f"all {table.rows:,} {side} rows have a weight of zero in {field.title}, so "
                    "none of them counts. Give some a weight above 0, or drop weight=."
                )
        if masks and all(mask in all_zero for mask in masks) and _masks_every_label(plan):
            raise DataError(
                f"label_masks ({plan.titles('label_mask')}) is False in all {table.rows:,} {side} "
                "rows, so no label counts. Make it True for the labels to use."
            )


def _masks_every_label(plan: ReadPlan) -> bool:
    masked = {field.key for field in plan.fields if field.role == "label_mask"}
    return None in masked or masked == {field.key for field in plan.fields if field.role == "label"}


def check_steps(sampler: SamplerConfig, sizes: Sequence[int]) -> None:
    """Refuse `drop_last` where it would drop all of a worker's rows in every epoch."""
    if too_few := [rows for rows in sizes if rows and not sampler.steps(rows)]:
        raise DataError(
            f"drop_last=True leaves a worker nothing to train on: it has {too_few[0]:,} rows, and "
            f"a step takes {sampler.batch_size:,}. Lower batch_size or accumulate, use fewer "
            "workers, or remove drop_last."
        )


def single_row_advice(
    sampler: SamplerConfig, shards: Sequence[ShardSummary], plan: ReadPlan
) -> str | None:
    """Why the model's BatchNorm gets a batch of one row, if it does.

    This cannot be refused in advance: with several values a channel, as in images, one row is fine.
    """
    sizes = [shard.training.rows for shard in shards]
    cause = "BatchNorm cannot train on one value a channel, and"
    if not sampler.avoid_single_row:
        return None
    if plan.batching and (max_tokens := plan.batching.max_tokens):
        return (
            f"{cause} a batch of max_tokens={max_tokens:,} may have one row. Remove max_tokens, or "
            "use LayerNorm or GroupNorm."
        )
    if sampler.batch_size == sampler.accumulate:
        return f"{cause} batch_size is 1. Raise batch_size, or use LayerNorm or GroupNorm."
    if 1 in sizes:
        return (
            f"{cause} worker {sizes.index(1)} has only one row of the {sum(sizes):,} to train on. "
            "Use fewer workers with Cluster(workers=), more rows, or LayerNorm or GroupNorm."
        )
    return None


def adopt_rows(state: FitState, total: ShardSummary, fit_config: FitConfig, resumed: bool) -> None:
    """Drop what was earlier said of other rows: the position in the epoch, and the scores."""
    if state.history and not resumed:
        if not _scores_compare(state, total, fit_config):
            log.info("the score or its rows changed, so the best model is chosen afresh")
            state.forget_scores()
        if not state.training.matches(total.training):
            state.forget_epoch_position()
    state.adopt_score_name(score_name(fit_config.stopping))
    state.adopt_rows(total)


def is_unchanged(state: FitState, total: ShardSummary, fit_config: FitConfig) -> bool:
    """Whether the state's best model and score are also those of this fit's rows."""
    return state.training.matches(total.training) and _scores_compare(state, total, fit_config)


def _scores_compare(state: FitState, total: ShardSummary, fit_config: FitConfig) -> bool:
    stopping = fit_config.stopping
    is_training_loss = not total.validation.rows and isinstance(stopping.score, str)
    return (
        state.score_name == score_name(stopping)
        and state.history[-1].maximize == maximizes(stopping, fit_config.config.minimize)
        and state.validation.matches(total.validation)
        and (not is_training_loss or state.training.matches(total.training))
    )
