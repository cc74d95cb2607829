"""Training a tabular model again, on its validation rows too, for as long as was best."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from sparktrain.core.log import log
from sparktrain.core.records import Progress, Run
from sparktrain.driver.stopping.conditions import MaxEpochs, MaxSteps
from sparktrain.driver.stopping.config import EarlyStoppingConfig
from sparktrain.ml.tabular import preparing
from sparktrain.ml.tabular.fitting import Training
from sparktrain.ml.tabular.models import TabularModel
from sparktrain.ml.tabular.preparing import PreparedTable
from sparktrain.ml.tabular.stage import TabularStage
from sparktrain.model.hooks import TrainingListener


def refit_if_asked(stage: TabularStage, table: PreparedTable, model: TabularModel) -> TabularModel:
    """`model` gets a new network, and keeps all that its own fit's validation rows decided."""
    if not (stage.getRefit() and table.validation):
        return model
    result = model.result
    assert result is not None and result.run is not None and result.best_round is not None
    rounds = result.history[: result.best_round + 1]
    whole = _all_for_training(table)
    log.info("training again, on all %s rows", f"{whole.rows:,}")
    # Those on the driver follow one fit, and expect its scores.
    listeners = [x for x in stage.getListeners() or () if isinstance(x, TrainingListener)]
    same = Training(stage, table).defaults | {"numWorkers": result.run.workers}
    again = Training(stage.copy().setParams(**same, listeners=listeners), whole)
    again.plan = replace(
        again.plan,
        config=replace(again.plan.config, schedule=partial(replayed, *rates_of(rounds))),
        stopping=stopping_after(rounds, whole.rows / table.rows),
    )
    refitted = again.fit()
    network = refitted._network
    network.architecture = replace(
        network.architecture, calibration=model._network.architecture.calibration
    )
    model._trained = refitted._trained
    model._held.facts["roles"] = [*(table.roles | whole.roles).items()]
    return model


def _all_for_training(table: PreparedTable) -> PreparedTable:
    """Surveyed anew, so that the categories and dates of the validation rows are learned too."""
    request = replace(table.sides.request, classes=table.schema.label.classes or None)
    return preparing.surveyed(table.raw, replace(table.sides, request=request, is_refit=True))


def stopping_after(rounds: Sequence[Progress], growth: float) -> EarlyStoppingConfig:
    """As many passes over `growth` times the rows. Only the end is scored, so that is the best."""
    last = rounds[-1]
    steps = round((last.iteration + 1) * growth)
    limit = MaxEpochs(last.epoch + 1) if last.epoch_done else MaxSteps(steps)
    return EarlyStoppingConfig([limit], every_epochs=last.epoch + 2)


def rates_of(rounds: Sequence[Progress]) -> tuple[list[float], list[float]]:
    """For each round, the share of these steps that ends with it, and its share of the top rate."""
    rates = [progress.learning_rates[0] for progress in rounds]
    steps, top = rounds[-1].iteration + 1, max(rates) or 1.0
    return [(p.iteration + 1) / steps for p in rounds], [rate / top for rate in rates]


def replayed(
    ends: Sequence[float], factors: Sequence[float], optimizer: Optimizer, run: Run
) -> LambdaLR:
    """The first fit's rate followed its scores, and this one has none."""
    steps = run.total_steps or 1
    return LambdaLR(optimizer, lambda step: factors[bisect_right(ends[:-1], (step + 0.5) / steps)])
