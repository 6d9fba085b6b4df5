"""What llama-server keeps in the host's memory, besides the cache that llama.cpp allocates.

A window or a recurrent state cannot be rewound, so each slot keeps copies of them as *checkpoints*.
When a slot goes to another conversation, its rows and checkpoints move to the *prompt cache*.
"""

from dataclasses import dataclass, replace

from kvcache.layers import attention_layers
from kvcache.models.fields import Architecture
from kvcache.models.llama_cpp import Server, plan_llama_cpp
from kvcache.stats import PoolKind

DEFAULT_SLOTS = 4
FIRST_TURN_CHECKPOINTS = 3
"""One where the last user message begins, and two near the prompt's end."""


@dataclass(frozen=True)
class Host:
    checkpoints: int = 32
    """`--ctx-checkpoints`: the most that a slot keeps."""
    cache_ram: int = 8192 << 20
    """`--cache-ram`: the bytes of the prompt cache."""


class SavedStates:
    """The sizes of one slot's saved states, less the few bytes that label each token."""

    def __init__(self, model: Architecture, server: Server, k: str, v: str) -> None:
        self._pools = plan_llama_cpp(
            model, 1, replace(server, draft_tokens=0), k=k, v=v, sequences=1
        ).pools
        self._layers, self._swa_full = attention_layers(model.layers), server.swa_full
        with_drafts = plan_llama_cpp(model, 1, server, k=k, v=v, sequences=1).pools
        mtp_pools = with_drafts[len(self._pools) :]
        self._mtp_row_bytes = sum(pool.nbytes // pool.size for pool in mtp_pools)

    def checkpoint_bytes(self, tokens: int) -> int:
        """0 if the server takes none, because all its rows can be rewound."""
        has_state = any(pool.kind is PoolKind.RECURRENT for pool in self._pools)
        if self._swa_full and not has_state:
            return 0
        return self._nbytes(tokens, with_full_rows=False)

    def conversation_bytes(self, tokens: int, checkpoints: int) -> int:
        """One entry of the prompt cache."""
        rows = self._nbytes(tokens, with_full_rows=True) + tokens * self._mtp_row_bytes
        return rows + checkpoints * self.checkpoint_bytes(tokens)

    def _nbytes(self, tokens: int, with_full_rows: bool) -> int:
        total = 0
        for pool in self._pools:
            cells = 1 if pool.kind is PoolKind.RECURRENT else tokens * with_full_rows
            if pool.kind in (PoolKind.WINDOW, PoolKind.CHUNK):
                layer = self._layers[pool.layers[0]]
                cells = min(layer.window or layer.chunk or tokens, tokens)
            total += pool.nbytes // pool.size * cells
        return total
