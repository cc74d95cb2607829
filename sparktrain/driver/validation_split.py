"""Keeping the same rows held out when a fit resumes, recovers or builds on an earlier one."""

from collections.abc import Sequence
from dataclasses import replace

from sparktrain.core.errors import ConfigError, RowsChanged
from sparktrain.data.split import Draw, Method, Split, key_column, methods_of
from sparktrain.data.summary import ShardSummary, TableSummary, combined, union
from sparktrain.driver.result import EarlyStoppingResult
from sparktrain.driver.state import FitState
from sparktrain.driver.warm_start import Earlier, WarmStart, argument_of
from sparktrain.worker.spec import WorkerSpec

_WAYS_OUT = (
    "Pass as validation= a DataFrame or a boolean column of rows that the model has not trained "
    "on, or begin a new fit without {}."
)
_POSITION_ADVICE = (
    "This run began in an older sparktrain, which split rows by their position, so it needs the "
    "table in the same partitions. A run in a new checkpoint_dir splits them by their values."
)


def validation_of(earlier: EarlyStoppingResult) -> Split | str | None:
    """The split or the column that chose an earlier fit's validation rows."""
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


def _trained(earlier: Earlier) -> FitState | None:
    if isinstance(earlier, WarmStart):
        return earlier.state
    return earlier._state if earlier and earlier._state.history else None


def follow(draw: Draw, earlier: Earlier, stored: FitState | None) -> bool:
    """Draw as the stored fit did, or the earlier one. False if neither settles the method."""
    if trained := _trained(earlier):
        _take_cut(draw, trained.validation, argument_of(earlier))
    followed = stored or trained
    method = followed.validation.split if followed else None
    if method is None or method not in methods_of(draw.split):
        return False
    draw.method, draw.is_guess = method, False
    return True


def _take_cut(draw: Draw, before: TableSummary, argument: str) -> None:
    """Only the same draw is known to avoid the rows that were trained on, in any table."""
    ways_out = _WAYS_OUT.format(argument)
    if before.split is None:
        raise ConfigError(
            f"{argument} held out no fraction, so {draw.split} would validate on rows that it may "
            f"have trained on. {ways_out}"
        )
    if before.draw is None:  # Version 0.2 stored none, so `check_earlier` compares the rows.
        return
    if draw.split != before.draw.split:
        raise ConfigError(
            f"{argument} held out {before.draw.split}, so {draw.split} could validate on rows that "
            f"it trained on. Give the same split to keep those rows. Or: {ways_out}"
        )
    if draw.columns != before.draw.columns and not key_column(draw.split):
        raise ConfigError(
            f"a fraction is drawn from the values of the config's columns, and {argument} read "
            "other columns or types, so this fit could validate on rows that it trained on. "
            f"Split(group=) and Split(time=) do not depend on those columns. {ways_out}"
        )
    draw.cut = before.draw.cut


def record(rows: TableSummary, draw: Draw | None, flag: str | None) -> None:
    """Note with the validation rows how they were chosen."""
    rows.flag = flag
    if draw is not None:
        rows.split = draw.method
        rows.draw = replace(draw, cut=rows.last_draw if draw.cut is None else draw.cut)


def check_earlier(earlier: Earlier, total: ShardSummary) -> None:
    """Refuse to validate on rows that the earlier fit may have trained on."""
    origin = _trained(earlier)
    if origin is None or total.validation.matches(origin.validation):
        return
    before, now = origin.validation, total.validation
    is_same_table = union(total.training, now).matches(union(origin.training, before))
    if not now.rows:
        # Version 0.2's checkpoints know their method, but not their fraction.
        is_lost = (before.split and not before.draw) or (before.flag and is_same_table)
        if is_lost and not isinstance(earlier, WarmStart):
            raise ConfigError(
                "continue_from held out rows that this fit would train on. Pass the same "
                "validation= as it had."
            )
        return
    follows_values = before.draw and before.split != Method.POSITION
    if is_same_table or now.matches(origin.training) or (now.draw and not follows_values):
        argument = argument_of(earlier)
        raise ConfigError(
            f"{argument} held out other rows ({before.rows:,}, against {now.rows:,} now), so this "
            f"fit would validate on rows that it may have trained on. {_WAYS_OUT.format(argument)}"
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
