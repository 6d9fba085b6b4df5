"""Show each fault that is listed for transformers' continuous batching, with transformers alone.

The model is a tiny real one. The manager's loop is turned by hand, so that no result needs luck.
"""

import contextlib
import functools
from types import SimpleNamespace
from unittest import mock

import torch
import transformers
from transformers.generation.continuous_batching import input_outputs

PAGE_BYTES = 2 * 4 * 16 * 4  # keys and values, of 4 tokens, with 16 floats each


def tiny_model(seed=0):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 256, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "initializer_range": 0.5}
    return transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**sizes | heads))


@contextlib.contextmanager
def without_a_gpu():
    """Streams that do their work at once, and no pinned memory. The scheduling is unchanged."""
    empty, stream = torch.empty, SimpleNamespace(record_event=id, wait_event=id)
    stream.synchronize = lambda: None
    with (
        mock.patch.object(torch, "Event", lambda *_, **__: stream),
        mock.patch.object(torch, "empty", lambda *a, pin_memory=False, **k: empty(*a, **k)),
        mock.patch.object(input_outputs, "create_device_stream", lambda device: stream),
        mock.patch.object(
            input_outputs.ContinuousBatchingAsyncIOs, "_supported_device_types", ["cpu"]
        ),
    ):
        yield


def new_manager(model, **options):
    """A cache of 64 tokens."""
    config = {"page_size": 4, "num_blocks": 16, "max_batch_tokens": 64} | options
    return model.init_continuous_batching(
        generation_config=transformers.GenerationConfig(do_sample=False, eos_token_id=-1),
        continuous_batching_config=transformers.ContinuousBatchingConfig(**config),
    )


class Server:
    def __init__(self, model=None, **options):
        self.manager = new_manager(model or tiny_model(), **options)
        with without_a_gpu():
            self.processor = self.manager.batch_processor = self.manager._get_batch_processor()
        self.manager.current_batch, self.is_first = 0, self.processor.use_async_batching
        self.answers = {}

    def send(self, name, first_token, length, answer):
        self.manager.add_request(list(range(first_token, first_token + length)), name, answer)

    def turn(self, count):
        for _ in range(count):
            self.manager._wake_up_loop.set()
            self.is_first &= self.manager._generation_loop_body(self.processor, self.is_first)
        while not (outputs := self.manager.output_router.output_queue).empty():
            output = outputs.get()
            self.answers[output.request_id] = output.generated_tokens

    def dies_of(self, error, turns):
        """The real loop catches the error, fails every request, and stops for good."""
        try:
            self.turn(turns)
        except error:
            return True
        return False


def a_cancel_while_a_pass_fills_a_block_kills_the_loop():
    def dies(length):
        server = Server(use_async_batching=True)
        server.send("other", 100, 1, 10)
        server.send("cancelled", 0, length, 10)
        server.turn(1)
        server.manager.cancel_request("cancelled")
        return server.dies_of(KeyError, 20)

    assert not dies(length=3)
    return dies(length=4)


def cancelling_what_is_left_after_a_preemption_stops_all_admission():
    def answered(cancel):
        server = Server()
        server.send("first", 0, 32, 10)
        server.send("preempted", 100, 32, 10)
        server.turn(3)
        if cancel:
            server.manager.cancel_request("first")
        server.send("later", 200, 4, 1)
        server.turn(100)
        return set(server.answers)

    assert answered(cancel=False) == {"first", "preempted", "later"}
    return not answered(cancel=True)


def a_victim_too_large_for_a_used_offload_pool_kills_the_loop():
    def dies(pool_was_used):
        server = Server(cpu_offload_space=9 * PAGE_BYTES / 2**30, allow_block_sharing=False)
        if pool_was_used:
            server.send("a", 0, 32, 3)
            server.send("victim of 8 pages", 100, 32, 3)
            server.turn(20)
        server.send("b", 0, 24, 3)
        server.send("victim of 10 pages", 100, 40, 3)
        return server.dies_of(ValueError, 20)

    assert not dies(pool_was_used=False)
    return dies(pool_was_used=True)


def blocks_of_old_weights_are_reused_after_a_pause():
    def answer_after_an_update(prompt_was_seen):
        model = tiny_model()
        manager = new_manager(model)
        ask = functools.partial(manager.add_request, list(range(33)), max_new_tokens=8)
        manager.start()
        try:
            if prompt_was_seen:
                ask()
                manager.get_result()
            with manager.pause():
                model.load_state_dict(tiny_model(seed=1).state_dict())
            ask()
            return manager.get_result().generated_tokens
        finally:
            manager.stop()

    return answer_after_an_update(True) != answer_after_an_update(False)


transformers.logging.set_verbosity_error()
for fault in (
    a_cancel_while_a_pass_fills_a_block_kills_the_loop,
    cancelling_what_is_left_after_a_preemption_stops_all_admission,
    a_victim_too_large_for_a_used_offload_pool_kills_the_loop,
    blocks_of_old_weights_are_reused_after_a_pause,
):
    print("present" if fault() else "absent ", fault.__name__)
