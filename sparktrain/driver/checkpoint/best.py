"""Reading a run's best weights, without Spark."""

from collections.abc import Callable, Collection
from typing import TypeVar, cast

from torch import nn

from sparktrain.core import checks
from sparktrain.core.errors import ConfigError
from sparktrain.core.log import log
from sparktrain.core.storage.directory import Directory
from sparktrain.driver.checkpoint import encoding, manifest
from sparktrain.driver.checkpoint.evidence import Evidence
from sparktrain.driver.checkpoint.fingerprint import Fingerprint, built_checksums, tensors_of
from sparktrain.model.copying import skeleton
from sparktrain.model.copying.building import copy_with_state, private_copy
from sparktrain.model.loss import loss_parameters
from sparktrain.model.trained import as_trained
from sparktrain.model.weights import Tensors, load_weights

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def newest(
    source: Directory, roles: Collection[str] = ()
) -> tuple[manifest.Manifest, Tensors, dict[str, Tensors]]:
    """The last checkpoint's manifest, its best weights, and what it has of these other roles."""
    manifests = [name for name in manifest.our_files(source) if name.is_manifest]
    if not manifests:
        raise ConfigError(
            f"there is no checkpoint in {source}. Give the checkpoint_dir of a fit that has "
            "finished an epoch or stopped."
        )
    name = manifests[0].text
    try:
        found = manifest.read(source, name)
        best = "best" if "best" in found.files else "last"
        tensors = {
            role: encoding.decode_tensors(found.read_file(source, role))
            for role in found.files.keys() & {best, *roles}
        }
    except manifest.Damaged as problem:
        # An older checkpoint may hold a worse model than the one that the fit reported.
        raise ConfigError(
            f"in {source}, {problem}. Restore it, or run the fit again, which resumes from the "
            f"checkpoint before. To take that checkpoint's best model as it is, delete {name}."
        ) from None
    if not found.state["best"]:
        log.warning("the run in %s has no finite score, so its last weights are used", source)
    return found, tensors.pop(best), tensors


def load_best(
    source: Directory, model: ModuleT | Callable[[], ModuleT], accept_changes: bool = False
) -> ModuleT:
    """`st.load_best`, free of pyspark."""
    found, stored, _ = newest(source)
    subjects = found.fingerprint
    copied = private_copy(model, int(subjects["config"]["seed"]))
    if differing := _differing(copied, stored, subjects):
        raise ConfigError(
            f"{source} holds the weights of another model: {checks.some_of(differing)} differ in "
            "name, shape or frozen values. Give the model that was trained, or its function."
        )
    load_weights(copied, skeleton.from_state_dict(copied, stored))
    if not accept_changes and _output_differs(copied, found):
        raise ConfigError(
            f"with the weights in {source}, this model computes something else than the one that "
            "was trained. Undo the change to its layers, settings or forward. If that is on "
            "purpose, pass accept_changes=True."
        )
    return cast(ModuleT, as_trained(copied))


def _output_differs(model: nn.Module, found: manifest.Manifest) -> bool:
    """Known only where the evidence is of the best weights."""
    if "evidence" not in found.state or "witness" in found.files:
        return False
    call = Evidence.decoded(found.state["evidence"], {}).witness.made_up
    # On a copy, because a call may change the model.
    return call is not None and call.differs_for(copy_with_state(model, ())[0])


def _differing(model: nn.Module, stored: Tensors, subjects: Fingerprint) -> list[str]:
    """Training may change a buffer's shape, and add state that the fingerprint does not list."""
    parameters = dict(model.named_parameters())
    keys = skeleton.state_dict_keys(model)
    built = built_checksums(subjects)
    listed = tensors_of(subjects)
    differing = built.keys() - parameters.keys()
    for key, name in keys.items():
        if key not in stored and (
            name not in built or built[name] != skeleton.checksum_of(parameters[name])
        ):
            differing.add(key)
    for key, tensor in stored.items():
        if key not in keys:
            is_foreign = key in listed and not loss_parameters.is_of_loss(key)
        else:
            is_foreign = keys[key] in parameters and parameters[keys[key]].shape != tensor.shape
        if is_foreign:
            differing.add(key)
    return sorted(differing)
