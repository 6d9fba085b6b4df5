"""vLLM's schedulers, in 0.23 and 0.24."""

import math
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

from benchmarks.past_adapters import vllm as past  # first, to get past the pinned version
from kvcache.conformance.adapters import vllm_scheduler as current


class _Layout(past.interface.KVCacheConfig):
    needs_kv_cache_zeroing = False  # here a property, which the adapter could not set


def _setups():
    """These releases have another offloading connector, and no hashes of part of a block."""
    for setup in current.VllmScheduler.setups:
        if setup.options.get("connector") != "offloading" and "hash_size" not in setup.options:
            # A connector can report a failed load only for a model with one group.
            yield replace(setup, without=["fail"]) if setup.layers[1:] else setup


class Scheduler(current.VllmScheduler):
    setups = tuple(_setups())
    engine = f"{past.Vllm.engine}'s scheduler"

    def vllm_config(self):
        config, drafts = super().vllm_config(), self.options.get("drafts", 0)
        config.use_v2_model_runner, config.num_speculative_tokens = True, drafts
        config.cache_config.mamba_cache_mode = "align"
        if drafts:
            config.speculative_config = SimpleNamespace(
                num_speculative_tokens=drafts,
                num_speculative_tokens_per_batch_size=None,
                use_eagle=lambda: self.options.get("eagle", False),
                uses_draft_model=lambda: False,
                use_dflash=lambda: False,
            )
        return config

    def kv_cache_config(self):
        """The same count of blocks, in these releases' classes."""
        with (
            mock.patch.object(past.pinned, "group", past.group),
            mock.patch.object(past.interface, "KVCacheConfig", _Layout),
        ):
            return super().kv_cache_config()

    def build_hasher(self, hash_function):
        return past.pinned.utils.get_request_block_hasher(self.hash_size, hash_function)

    def build_scheduler(self, config, layout):
        no_grammar = SimpleNamespace(should_advance=lambda request: False)
        no_encoder = SimpleNamespace(supports_multimodal_inputs=lambda model: False)
        block_size = math.lcm(*self.worker.sizes)
        return self.scheduler_class()(
            config, layout, no_grammar, block_size, self.hash_size, no_encoder
        )

    def should_schedule(self):
        return self.scheduler.has_requests()

    def runner_output(self, names, sampled, transfers):
        return current.outputs.ModelRunnerOutput(
            req_ids=names,
            req_id_to_index={name: row for row, name in enumerate(names)},
            sampled_token_ids=sampled,
            kv_connector_output=transfers,
        )
