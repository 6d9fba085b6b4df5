"""A KV cache for language-model inference.

Whatever it hands back is what a cold run would give, or it refuses, changes nothing and says why.
"""

import importlib
from typing import TYPE_CHECKING

from kvcache.cache import Cache
from kvcache.errors import (
    CacheFullError,
    CorruptDataError,
    InvalidInputError,
    KVCacheError,
    RewindError,
    UnsupportedError,
)
from kvcache.events import Cleared, Removed, Stored
from kvcache.layers import Attention, Parallel, Recurrent, Rope, Shared
from kvcache.reuse import Reason, Reuse
from kvcache.sequence import Sequence
from kvcache.stats import PoolKind, PoolStats, Stats
from kvcache.step import Step
from kvcache.table import Table
from kvcache.tensors.formats.codec import dequantize, quantize

# The tools are imported when they are first used.
_TOOLS = {"Picture": "pictures.canvas", "Plan": "models.sizes", "plan": "models.sizes"}
_TOOLS |= {"layers_from_config": "models.sources", "hf": "hf"}
_TOOLS |= {"Calibration": "calibration.calibration"}

if TYPE_CHECKING:
    from kvcache import hf
    from kvcache.calibration.calibration import Calibration
    from kvcache.models.sizes import Plan, plan
    from kvcache.models.sources import layers_from_config
    from kvcache.pictures.canvas import Picture
else:

    def __getattr__(name: str) -> object:
        if name not in _TOOLS:
            raise AttributeError(f"module 'kvcache' has no attribute {name!r}")
        module = importlib.import_module(f"kvcache.{_TOOLS[name]}")
        return module if name == "hf" else getattr(module, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_TOOLS})


__version__ = "0.1.0"

__all__ = [
    "Attention",
    "Cache",
    "CacheFullError",
    "Calibration",
    "Cleared",
    "CorruptDataError",
    "InvalidInputError",
    "KVCacheError",
    "Parallel",
    "Picture",
    "Plan",
    "PoolKind",
    "PoolStats",
    "Reason",
    "Recurrent",
    "Removed",
    "Reuse",
    "RewindError",
    "Rope",
    "Sequence",
    "Shared",
    "Stats",
    "Step",
    "Stored",
    "Table",
    "UnsupportedError",
    "dequantize",
    "hf",
    "layers_from_config",
    "plan",
    "quantize",
]
