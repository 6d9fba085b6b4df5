"""Describe all that a model computes with: its modules, their attributes, configs and tensors.

A description has no addresses or paths in it, so equal models get equal ones in any process.
"""

import enum
import functools
import types
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
import torch
import transformers
import xxhash

from kvcache.hf import patches

ADAPTER_SETTINGS = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")
"""What switches and scales a PEFT layer's adapters. `Identity` reads these itself."""

_PLAIN = (
    *(type(None), bool, int, float, complex, str, bytes, enum.Enum),
    *(np.generic, torch.dtype, torch.device),
)
_SAMPLES = 61
_DEEPEST = 6  # how far objects are followed, since one may lead to the whole program

# Attributes that say nothing of what a module computes, or that its own calls change.
_NOT_OF_A_MODULE = {
    *vars(torch.nn.Module()).keys() - {"training"},
    *("forward", "_compiled_call_impl", "_is_hf_initialized", "rope_deltas", "long_inv_freq"),
}
_NOT_OF_AN_ADAPTER = {*_NOT_OF_A_MODULE, *ADAPTER_SETTINGS, "_active_adapter", "_disable_adapters"}
_NOT_OF_A_MODEL = {
    *_NOT_OF_A_MODULE,
    *set(dir(transformers.PreTrainedModel)) - {"config"},
    *dir(transformers.GenerationMixin),
    *("name_or_path", "generation_config", "all_tied_weights_keys", "loss_type", "_loss_function"),
    *("hf_device_map", "peft_config", "_hf_peft_config_loaded", "_weight_conversions"),
    *("_use_kernels", "_kernels_mode", "_kernels_device", "kernel_config"),
    *("_require_grads_hook", "_require_grads_hooks", "_output_capturing_hooks_installed"),
}
_NOT_OF_A_CONFIG = {
    *("_name_or_path", "_commit_hash", "transformers_version"),
    *("_attn_implementation_internal", "_attn_was_changed"),
}


class Snapshot:
    """Making one reads no tensor. `contents` reads them all."""

    def __init__(self, model: Any) -> None:
        self.tensors: dict[str, Any] = {}
        """Parameters, buffers and tensors in attributes, by their paths."""
        self.modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
        self._configs: dict[int, str] = {}  # most modules have the same one
        self.settings = {path: self._module(path, each) for path, each in self.modules.items()}
        """By each module's path, its class and attributes."""

    def glance(self) -> list[object]:
        """Changes when a tensor is replaced, or written in a way that torch counts, or all over."""
        return [(path, id(each), _glance(each)) for path, each in self.tensors.items()]

    def contents(self) -> dict[str, str]:
        """A digest of every byte of each tensor. Tied weights are read once."""
        distinct = {id(each): each for each in self.tensors.values()}
        digests = {key: tensor_digest(each) for key, each in distinct.items()}
        return {path: digests[id(each)] for path, each in self.tensors.items()}

    def _module(self, path: str, module: Any) -> str:
        own, prefix = vars(module), f"{path}." if path else ""
        for name, tensor in (*own["_parameters"].items(), *own["_buffers"].items()):
            if tensor is not None:
                self.tensors[prefix + name] = tensor
        attributes = self._fields(prefix, own, attribute_names(module), 0)
        return f"{_class_name(type(module))}({attributes})"

    def _fields(self, prefix: str, fields: Any, names: Iterable[Any], depth: int) -> str:
        return ", ".join(
            f"{name}={self._value(f'{prefix}{name}', fields[name], depth + 1)}"
            for name in sorted(names, key=str)
        )

    def _value(self, path: str, value: Any, depth: int) -> str:
        if isinstance(value, _PLAIN):
            return repr(value)
        if isinstance(value, torch.Tensor | np.ndarray):
            self.tensors[path] = value
            return "tensor"
        if isinstance(value, transformers.PreTrainedConfig):
            if id(value) not in self._configs:
                self._configs[id(value)] = "config"  # in case it leads back to itself
                own = dict(vars(value))
                text = self._fields(f"{path}.", own, own.keys() - _NOT_OF_A_CONFIG, 0)
                self._configs[id(value)] = xxhash.xxh3_128_hexdigest(_encoded(text))
            return self._configs[id(value)]
        if isinstance(value, type | types.ModuleType) or patches.is_function(value):
            if isinstance(value, functools.partial):
                return self._value(path, (value.func, value.args, value.keywords), depth)
            name = getattr(value, "__qualname__", value.__name__)
            return f"{getattr(value, '__module__', '')}.{name}"
        if depth > _DEEPEST or isinstance(value, torch.nn.Module):
            return type(value).__qualname__
        if isinstance(value, Set):
            value = sorted(value, key=str)
        if isinstance(value, list | tuple):
            items = (self._value(f"{path}.{n}", each, depth + 1) for n, each in enumerate(value))
            return f"[{', '.join(items)}]"
        fields = dict(value if isinstance(value, Mapping) else getattr(value, "__dict__", {}))
        return f"{type(value).__qualname__}({self._fields(f'{path}.', fields, fields, depth)})"


def attribute_names(module: Any) -> Set[str]:
    """Those of a module's own attributes that may shape what it computes."""
    own: Set[str] = vars(module).keys()
    if isinstance(module, transformers.PreTrainedModel):
        return own - _NOT_OF_A_MODEL
    return own - (_NOT_OF_AN_ADAPTER if "merged_adapters" in own else _NOT_OF_A_MODULE)


def tensor_digest(tensor: Any) -> str:
    data: Any
    if isinstance(tensor, np.ndarray):
        data = tensor.tobytes()
    elif hasattr(tensor, "__tensor_flatten__"):  # a wrapper around others, as quantisers make
        parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        data = " ".join(map(tensor_digest, parts)).encode()
    elif tensor.is_meta:
        return "meta"
    else:
        data = tensor_bytes(tensor)
    return f"{tensor.dtype} {list(tensor.shape)} {xxhash.xxh3_128_hexdigest(data)}"


def tensor_bytes(tensor: Any) -> Any:
    """With no copy, if it is contiguous."""
    return tensor.detach().cpu().to_dense().contiguous().view(-1).view(torch.uint8).numpy()


def _glance(tensor: Any) -> object:
    if not isinstance(tensor, torch.Tensor):
        return None
    version = 0 if tensor.is_inference() else tensor._version
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    if not (is_plain and tensor.is_cpu and tensor.is_contiguous()):
        return version
    stride = tensor.numel() // _SAMPLES | 1
    sample = tensor.detach().as_strided([tensor.numel() // stride], [stride])
    return version, tensor.dtype, sample.tolist()


def _class_name(kind: type) -> str:
    """A program's own class may be edited between runs, so its code is part of its name."""
    name = f"{kind.__module__}.{kind.__qualname__}"
    if patches.is_library(kind.__module__):
        return name
    own = (base for base in kind.__mro__ if not patches.is_library(base.__module__))
    methods = (each for base in own for each in vars(base).values())
    code = [_code(each) for method in methods for each in patches.codes(method)]
    return f"{name} {xxhash.xxh3_128_hexdigest(_encoded(repr(code)))}"


def _code(value: Any) -> object:
    """A function's instructions and constants, without its file and line numbers."""
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_names, [_code(each) for each in value.co_consts]
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
