"""Reading a run's best weights, without Spark."""

from typing import TypeVar, cast

from torch import nn

from sparktrain import checks
from sparktrain.checkpoint import encoding, manifest
from sparktrain.checkpoint.directory import Directory, Location
from sparktrain.errors import ConfigError
from sparktrain.log import log
from sparktrain.stopping.state import weights_of
from sparktrain.updates.replica import Tensors, load_weights
from sparktrain.worker.models import private_copy

Model = TypeVar("Model", bound=nn.Module)


def load_best(directory: Location, model: Model) -> Model:
    """A copy of `model`, on the CPU and in eval mode, with the best weights in a `checkpoint_dir`.

    They are those of the fit that saved last, or its last weights if it has no finite score yet.
    """
    copied, source = private_copy(model), Directory(directory)
    manifests = [name for name in manifest.our_files(source) if name.is_manifest]
    if not manifests:
        raise ConfigError(
            f"there is no checkpoint in {source}. Give the checkpoint_dir of a fit that has "
            "finished an epoch or stopped."
        )

    def load(_: str, found: manifest.Manifest) -> Tensors:
        if "best" not in found.files:
            log.warning("the run in %s has no finite score, so its last weights are used", source)
        role = "best" if "best" in found.files else "last"
        return encoding.decode_tensors(found.read_file(source, role))

    newest_fit = [name for name in manifests if name.stage == manifests[0].stage]
    stored, own = manifest.newest_whole(source, newest_fit, load), weights_of(copied)
    theirs = {key: tensor.shape for key, tensor in stored.items()}
    ours = {key: own[name].shape for key, name in encoding.stored_keys(copied).items()}
    if differing := sorted({key for key, _ in ours.items() ^ theirs.items()}):
        raise ConfigError(
            f"{source} holds the weights of another model: {checks.some_of(differing)} differ in "
            "name or shape. Give a model of the architecture that was trained."
        )
    return cast(Model, load_weights(copied, encoding.decode_weights(copied, stored)).eval())
