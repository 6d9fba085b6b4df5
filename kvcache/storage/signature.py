"""What saved rows must have in common with the cache that reads them.

These names are part of the format: they are spelled out here so that no other change alters them.
"""

import contextlib
import copy
import json
import math
from typing import Any

from kvcache.errors import CorruptDataError, InvalidInputError
from kvcache.layers import Attention, Layer, Parallel, Recurrent, Shared, rotated_dims, value_dim
from kvcache.stats import PoolKind
from kvcache.storage.record import Record
from kvcache.tensors.layout import CacheLayout


def signature(layout: CacheLayout) -> dict[str, Any]:
    if not layout.settings.model_id:
        raise InvalidInputError(
            "saved rows are right only for the weights that made them; "
            "give the Cache a model_id that names those weights"
        )
    described = [_describe(layer) for layer in layout.layers]
    for number, row in layout.formats.items():
        described[number] |= {"k": row.k.name, "v": row.v and row.v.name}
    exact = (pool for pool in layout.pools if pool.kind is PoolKind.WINDOW)
    recent = max((pool.visibility.recent or 0 for pool in exact), default=0)
    whole = {"model_id": layout.settings.model_id, "layers": described, "exact_recent": recent}
    if layout.learnt and layout.settings.calibration:  # other rows have no such name
        whole["calibration"] = layout.settings.calibration.digest
    return dict(json.loads(json.dumps(whole)))


def as_now_planned(saved: Record, ours: dict[str, Any]) -> Any:
    """A saved sequence's signature, with our value wherever a difference changes none of its rows.

    `layers_from_config` may describe a model better than it did when the sequence was saved.
    """
    theirs: Any = copy.deepcopy(saved.fields.get("signature"))
    if saved.fields.get("edited") is not None:  # it may have been longer, and its keys moved
        return theirs
    with contextlib.suppress(KeyError, TypeError, ValueError):  # `require_same` names the fault
        last = int(saved.tensors["positions"].max(initial=0))
        for layer, own in zip(theirs["layers"], ours["layers"], strict=True):
            if "rope" not in own:
                continue
            for name in ("window", "chunk"):
                if last < (layer[name] or math.inf) and last < (own[name] or math.inf):
                    layer[name] = own[name]
            # A rope only says how to move keys. Ours may be withdrawn, or have gained its factors.
            if not own["rope"] or layer["rope"] == own["rope"] | {"frequencies": None}:
                layer["rope"] = own["rope"]
    return theirs


def require_same(saved: Any, ours: dict[str, Any]) -> None:
    """Name the first difference, as the rest of a sentence about the file."""
    if saved == ours:
        return
    try:
        pairs = [(name, saved[name], ours[name]) for name in ("model_id", "exact_recent")]
        pairs.insert(1, ("a layer count of", len(saved["layers"]), len(ours["layers"])))
        for number, (theirs, own) in enumerate(zip(saved["layers"], ours["layers"], strict=False)):
            for name, value in own.items():
                what = f"{name} format" if name in ("k", "v") else name
                pairs.insert(-1, (f"layer {number}'s {what}", theirs.get(name), value))
        pairs.append(("the calibration", saved.get("calibration"), ours.get("calibration")))
        what, theirs, own = next(pair for pair in pairs if pair[1] != pair[2])
    except (AttributeError, KeyError, StopIteration, TypeError):
        raise CorruptDataError("is malformed: it does not describe its layers") from None
    raise InvalidInputError(
        f"was saved with {what} {theirs!r:.200}, and this cache has {own!r:.200}; "
        "load it into a cache of the same model, formats and calibration"
    )


def _describe(layer: Layer) -> dict[str, Any]:
    if isinstance(layer, Parallel):
        return _describe(layer.attention) | _describe(layer.recurrent) | {"kind": "parallel"}
    if isinstance(layer, Recurrent):
        return {"kind": "recurrent", "shapes": layer.shapes}
    if isinstance(layer, Shared):
        return {"kind": "shared", "source": layer.source}
    if not isinstance(layer, Attention):
        return {"kind": "none"}
    rope = layer.rope and {
        "theta": layer.rope.theta,
        "dims": rotated_dims(layer),
        "interleaved": layer.rope.interleaved,
        "frequencies": layer.rope.frequencies,
    }
    sizes = {"kv_heads": layer.kv_heads, "head_dim": layer.head_dim, "v_head_dim": value_dim(layer)}
    rule = {"window": layer.window, "chunk": layer.chunk, "latent": layer.latent, "rope": rope}
    return {"kind": "attention", **sizes, **rule}
