"""Show each fault that is listed for OpenVINO GenAI, with OpenVINO alone.

It builds a tiny hybrid: a causal convolution, whose last inputs are a recurrent state, and then
attention. The first fault is shown without the convolution.
To try an exported hybrid such as Qwen3-Next, give its folder as the argument.
"""

import os
import sys
import tempfile

os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import openvino_genai as genai

WIDTH, KERNEL, VOCABULARY, END = 32, 16, 32, 2**62
PROPERTIES = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
PROPERTIES |= {"INFERENCE_NUM_THREADS": 1, "sampler_num_threads": 1}
rng = np.random.default_rng(0)
TOKENS, OTHERS = rng.integers(0, VOCABULARY, (2, 300)).tolist()


def write_model(folder, hybrid):
    names = "input_ids", "attention_mask", "position_ids"
    inputs = [ops.parameter([-1, -1], np.int64, name=name) for name in names]
    inputs.append(ops.parameter([-1], np.int32, name="beam_idx"))
    for node in inputs:
        node.output(0).set_names({node.friendly_name})
    ids, mask, positions, beams = inputs
    writes = []

    def weights(*shape):
        return ops.constant(rng.normal(0, shape[-1] ** -0.5, shape).astype(np.float32))

    def linear(x, width=WIDTH):
        return ops.matmul(x, weights(width, WIDTH), False, True)

    def state(name, shape):
        info = ov.op.util.VariableInfo()
        info.variable_id, info.data_type = name, ov.Type.f32
        info.data_shape = ov.PartialShape([-1, *shape])
        variable, batch = ov.op.util.Variable(info), ops.gather(ops.shape_of(ids), [0], 0)
        zeros = ops.broadcast(np.float32(0), ops.concat([batch, np.maximum(shape, 0)], 0))
        return ops.gather(ops.read_value(zeros, variable), beams, 0), variable

    def head(x):
        return ops.transpose(ops.reshape(linear(x), [0, 0, 1, WIDTH], True), [0, 2, 1, 3])

    x = ops.multiply(ops.gather(weights(VOCABULARY, WIDTH), ids, 0), np.float32(5))
    x = x + ops.gather(weights(512, WIDTH), positions, 0)

    if hybrid:
        past, variable = state("cache_params.past.conv.0", [WIDTH, KERNEL])
        joined = ops.concat([past, ops.transpose(linear(x), [0, 2, 1])], -1)
        writes.append(ops.assign(ops.slice(joined, [-KERNEL], [END], [1], [2]), variable))
        mixed = ops.group_convolution(joined, weights(WIDTH, 1, 1, KERNEL), [1], [0], [0], [1])
        x = x + linear(ops.transpose(ops.slice(mixed, [1], [END], [1], [2]), [0, 2, 1]))

    rows = []
    for name in ("key", "value"):
        past, variable = state(f"past_key_values.0.{name}", [1, -1, WIDTH])
        rows.append(ops.concat([past, head(x)], -2))
        writes.append(ops.assign(rows[-1], variable))
    unused = ops.unsqueeze(ops.convert(mask, np.float32), [1, 2])  # paging brings its own mask
    mixed = ops.scaled_dot_product_attention(head(x), *rows, unused)
    x = x + linear(ops.reshape(ops.transpose(mixed, [0, 2, 1, 3]), [0, 0, WIDTH], True))

    logits = linear(x, VOCABULARY)
    logits.output(0).set_names({"logits"})
    model = ov.Model([ops.result(logits)], writes, inputs)
    ov.save_model(model, f"{folder}/openvino_model.xml", compress_to_fp16=False)


def log_probabilities(folder, batches, answer, **settings):
    """Send batches of prompts one after another to a new pipeline, and decode greedily."""
    scheduler = genai.SchedulerConfig()
    for name, value in {"num_kv_blocks": 256, **settings}.items():
        setattr(scheduler, name, value)
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", PROPERTIES)
    config = genai.GenerationConfig(
        max_new_tokens=answer, logprobs=1, ignore_eos=True, eos_token_id=1
    )
    found = []
    for batch in batches:
        handles = [
            pipeline.add_request(number, ov.Tensor(np.array([prompt], np.int64)), config)
            for number, prompt in enumerate(batch, len(found))
        ]
        while pipeline.has_non_finished_requests():
            pipeline.step()
        found += [handle.read_all()[0].generated_log_probs for handle in handles]
    return np.array(found)


def errors_of_caching(folder, batches, answer=1, **settings):
    """For each prompt, how much prefix caching changes its answer."""
    warm = log_probabilities(folder, batches, answer, enable_prefix_caching=True, **settings)
    return np.abs(warm - log_probabilities(folder, batches, answer)).max(axis=1)


def last_is_wrong(folder, prompts, answer=1, **settings):
    """Whether prefix caching changes the last prompt's answer. The others show that it need not."""
    errors = errors_of_caching(folder, [[prompt] for prompt in prompts], answer, **settings)
    assert errors[:-1].max() < 1e-4
    return errors[-1] > 1e-3


def two_continuations_at_once_write_to_one_block(folder):
    start, one, other = TOKENS[:43], TOKENS[:50], TOKENS[:43] + OTHERS[:7]
    assert errors_of_caching(folder, [[start], [one], [other]]).max() < 1e-4
    return errors_of_caching(folder, [[start], [one, other]]).max() > 1e-3


def a_wholly_cached_prompt_resumes_from_the_wrong_state(folder):
    return last_is_wrong(folder, [TOKENS[:43], TOKENS[:43]])


def a_prompt_that_is_extended_twice_resumes_from_the_wrong_state(folder):
    return last_is_wrong(folder, [TOKENS[:43], TOKENS[:50], TOKENS[:60]])


def one_shared_block_restores_the_state_of_a_whole_interval(folder):
    return last_is_wrong(folder, [TOKENS[:257], TOKENS[:40] + OTHERS[:3]])


def an_answer_that_passes_a_checkpoint_spoils_its_prompt(folder):
    return last_is_wrong(folder, [TOKENS[:43], TOKENS[:43]], 150, cache_interval_multiplier=4)


def show(fault, folder):
    print("present" if fault(folder) else "absent ", fault.__name__)


with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as tiny:
    write_model(f"{tiny}/hybrid", hybrid=True)
    write_model(f"{tiny}/plain", hybrid=False)
    show(two_continuations_at_once_write_to_one_block, f"{tiny}/plain")
    for fault in (
        a_wholly_cached_prompt_resumes_from_the_wrong_state,
        a_prompt_that_is_extended_twice_resumes_from_the_wrong_state,
        one_shared_block_restores_the_state_of_a_whole_interval,
        an_answer_that_passes_a_checkpoint_spoils_its_prompt,
    ):
        show(fault, sys.argv[1] if len(sys.argv) > 1 else f"{tiny}/hybrid")
