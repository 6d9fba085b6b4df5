"""What a model's layers take for their cache during one step, and the attention that reads it.

`update` writes the new rows and hands the same tensors back, so no history is ever copied.
`attention` knows the layer by those tensors, and attends on its packed rows.
"""

from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
import transformers
from transformers import cache_utils, masking_utils

from kvcache._util.arrays import Floats, Ints
from kvcache.errors import UnsupportedError
from kvcache.hf.latent import Expansion
from kvcache.layers import Layer, attention_layers, recurrent_layers
from kvcache.sequence import Sequence
from kvcache.step import Step
from kvcache.tensors.kernels.rope import rotated

IMPLEMENTATION = "kvcache"
current: ContextVar["LayerView"] = ContextVar("current")

_HARMLESS = {  # said again by the mask, or meant for something other than attention
    *("sliding_window", "is_causal", "position_ids", "use_cache", "return_dict"),
    *("output_hidden_states", "logits_to_keep", "cache"),
}


class UnevenRows(Exception):
    """The model asked for the one length of rows that have several."""


class LayerView(transformers.Cache):  # type: ignore[misc]
    """A step in which each of `sequences` takes `width` tokens. `spans` are bidirectional.

    A calibration needs keys that are turned for their positions in the cache. Where the model's
    are further by `origins`, keys and queries are both turned back, which changes no score.
    """

    def __init__(
        self,
        layers: tuple[Layer, ...],
        step: Step,
        sequences: list[Sequence],
        dtype: Any,
        spans: list[tuple[int, int]],
        origins: Ints | None = None,
    ) -> None:
        self._origins = origins
        self._step, self._sequences, self._spans = step, sequences, spans
        self._attention, self._states = attention_layers(layers), recurrent_layers(layers)
        self._width = len(step.tokens) // len(sequences)
        self._past = max(map(len, sequences))
        self._unread: set[int] = set()
        self._written: dict[int, tuple[int, Any, Any]] = {}  # by the id of the keys
        self._latent: tuple[int, Any] | None = None  # a latent layer's rows, until it attends
        self._checked: dict[object, Any] = {}  # by rule, the mask that was found to follow it
        idle = cache_utils.DummyLayer()
        super().__init__(
            layers=[
                self._recurrent(number, dtype) if number in self._states else idle
                for number in range(len(layers))
            ]
        )

    def finish(self) -> None:
        """Take the new recurrent states into the step."""
        if self._unread:
            raise UnsupportedError(
                f"layer {min(self._unread)} has attention of its own, which does not go through "
                "transformers' AttentionInterface and so cannot read packed rows"
            )
        for number, spec in self._states.items():
            layer = self.layers[number]
            for name in spec.shapes:
                states = layer.conv_states if name == "conv" else layer.recurrent_states
                for seq, new in zip(self._sequences, states[0].float().numpy(), strict=True):
                    self._step.state(number, seq)[name] = new

    def attend(
        self, module: Any, query: Any, key: Any, value: Any, mask: Any, **options: Any
    ) -> Any:
        """`options` are those of `Step.attend`."""
        dtype, expansion = query.dtype, None
        number, _, values = self._written.get(id(key), (0, None, None))
        if self._latent:
            (number, rows), self._latent = self._latent, None
            expansion = Expansion(module, rows, key, value)
            options["scale"] = options["scale"] or query.shape[-1] ** -0.5
            query = expansion.queries(query)
        elif value is not values:
            raise UnsupportedError("the model changes its keys or values after it has cached them")
        self._check(number, mask, asked := query.shape[2])
        self._unread.discard(number)
        if skipped := self._width - asked:  # a layer that stores nothing may ask only for the last
            query = torch.nn.functional.pad(query, (0, 0, skipped, 0))
        out = self._step.attend(number, self._turned_back(number, query), **options)
        by_row = out.reshape(-1, self._width, *out.shape[1:])
        result = torch.from_numpy(by_row[:, skipped:] if skipped else by_row)
        result = expansion.outputs(result) if expansion else result
        return result if dtype is torch.float32 else result.to(dtype)

    # What transformers calls

    is_compileable = False

    def update(self, keys: Any, values: Any, layer_idx: int, *more: Any, **options: Any) -> Any:
        if (layer := self._attention.get(layer_idx)) and layer.latent:
            # The "keys" are the latent rows, and the "values" the rotated part of the keys.
            self._step.write(layer_idx, _by_token(torch.cat([values, keys], dim=-1)))
            self._latent = layer_idx, keys
        else:
            self._step.write(layer_idx, self._turned_back(layer_idx, keys), _by_token(values))
            self._written[id(keys)] = layer_idx, keys, values
        self._unread.add(layer_idx)
        return keys, values

    def get_seq_length(self, layer_idx: int = 0) -> int:
        if any(len(seq) != self._past for seq in self._sequences):
            raise UnevenRows
        return self._past

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return self._past

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._past + query_length, 0

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        """Mamba-1's scan of several tokens starts from zeros, whatever state it was given.

        When it is asked to keep the state after each token, it goes on from the given one instead.
        """
        layer = None if layer_idx is None else self._states.get(layer_idx)
        is_mamba_1 = layer and len(layer.shapes.get("state", ())) == 2
        return self._width if is_mamba_1 and self._past else 0

    def _turned_back(self, number: int, tensor: Any) -> Floats:
        if self._origins is None:
            return _by_token(tensor)
        return rotated(_by_token(tensor), self._attention[number], -self._origins)

    def _recurrent(self, number: int, dtype: Any) -> Any:
        """A stock layer with copies of the states, since the model changes them in place."""
        layer = cache_utils.LinearAttentionLayer()
        states = [self._step.state(number, seq) for seq in self._sequences]
        for name in states[0]:
            stacked = torch.from_numpy(np.stack([state[name] for state in states]))
            if name == "conv":
                layer.update_conv_state(stacked.to(dtype))
            else:
                layer.update_recurrent_state(stacked)
        return layer

    def _check(self, number: int, mask: Any, asked: int) -> None:
        """The cache applies a layer's own rule, so the model's mask must say the same."""
        layer = self._attention[number]
        rule = layer.window, layer.chunk
        if mask is not None and self._checked.get(rule) is mask:
            return
        keys = np.arange(self._past + self._width)
        queries = keys[-asked:, None]
        expected = keys <= queries
        for start, stop in self._spans:
            expected |= (start <= queries) & (queries < keys) & (keys < stop)
        if layer.window:
            expected &= keys > queries - layer.window
        if layer.chunk:
            expected &= keys >= queries - queries % layer.chunk
        alike = isinstance(mask, torch.Tensor) and mask.shape[-2:] == expected.shape
        if not (alike and mask.dtype is torch.bool and (mask.numpy() == expected).all()):
            raise UnsupportedError(
                f"the model's mask in layer {number} is not the causal, sliding or chunked one "
                "that its config describes, or the text is longer than the model's context"
            )
        self._checked[rule] = mask


