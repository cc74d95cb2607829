"""The user's own objects and pickles, as `release2.write_objects` stored them."""

import json
import pickle
import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path

import pyarrow as pa
import pytest
import torch
from pyspark.ml.tuning import TrainValidationSplit

import sparktrain as st
from sparktrain.driver.simulation import simulate
from sparktrain.ml.stored import old_names, persistence
from tests.support.release2 import line, line_trainer

STORED = Path(__file__).parents[2] / "fixtures" / "objects-v1.1"

needs_its_python = pytest.mark.skipif(
    sys.version_info[:2] != (3, 11), reason="the stages hold Python 3.11's bytecode"
)


def contents(pattern, stored=STORED):
    (folder,) = stored.glob(pattern)
    ours = json.loads(next(folder.glob("metadata/part-*")).read_text())["sparktrain"]
    return persistence._decoded(
        ours, {name: (folder / name).read_bytes() for name in ours["files"]}
    )


def learnt(model, config=None, score="loss", **options):
    """The line is 2x + 1."""
    x = torch.arange(120.0).sin()
    table = pa.table({"x": x.numpy(), "y": (2 * x + 1).numpy()})
    sgd = partial(torch.optim.SGD, lr=0.3)
    config = config or st.TrainingConfig(
        optimizer=sgd, loss=torch.nn.MSELoss(), features=["x"], labels="y", batch_size=8
    )
    stopping = st.EarlyStoppingConfig([st.MaxEpochs(3)], score=score, maximize=False)
    result = simulate(model, config, stopping, table, **options)
    assert [p.item() for p in result.best_model.parameters()] == pytest.approx([2, 1], abs=0.01)
    return result


@needs_its_python
def test_a_lightning_module_trains_by_its_config():
    stage = contents("pipeline/stages/0_*")
    learnt(stage.module, stage.objects["config"])


@needs_its_python
def test_a_model_given_as_a_function_trains_with_its_listeners():
    objects = contents("pipeline/stages/1_*").objects
    records = []

    class Keeping(st.EarlyStoppingListener):
        def on_round(self, progress):
            records.extend(progress.records)

    learnt(objects["module"], listeners=[*objects["listeners"], Keeping()])
    assert {type(record) for record in records} == {st.Score, st.GradientNorms}
    assert not contents("pipeline/stages/3_*").module.lock.locked()


@needs_its_python
@pytest.mark.skipif(version("optuna") < "5", reason="it holds a sampler that Optuna 5 pickled")
def test_a_score_that_holds_a_trainer_a_result_and_a_search_is_called():
    objects = contents("pipeline/stages/2_*").objects
    result = learnt(objects["module"](1, 1), score=objects["stopping"].score)
    assert result.best_score == pytest.approx(abs(result.best_model.weight.item() - 2))


@pytest.mark.spark
def test_a_grid_keeps_its_stage_and_its_params(spark):
    search = TrainValidationSplit.load(str(STORED / "grid"))
    stage = search.getEstimator()
    assert stage.getStrategy() == st.UpdatesStrategy()
    # Spark 4.3 wrote the values, as JSON text that Spark 4.0's own reader leaves as text.
    rates = [float(grid[stage.learningRate]) for grid in search.getEstimatorParamMaps()]
    assert rates == [1e-6, 0.1]


def test_a_model_and_its_weights_open_with_torch_alone():
    model = torch.load(STORED / "best_model.pt", weights_only=False)
    weights = torch.load(STORED / "best_weights.pt", weights_only=True)
    torch.testing.assert_close(dict(weights), dict(model.state_dict()))


def test_a_pickled_result_opens_through_the_old_names():
    content = (STORED / "result.pickle").read_bytes()
    with pytest.raises(ModuleNotFoundError):
        pickle.loads(content)
    saved = torch.load(STORED / "result.pt", pickle_module=old_names, weights_only=False)
    weights = torch.load(STORED / "best_weights.pt", weights_only=True)
    for result in (old_names.loads(content), saved):
        torch.testing.assert_close(dict(result.best_model.state_dict()), dict(weights))
        assert result.condition == st.MaxEpochs(2) and "96 training" in repr(result)
        assert result.to_pandas().score.min() == result.best_score


@pytest.mark.spark
def test_a_pickled_result_is_continued(spark):
    earlier = old_names.loads((STORED / "result.pickle").read_bytes())
    result = line_trainer(3).fit(line(spark), 0.2, continue_from=earlier)
    assert result.run.first_round == 2 and result.best_score < earlier.best_score
