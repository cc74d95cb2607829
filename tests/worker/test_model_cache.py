"""What `predict` keeps between tasks. A stand-in takes the place of a model on a GPU."""

import threading
import weakref

import pytest
import torch

from sparktrain.worker import model_cache

GPU = torch.device("cuda", 1)
CPU = torch.device("cpu")


class Prediction:
    def on(self, device):
        return Prediction()


@pytest.fixture
def emptied(monkeypatch):
    """The devices whose memory was given back."""
    devices = []
    monkeypatch.setattr(model_cache, "_loaded", {})
    monkeypatch.setattr(model_cache, "free_memory", devices.append)
    return devices


def run_task(key, device):
    with model_cache.in_use(device):
        return weakref.ref(model_cache.predictor(key, device, Prediction)[1])


def test_other_work_frees_the_models_on_a_gpu_and_no_others(emptied):
    on_gpu, on_cpu = run_task("a", GPU), run_task("b", CPU)
    assert run_task("a", GPU)() is on_gpu() is not None
    model_cache.free_gpus()
    assert (on_gpu(), emptied) == (None, [GPU])
    assert run_task("b", CPU)() is on_cpu() is not None


def test_an_idle_python_worker_frees_its_gpu(emptied, monkeypatch):
    freed = threading.Event()
    monkeypatch.setattr(model_cache, "_IDLE_GPU_SECONDS", 0.01)
    monkeypatch.setattr(model_cache, "free_memory", lambda _: freed.set())
    on_gpu = run_task("a", GPU)
    assert freed.wait(30)
    assert on_gpu() is None
