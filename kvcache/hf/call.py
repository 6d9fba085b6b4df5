"""Check the arguments of one call of `forward`, and take the padding out of its rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from kvcache._util.arrays import Ints, Mask
from kvcache.errors import InvalidInputError, UnsupportedError
from kvcache.hf import images
from kvcache.hf.limits import Limits

JUMPS = "position_ids must rise by one from each token to the next, but for an image's own"

_UNDERSTOOD = {
    *("input_ids", "attention_mask", "position_ids", "labels", "cache", "use_cache"),
    *("logits_to_keep", "output_hidden_states", "return_dict", *images.ARGUMENTS),
}
_HIDDEN = "kvcache"
_UNNAMED = "the cache knows a prefix by its token ids, which do not tell such inputs apart"
_REASONS = {
    "inputs_embeds": f"embeddings: {_UNNAMED}",
    "pixel_values_videos": f"video: {_UNNAMED}",
    "input_features": f"audio: {_UNNAMED}",
    "mm_encoder_outputs": "the cache knows an image by its pixel_values",
    "checkpoint_at": "only generate() takes it",
    "output_attentions": "attention weights are never formed",
}


@dataclass(frozen=True)
class Line:
    """One row of a call, without its padding."""

    tokens: list[int]
    columns: Ints
    """Where those tokens stand in the call's `input_ids`."""
    positions: Ints
    """[axes, tokens]. With no `position_ids`, they are the tokens' columns in the whole batch."""
    wanted: int
    """How many of the last tokens need their outputs."""


def require_runnable(model: Any) -> None:
    if model.training:
        raise UnsupportedError(
            "the model is in training mode, and no gradient passes through the cache; "
            "call model.eval(), or train outside attach()"
        )
    modules = dict(model.named_modules())
    for path, module in modules.items():
        if module.training and isinstance(module, torch.nn.Dropout) and module.p:
            raise UnsupportedError(
                f"{path} is in training mode, so no two calls give the same rows; call model.eval()"
            )
    tables = (table for each in modules.values() for table in (each._parameters, each._buffers))
    tensors = [each for table in tables for each in table.values() if each is not None]
    if any(each.is_meta for each in tensors):
        raise UnsupportedError(
            "the model has weights on the meta device, which were never loaded or are offloaded, "
            "and the cache needs them all in the CPU's memory; load it again with "
            "from_pretrained(), without device_map and outside torch.device('meta')"
        )
    if devices := {each.device.type for each in tensors if not each.is_cpu}:
        raise UnsupportedError(
            f"the model has weights on the {min(devices)} device, and the cache runs only on the "
            "CPU; call model.to('cpu')"
        )


def is_one_token(arguments: dict[str, Any]) -> bool:
    """Whether the call is a step of decoding, and not a new prompt or turn."""
    ids = arguments.get("input_ids")
    return isinstance(ids, torch.Tensor) and ids.shape[1:] == (1,)


def require_understood(model: Any, arguments: dict[str, Any]) -> None:
    """Refuse every argument that could shape the rows without being part of their name."""
    unknown = {
        name
        for name, value in arguments.items()
        if name not in _UNDERSTOOD and not _says_nothing(model, name, value)
    }
    if unknown:
        name = min(unknown & _REASONS.keys() or unknown)
        reason = _REASONS.get(name, "the cache cannot tell what it does to the keys and values")
        raise UnsupportedError(f"{name} is not supported ({reason}); call this outside attach()")
    if arguments.get("labels") is not None and torch.is_grad_enabled():
        raise UnsupportedError(
            "no gradient passes through the cache, so it cannot serve training; "
            "to measure a loss, use torch.no_grad()"
        )


def hide_images(model: Any, options: dict[str, Any]) -> None:
    """Stock `generate` would encode every image at once, cached or not, and lose its pixels.

    So they travel to `forward` inside an argument that it passes on untouched.
    """
    for name in options.keys() & _REASONS.keys() - {"checkpoint_at", "output_attentions"}:
        require_understood(model, {name: options[name]})
    if options.get("pixel_values") is not None:
        images.require_served(model)
        hidden = {name: options.get(name) for name in images.ARGUMENTS}
        options["mm_encoder_outputs"] = {_HIDDEN: hidden}
        del options["pixel_values"]


