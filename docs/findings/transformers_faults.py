"""Show each fault that is listed for transformers, with transformers alone."""

import contextlib

import torch
import transformers
from transformers import DynamicCache

SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "initializer_range": 0.1}
SIZES |= {
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
}
TOKENS = torch.arange(12)[None]


def hybrid():
    config = transformers.Qwen3_5TextConfig(
        layer_types=["full_attention", "linear_attention"],
        linear_num_key_heads=2,
        linear_num_value_heads=2,
        linear_key_head_dim=16,
        linear_value_head_dim=16,
        **SIZES,
    )
    model = transformers.Qwen3_5ForCausalLM(config).eval()
    model.model.layers[1].linear_attn.A_log.fill_(-5)  # so that the state remembers
    return model


def filled(model, recording):
    cache = DynamicCache(config=model.config)
    if recording:
        cache.activate_past_recording()
    model(TOKENS[:, :4], cache=cache)
    model(TOKENS[:, 4:10], cache=cache)
    assert cache.is_croppable
    return cache


def a_refused_crop_has_cropped_the_first_layers():
    cache = filled(hybrid(), recording=False)
    with contextlib.suppress(RuntimeError):
        cache.crop(-2)
    return [int(layer.get_seq_length()) for layer in cache.layers] == [8, 10]


def a_crop_inside_a_forward_restores_the_wrong_state():
    model = hybrid()
    cache = filled(model, recording=True)
    cache.crop(-1)
    warm, cold = model(TOKENS[:, 9:10], cache=cache).logits, model(TOKENS[:, :10]).logits[:, -1:]
    return bool((warm - cold).abs().max() > 1e-2)


def a_crop_past_the_recorded_states_raises_an_index_error():
    try:
        filled(hybrid(), recording=True).crop(-3)
    except IndexError:
        return True
    return False


def a_second_crop_empties_the_window():
    config = transformers.MistralConfig(sliding_window=4, **SIZES)
    cache = filled(transformers.MistralForCausalLM(config).eval(), recording=True)
    cache.crop(-1)
    cache.crop(-3)
    return cache.get_seq_length() == 6 and cache.layers[0].keys.shape[2] < 3


torch.manual_seed(0)
with torch.no_grad():
    for fault in (
        a_refused_crop_has_cropped_the_first_layers,
        a_crop_inside_a_forward_restores_the_wrong_state,
        a_crop_past_the_recorded_states_raises_an_index_error,
        a_second_crop_empties_the_window,
    ):
        print("present" if fault() else "absent ", fault.__name__)
