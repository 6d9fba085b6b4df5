"""Turn one call of `forward` into steps of the cache, each one pass through the model.

No pass has padding. Each row first catches up alone, from the longest prefix that is cached, to
the first token whose output is wanted. Then rows with as many tokens left go through together.
A prompt's last token therefore runs alike cold and warm, and gives the same bits on the same rows.
"""

import contextlib
import inspect
import itertools
import logging
import os
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np
import torch
import transformers

from kvcache._util.arrays import Ints
from kvcache.cache import Cache
from kvcache.errors import CacheFullError, UnsupportedError
from kvcache.hf import images, switch
from kvcache.hf.batch import Batch, Row
from kvcache.hf.boundaries import boundaries, end_tokens
from kvcache.hf.cleanup import with_cleanup, within
from kvcache.hf.identity import Name
from kvcache.hf.layer_view import LayerView, UnevenRows
from kvcache.hf.older_rows import OlderRows
from kvcache.sequence import Sequence
from kvcache.step import Step

_log = logging.getLogger("kvcache.hf")

Outputs = list[Any]
"""The logits of some tokens of one row, and then their hidden states if those were asked for."""


BeforeCommit = Callable[[Step, list[Sequence]], None]


class Passes:
    def __init__(
        self,
        model: Any,
        forward: Callable[..., Any],
        cache: Cache,
        older_rows: OlderRows | None = None,
        before_commit: BeforeCommit | None = None,
    ) -> None:
        self.model, self._forward, self._cache = model, forward, cache
        self._older_rows, self._before_commit = older_rows, before_commit
        self.parameters = list(inspect.signature(forward).parameters)
        self._mixes_lengths = True
        self.output_type: Any = None
        self.read_model()

    def read_model(self) -> None:
        """Note what each pass needs of the model, which may have changed."""
        configs = (vars(module).get("config") for module in self.model.modules())
        self._configs = {id(c): c for c in configs if isinstance(c, transformers.PreTrainedConfig)}
        self._dtype = self.model.dtype

    def run(self, batch: Batch, wanted: dict[Row, int], hidden: bool) -> dict[Row, list[Outputs]]:
        """Compute each row to its end, and give the outputs of its last `wanted` tokens."""
        begun: list[Row] = []
        for row, count in wanted.items():
            start = row.span_around(len(row.tokens) - count)[0]
            if row.seq is None:
                self._begin(batch, row, start, begun)
            while (left := start - len(_seq(row))) > 0:
                self._step([row], _width(row, min(left, batch.limits.piece)))
            if batch.drafting:  # with no pin, a rejected draft is recomputed from further back
                with contextlib.suppress(CacheFullError):
                    _seq(row).checkpoint()
                    row.pin = start

        results: dict[Row, list[Outputs]] = {row: [] for row in wanted}
        while waiting := [row for row in wanted if len(_seq(row)) < len(row.tokens)]:
            rows, width = self._next_group(waiting, batch.limits.piece)
            try:
                outputs = self._step(rows, width, keep=width, hidden=hidden)
            except UnevenRows:
                self._mixes_lengths = False
                continue
            for at, row in enumerate(rows):
                unwanted = max(len(row.tokens) - wanted[row] - (len(_seq(row)) - width), 0)
                results[row].append([each[at, unwanted:] for each in outputs])
        return results

    def _begin(self, batch: Batch, row: Row, start: int, begun: list[Row]) -> None:
        """Give a row a sequence of its first `start` tokens."""
        for twin in begun:
            alike = twin.tokens == row.tokens and twin.identity() == row.identity()
            if alike and len(_seq(twin)) == start:
                row.seq, row.prompt = _seq(twin).fork(), twin.prompt
                return
        prompt = row.tokens[: max(start + 1, row.text_start)]
        identity = row.identity(batch.salt)
        identity["adapter"] = self._adapter(batch, row, prompt)
        if len(prompt) > start + 1 and self._cache.peek(prompt, **identity).length > start:
            identity["salt"] = os.urandom(16)  # a hit would skip tokens whose outputs are wanted
        due = batch.checkpoint_at
        if due is None and not batch.limits.all_full:
            matched = self._cache.peek(prompt, **identity).matched
            due = boundaries(prompt, end_tokens(self.model), matched)
            due += [image.stop for image in row.images[-1:]]  # for another question about it
        row.seq = self._cache.begin(prompt, **identity, checkpoint_at=due or ())
        row.prompt = object()
        _log.info("%s", row.seq.reuse)
        while len(row.seq) < start:
            self._step(
                [row], min(len(next(row.seq.chunks(batch.limits.piece))), start - len(row.seq))
            )
        begun.append(row)

    def _adapter(self, batch: Batch, row: Row, prompt: list[int]) -> bytes | None:
        """The model's name; or an older one, if a store has the prompt's right rows under that."""
        name = cast("Name", batch.name)
        if self._older_rows and not any(row.identity(batch.salt).values()):
            for older in name.older:
                if self._older_rows.are_right(prompt, name.adapter, older, self._compute_in):
                    return older
        return name.adapter

    def _compute_in(self, cache: Cache, row: Row) -> None:
        """Bring a row of another cache to the end of its tokens, in one pass."""
        if left := len(row.tokens) - len(_seq(row)):
            Passes(self.model, self._forward, cache)._step([row], left)

    def _next_group(self, waiting: list[Row], piece: int) -> tuple[list[Row], int]:
        def shape(row: Row) -> tuple[int, object]:
            done = len(_seq(row))
            width = _width(row, min(len(row.tokens) - done, piece))
            if done < row.text_start:  # a pass with images has one row
                return width, row
            return width, 0 if self._mixes_lengths else done

        first = shape(waiting[0])
        alike = (row for row in waiting if shape(row) == first)
        return list(itertools.islice(alike, max(piece // first[0], 1))), first[0]

    def _step(self, rows: list[Row], width: int, keep: int = 1, hidden: bool = False) -> list[Any]:
        """One pass over the next `width` tokens of each row."""
        new = {_seq(row): row.tokens[len(_seq(row)) : len(_seq(row)) + width] for row in rows}
        optional = {"position_ids": _position_ids(rows, width), "logits_to_keep": keep}
        start, spans = len(_seq(rows[0])), []
        origins = _origins(rows, _position_ids(rows, width)) if self._cache.calibration else None
        if start < rows[0].text_start:
            encode = partial(images.encoded, self.model, rows[0].images, start, start + width)
            optional |= within(torch.no_grad(), encode)
            if spans := [span for span in rows[0].spans if start <= span[0] < start + width]:
                optional["token_type_ids"] = types = torch.zeros(1, start + width, dtype=torch.long)
                for span in spans:
                    types[0, slice(*span)] = 1
        arguments = {name: each for name, each in optional.items() if name in self.parameters}
        arguments |= {"use_cache": True, "return_dict": True, "output_hidden_states": hidden}
        opened: list[Step] = []

        def run() -> Any:
            opened.append(step := self._cache.step(new))
            view = LayerView(self._cache.layers, step, list(new), self._dtype, spans, origins)
            ids = torch.from_numpy(step.tokens.reshape(-1, width).copy())
            forward = partial(self._forward, input_ids=ids, cache=view, **arguments)
            out = switch.attending_on(view, self._configs.values(), forward)
            view.finish()
            if self._before_commit:
                self._before_commit(step, list(new))
            step.commit()
            return out

        def abort() -> None:
            for step in opened:
                step.abort()  # harmless after a commit

        out = with_cleanup(run, abort)
        self.output_type = type(out)
        return [out.logits, *(out.hidden_states if hidden else ())]


def _width(row: Row, most: int) -> int:
    """How many of a row's next tokens go in one pass. A bidirectional span goes whole."""
    done = len(_seq(row))
    start, stop = row.span_around(done + most)
    return (start if start > done else stop) - done


def _position_ids(rows: list[Row], width: int) -> Any:
    """[rows, tokens], or with M-RoPE [3, rows, tokens]."""
    by_row = (row.positions(len(_seq(row)), len(_seq(row)) + width) for row in rows)
    planes = np.stack(np.broadcast_arrays(*by_row), axis=1)
    return torch.from_numpy(planes[0] if len(planes) == 1 else planes)


def _origins(rows: list[Row], position_ids: Any) -> Ints | None:
    """How far each token's RoPE is ahead of its position in the cache; None if none is."""
    width, origins = position_ids.shape[-1], np.array([row.origin for row in rows])
    counted = np.add(origins, [len(_seq(row)) for row in rows])[:, None] + np.arange(width)
    if (position_ids.numpy() != counted).any():
        raise UnsupportedError(
            "this model gives an image's tokens positions on several axes, which a calibration "
            "cannot follow; attach without one"
        )
    return origins.repeat(width) if origins.any() else None


def _seq(row: Row) -> Sequence:
    return cast("Sequence", row.seq)
