"""Check the arguments of one call of `forward`, and take the padding out of its rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from kvcache._util.arrays import Ints, Mask
from kvcache.errors import InvalidInputError, UnsupportedError
from kvcache.hf.limits import Limits

JUMPS = "position_ids must rise by one from each token to the next"

_UNDERSTOOD = {
    *("input_ids", "attention_mask", "position_ids", "labels", "cache", "use_cache"),
    *("logits_to_keep", "output_hidden_states", "return_dict"),
}
_UNNAMED = "the cache knows a prefix by its token ids, which do not tell such inputs apart"
_REASONS = {
    "inputs_embeds": f"embeddings: {_UNNAMED}",
    "pixel_values": f"images: {_UNNAMED}",
    "mm_encoder_outputs": f"images, video or audio: {_UNNAMED}",
    "checkpoint_at": "only generate() takes it",
    "output_attentions": "attention weights are never formed",
}


@dataclass(frozen=True)
class Line:
    """One row of a call, without its padding."""

    tokens: list[int]
    columns: Ints
    """Where those tokens stand in the call's `input_ids`."""
    position: int
    """That of the first token. The others follow one by one."""
    wanted: int
    """How many of the last tokens need their outputs."""


def require_runnable(model: Any) -> None:
    if model.training:
        raise UnsupportedError(
            "the model is in training mode, and no gradient passes through the cache; "
            "call model.eval(), or train outside attach()"
        )
    if devices := {each.device.type for each in model.parameters()} - {"cpu"}:
        raise UnsupportedError(
            f"the model has weights on the {min(devices)} device, and the cache runs only on the "
            "CPU; call model.to('cpu')"
        )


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
        if (np.diff(placed[columns]) != 1).any():
            raise UnsupportedError(JUMPS)
        wanted = np.count_nonzero(own[-last:])
        found.append(
            Line(tokens[columns].tolist(), columns, int(placed[own.argmax()]), int(wanted))
        )
    return found


def _says_nothing(model: Any, name: str, value: Any) -> bool:
    if value is None or value is False:
        return True
    if name == "mm_encoder_outputs":
        return all(each is None for each in value.values())
    marks_media = name.endswith("token_type_ids") and hasattr(model.config, "vision_config")
    return marks_media and not value.any()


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
    if given is None:
        return np.broadcast_to(np.arange(past, past + width), (count, width))
    if given.shape[-1] != width:
        raise InvalidInputError(f"there are {width:,} tokens but {given.shape[-1]:,} position_ids")
    if given.ndim == 3:  # a plane for each axis of an image, which are all alike in text
        if (given != given[0]).any():
            raise UnsupportedError("position_ids has several axes, and the cache has one")
        given = given[0]
    return np.broadcast_to(given.numpy(), (count, width))
