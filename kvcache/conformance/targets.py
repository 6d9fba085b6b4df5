"""Find an adapter by name, and see what it can do."""

import importlib
import inspect
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TypeAlias

from kvcache._util import inputs
from kvcache.conformance.adapter import Adapter, Setup
from kvcache.conformance.schedulers import adapter as schedulers
from kvcache.conformance.schedulers.adapter import SchedulerAdapter
from kvcache.conformance.schedulers.host import Host, host_for
from kvcache.errors import InvalidInputError, KVCacheError

Target: TypeAlias = str | type[Adapter] | type[SchedulerAdapter]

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
    "sglang-scheduler": "kvcache.conformance.adapters.sglang_scheduler:SglangScheduler",
    "transformers": "kvcache.conformance.adapters.transformers:Transformers",
    "transformers-scheduler": (
        "kvcache.conformance.adapters.transformers_scheduler:TransformersScheduler"
    ),
    "vllm": "kvcache.conformance.adapters.vllm:Vllm",
    "vllm-same-path": "kvcache.conformance.adapters.vllm:VllmSamePath",
    "vllm-scheduler": "kvcache.conformance.adapters.vllm_scheduler:VllmScheduler",
}
IDENTITY = ("prompt", "salt", "adapter", "media", "positions", "bidirectional", "checkpoint_at")
OPERATIONS = (
    *("batch", "abort", "speculate", "fork", "truncate", "remove", "shift", "divide"),
    *("checkpoint", "release", "save", "restore", "restart", "reload_weights"),
)
FEATURES = tuple(
    dict.fromkeys([*IDENTITY, *OPERATIONS, *schedulers.OPTIONS, *schedulers.OPERATIONS])
)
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
    streams: tuple[str, ...] = ()
    """Only a scheduler has any."""
    may_fail: tuple[str, ...] = ()
    not_driven: tuple[str, ...] = ()
    keeps_logits: bool = False

    def enlarged(self, setup: Setup) -> Setup:
        """The set-up with a multiple of its capacity, so that what divided that still does."""
        times = max(math.ceil(self.enlarged_capacity / setup.capacity), 1)
        kept = [promise for promise in setup.promises if promise in ("rewind", "guards")]
        return replace(setup, capacity=times * setup.capacity, promises=kept)


def name_of(target: Target) -> str:
    return target if isinstance(target, str) else f"{target.__module__}:{target.__qualname__}"


def left_out(without: Iterable[str]) -> frozenset[str]:
    """The features that a caller named, checked."""
    names = frozenset([without] if isinstance(without, str) else without)
    if unknown := sorted(names - set(FEATURES)):
        raise InvalidInputError(f"cannot leave out {unknown[0]!r}; there are {', '.join(FEATURES)}")
    return names


def load(target: Target) -> type[Adapter] | type[Host]:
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
    if isinstance(found, type) and issubclass(found, SchedulerAdapter):
        return host_for(found)
    if not (isinstance(found, type) and issubclass(found, Adapter)):
        raise InvalidInputError(f"{target} is not a subclass of Adapter or SchedulerAdapter")
    return found


def describe(adapter: type[Adapter] | type[Host]) -> Description:
    if issubclass(adapter, Host):
        return _describe_scheduler(adapter.hosted)

    def has(method: str) -> bool:
        return getattr(adapter, method, None) not in (None, getattr(Adapter, method, None))

    name, setups = adapter.__name__, adapter.setups
    if not (has("begin") and has("step")):
        raise InvalidInputError(f"{name} needs the methods begin and step")
    _check_setups(name, setups)
    if has("save") != has("restore"):
        raise InvalidInputError(f"{name} needs both save and restore, or neither")
    _check_signatures(adapter, Adapter, filter(has, ("step", *OPERATIONS, *VIEWS)))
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
        keeps_logits=bool(adapter.keeps_logits),
    )


def _describe_scheduler(adapter: type[SchedulerAdapter]) -> Description:
    def has(method: str) -> bool:
        return getattr(adapter, method, None) not in (None, getattr(SchedulerAdapter, method, None))

    name, streams, may_fail = adapter.__name__, adapter.streams, adapter.may_fail
    if not (has("submit") and has("tick")):
        raise InvalidInputError(f"{name} needs the methods submit and tick")
    _check_setups(name, adapter.setups)
    if isinstance(streams, str) or not streams or not set(may_fail) <= set(streams):
        raise InvalidInputError(f"{name}.streams must be a list of names, and may_fail of some")
    methods = ("tick", *schedulers.OPERATIONS, *schedulers.VIEWS)
    known = [method for method in methods if hasattr(SchedulerAdapter, method) and has(method)]
    _check_signatures(adapter, SchedulerAdapter, known)
    try:
        inspect.signature(adapter.submit).bind("self", "request", "prompt", "max_tokens")
    except TypeError:
        raise InvalidInputError(
            f"{name}.submit must take (self, request, prompt, max_tokens), and have defaults for "
            "any more"
        ) from None
    options = set(schedulers.OPTIONS) & set(inspect.signature(adapter.submit).parameters)
    operations = {*known, "delay", *["fail"] * bool(may_fail)} & set(schedulers.OPERATIONS)
    return Description(
        engine=adapter.engine or name,
        setups=tuple(adapter.setups),
        examples=inputs.integer(f"{name}.examples", adapter.examples, 1),
        timeout=inputs.real(f"{name}.timeout", adapter.timeout, positive=True),
        features=frozenset(options | operations),
        views=frozenset(filter(has, schedulers.VIEWS)),
        enlarged_capacity=0,
        empty_sequences=False,
        streams=tuple(streams),
        may_fail=tuple(may_fail),
        not_driven=tuple(adapter.not_driven),
    )


def _check_setups(name: str, setups: object) -> None:
    if not (setups and isinstance(setups, list | tuple)) or not all(
        isinstance(s, Setup) for s in setups
    ):
        raise InvalidInputError(f"{name}.setups must be a list of at least one Setup")
    left_out(feature for setup in setups for feature in setup.without)


def _check_signatures(adapter: type, base: type, methods: Iterable[str]) -> None:
    for method in methods:
        expected = list(inspect.signature(getattr(base, method)).parameters)
        if inspect.isfunction(own := inspect.getattr_static(adapter, method)):
            try:
                inspect.signature(own).bind(*expected)
            except TypeError:
                raise InvalidInputError(
                    f"{adapter.__name__}.{method} must take ({', '.join(expected)})"
                ) from None
