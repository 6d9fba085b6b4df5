"""The images of a call: which tokens each one stands for, what names it, and what a pass is given.

An image is named by a digest of its pixels and its grid. It goes through the vision encoder only
if some of its tokens have to be computed.
"""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from transformers.utils import ModelOutput

from kvcache._util.arrays import Ints
from kvcache.errors import InvalidInputError, UnsupportedError
from kvcache.hf.snapshot import tensor_bytes

ARGUMENTS = ("pixel_values", "image_grid_thw")
_WITH_GRIDS = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")


def are_served(model: Any) -> bool:
    return model.config.model_type in ("gemma3", *_WITH_GRIDS)


def require_served(model: Any) -> None:
    if not are_served(model):
        raise UnsupportedError(
            f"pixel_values is not supported for {type(model).__name__}: images are served on "
            "Gemma 3 and on Qwen's vision models; call this outside attach()"
        )


@dataclass(eq=False)
class Image:
    """It stands for the tokens `start .. stop - 1` of its row."""

    inputs: tuple[Any, ...]
    """Its pixels, and its grid if the model has one."""
    digest: bytes
    start: int
    stop: int
    places: Ints | None
    """With M-RoPE, [3 axes, tokens]: each token's position, counted from the image's first."""
    _features: dict[str, Any] = field(default_factory=dict)

    def features(self, model: Any, start: int, stop: int) -> dict[str, Any]:
        """The encoder's outputs for its tokens in a range, each as [levels, tokens, dim]."""
        if not (whole := self._features):
            out = model.base_model.get_image_features(*self.inputs, return_dict=True)
            whole["pooler_output"] = out.pooler_output[0][None]
            if deeper := out.get("deepstack_features"):  # Qwen3-VL adds these in its first layers
                whole["deepstack_features"] = torch.stack([level[0] for level in deeper])
        if stop >= self.stop:
            self._features = {}
        own = slice(max(start - self.start, 0), stop - self.start)
        return {name: each[:, own] for name, each in whole.items()}


def by_row(
    model: Any, arguments: dict[str, Any], rows: list[list[int]], before: list[int]
) -> list[list[Image]]:
    """The images among each row's new tokens, which come after so many tokens `before`."""
    if arguments.get("pixel_values") is None:
        return [[] for _ in rows]
    given = [_described(model, *inputs) for inputs in _split(model, arguments)]
    marked = [np.flatnonzero(np.equal(row, model.config.image_token_id)) for row in rows]
    found, needed = sum(map(len, marked)), sum(image.stop for image in given)
    copies = found // needed if needed else 0  # `generate` repeats each row for its beams
    mismatch = InvalidInputError(
        f"pixel_values has {len(given)} images of {needed:,} tokens in all, which do not match the "
        f"{found:,} image tokens in input_ids; take both from the model's processor"
    )
    if not copies or found % needed or len(rows) % copies:
        raise mismatch
    placed: list[list[Image]] = []
    taken = 0
    for number, (indices, offset) in enumerate(zip(marked, before, strict=True)):
        taken -= len(placed[-1]) if number % copies else 0
        placed.append([])
        while len(indices):
            size = given[taken].stop if taken < len(given) else 0
            if not 0 < size <= len(indices) or indices[size - 1] - indices[0] != size - 1:
                raise mismatch
            image, start = given[taken], offset + indices.item(0)
            placed[-1].append(Image(image.inputs, image.digest, start, start + size, image.places))
            indices, taken = indices[size:], taken + 1
    return placed


def bidirectional(model: Any, types: Ints, before: int) -> list[tuple[int, int]]:
    """In Gemma 3, the tokens of a run that `token_type_ids` marks with 1 all see each other."""
    if model.config.model_type != "gemma3":
        return []
    edges = np.flatnonzero(np.diff(types == 1, prepend=False, append=False)) + before
    return [(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]


def positions(images: Iterable[Image], start: int, stop: int) -> Ints:
    """[axes, tokens], for a row that begins at position 0. M-RoPE has three axes, others one."""
    indices = np.arange(start, stop)
    planes = indices[None]
    for image in images:
        if image.places is not None and image.start < stop:
            # How far each token moves from where it would be if the image were text.
            inside = image.places - np.arange(image.stop - image.start)
            after = np.full((3, 1), image.places.max() + 1 - (image.stop - image.start))
            moves = np.hstack([np.zeros_like(after), inside, after])
            planes = planes + moves[:, np.clip(indices - image.start + 1, 0, len(moves[0]) - 1)]
    return planes


def encoded(model: Any, images: Iterable[Image], start: int, stop: int) -> dict[str, Any]:
    """The arguments that give a pass over the tokens `start .. stop - 1` its images."""
    parts = [
        each.features(model, start, stop)
        for each in images
        if each.start < stop and start < each.stop
    ]
    if not parts:
        return {}
    joined = {name: torch.cat([part[name] for part in parts], dim=1) for name in parts[0]}
    outputs = ModelOutput(pooler_output=joined["pooler_output"])
    if model.config.model_type in _WITH_GRIDS:  # which take a list of images, here of one
        deeper = [[level] for level in joined.get("deepstack_features", ())]
        outputs = ModelOutput(
            pooler_output=list(joined["pooler_output"]), deepstack_features=deeper
        )
    return {"mm_encoder_outputs": {"image": outputs}}


def _split(model: Any, arguments: dict[str, Any]) -> Iterator[tuple[Any, ...]]:
    pixels, grids = arguments["pixel_values"], arguments.get("image_grid_thw")
    require_served(model)
    if model.config.model_type not in _WITH_GRIDS:
        return ((each,) for each in pixels.split(1))
    if grids is None or grids.prod(-1).sum() != len(pixels):
        raise InvalidInputError(
            "pixel_values needs the image_grid_thw that the processor made with it"
        )
    return zip(pixels.split(grids.prod(-1).tolist()), grids.split(1), strict=True)


def _described(model: Any, *inputs: Any) -> Image:
    """The image as if it were at the start of a row."""
    inputs, digest = tuple(each.detach().clone() for each in inputs), hashlib.sha256()
    for each in inputs:
        digest.update(f"{each.dtype} {list(each.shape)}".encode())
        digest.update(tensor_bytes(each))
    if len(inputs) == 1:
        return Image(inputs, digest.digest(), 0, model.config.mm_tokens_per_image, None)
    size = int(inputs[1].prod()) // model.config.vision_config.spatial_merge_size**2
    ones = torch.ones(1, size, dtype=torch.long)
    places, _ = model.base_model.get_rope_index(
        ones, mm_token_type_ids=ones, image_grid_thw=inputs[1]
    )
    return Image(inputs, digest.digest(), 0, size, places[:, 0].numpy())
