"""Tell when a model no longer computes what it did, so that its old rows are not reused."""

import hashlib
import json
import os
import warnings
from typing import Any

import torch

from kvcache.errors import UnsupportedError

_SAMPLES = 61
_ADAPTER_SETTINGS = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")


class Identity:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._first = self._weights()
        self._private = os.urandom(16)  # for what no other process could name

    def adapter(self) -> bytes | None:
        """A name for all that shapes the rows besides the attached weights, if anything does."""
        weights, parts = self._weights(), list[object]()
        if weights != self._first:
            parts += [self._private, weights]
        if self._model.dtype is not torch.float32:
            parts.append(self._model.dtype)
        if torch.is_autocast_enabled("cpu"):
            parts.append(("autocast", torch.get_autocast_dtype("cpu")))
        inner = list(self._model.modules())[1:]
        if tuned := [module for module in inner if hasattr(module, "merged_adapters")]:  # PEFT's
            parts.append(weights[0])
            parts += [getattr(each, name, None) for each in tuned for name in _ADAPTER_SETTINGS]
        if hooks := _hooks(inner):
            parts += [self._private, hooks]
        return hashlib.sha256(repr(parts).encode()).digest() if parts else None

    def _weights(self) -> tuple[bytes, list[int]]:
        """Each module's kind and a sample of each weight; and torch's counts of their changes."""
        kinds = (type(module).__name__ for module in self._model.modules())
        digest, changes = hashlib.sha256(" ".join(kinds).encode()), []
        for name, weight in self._model.named_parameters():
            flat = weight.detach().reshape(-1)
            digest.update(
                name.encode() + tensor_bytes(flat[:: len(flat) // _SAMPLES | 1]).tobytes()
            )
            changes.append(0 if weight.is_inference() else weight._version)
        return digest.digest(), changes


def model_id(model: Any) -> str:
    """A name for a model's rows: the hash of its config and of every byte of its weights."""
    config = json.loads(model.config.to_json_string(use_diff=False))
    for name in ("_name_or_path", "transformers_version"):
        config.pop(name, None)
    digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode())
    for name, weight in model.state_dict().items():
        digest.update(f"{name} {weight.dtype} {list(weight.shape)}".encode())
        digest.update(tensor_bytes(weight))
    return f"transformers:{digest.hexdigest()}"


def _hooks(modules: list[Any]) -> list[int]:
    """The numbers of the hooks that may steer the model. Those of transformers only record."""
    everywhere = torch.nn.modules.module
    hooks = everywhere._global_forward_pre_hooks | everywhere._global_forward_hooks
    for module in modules:
        hooks |= module._forward_pre_hooks | module._forward_hooks
    homes = {n: getattr(getattr(h, "func", h), "__module__", None) or "" for n, h in hooks.items()}
    if any(home.startswith("peft.") for home in homes.values()):
        raise UnsupportedError(
            "adapter_names and activated LoRA change the adapter within a call, which is not "
            "supported; use set_adapter() for the whole call"
        )
    foreign = [number for number, home in homes.items() if not home.startswith("transformers.")]
    if foreign:
        warnings.warn(
            "forward hooks see a prompt in pieces, without padding or reused tokens; one that "
            "acts on a token by its place in the call will not give the stock result",
            stacklevel=2,
        )
    return foreign


def tensor_bytes(tensor: Any) -> Any:
    return tensor.detach().contiguous().view(-1).view(torch.uint8).numpy()
