"""What SGLang's own code plans for the cases in a JSON file. It runs in a process of its own.

SGLang resolves its arguments, reads the config and starts a scheduler, with an empty model. It is
told how much memory is free, and is stopped once it has sized its pools.
"""

import contextlib
import json
import sys
import traceback
from pathlib import Path
from unittest import mock

from kvcache.conformance.adapters import sglang_server
from kvcache.conformance.adapters.sglang import runtime, torch
from kvcache.conformance.adapters.sglang_scheduler import _Model

from sglang.srt.mem_cache import kv_cache_configurator as sizing  # isort: skip

ServerArgs = sglang_server.arguments.ServerArgs


class Sized(BaseException):
    """Carries the sizes out, past SGLang's handlers."""


def draft(configurator, tokens, layers):
    """The settings that EAGLE resolves to on a GPU, for a chain of drafts."""
    runtime.get_context().override(
        "test",
        speculative_algorithm="EAGLE",
        speculative_eagle_topk=1,
        speculative_num_draft_tokens=tokens + 1,
        max_running_requests=48,
    )
    configurator.spec_algorithm = configurator.spec_algorithm.from_string("EAGLE")
    configurator.spec_aux_config = mock.Mock(
        eagle_draft_num_layers=layers, eagle_draft_swa_num_layers=0, draft_model_config=None
    )
    type(configurator)._linear_lossless_verify_enabled = lambda self: bool(
        self.hybrid_gdn_config and not self.spec_algorithm.is_none()
    )


def with_flash_attention(**settings):
    """An H100's default. Gemma 3 has no window pool with it."""
    return ServerArgs(**settings | {"attention_backend": "fa3"})


def plan(case):
    def configure(configurator, **_):
        gpus, schedule = case.get("gpus", 1), runtime.get_schedule()
        if case.get("format") == "fp8":  # which SGLang refuses on a CPU
            configurator.kv_cache_dtype = torch.float8_e4m3fn
        with contextlib.ExitStack() as stack:
            stack.enter_context(
                mock.patch.dict(runtime.get_parallel()._overrides, attn_tp_size=gpus)
            )
            stack.enter_context(
                mock.patch.object(
                    sizing, "get_available_gpu_memory", lambda *a, **k: case["room"] / 2**30
                )
            )
            stack.enter_context(
                mock.patch.object(sizing, "mm_runtime_reservation_gb", return_value=0)
            )
            if drafts := case.get("drafts"):
                draft(configurator, drafts, case.get("mtp", 0))
            pools, _ = configurator._resolve_memory_pool_config(0)
        raise Sized(
            {
                "page_size": schedule.page_size,
                "tokens": pools.max_total_num_tokens,
                "window_tokens": pools.swa_max_total_num_tokens,
                "states": schedule.max_mamba_cache_size,
                "running": pools.max_running_requests,
            }
        )

    settings = {"dtype": "bfloat16", "page_size": case.get("block")}
    try:
        with (
            mock.patch.object(sizing.KVCacheConfigurator, "configure", configure),
            mock.patch.object(
                sglang_server, "arguments", mock.Mock(ServerArgs=with_flash_attention)
            ),
            mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
            sglang_server.running(_Model, case["config"], **settings),
        ):
            pass
    except Sized as sized:
        return sized.args[0]
    except Exception:
        return {"error": traceback.format_exc()}


if __name__ == "__main__":
    path = Path(sys.argv[1])
    results = {name: plan(case) for name, case in json.loads(path.read_text()).items()}
    path.with_suffix(".out").write_text(json.dumps(results))
