"""The models that a Python worker keeps from one task of `predict` to the next."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from sparktrain.core.devices import free_memory
from sparktrain.worker.prediction import Predicts, RowPredictor

_KEPT_MODELS = 2
# A fit's task may get the GPU in another process, which cannot tell this one to make room.
_IDLE_GPU_SECONDS = 3

_lock = threading.Lock()
_loaded: dict[str, tuple[Predicts, RowPredictor, torch.device]] = {}
_expiry: threading.Timer | None = None


def predictor(
    key: str, device: torch.device, load: Callable[[], Predicts]
) -> tuple[Predicts, RowPredictor]:
    """Loaded once a Python worker, unless Spark hands that worker another GPU."""
    with _lock:
        if key not in _loaded or _loaded[key][2] != device:
            prediction = load()
            _loaded[key] = (prediction, prediction.on(device), device)
            for oldest in list(_loaded)[:-_KEPT_MODELS]:
                del _loaded[oldest]
        return _loaded[key][:2]


@contextmanager
def in_use(device: torch.device) -> Iterator[None]:
    """Surrounds a task. Models on a GPU are freed unless the next task comes soon."""
    global _expiry
    if device.type != "cpu" and _expiry is not None:
        _expiry.cancel()
    try:
        yield
    finally:
        if device.type != "cpu":
            _expiry = threading.Timer(_IDLE_GPU_SECONDS, free_gpus)
            _expiry.daemon = True
            _expiry.start()


def free_gpus() -> None:
    with _lock:
        on_gpus = {key: device for key, (_, _, device) in _loaded.items() if device.type != "cpu"}
        for key in on_gpus:
            del _loaded[key]
    for device in set(on_gpus.values()):
        free_memory(device)
