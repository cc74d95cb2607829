"""The state from which a fit begins: fresh, continued from a result, or resumed."""

from collections.abc import Sequence

from sparktrain import checks
from sparktrain.data.order import Batching
from sparktrain.data.summary import ShardSummary
from sparktrain.errors import ConfigError, DataError
from sparktrain.fitting.recipe import Recipe
from sparktrain.log import log
from sparktrain.stopping.config import score_name
from sparktrain.stopping.result import EarlyStoppingResult
from sparktrain.stopping.state import FitState


def continued_state(recipe: Recipe, earlier: EarlyStoppingResult) -> FitState:
    wanted = "the result of an earlier fit"
    checks.require(isinstance(earlier, EarlyStoppingResult), "continue_from", earlier, wanted)
    ours, theirs = (
        {name: tuple(p.shape) for name, p in model.named_parameters()}
        for model in (recipe.model, earlier.last_model)
    )
    if differing := sorted({name for name, _ in ours.items() ^ theirs.items()}):
        raise ConfigError(
            f"continue_from is a result of another model: {checks.some_of(differing)} differ. "
            "Build the trainer with the same architecture, or drop continue_from."
        )
    return earlier._state.copy()


def check_rows(whole: ShardSummary, validates: bool) -> None:
    if not whole.training.rows:
        raise DataError(
            "there are no training rows: the DataFrame is empty"
            + (", or all of it is validation data" if validates else "")
            + ". Check the filters and joins that made it."
        )
    if validates and not whole.validation.rows:
        raise DataError(
            f"there are {whole.training.rows:,} training rows but no validation rows. Give a "
            "larger fraction, a column that is True somewhere, or a DataFrame with rows."
        )


def adopt_table(state: FitState, whole: ShardSummary, recipe: Recipe, resumed: bool) -> None:
    """Drop earlier scores that cannot be compared with the coming ones."""
    name = score_name(recipe.stopping)
    same_rows = state.validation.matches(whole.validation) and (
        whole.validation.rows
        or not isinstance(recipe.stopping.score, str)
        or state.training.matches(whole.training)
    )
    if state.history and resumed and not same_rows:
        log.warning(
            "the table is split into other validation rows than before the resume, because its "
            "partitions or their order changed. Pass validation= as a column or a DataFrame."
        )
    elif state.history and (name != state.score_name or not same_rows):
        log.info("the score or its rows changed, so the best model is chosen afresh")
        state.forget_scores()
    if not resumed and not state.training.matches(whole.training):
        restart_epoch(state)
    state.score_name, state.training, state.validation = name, whole.training, whole.validation


def adopt_layout(
    state: FitState, shards: Sequence[ShardSummary], batching: Batching, steps_per_epoch: int | None
) -> None:
    """With `steps_per_epoch`, a change of layout keeps the schedule at the same epoch."""
    layout = [batching.batch_size, batching.window_rows, *(s.training.rows for s in shards)]
    if layout != state.layout:
        restart_epoch(state)
        if steps_per_epoch is not None:
            state.counters.optimizer_steps = state.counters.epoch * steps_per_epoch
    state.layout = layout


def restart_epoch(state: FitState) -> None:
    at = state.counters
    if at.step:
        log.info("the rows are split another way now, so epoch %d starts again", at.epoch)
    at.optimizer_steps -= at.epoch_optimizer_steps
    at.step = at.epoch_optimizer_steps = 0
