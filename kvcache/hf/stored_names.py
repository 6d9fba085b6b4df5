"""The names under which a store keeps the rows of a model that is as its config builds it.

They are part of the store's format, so the bytes that are hashed here must never change. They
cover the config, the `state_dict` and PEFT's settings. `is_as_built` vouches for all the rest.
"""

import copy
import hashlib
import json
import logging
from collections.abc import Iterable
from typing import Any

import torch

from kvcache.hf import patches
from kvcache.hf.cleanup import within
from kvcache.hf.snapshot import ADAPTER_SETTINGS, Snapshot, tensor_bytes, tensor_digest

_log = logging.getLogger("kvcache.hf")
_SAMPLES = 61


def model_id(model: Any) -> str:
    """The hash of a model's config and of every byte of its weights."""
    config = json.loads(model.config.to_json_string(use_diff=False))
    for name in ("_name_or_path", "transformers_version"):
        config.pop(name, None)
    digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode())
    for name, weight in model.state_dict().items():
        digest.update(f"{name} {weight.dtype} {list(weight.shape)}".encode())
        digest.update(tensor_bytes(weight))
    return f"transformers:{digest.hexdigest()}"


def adapter(model: Any, modules: Iterable[Any], sample: bytes) -> bytes | None:
    """A name for the model's dtype, autocast and PEFT settings, unless all are the plain ones."""
    parts = list[object]()
    if model.dtype is not torch.float32:
        parts.append(model.dtype)
    if torch.is_autocast_enabled("cpu"):
        parts.append(("autocast", torch.get_autocast_dtype("cpu")))
    if tuned := [each for each in dict.fromkeys(modules) if hasattr(each, "merged_adapters")]:
        parts.append(sample)
        parts += [getattr(each, name, None) for each in tuned for name in ADAPTER_SETTINGS]
    return hashlib.sha256(repr(parts).encode()).digest() if parts else None


def sample(model: Any) -> bytes:
    """A digest of each module's kind and of a few values of each weight, for `adapter`."""
    digest = hashlib.sha256(" ".join(type(each).__name__ for each in model.modules()).encode())
    for name, weight in model.named_parameters():
        flat = weight.detach().reshape(-1)
        digest.update(name.encode() + tensor_bytes(flat[:: len(flat) // _SAMPLES | 1]).tobytes())
    return digest.digest()


def is_as_built(model: Any) -> bool:
    """Whether all that the `state_dict` lacks, such as `inv_freq`, is what the config gives."""
    try:
        built = Snapshot(within(torch.random.fork_rng(devices=[]), lambda: _rebuilt(model)))
    except Exception as error:  # an unknown model can fail in any way, and is then named in full
        _log.info("%s cannot be built from its config: %s", type(model).__name__, error)
        return False
    ours, saved = Snapshot(model), model.state_dict()
    unsaved = {path: each for path, each in ours.tensors.items() if path not in saved}
    expected = {path: built.tensors.get(path) for path in unsaved}
    return _without_lora(ours) == list(built.settings.items()) and all(
        each is not None and tensor_digest(each) == tensor_digest(unsaved[path])
        for path, each in expected.items()
    )


def _rebuilt(model: Any) -> Any:
    """As `from_pretrained` builds it, but the weights stay on the meta device and take no room."""
    kind = next(each for each in type(model).__mro__ if patches.is_library(each.__module__))
    config = copy.deepcopy(model.config)
    twin = within(torch.device("meta"), lambda: kind._from_config(config))  # type: ignore[attr-defined]
    for module in twin.modules():
        for name in module._non_persistent_buffers_set:
            if (buffer := module._buffers.get(name)) is not None:
                module._buffers[name] = torch.zeros_like(buffer, device="cpu")
    twin.initialize_weights()
    # `from_config` and `.to(dtype)` leave different dtypes in the configs.
    for own, theirs in zip(_configs(config), _configs(model.config), strict=True):
        own.dtype = theirs.dtype
    return (twin if twin.dtype is model.dtype else twin.to(model.dtype)).eval()


def _configs(config: Any) -> list[Any]:
    inner = (getattr(config, name) for name in config.sub_configs)
    return [config, *(each for each in inner if each is not None)]


def _without_lora(snapshot: Snapshot) -> list[tuple[str, str]]:
    """The modules' settings, with each LoRA layer's base layer in its place."""
    wrappers = {
        path
        for path, module in snapshot.modules.items()
        if type(module).__module__.startswith("peft.tuners.lora.layer")
    }
    inside = tuple(f"{path}." for path in wrappers)
    return [
        (path.replace(".base_layer", ""), settings)
        for path, settings in snapshot.settings.items()
        if path not in wrappers and (path.endswith(".base_layer") or not path.startswith(inside))
    ]
