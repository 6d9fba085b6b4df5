"""Find an adapter by name, and see what it can do."""

import importlib
import inspect
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from kvcache._util import inputs
from kvcache.conformance.adapter import Adapter, Setup
from kvcache.errors import InvalidInputError, KVCacheError

BUILT_IN = {
    "self": "kvcache.conformance.adapters.own:OwnCache",
    "self-external": "kvcache.conformance.adapters.external:ExternalCache",
    "spec": "kvcache.conformance.adapters.spec:SpecCache",
    "llama.cpp": "kvcache.conformance.adapters.llama_cpp:LlamaCpp",
    "llama.cpp-corners": "kvcache.conformance.adapters.llama_cpp:LlamaCppCorners",
    "llama.cpp-hybrid": "kvcache.conformance.adapters.llama_cpp_hybrid:LlamaCppHybrid",
    "mlx-lm": "kvcache.conformance.adapters.mlx_lm:MlxLm",
    "openvino": "kvcache.conformance.adapters.openvino:OpenVino",
    "openvino-attention": "kvcache.conformance.adapters.openvino:OpenVinoAttention",
    "sglang": "kvcache.conformance.adapters.sglang:Sglang",
    "transformers": "kvcache.conformance.adapters.transformers:Transformers",
    "vllm": "kvcache.conformance.adapters.vllm:Vllm",
}
IDENTITY = ("prompt", "salt", "adapter", "media", "positions", "bidirectional", "checkpoint_at")
OPERATIONS = (
    *("batch", "abort", "speculate", "fork", "truncate", "remove", "shift", "divide"),
    *("checkpoint", "release", "save", "restore", "restart"),
)
FEATURES = (*IDENTITY, *OPERATIONS)
VIEWS = ("read", "state", "length", "positions", "token_at", "cold", "used", "audit")


@dataclass(frozen=True)
class Description:
    """`features` is what an adapter can do or be given; `views` is what it can show."""

    engine: str
    setups: tuple[Setup, ...]
    examples: int
    timeout: float
    features: frozenset[str]
    views: frozenset[str]
    enlarged_capacity: int
    empty_sequences: bool

    def enlarged(self, setup: Setup) -> Setup:
        """The set-up with a multiple of its capacity, so that what divided that still does."""
        times = max(math.ceil(self.enlarged_capacity / setup.capacity), 1)
        kept = [promise for promise in setup.promises if promise in ("rewind", "guards")]
        return replace(setup, capacity=times * setup.capacity, promises=kept)


def name_of(target: str | type[Adapter]) -> str:
    return target if isinstance(target, str) else f"{target.__module__}:{target.__qualname__}"


def left_out(without: Iterable[str]) -> frozenset[str]:
    """The features that a caller named, checked."""
    names = frozenset([without] if isinstance(without, str) else without)
    if unknown := sorted(names - set(FEATURES)):
        raise InvalidInputError(f"cannot leave out {unknown[0]!r}; there are {', '.join(FEATURES)}")
    return names


def load(target: str | type[Adapter]) -> type[Adapter]:
    found: object = target
    if isinstance(target, str):
        module, colon, name = BUILT_IN.get(target, target).partition(":")
        if not (module and colon and name):
            raise InvalidInputError(
                f"unknown target {target!r}; give {', '.join(BUILT_IN)} or module:name"
            )
        try:
            found = importlib.import_module(module)
            for part in name.split("."):
                found = getattr(found, part)
        except KVCacheError:
            raise
        except Exception as error:
            raise InvalidInputError(
                f"cannot load {target}: {type(error).__name__}: {error}"
            ) from error
    if not (isinstance(found, type) and issubclass(found, Adapter)):
        raise InvalidInputError(f"{target} is not a subclass of kvcache.conformance.Adapter")
    return found


def describe(adapter: type[Adapter]) -> Description:
    def has(method: str) -> bool:
        return getattr(adapter, method, None) not in (None, getattr(Adapter, method, None))

    name, setups = adapter.__name__, adapter.setups
    if not (has("begin") and has("step")):
        raise InvalidInputError(f"{name} needs the methods begin and step")
    if not (setups and isinstance(setups, list | tuple)) or not all(
        isinstance(s, Setup) for s in setups
    ):
        raise InvalidInputError(f"{name}.setups must be a list of at least one Setup")
    if has("save") != has("restore"):
        raise InvalidInputError(f"{name} needs both save and restore, or neither")
    for method in filter(has, ("step", *OPERATIONS, *VIEWS)):
        expected = list(inspect.signature(getattr(Adapter, method)).parameters)
        if inspect.isfunction(own := inspect.getattr_static(adapter, method)):
            try:
                inspect.signature(own).bind(*expected)
            except TypeError:
                raise InvalidInputError(
                    f"{name}.{method} must take ({', '.join(expected)})"
                ) from None
    parameters = inspect.signature(adapter.begin).parameters
    needed = {n for n, each in parameters.items() if each.default is each.empty} & set(IDENTITY[1:])
    if needed or len(parameters) < 2:
        raise InvalidInputError(
            f"{name}.begin must take (self, seq), and have defaults for all but prompt"
        )
    identity = set(IDENTITY) & set(parameters) if "prompt" in parameters else set()
    return Description(
        engine=adapter.engine or name,
        setups=tuple(setups),
        examples=inputs.integer(f"{name}.examples", adapter.examples, 1),
        timeout=inputs.real(f"{name}.timeout", adapter.timeout, positive=True),
        features=frozenset({*identity, *filter(has, OPERATIONS)}),
        views=frozenset(filter(has, VIEWS)),
        enlarged_capacity=inputs.integer(f"{name}.enlarged_capacity", adapter.enlarged_capacity, 0),
        empty_sequences=bool(adapter.empty_sequences),
    )
