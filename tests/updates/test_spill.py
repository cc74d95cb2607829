"""A large optimizer state waits in an encrypted file, and serves as one in memory does."""

import gc
import os
import pickle
import tempfile
from functools import partial

import psutil
import pytest
import torch

import sparktrain as st
from sparktrain.updates import spill
from sparktrain.updates.snapshot import SnapshotPatch
from tests.support import blobs
from tests.support.contracts import Contract, assert_same_state
from tests.support.processes import Pool

STATE = {
    "text": torch.frombuffer(bytearray(b"a secret" * 100), dtype=torch.uint8),
    "mean": torch.arange(600.0).view(3, 200).bfloat16(),
    "step": torch.tensor(7),
}


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(spill, "_LEAST_BYTES", 0)
    monkeypatch.setattr(spill, "_LEAST_TENSOR_BYTES", 16)
    monkeypatch.setattr(spill, "_PIECE_BYTES", 100)


def spilled_names(tensors):
    return [name for name, form in spill.forms(tensors).items() if form.is_meta]


def test_tensors_come_back_and_pickle_as_a_dict():
    found = spill.spilled(STATE)
    assert spilled_names(found) == ["text", "mean"]
    assert spilled_names(spill.subset(found, ["mean", "step"])) == ["mean"]
    copy = pickle.loads(pickle.dumps(found))
    assert type(copy) is dict
    torch.testing.assert_close([dict(found), copy], [STATE, STATE], atol=0, rtol=0)


def test_the_file_is_encrypted_has_no_name_and_ends_with_its_tensors(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    gc.collect()
    before = psutil.Process().num_fds()
    found = spill.spilled(STATE)
    content = os.pread(found.entries["text"].file._file.fileno(), 10_000, 0)
    assert len(content) > 2000 and b"secret" not in content
    assert not list(tmp_path.iterdir())
    del found
    assert psutil.Process().num_fds() == before


@pytest.mark.parametrize("fault", ["missing", "little room", "full"])
def test_what_the_disk_cannot_take_stays_in_memory(fault, tmp_path, monkeypatch):
    if fault == "missing":
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    elif fault == "little room":
        monkeypatch.setattr(spill, "_MOST_SHARE", 0)
    else:
        monkeypatch.setattr(tempfile, "TemporaryFile", partial(open, "/dev/full", "r+b"))
    found = spill.spilled(STATE)
    assert not spilled_names(found)
    torch.testing.assert_close(found, STATE, atol=0, rtol=0)


def test_a_snapshot_that_fails_half_way_loses_nothing(tmp_path, monkeypatch):
    send_ahead = SnapshotPatch.send_ahead
    snapshots = []

    def dies_in_the_second(patch, send):
        def send_and_die(tensor):
            send(tensor)
            if len(snapshots) == 2 and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os._exit(1)

        snapshots.extend(["optimizer"] & patch.parts.keys())
        send_ahead(patch, send_and_die)

    monkeypatch.setattr(SnapshotPatch, "send_ahead", dies_in_the_second)
    config = blobs.config(optimizer=partial(torch.optim.Adam, lr=0.01), shuffle=False)
    strategy = st.UpdatesStrategy.diloco(2)
    contract = Contract(blobs.model, config, strategy, [blobs.table(200)] * 2, blobs.epochs(2))
    arguments = (contract.model(), config, contract.stopping, *contract.tables)
    with Pool(2, tmp_path, workers=2) as pool:
        found = pool.fit(*arguments, strategy=strategy, checkpoint_dir=tmp_path / "run")
    assert [len(processes) for processes in pool.loads()] == [2, 1]
    snapshot = found._state.snapshot
    assert spilled_names(snapshot.optimizer) and spilled_names(snapshot.outer)
    assert_same_state(found, contract.in_process())

    longer = contract.for_epochs(3)
    expected = longer.in_process()
    assert_same_state(longer.in_process(checkpoint_dir=tmp_path / "run"), expected)
    assert_same_state(longer.in_process(continue_from=found), expected)