def _by_token(tensor: Any) -> Floats:
    """[rows, heads, tokens, dim] as [rows × tokens, heads, dim]."""
    array: Floats = (tensor if tensor.dtype is torch.float32 else tensor.float()).numpy()
    return array.swapaxes(1, 2).reshape(-1, array.shape[1], array.shape[3])


def _attention(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Any = None,
    dropout: float = 0.0,
    **others: Any,
) -> tuple[Any, None]:
    if (view := current.get(None)) is None:
        raise UnsupportedError("part of an attached model was called while another thread ran it")
    if dropout:
        raise UnsupportedError("a layer is in training mode, with dropout; call model.eval()")
    for name, given in others.items():
        if name not in _HARMLESS and given is not None and given is not False:
            raise UnsupportedError(f"the model's attention takes {name}, and the cache's does not")
    sinks = None if s_aux is None else s_aux.detach().float().numpy()
    return view.attend(
        module, query, key, value, attention_mask, scale=scaling, softcap=softcap, sinks=sinks
    ), None


def _mask(**arguments: Any) -> Any:
    causal = arguments["mask_function"] is masking_utils.causal_mask_function
    if causal and arguments["q_length"] == 1 and arguments["attention_mask"] is None:  # quicker
        return torch.from_numpy(np.ones((1, 1, 1, arguments["kv_length"]), np.bool_))
    spelled_out = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return masking_utils.sdpa_mask(**arguments | spelled_out)


transformers.AttentionInterface.register(IMPLEMENTATION, _attention)
transformers.AttentionMaskInterface.register(IMPLEMENTATION, _mask)
