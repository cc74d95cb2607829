"""Saving and loading stages: Spark's metadata, weights as safetensors, and a pickle if need be."""

import pickle
import sys
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from pyspark.ml.param import Params
from pyspark.ml.util import (
    DefaultParamsReader,
    DefaultParamsWriter,
    MLReadable,
    MLReader,
    MLWritable,
    MLWriter,
)
from safetensors import SafetensorError
from safetensors.torch import save
from torch import nn

from sparktrain.checkpoint import encoding
from sparktrain.errors import ConfigError
from sparktrain.ml import networks
from sparktrain.ml.files import SparkPath
from sparktrain.ml.params import OBJECT_PARAMS
from sparktrain.records import Progress
from sparktrain.spark import pickling
from sparktrain.stopping.state import weights_of
from sparktrain.worker.models import private_copy

FORMAT = 1
_WEIGHTS, _HISTORY, _OBJECTS = "model.safetensors", "history.safetensors", "objects.pickle"
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


@dataclass
class Contents:
    """All that a stage holds beside its plain Params.

    Args:
        mlp: The arguments of `networks.mlp`, if `module` came from there and so needs no pickle.
        facts: Stored as JSON.
        objects: Stored as a pickle.
    """

    module: nn.Module | None = None
    mlp: list[Any] | None = None
    history: list[Progress] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    objects: dict[str, Any] = field(default_factory=dict)


class Persistent(Params, MLReadable, MLWritable):
    def write(self) -> MLWriter:
        return _Writer(self)

    @classmethod
    def read(cls) -> MLReader[Self]:
        """Loading a stage with a pickled module or config runs code. Load only what you trust."""
        return _Reader(cls)

    def _contents(self) -> Contents:
        raise NotImplementedError

    def _adopt(self, contents: Contents) -> None:
        raise NotImplementedError


def _class_name(kind: type) -> str:
    """Spark imports the class by this name, so ours are stored under their public one."""
    module = "sparktrain.ml" if kind.__module__.startswith("sparktrain.ml.") else kind.__module__
    return f"{module}.{kind.__name__}"


class _Writer(MLWriter):
    def __init__(self, stage: Persistent) -> None:
        super().__init__()
        self._stage = stage

    def save(self, path: str) -> None:
        # All that can fail comes before overwrite() deletes the old stage.
        stage, folder = self._stage, SparkPath(self.sparkSession, str(path))
        contents = stage._contents()
        files = _encoded(contents)
        ours = {"format": FORMAT, "python": _PYTHON, "files": list(files), "mlp": contents.mlp}
        extra = {"class": _class_name(type(stage)), "sparktrain": ours | {"facts": contents.facts}}
        plain = {p.name: v for p, v in stage._paramMap.items() if p.name not in OBJECT_PARAMS}
        if self.shouldOverwrite:
            folder.delete()
        elif folder.names():
            raise ConfigError(f"{path} already exists. Use write().overwrite().save(path).")
        DefaultParamsWriter.saveMetadata(stage, str(path), self.sc, extra, plain)
        for name, content in files.items():
            (folder / name).write(content)


def _encoded(contents: Contents) -> dict[str, bytes]:
    files, objects = {}, dict(contents.objects)
    if contents.module is not None:
        module = private_copy(contents.module)
        own, layout = weights_of(module), torch.contiguous_format
        keys = encoding.stored_keys(module)
        tensors = {key: own[name].clone(memory_format=layout) for key, name in keys.items()}
        files[_WEIGHTS] = save(tensors, {"format": "pt", "sparktrain_format": str(FORMAT)})
        if contents.mlp is None:
            # The pickle gets the structure, ties included, and no second copy of the weights.
            _install(module, {name: own[name].new_empty(0) for name in keys.values()})
            objects["structure"] = module
    if contents.history:
        files[_HISTORY] = encoding.encode_history(contents.history)
    if objects:
        try:
            files[_OBJECTS] = pickling.dumps_with_code(objects)
        except Exception as error:
            raise ConfigError(
                f"the stage's module or settings cannot be saved: {error}. Keep Spark sessions, "
                "locks and open files out of them and out of the globals that they use."
            ) from error
    return files


def _install(module: nn.Module, weights: dict[str, torch.Tensor]) -> None:
    held = dict([*module.named_parameters(), *module.named_buffers()])
    for name, tensor in weights.items():
        held[name].data = tensor


class _Reader(MLReader):
    def __init__(self, kind: type[Persistent]) -> None:
        super().__init__()
        self._kind = kind

    def load(self, path: str) -> Persistent:
        folder = SparkPath(self.sparkSession, str(path))
        metadata = DefaultParamsReader.loadMetadata(str(path), self.sc)
        if metadata["class"] != _class_name(self._kind):
            raise ConfigError(
                f"{path} holds a {metadata['class']}, not a {self._kind.__name__}. "
                "Load it with that class."
            )
        ours = metadata["sparktrain"]
        if ours["format"] > FORMAT:
            raise ConfigError(
                f"{path} has format {ours['format']}, but this sparktrain reads formats up to "
                f"{FORMAT}. Upgrade sparktrain."
            )
        try:
            if missing := set(ours["files"]) - folder.names():
                raise EOFError(f"{', '.join(sorted(missing))} is missing")
            contents = _decoded(ours, {name: (folder / name).read() for name in ours["files"]})
        except (EOFError, SafetensorError, pickle.UnpicklingError) as error:
            raise ConfigError(f"{path} is incomplete: {error}. Save or copy it again.") from error
        stage = self._kind()
        stage._resetUid(metadata["uid"])
        DefaultParamsReader.getAndSetParams(stage, metadata)
        stage._adopt(contents)
        return stage


def _decoded(ours: dict[str, Any], files: dict[str, bytes]) -> Contents:
    contents = Contents(mlp=ours["mlp"], facts=ours["facts"])
    if _OBJECTS in files:
        # Another Python's bytecode can crash the interpreter.
        if ours["python"] != _PYTHON and b"_make_function" in files[_OBJECTS]:
            raise ConfigError(
                f"the stage holds code pickled by Python {ours['python']}, and this is {_PYTHON}. "
                f"Use that version, or load {_WEIGHTS} into your module and call from_module."
            )
        contents.objects = pickle.loads(files[_OBJECTS])
    if _WEIGHTS in files:
        if contents.mlp is None:
            module = contents.objects.pop("structure")
        else:
            module = networks.built(0, networks.mlp, *contents.mlp).eval()
        _install(module, encoding.decode_weights(module, encoding.decode_tensors(files[_WEIGHTS])))
        contents.module = module
    if _HISTORY in files:
        contents.history = encoding.decode_history(files[_HISTORY])
    return contents
