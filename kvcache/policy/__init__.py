"""The default policies: which cached prefix to evict, and which checkpoints to take and to keep.

They are told what happened and keep their own records. They change only how much is reused, and
never what a hit gives. `prefix/policy.py` has the interface.
"""

from kvcache.core.settings import Settings
from kvcache.policy.adaptive import Adaptive
from kvcache.policy.forecast import Forecast
from kvcache.policy.lru import LeastRecentlyUsed
from kvcache.prefix.policy import Policies

EVICTION = {"lru": LeastRecentlyUsed, "adaptive": Adaptive}


def default_policies(settings: Settings, has_state: bool, unit: int = 1) -> Policies:
    """Each of the cache's tokens stands for `unit` real ones, as in a trace of blocks."""
    reach = 0 if has_state else settings.rewind
    forecast = Forecast(reach, settings.max_batch, settings.checkpoint_interval, unit)
    return Policies(EVICTION[settings.eviction](), forecast)
