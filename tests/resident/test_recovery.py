"""The whole state of a fit survives a worker's death, in plain processes. Needs no JVM."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import sparktrain as st
from tests.support import blobs, embeddings, faults
from tests.support.contracts import CONTRACTS, STEPS, Contract, assert_same_state
from tests.support.processes import Pool


def disturbed(contract, iteration, folder, **options):
    dies = faults.Sabotage(faults.exit_worker, iteration, folder / "died")
    arguments = (contract.model(), contract.config, contract.stopping, *contract.tables)
    with Pool(2, folder, workers=2) as pool:
        found = pool.fit(*arguments, **contract.options(dies), **options)
    assert [len(processes) for processes in pool.loads()] == [1, 2]
    return found


@pytest.mark.parametrize("name", STEPS)
def test_a_resume_and_a_recovery_are_exact(name, tmp_path):
    contract = STEPS[name].for_epochs(2)
    expected = contract.in_process().last_model
    assert not torch.equal(next(contract.model().parameters()), next(expected.parameters()))
    contract.for_epochs(1).in_process(checkpoint_dir=tmp_path / "run")
    resumed = contract.in_process(checkpoint_dir=tmp_path / "run")
    blobs.assert_same_weights(resumed.last_model, expected, 0)

    found = disturbed(contract, 3 * resumed.history[-1].iteration // 4, tmp_path)
    blobs.assert_same_weights(found.last_model, expected, 0)


@pytest.mark.slow
def test_snapshots_by_row_stay_exact_through_a_recovery(tmp_path):
    settings = {"loss": torch.nn.MSELoss(), "batch_size": 4, "shuffle": False}
    contract = Contract(
        lambda: embeddings.Towers(head=False),
        blobs.config(optimizer=embeddings.sparse_adam, **settings),
        st.UpdatesStrategy.diloco(2, row_averaging="sqrt"),
        [embeddings.ROWS] * 2,
        # Scores fall between snapshots, so the driver's weights are ahead of its optimizer state.
        blobs.epochs(3, every_rounds=3),
    )
    assert_same_state(disturbed(contract, 13, tmp_path), contract.in_process())


def test_a_warm_start_with_new_ids_is_the_same_after_a_recovery(tmp_path):
    today = CONTRACTS["tables, deltas"]
    yesterday = replace(today, model=partial(embeddings.Towers, length=99_990))
    first = yesterday.in_process(checkpoint_dir=tmp_path / "yesterday")
    found = disturbed(today, 5, tmp_path, warm_start=tmp_path / "yesterday")
    assert_same_state(found, today.in_process(warm_start=first))
