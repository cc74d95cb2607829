"""Telling the tokens that Hugging Face's `generate` returns from the padding around them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


class Generations:
    """Watches the `generate` of a private model's modules, since its caller returns no mask."""

    def __init__(self, model: nn.Module) -> None:
        self._last: tuple[Tensor, Tensor] | None = None
        module: Any
        for module in model.modules():
            if hasattr(type(module), "generate") and hasattr(module, "generation_config"):
                vars(module)["generate"] = partial(self._generate, module, module.generate)

    def forget(self) -> None:
        self._last = None

    def real_tokens(self, output: Tensor) -> Tensor | None:
        """What each row would have alone, if `output` is the last call's tokens, or their end."""
        if self._last is None or output.ndim < 2 or output.is_floating_point():
            return None
        tokens, real = (tensor[:, -output.shape[-1] :] for tensor in self._last)
        if len(tokens) % len(output) or not torch.equal(tokens.flatten(), output.long().flatten()):
            return None
        # A row's several sequences keep one length, so that they can be told apart.
        by_row = real.reshape(len(output), -1, output.shape[-1])
        return by_row.any(dim=1, keepdim=True).expand_as(by_row).reshape(output.shape)

    def _generate(self, module: Any, generate: Callable[..., Any], *args: Any, **named: Any) -> Any:
        returned = generate(*args, **named)
        tokens = getattr(returned, "sequences", returned)
        self._last = None
        if isinstance(tokens, Tensor) and (prompt := _prompt(module, args, named)) is not None:
            tokens = tokens.cpu()
            new = _until_end(tokens[:, prompt.shape[1] :], _end_tokens(module, named))
            prompt = prompt.repeat_interleave(len(tokens) // len(prompt), dim=0)
            self._last = (tokens, torch.cat([prompt, new], dim=1))
        return returned


def _prompt(module: Any, args: tuple[Any, ...], named: Mapping[str, Any]) -> Tensor | None:
    """The mask of the tokens that come before the new ones. None if the padding may mislead."""
    mask = named.get("attention_mask")
    if mask is None or "decoder_input_ids" in named:
        return None
    mask = mask.cpu().bool()
    if getattr(module.config, "is_encoder_decoder", False):
        return mask.new_ones(len(mask), 1)
    has_ids = args or "input_ids" in named or "inputs" in named
    # A prompt that is padded at its end is continued from its padding.
    return mask if has_ids and mask[:, -1].all() else None


def _end_tokens(module: Any, named: Mapping[str, Any]) -> Any:
    if "eos_token_id" in named:
        return named["eos_token_id"]
    given = getattr(named.get("generation_config"), "eos_token_id", None)
    return module.generation_config.eos_token_id if given is None else given


def _until_end(tokens: Tensor, ends: Any) -> Tensor:
    """True up to and with each row's first end token."""
    is_end = torch.isin(tokens, torch.as_tensor([] if ends is None else ends).to(tokens))
    return is_end.cumsum(dim=1) == is_end.long()