def reveal_images(arguments: dict[str, Any]) -> None:
    if hidden := (arguments.get("mm_encoder_outputs") or {}).get(_HIDDEN):
        arguments |= {**hidden, "mm_encoder_outputs": None}


def padding(arguments: dict[str, Any], earlier: Mask, limits: Limits) -> Mask:
    """[rows, earlier and new columns], true at each real token.

    Padding between a row's tokens is exact only if all layers are full: transformers lets it
    fill a window, and runs it through a recurrent state.
    """
    ids, past = arguments.get("input_ids"), earlier.shape[1]
    if not isinstance(ids, torch.Tensor) or ids.ndim != 2 or not ids.numel():
        raise InvalidInputError("input_ids must be a tensor of [rows, tokens], and not empty")
    if past and len(ids) != len(earlier):
        raise InvalidInputError(f"the cache has {len(earlier)} rows, and input_ids {len(ids)}")
    real = _real(arguments.get("attention_mask"), len(ids), past + ids.shape[1])
    if past and not limits.attends:
        real[:, :past] = earlier
    if past and not np.array_equal(real[:, :past], earlier):
        raise UnsupportedError("attention_mask must mark earlier tokens as it did when they came")
    if not limits.all_full and (np.diff(real.astype(np.int8), prepend=0).clip(0).sum(1) > 1).any():
        raise UnsupportedError(
            "the attention_mask has padding between tokens, which window and recurrent layers "
            "cannot skip; pad on the left"
        )
    labels = arguments.get("labels")
    if labels is not None and ((labels[:, 1:].numpy() != -100) & ~real[:, past:-1]).any():
        raise UnsupportedError(
            "a label follows padding, which has no logits; set the labels there to -100"
        )
    return real


def lines(arguments: dict[str, Any], real: Mask, last: int) -> list[Line]:
    """The rows of a call that wants the outputs of its `last` columns, or with 0 of all."""
    ids = arguments["input_ids"]
    (count, width), past = ids.shape, real.shape[1] - ids.shape[1]
    if last and not real[:, -1].all():
        raise UnsupportedError("a row ends in padding, so it has no next token; pad on the left")
    positions = _positions(arguments.get("position_ids"), count, width, past)
    found = []
    for tokens, own, placed in zip(ids.numpy(), real[:, past:], positions, strict=True):
        columns = own.nonzero()[0]
        wanted = int(np.count_nonzero(own[-last:]))
        found.append(Line(tokens[columns].tolist(), columns, placed[:, columns], wanted))
    return found


def _says_nothing(model: Any, name: str, value: Any) -> bool:
    if value is None or value is False:
        return True
    if name == "mm_encoder_outputs":
        return all(each is None for key, each in value.items() if key != _HIDDEN)
    marks_media = name.endswith("token_type_ids") and hasattr(model.config, "vision_config")
    return marks_media and (images.are_served(model) or not value.any())


def _real(mask: Any, count: int, width: int) -> Mask:
    if mask is None:
        return np.ones((count, width), np.bool_)
    if not isinstance(mask, torch.Tensor) or mask.ndim != 2:
        raise UnsupportedError(
            "a custom attention_mask is not supported; give [rows, tokens] to mark padding"
        )
    if mask.shape != (count, width):
        raise InvalidInputError(
            f"attention_mask must cover earlier and new tokens, as [{count}, {width}], "
            f"not {list(mask.shape)}"
        )
    return np.array(mask.bool().numpy())


def _positions(given: Any, count: int, width: int, past: int) -> Ints:
    """[rows, axes, tokens]."""
    if given is None:
        return np.broadcast_to(np.arange(past, past + width), (count, 1, width))
    if given.shape[-1] != width:
        raise InvalidInputError(f"there are {width:,} tokens but {given.shape[-1]:,} position_ids")
    planes = given.numpy() if given.ndim == 3 else given.numpy()[None]
    return np.broadcast_to(planes, (len(planes), count, width)).swapaxes(0, 1)
