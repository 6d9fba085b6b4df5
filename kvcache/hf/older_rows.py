"""Reuse stored rows that a caller's `model_id` alone names, if this model bears them out.

Up to commit 738cd01, a store's entries said nothing more of the weights that made them, and two
models may have been given one `model_id`. So a sample of such a prefix is computed again:

- its first tokens in every layer, and its last ones if it can go back, which shows a change to any
  weight that all tokens pass;
- every token in the first layer, which shows a change to an embedding or to the positions.

The rows must agree to within their format's rounding, down to the deepest layer that has any.
"""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
import torch
import transformers

from kvcache._util.arrays import Floats
from kvcache.cache import Cache
from kvcache.core.settings import Settings
from kvcache.errors import CacheFullError, RewindError
from kvcache.hf import switch
from kvcache.hf.batch import Row
from kvcache.hf.cleanup import within
from kvcache.layers import Attention, attention_layers, recurrent_layers
from kvcache.sequence import Sequence
from kvcache.tensors.formats.codec import dequantize, quantize

_log = logging.getLogger("kvcache.hf")
_SAMPLE = 16  # tokens at each end
_WORTH_A_CHECK = 256  # tokens saved, unless they are most of the prompt

Compute = Callable[[Cache, Row], None]
"""Brings a row's sequence, in that cache, to the end of its tokens."""


class OlderRows:
    """It looks in a cache of its own, so that rows which fail never reach the attached one."""

    def __init__(self, model: Any, forward: Any, cache: Cache, settings: dict[str, Any]) -> None:
        self._model, self._forward, self._cache, self._settings = model, forward, cache, settings
        self._checked = Settings(cache.capacity, **settings)
        self._scratch: Cache | None = None
        self._sequences: list[Sequence] = []
        self._refuted = False

    def are_right(
        self, prompt: list[int], own: bytes | None, older: bytes | None, compute: Compute
    ) -> bool:
        """Whether `prompt` should begin under the `older` name, rather than the model's `own`."""
        in_memory = self._cache.peek(prompt, adapter=own).length
        if self._refuted or in_memory >= len(prompt) - 1:
            return False

        def look() -> bool:
            stored = self._begin(prompt, older)
            least = max(1, min(_WORTH_A_CHECK, len(prompt) - len(stored)))
            if len(stored) < in_memory + least:
                return False
            if len(stored) < len(self._begin(prompt, own)) + least:
                return False
            checked_before = len(stored) <= self._cache.peek(prompt, adapter=older).length
            return checked_before or self._agree(stored, compute)

        try:
            answer = look()
            self._release()
        except BaseException as error:
            self.close()
            if isinstance(error, CacheFullError):  # the prompt itself may still fit
                return False
            raise
        return answer

    def close(self) -> None:
        if self._scratch is not None:
            self._scratch.clear()  # so that nothing of an unfinished check is stored
            self._scratch.close()
        self._scratch, self._sequences = None, []

    def _agree(self, stored: Sequence, compute: Compute) -> bool:
        layers = self._cache.layers
        deepest = max([*attention_layers(layers), *recurrent_layers(layers)])
        compared = set()
        for number, theirs, ours in self._samples(stored, compute):
            if not all(map(self._alike, theirs, ours, (self._checked.k, self._checked.v))):
                self._refuted = True
                _log.warning("The store's older rows under this model_id are another model's.")
                return False
            compared.add(number)
        if deepest not in compared or deepest in recurrent_layers(layers):
            _log.info("The store's older rows cannot be checked, so they are computed again.")
            return False
        return True

    def _samples(self, stored: Sequence, compute: Compute) -> Iterator[tuple[int, Any, Any]]:
        """A layer's number, some of its stored keys and values, and the same computed now."""
        tokens, layers = stored.tokens.tolist(), attention_layers(self._cache.layers)
        first = Row(tokens[:_SAMPLE], seq=self._begin([], os.urandom(16)))
        compute(self._open(), first)
        last = self._rewound(stored)
        count = len(stored) - len(last)
        compute(self._open(), Row(tokens, seq=last))
        for number, layer in layers.items():
            rows = stored.read(number)
            if len(rows[0]) == len(tokens) and first.seq is not None:
                ours = first.seq.read(number)
                stop = len(first.tokens)
                yield number, [each[stop - len(ours[0]) : stop] for each in rows], ours
            if count and len(rows[0]):
                yield (
                    number,
                    [each[-count:] for each in rows],
                    [each[-count:] for each in last.read(number)],
                )
            if number == 0 and isinstance(self._cache.layers[0], Attention) and not layer.latent:
                held = len(rows[0])
                for at in range(0, held, self._checked.max_batch):
                    theirs = [each[at : at + self._checked.max_batch] for each in rows]
                    start = len(tokens) - held + at
                    yield 0, theirs, self._first_layer(tokens, start, start + len(theirs[0]))

    def _rewound(self, stored: Sequence) -> Sequence:
        """A fork that has gone back a few tokens, if its windows and states allow that."""
        self._sequences.append(fork := stored.fork())
        for back in (_SAMPLE, 1):
            with contextlib.suppress(RewindError):
                fork.truncate(max(len(stored) - back, 0))
                break
        return fork

    def _first_layer(self, tokens: list[int], start: int, stop: int) -> list[Floats]:
        """Its keys and values depend on a token and its position alone, so no other layer runs."""
        catcher = _FirstRows(config=self._model.config.get_text_config(decoder=True))
        ids, positions = torch.tensor([tokens[start:stop]]), torch.arange(start, stop)[None]

        def run() -> None:
            with contextlib.suppress(_Caught):
                self._forward(input_ids=ids, position_ids=positions, cache=catcher, use_cache=True)

        switch.unswitched(lambda: within(torch.no_grad(), run))
        return [each[0].transpose(0, 1).float().numpy() for each in catcher.rows]

    def _alike(self, theirs: Floats, ours: Floats, format: str) -> bool:
        """Whether each token's row is within a few times the rounding of its format and dtype."""
        noise = np.random.default_rng(0).standard_normal((8, 256), np.float32)
        packing = np.linalg.norm(dequantize(quantize(noise, format), format) - noise)
        rounding = max(1e-4, 4 * torch.finfo(self._model.dtype).eps)
        limit = 3 * packing / np.linalg.norm(noise) + rounding
        errors = np.linalg.norm(theirs - ours, axis=(1, 2))
        return bool((errors <= limit * np.linalg.norm(ours, axis=(1, 2))).all())

    def _open(self) -> Cache:
        if self._scratch is None:
            self._scratch = Cache(self._cache.layers, self._cache.capacity, **self._settings)
        return self._scratch

    def _begin(self, prompt: list[int], adapter: bytes | None) -> Sequence:
        self._sequences.append(self._open().begin(prompt, adapter=adapter))
        return self._sequences[-1]

    def _release(self) -> None:
        while self._sequences:
            self._sequences.pop().release(keep=False)


class _Caught(Exception):
    """Ends a pass once its first layer has given its rows."""


class _FirstRows(transformers.DynamicCache):  # type: ignore[misc]
    def update(self, keys: Any, values: Any, *more: Any, **options: Any) -> NoReturn:
        self.rows = keys, values
        raise _Caught
