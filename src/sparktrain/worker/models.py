"""Taking a user's model without changing it."""

import copy

from torch import nn

from sparktrain import checks
from sparktrain.errors import ConfigError


def private_copy(model: nn.Module) -> nn.Module:
    """A copy on the CPU, without gradients."""
    checks.require(isinstance(model, nn.Module), "model", model, "an instance of torch.nn.Module")
    tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    if lazy := [name for name, tensor in tensors.items() if nn.parameter.is_lazy(tensor)]:
        raise ConfigError(
            f"the model's {checks.some_of(lazy)} have no shape yet, so workers would each draw "
            "their own. Call the model once on an example batch first."
        )
    try:
        copied = copy.deepcopy(model).cpu()
    except Exception as error:
        raise ConfigError(
            f"the model cannot be copied: {error!r}. Keep sessions, locks, open files and "
            "computed tensors out of its attributes."
        ) from error
    copied.zero_grad()
    return copied
