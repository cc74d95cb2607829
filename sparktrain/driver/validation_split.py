"""Keeping the same rows held out when a fit resumes, continues or recovers."""

from collections.abc import Sequence
from dataclasses import replace

from sparktrain.core.errors import ConfigError, RowsChanged
from sparktrain.core.log import log
from sparktrain.data.split import Draw, Method, Split, key_column, methods_of
from sparktrain.data.summary import ShardSummary, TableSummary, combined, union
from sparktrain.driver.result import EarlyStoppingResult
from sparktrain.driver.state import FitState
from sparktrain.driver.warm_start import Earlier, WarmStart
from sparktrain.worker.spec import WorkerSpec

_WAYS_OUT = (
    "Pass as validation= a DataFrame or a boolean column of rows that the model has not trained "
    "on, or begin a new fit without continue_from."
)
_POSITION_ADVICE = (
    "This run began in an older sparktrain, which split rows by their position, so it needs the "
    "table in the same partitions. A run in a new checkpoint_dir splits them by their values."
)


def validation_of(earlier: EarlyStoppingResult | None) -> Split | str | None:
    """The split or the column that chose an earlier fit's validation rows."""
    if not isinstance(earlier, EarlyStoppingResult):
        return None
    rows = earlier._state.validation
    return rows.draw.split if rows.draw else rows.flag


def with_earlier_seed(spec: WorkerSpec, earlier: Earlier) -> WorkerSpec:
    """Another seed orders the rows anew, and must not move them to the other side."""
    if isinstance(earlier, WarmStart):
        seed = earlier.seed
    else:
        draw = earlier._state.validation.draw if earlier else None
        seed = draw.seed if draw else None
    return spec if seed is None else replace(spec, plan=replace(spec.plan, earlier_seed=seed))


def follow(draw: Draw, origin: FitState, stored: FitState | None) -> bool:
    """Draw as the continued fit did, or the stored one. False if there is neither."""
    if origin.history and (earlier := origin.validation.draw):
        if draw.split != earlier.split:
            raise ConfigError(
                f"continue_from held out {earlier.split}, so {draw.split} could validate on rows "
                f"that it trained on. Leave validation= out to keep those rows. Or: {_WAYS_OUT}"
            )
        if _hashes_other_columns(draw, earlier):
            raise ConfigError(
                "a fraction is drawn from the values of the config's columns, and continue_from "
                "read other columns or types, so this fit would validate on rows that it trained "
                f"on. Split(group=) and Split(time=) do not depend on those columns. {_WAYS_OUT}"
            )
        draw.cut = earlier.cut
    followed = stored or origin
    return bool(stored or origin.history) and _take_method(draw, followed.validation.split)


def follow_warm_start(draw: Draw, rows: TableSummary) -> bool:
    """Draw as that fit did, if this is the same split. Today's rows may all be new ones."""
    earlier = rows.draw
    if earlier is None and rows.split:
        # Without its cut, a ranking would be made anew, in one task, however large the table.
        is_repeatable = rows.split not in (Method.EXACT, Method.RANKED, Method.POSITION)
        return is_repeatable and _take_method(draw, rows.split)
    if earlier is None or draw.split != earlier.split or _hashes_other_columns(draw, earlier):
        log.warning(
            "warm_start held out %s, and this fit has another split or other columns. If the two "
            "tables share rows, the score may be taken on some that the model has trained on.",
            earlier.split if earlier else "no fraction",
        )
        return False
    draw.cut = earlier.cut
    return _take_method(draw, rows.split)


def _hashes_other_columns(draw: Draw, earlier: Draw) -> bool:
    return draw.columns != earlier.columns and not key_column(draw.split)


def _take_method(draw: Draw, method: Method | None) -> bool:
    if method is None or method not in methods_of(draw.split):
        return False
    draw.method, draw.is_guess = method, False
    return True


def record(rows: TableSummary, draw: Draw | None, flag: str | None) -> None:
    """Note with the validation rows how they were chosen."""
    rows.flag = flag
    if draw is not None:
        rows.split = draw.method
        rows.draw = replace(draw, cut=rows.last_draw if draw.cut is None else draw.cut)


def check_continued(origin: FitState, total: ShardSummary) -> None:
    """Refuse to validate on rows that the earlier fit may have trained on."""
    before, now = origin.validation, total.validation
    if not origin.history or now.matches(before):
        return
    is_same_table = union(total.training, now).matches(union(origin.training, before))
    if not now.rows:
        # Older versions' results know their method, but not their fraction.
        if (before.split and not before.draw) or (before.flag and is_same_table):
            raise ConfigError(
                "continue_from held out rows that this fit would train on. Pass the same "
                "validation= as it had."
            )
        return
    follows_values = before.draw and before.split != Method.POSITION
    if is_same_table or now.matches(origin.training) or (now.draw and not follows_values):
        raise ConfigError(
            f"continue_from held out other rows ({before.rows:,}, against {now.rows:,} now), so "
            f"this fit would validate on rows that it may have trained on. {_WAYS_OUT}"
        )


def check_warm_start(earlier: FitState, total: ShardSummary) -> None:
    """Refuse validation rows that are known to include some that the earlier fit trained on."""
    before, now = earlier.validation, total.validation
    if not now.rows or now.matches(before):
        return
    is_same_table = union(total.training, now).matches(union(earlier.training, before))
    if is_same_table or now.matches(earlier.training):
        raise ConfigError(
            f"warm_start held out other rows of this table ({before.rows:,}, against {now.rows:,} "
            "now), so this fit would validate on rows that it may have trained on. Pass the same "
            "validation= as it had, or a DataFrame of rows that the model has not trained on."
        )


def check_resumed(stored: FitState, total: ShardSummary) -> None:
    """The rows are known to be the stored run's. Refuse them if they are on other sides."""
    if not total.matches(ShardSummary(stored.training, stored.validation)):
        advice = "Pass the same validation= as before, or use a new checkpoint_dir."
        raise RowsChanged(
            "the table is split into other validation rows than the checkpoint's, so the model "
            "has trained on some of them. This error's result has the best model so far. "
            + (_POSITION_ADVICE if total.validation.split == Method.POSITION else advice)
        )


def check_reloaded(state: FitState, shards: Sequence[ShardSummary]) -> None:
    """After a recovery has read the source again."""
    now = combined(shards)
    if now.matches(ShardSummary(state.training, state.validation)):
        return
    advice = "Write the DataFrame to a table that stays as it is, and fit on that."
    raise RowsChanged(
        "the source changed during the fit: read again after a failure, it gave other rows "
        f"({now.training.rows:,} training and {now.validation.rows:,} validation rows, after "
        f"{state.training.rows:,} and {state.validation.rows:,}). This error's result has the best "
        f"model so far. {_POSITION_ADVICE if state.validation.split == Method.POSITION else advice}"
    )
