"""Show each fault that is listed for llama.cpp, with llama-cpp-python and gguf alone."""

import ctypes
import os
import subprocess
import sys
import tempfile

import gguf
import llama_cpp as ll
import numpy as np


def load(depth, window=None, hybrid=False):
    """A random Llama; or a Gemma 3 whose first layer has a window; or an LFM2, with a state."""
    arch = "lfm2" if hybrid else "gemma3" if window else "llama"
    rng, path = np.random.default_rng(0), os.path.join(FOLDER, f"{arch}-{depth}-{window}.gguf")
    writer = gguf.GGUFWriter(path, arch)
    writer.add_tokenizer_model("none")
    sizes = dict.fromkeys(["vocab_size", "embedding_length", "feed_forward_length"], 32)
    sizes |= {"context_length": 4096, "block_count": depth, "attention.head_count": 1}
    vectors = ["attn_norm", "ffn_norm"]
    if window:
        sizes |= {"attention.sliding_window": window, "attention.sliding_window_pattern": 2}
        vectors += ["attn_q_norm", "attn_k_norm", "post_attention_norm", "post_ffw_norm"]
    matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    shapes = {"token_embd": (32, 32), "token_embd_norm" if hybrid else "output_norm": (32,)}
    shapes |= {f"blk.{n}.{name}": (32,) for n in range(depth) for name in vectors}
    shapes |= {f"blk.{n}.{name}": (32, 32) for n in range(depth) for name in matrices}
    if hybrid:  # a convolution takes the place of the first layer's attention
        writer.add_head_count_kv([0, 1])
        sizes |= {"shortconv.l_cache": 3}
        for name in matrices[:4]:
            del shapes[f"blk.0.{name}"]
        convolution = {"conv": (32, 3), "in_proj": (96, 32), "out_proj": (32, 32)}
        shapes |= {f"blk.0.shortconv.{name}": shape for name, shape in convolution.items()}
        shapes |= {"blk.1.attn_q_norm": (32,), "blk.1.attn_k_norm": (32,)}
    for key, size in sizes.items():
        writer.add_uint32(f"{arch}.{key}", size)
    writer.add_layer_norm_rms_eps(1e-5)
    for name, shape in shapes.items():
        weight = rng.normal(0, 0.2, shape) if shape[1:] else np.ones(shape)
        writer.add_tensor(f"{name}.weight", weight.astype("f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return ll.llama_model_load_from_file(path.encode(), ll.llama_model_default_params())


def start(model, n_ctx=256, n_rs_seq=0):
    params = ll.llama_context_default_params()
    params.n_ctx, params.n_ubatch, params.n_seq_max, params.n_rs_seq = n_ctx, 32, 2, n_rs_seq
    params.n_threads = params.n_threads_batch = 1
    params.kv_unified, params.swa_full = True, False
    params.type_k = params.type_v = ll.GGML_TYPE_F32
    params.flash_attn_type = ll.LLAMA_FLASH_ATTN_TYPE_DISABLED
    context = ll.llama_init_from_model(model, params)
    return context, ll.llama_get_memory(context)


def decode(context, seq, tokens, first):
    """Add tokens from position `first` on, and return the last one's logits."""
    batch = ll.llama_batch_init(len(tokens), 0, 1)
    batch.n_tokens = len(tokens)
    for i, token in enumerate(tokens):
        batch.token[i], batch.pos[i], batch.logits[i] = token % 32, first + i, i == len(tokens) - 1
        batch.n_seq_id[i], batch.seq_id[i][0] = 1, seq
    assert ll.llama_decode(context, batch) == 0
    return np.array(ll.llama_get_logits_ith(context, -1)[:32])


def differ(a, b):
    return np.abs(a - b).max() > 1e-3


def a_move_changes_the_other_sequence():
    context, memory = start(load(1))
    decode(context, 0, range(8), 0)
    ll.llama_memory_seq_cp(memory, 0, 1, -1, -1)
    ll.llama_memory_seq_rm(memory, 1, 2, 4)
    ll.llama_memory_seq_add(memory, 1, 4, -1, -2)
    return ll.llama_memory_seq_pos_max(memory, 0) != 7


def a_save_after_a_shift_has_the_old_keys():
    model = load(1)
    (context, memory), (other, _) = start(model), start(model)
    decode(context, 0, range(8), 0)
    ll.llama_memory_seq_add(memory, 0, 4, -1, 5)
    size = ll.llama_state_seq_get_size(context, 0)
    saved = (ctypes.c_uint8 * size)()
    ll.llama_state_seq_get_data(context, saved, size, 0)
    assert ll.llama_state_seq_set_data(other, saved, size, 0)
    return differ(decode(context, 0, [9], 13), decode(other, 0, [9], 13))


def a_division_turns_keys_the_wrong_way():
    """Dividing position 7 by 2 should be the same as adding -4 to it."""
    model, logits = load(1), []
    for move, amount in ((ll.llama_memory_seq_div, 2), (ll.llama_memory_seq_add, -4)):
        context, memory = start(model)
        decode(context, 0, [5], 7)
        move(memory, 0, -1, -1, amount)
        logits.append(decode(context, 0, [9], 4))
    return differ(*logits)


def a_long_batch_loses_the_window_before_it():
    """The same micro-batches, in one call and in eight. Another sequence had the first cell."""
    model, logits = load(2, window=8), []
    for size in (256, 32):
        context, memory = start(model, 512)
        decode(context, 1, [0], 0)
        decode(context, 0, [5], 0)
        ll.llama_memory_seq_rm(memory, 1, -1, -1)
        logits.append(
            [decode(context, 0, range(at, at + size), at) for at in range(1, 257, size)][-1]
        )
    return differ(*logits)


def a_shift_with_no_full_layer_aborts():
    child = subprocess.run(
        [sys.executable, __file__, FOLDER],
        env=os.environ | {"GGML_NO_BACKTRACE": "1"},
        capture_output=True,
    )
    return b"GGML_ASSERT(buffer) failed" in child.stderr


def shift_with_no_full_layer():
    context, memory = start(load(1, window=8))
    decode(context, 0, [0], 0)
    assert ll.llama_memory_can_shift(memory)
    ll.llama_memory_seq_add(memory, 0, -1, -1, 1)
    decode(context, 0, [0], 2)


def hybrid_with_rollback():
    """Eight tokens in a memory that can go back by three, and a cold run's logits after 7."""
    model = load(2, hybrid=True)
    context, memory = start(model, n_rs_seq=3)
    decode(context, 0, range(8), 0)
    return context, memory, decode(start(model)[0], 0, [*range(7), 20], 0)


def a_rollback_shortens_the_other_sequence():
    _, memory, _ = hybrid_with_rollback()
    ll.llama_memory_seq_cp(memory, 0, 1, -1, -1)
    assert ll.llama_memory_seq_rm(memory, 0, 7, -1)
    return ll.llama_memory_seq_pos_max(memory, 1) != 7


def a_copy_after_a_rollback_has_the_rejected_state():
    context, memory, cold = hybrid_with_rollback()
    assert ll.llama_memory_seq_rm(memory, 0, 7, -1)
    ll.llama_memory_seq_cp(memory, 0, 1, -1, -1)
    return differ(decode(context, 1, [20], 7), cold)


def a_rollback_past_the_last_decode_restores_the_wrong_state():
    context, memory, cold = hybrid_with_rollback()
    assert ll.llama_memory_seq_rm(memory, 0, 7, -1)
    assert not differ(decode(context, 0, [20], 7), cold)  # within the last decode it is right
    decode(context, 0, [21], 8)
    assert ll.llama_memory_seq_rm(memory, 0, 7, -1)
    return differ(decode(context, 0, [20], 7), cold)


ll.llama_backend_init()
if sys.argv[1:]:
    FOLDER = sys.argv[1]
    shift_with_no_full_layer()
else:
    with tempfile.TemporaryDirectory() as FOLDER:
        for fault in (
            a_move_changes_the_other_sequence,
            a_save_after_a_shift_has_the_old_keys,
            a_division_turns_keys_the_wrong_way,
            a_long_batch_loses_the_window_before_it,
            a_shift_with_no_full_layer_aborts,
            a_rollback_shortens_the_other_sequence,
            a_copy_after_a_rollback_has_the_rejected_state,
            a_rollback_past_the_last_decode_restores_the_wrong_state,
        ):
            print("present" if fault() else "absent ", fault.__name__)
