"""Find code in a model that is not the model's own: hooks, patched functions and added classes.

Such code may act on a token by its place in the call, or read anything in the program. The cache
can tell neither, and it runs a prompt in pieces, without padding or reused tokens.
"""

import functools
import inspect
import re
import sys
import types
from collections.abc import Callable, Iterator, Set
from typing import Any, NamedTuple

import torch
import transformers

from kvcache.errors import UnsupportedError

_LIBRARIES = {"torch", "transformers", "transformers_modules", "peft", "kernels", "huggingface_hub"}
_FUNCTIONS = types.FunctionType, types.MethodType, types.BuiltinFunctionType, functools.partial


class Patch(NamedTuple):
    place: str
    """What it is and where, for a message."""
    code: object


def find(
    model: Any, forward: Any, attributes: Callable[[Any], Set[str]], tried: Set[type]
) -> list[Patch]:
    """`forward` is the model's own, and `attributes` names those of a module that matter.

    `tried` are the classes that the model had when it was attached.
    """
    modules = dict(model.named_modules())
    kinds = {type(each): path for path, each in modules.items()}
    # A model's own classes have had a trial, and so have the parts that are defined beside them.
    models = (kind for kind in kinds if issubclass(kind, transformers.PreTrainedModel))
    homes = {base.__module__ for kind in models for base in kind.__mro__}

    found = list(_hooks(torch.nn.modules.module, "_global", "every module"))
    for path, module in modules.items():
        own = vars(module)
        if path and (own["_forward_hooks"] or own["_forward_pre_hooks"]):
            found += _hooks(module, "", path)  # those on the model itself see the whole call
        functions = {name: own[name] for name in attributes(module) if is_function(own[name])}
        if "forward" in own or not path:
            functions["forward"] = own["forward"] if path else forward
        for name, function in functions.items():
            if not _is_own_method(module, name, function) and _is_foreign(function, set()):
                found.append(Patch(f"a patched {name} on {path or 'the model'}", function))
    for kind, path in kinds.items():
        found += _in_class(kind, path, homes if kind in tried else set())
    for home in sorted({kind.__module__ for kind in kinds}):
        found += _in_modelling_file(home)
    return found


def is_function(value: object) -> bool:
    return isinstance(value, _FUNCTIONS)


@functools.cache
def is_library(home: str) -> bool:
    """Whether a Python module belongs to Python, torch, transformers or PEFT.

    torch's quantised layers do not count: they hide their weights, and scale by the whole call.
    """
    package = home.partition(".")[0]
    known = package in _LIBRARIES or package in sys.stdlib_module_names
    return known and not home.startswith(("torch.ao.", "unittest."))


def codes(function: Any) -> list[types.CodeType]:
    """The code of a function and of all that it wraps."""
    return [each.__code__ for each in _layers(function) if isinstance(each, types.FunctionType)]


def _layers(function: Any) -> Iterator[Any]:
    """A function, and then what it wraps, without the bindings of methods and partials."""
    while function is not None:
        if isinstance(function, types.MethodType | staticmethod | classmethod):
            function = function.__func__
        elif isinstance(function, functools.partial):
            function = function.func
        else:
            yield function
            is_plain = isinstance(function, types.FunctionType)
            function = getattr(function, "__wrapped__", None) if is_plain else None


def _home(function: Any) -> str:
    """Where its code is. `__module__` would not do, since `functools.wraps` copies that."""
    if isinstance(function, types.FunctionType):
        return str(function.__globals__.get("__name__"))
    return type(function).__module__


def _is_foreign(function: Any, homes: Set[str]) -> bool:
    return any(not is_library(home) and home not in homes for home in map(_home, _layers(function)))


def _is_own_method(module: Any, name: str, function: Any) -> bool:
    """As it is after `module.forward = original`."""
    bound = isinstance(function, types.MethodType) and function.__self__ is module
    return bound and function.__func__ is getattr(type(module), name, None)


def _hooks(owner: Any, prefix: str, path: str) -> Iterator[Patch]:
    """Those of transformers only record, and are left out."""
    for table in ("_forward_pre_hooks", "_forward_hooks"):
        for number, hook in getattr(owner, prefix + table).items():
            home = _home(next(_layers(hook)))
            if home.startswith("peft."):
                raise UnsupportedError(
                    "adapter_names and activated LoRA change the adapter within a call, which is "
                    "not supported; use set_adapter() for the whole call"
                )
            if not home.startswith("transformers."):
                yield Patch(f"a forward hook on {path}", number)


def _in_class(kind: type, path: str, homes: Set[str]) -> Iterator[Patch]:
    if not is_library(kind.__module__) and kind.__module__ not in homes:
        yield Patch(f"a module of the class {kind.__name__} at {path}", kind)
        return
    methods = {name: each for name, each in vars(kind).items() if is_function(each)}
    for name, method in (methods | {"forward": kind.forward}).items():  # type: ignore[attr-defined]
        if _is_foreign(method, set() if is_library(kind.__module__) else homes):
            yield Patch(f"a patched {kind.__name__}.{name}", method)


def _in_modelling_file(home: str) -> Iterator[Patch]:
    """Functions such as `apply_rotary_pos_emb` are patched in the file that defines them."""
    if home.startswith("transformers.models."):
        for name in _defined_in(home):
            function = getattr(sys.modules[home], name, None)
            if is_function(function) and _is_foreign(function, set()):
                yield Patch(f"a patched {name} in {home}", function)


@functools.cache
def _defined_in(home: str) -> list[str]:
    return re.findall(r"^def (\w+)", inspect.getsource(sys.modules[home]), re.MULTILINE)
