"""Choosing NCCL, and doing without it. A stand-in takes its place in real processes."""

import logging
import os
from types import SimpleNamespace

import pytest
import torch

from sparktrain.core import private_apis
from sparktrain.driver.simulation import simulate
from sparktrain.net.mesh import PeerLost
from sparktrain.net.process_group import talking_to_peers
from sparktrain.resident import task
from sparktrain.resident.nccl import _obstacle
from tests.support import blobs, faults
from tests.support.processes import Pool

TABLE = blobs.table(40)
CONFIG = blobs.config(shuffle=False)


class Nccl:
    """Meets through the store as NCCL does, unless its first rank fails before that."""

    def __init__(self, store, rank, aborted, fails):
        self.aborted = aborted
        if rank:
            store.get("id")
        elif fails:
            raise RuntimeError("NCCL error: no socket interface found")
        else:
            store.set("id", "1")

    def allreduce(self, tensors, options):
        return self

    def wait(self):
        pass

    def abort(self):
        (self.aborted / f"aborted-{os.getpid()}").touch()


@pytest.mark.parametrize(
    ("gpu", "fails", "backend", "aborts"),
    [
        (os.getpid, False, "NCCL", 2),
        (os.getpid, True, "TLS, and not NCCL, because it failed", 0),
        (lambda: 0, False, "TLS, and not NCCL, because tasks share a GPU", 0),
    ],
)
def test_the_backend_is_named_and_the_fit_outlives_it(
    tmp_path, monkeypatch, caplog, gpu, fails, backend, aborts
):
    caplog.set_level(logging.DEBUG, "sparktrain")
    monkeypatch.setattr(task._Commands, "describe", lambda _: ("127.0.0.1", f"GPU-{gpu()}"))
    monkeypatch.setattr(
        private_apis, "nccl_group", lambda store, rank, *_: Nccl(store, rank, tmp_path, fails)
    )
    monkeypatch.setattr("sparktrain.resident.worker_group._GRACE_SECONDS", 0)
    with Pool(2, tmp_path, 2, max_retries=0) as pool:
        result = pool.fit(blobs.model(), CONFIG, blobs.epochs(2), TABLE)
    expected = simulate(blobs.model(), CONFIG, blobs.epochs(2), TABLE, workers=2)
    blobs.assert_same_weights(result.last_model, expected.last_model)
    assert [text for text in caplog.messages if "exchange through" in text][-1].endswith(backend)
    assert ("no socket interface found" in caplog.text) == fails
    assert len(list(tmp_path.glob("aborted-*"))) == aborts


def raise_an_nccl_error():
    raise RuntimeError("NCCL error: unhandled system error")


@pytest.mark.parametrize(
    ("act", "is_nccls", "retries", "recoveries"),
    [
        (raise_an_nccl_error, True, 3, 0),
        (faults.exit_worker, True, 3, 1),
        (faults.exit_worker, True, 0, 0),
        (faults.exit_worker, False, 3, 1),
    ],
    ids=["an error", "its thread ends the process", "without retries", "another crash"],
)
def test_a_fit_falls_back_if_nccl_fails_midway(
    tmp_path, monkeypatch, caplog, act, is_nccls, retries, recoveries
):
    class Open(Nccl):
        def __init__(self, store, rank, *_):
            super().__init__(store, rank, tmp_path, fails=False)
            (tmp_path / f"open-{os.getpid()}").touch()

        def abort(self):
            (tmp_path / f"open-{os.getpid()}").unlink()

    def fail_while_nccl_is_used():
        if (tmp_path / f"open-{os.getpid()}").exists():
            with talking_to_peers():
                act()

    monkeypatch.setattr(task._Commands, "describe", lambda _: ("127.0.0.1", f"GPU-{os.getpid()}"))
    monkeypatch.setattr(private_apis, "nccl_group", Open)
    fails = faults.Sabotage(fail_while_nccl_is_used, 3, None if is_nccls else tmp_path / "done")
    with Pool(2, tmp_path, 2, max_retries=retries) as pool:
        result = pool.fit(blobs.model(), CONFIG, blobs.epochs(2), TABLE, listeners=[fails])
    expected = simulate(blobs.model(), CONFIG, blobs.epochs(2), TABLE, workers=2)
    blobs.assert_same_weights(result.last_model, expected.last_model)
    assert ("go on without it" in caplog.text) == is_nccls
    assert caplog.text.count("recovering") == recoveries


@pytest.mark.parametrize(
    ("transport", "hosts", "uses_nccl"),
    [("tls", "aa", True), ("tls", "ab", False), ("nccl", "ab", True), ("gloo", "aa", False)],
)
def test_nccl_crosses_the_network_only_if_it_is_asked_for(transport, hosts, uses_nccl):
    group = SimpleNamespace(tasks=[SimpleNamespace(gpu=gpu) for gpu in "01"], hosts=lambda: hosts)
    assert (not _obstacle(group, transport)) == uses_nccl


def test_running_out_of_memory_is_no_lost_peer():
    with pytest.raises(torch.cuda.OutOfMemoryError), talking_to_peers():
        raise torch.cuda.OutOfMemoryError
    with pytest.raises(RuntimeError, match="DefaultCPUAllocator"), talking_to_peers():
        torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(PeerLost), talking_to_peers():
        raise RuntimeError("Connection reset by peer")
