"""--trials: tuning the network on rows that are prepared and loaded once."""

from typing import TYPE_CHECKING, Any

from sparktrain.cli.printing import print_table
from sparktrain.driver.stopping.config import maximizes
from sparktrain.ml.tabular.estimators import TabularEstimator
from sparktrain.ml.tabular.fitting import Training
from sparktrain.ml.tabular.models import TabularModel
from sparktrain.ml.tabular.preparing import PreparedTable
from sparktrain.tuning.search import tune
from sparktrain.tuning.study import default_pruner

if TYPE_CHECKING:
    import optuna


def search(
    stage: TabularEstimator, table: PreparedTable, trials: int
) -> tuple[TabularModel, dict[str, Any]]:
    """The best model and its Params. The first trial is the stage as it is; set Params stay."""
    import optuna

    def training_for(trial: "optuna.trial.BaseTrial") -> Training:
        return Training(stage.copy().setParams(**_suggested(trial, stage)), table)

    usual = Training(stage, table)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(
        direction="maximize" if maximizes(usual.plan.stopping, True) else "minimize",
        sampler=optuna.samplers.TPESampler(seed=stage.getSeed() % 2**32),
        pruner=default_pruner(),
    )
    layers = usual.defaults["hiddenLayers"]
    sizes = {"width": max(layers, default=0), "depth": len(layers)}
    study.enqueue_trial(usual.defaults | sizes)
    tuned = tune(
        lambda trial: training_for(trial).trainer(),
        table.frame,
        table.validation,
        trials=trials,
        study=study,
    )
    best = _suggested(tuned.best_trial, stage)
    shown = {name: f"{v:.3g}" if isinstance(v, float) else v for name, v in best.items()}
    print_table(f"Best of {len(study.trials)} trials", shown)
    return training_for(tuned.best_trial).model(tuned.best_result), best


def _suggested(trial: "optuna.trial.BaseTrial", stage: TabularEstimator) -> dict[str, Any]:
    params: dict[str, Any] = {
        "weightDecay": trial.suggest_float("weightDecay", 1e-4, 0.5, log=True),
        "dropout": trial.suggest_float("dropout", 0, 0.4, step=0.05),
    }
    if not stage.isSet("learningRate"):
        params["learningRate"] = trial.suggest_float("learningRate", 2e-3, 0.05, log=True)
    if not stage.isSet("initialModel"):
        params["embeddingSize"] = trial.suggest_categorical("embeddingSize", [4, 8, 16])
    if not (stage.isSet("initialModel") or stage.isSet("hiddenLayers")):
        width = trial.suggest_categorical("width", [64, 128, 256])
        params["hiddenLayers"] = [width] * trial.suggest_int("depth", 1, 3)
    return params
