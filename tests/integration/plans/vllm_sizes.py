"""What vLLM's own code plans for the cases in a JSON file. It runs in a process of its own.

vLLM builds each model on the meta device, and its layers give their own specs. Its block-size
alignment, grouping and capacity functions then run as in `EngineCore`. Only the hardware is stood
in for: one rank of the tensor-parallel group, and attention kernels that are never called.
"""

# ruff: noqa: E402  (the platform must be set before the rest of vLLM is imported)

import importlib.machinery
import json
import sys
import tempfile
import traceback
from pathlib import Path
from unittest import mock

import torch
import vllm.platforms
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import Platform


class Absent:
    """Imports stand-ins for packages that vLLM's models import, and that sizing never calls."""

    def find_spec(self, name, path, target=None):
        absent = (
            "compressed_tensors",
            "cuda",
            "cutlass",
            "torchvision",
            "openai",
            "openai_harmony",
        )
        if name.partition(".")[0] not in absent:
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = lambda name: getattr(mock.MagicMock(), name)


class LikeAGpu(CpuPlatform):
    """Without the CPU backend's own block sizes and settings."""

    update_block_size_for_backend = classmethod(Platform.update_block_size_for_backend.__func__)

    @classmethod
    def check_and_update_config(cls, vllm_config):
        pass

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        asked = attn_selector_config
        name = "Sparse" if asked.use_sparse else "Latent" if asked.use_mla else "Dense"
        return f"{__name__}.{name}"


vllm.platforms.current_platform = LikeAGpu()

import xgrammar  # noqa: F401  (it would take a stand-in for CUDA for the real one)
from vllm.config import get_layers_from_vllm_config, set_current_vllm_config

sys.meta_path.append(Absent())

from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import AttentionBackend, AttentionMetadataBuilder, MultipleOf
from vllm.v1.attention.backends import utils as layouts
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.core.kv_cache_utils import get_kv_cache_capacity

GDN = "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn"
SPARSE_KERNEL = mock.MagicMock(dcp_world_size=1, pcp_world_size=1, is_sparse=True)
SPARSE_KERNEL.get_fp8_ds_mla_row_bytes.return_value = 656
KERNEL = mock.MagicMock(dcp_world_size=1, pcp_world_size=1, is_sparse=False)


class Dense(AttentionBackend):
    """Takes any multiple of 16 tokens as a block, as FlashAttention and Triton do."""

    get_name = staticmethod(lambda: "TRITON_ATTN")
    get_supported_kernel_block_sizes = staticmethod(lambda kv_cache_spec=None: [MultipleOf(16)])
    get_builder_cls = staticmethod(lambda: AttentionMetadataBuilder)
    get_impl_cls = staticmethod(lambda: lambda *a, **k: KERNEL)


class Latent(Dense):
    get_name = staticmethod(lambda: "TRITON_MLA")
    is_mla = staticmethod(lambda: True)


class Sparse(Latent):
    get_name = staticmethod(lambda: "FLASHMLA_SPARSE")
    is_sparse = staticmethod(lambda: True)
    get_impl_cls = staticmethod(lambda: lambda *a, **k: SPARSE_KERNEL)


class Experts(torch.nn.Identity):
    """They cache nothing, and the CPU backend lacks some kinds."""

    quantizes_on_load = False

    def __getattr__(self, name):
        return getattr(mock.MagicMock(), name)


def join_group(size):
    def group(world_size):
        first = {"rank": 0, "rank_in_group": 0, "is_first_rank": True, "is_last_rank": True}
        ranks = mock.MagicMock(size=lambda: world_size, rank=lambda: 0)
        return mock.MagicMock(world_size=world_size, device_group=ranks, **first)

    for name in ("_WORLD", "_TP", "_EP", "_ETP"):
        setattr(parallel_state, name, group(size))
    for name in ("_PP", "_DP", "_DCP", "_PCP"):
        setattr(parallel_state, name, group(1))


def configure(case, folder):
    # A type whose config class is published with the model is read by Llama's.
    as_known = {"model_type": "llama"} if case["config"]["model_type"] == "iquestloopcoder" else {}
    Path(folder, "config.json").write_text(json.dumps(case["config"] | as_known))
    drafts, method = case.get("drafts"), "mtp" if case.get("mtp") else "ngram_gpu"
    return EngineArgs(
        folder,
        skip_tokenizer_init=True,
        language_model_only=True,
        enforce_eager=True,
        dtype="bfloat16",
        max_model_len=case["context"],
        max_num_batched_tokens=case.get("batch", 8192),
        async_scheduling=True,
        tensor_parallel_size=case.get("gpus", 1),
        distributed_executor_backend="mp",
        kv_cache_dtype=case.get("format", "auto"),
        block_size=case.get("block"),
        speculative_config=drafts and {"method": method, "num_speculative_tokens": drafts},
    ).create_engine_config()


def plan(case, folder):
    join_group(case.get("gpus", 1))
    config = configure(case, folder)
    with set_current_vllm_config(config):
        with set_default_torch_dtype(torch.bfloat16), torch.device("meta"):
            initialize_model(config)
            if case.get("mtp"):
                initialize_model(config, model_config=config.speculative_config.draft_model_config)
        layers = get_layers_from_vllm_config(config, AttentionLayerBase)
        for layer in layers.values():  # a delta rule sets this only if it is built on a GPU
            if hasattr(layer, "gdn_prefill_backend"):
                layer._checkpoint_alignment = sys.modules[GDN].FLA_CHUNK_SIZE
        with mock.patch.object(LikeAGpu, "is_cpu", lambda self: False):
            LikeAGpu.update_block_size_for_backend(config)
            specs = {
                name: spec
                for name, layer in layers.items()
                if not getattr(layer, "kv_sharing_target_layer_name", None)
                and (spec := layer.get_kv_cache_config(config))
            }
        backends = {layer.get_attn_backend() for layer in layers.values()}
        supported = [each.name for each in layouts.get_supported_kv_cache_layouts(backends)]
        layouts.resolve_kv_cache_layout(config, [supported], specs.values())
        groups = planning.get_global_kv_cache_groups(config, [specs])
        (cache,) = planning.get_kv_cache_configs(config, [specs], [case["room"]], groups)
    tokens, _ = get_kv_cache_capacity(config, cache)
    return {
        "block_size": config.cache_config.block_size,
        "blocks": cache.num_blocks,
        "block_bytes": cache.kv_cache_tensors[0].size // cache.num_blocks,
        "request_blocks": sum(each.max_allocated_blocks_per_request(config) for each in groups),
        "tokens": tokens,
    }


def main(path):
    registry._run_in_subprocess = lambda function: function()  # each would import vLLM again
    fused_moe.FusedMoEFactory = Experts
    torch.cuda.Event = torch.cuda.Stream = mock.MagicMock
    results = {}
    for name, case in json.loads(Path(path).read_text()).items():
        with tempfile.TemporaryDirectory() as folder:
            try:
                results[name] = plan(case, folder)
            except Exception:
                results[name] = {"error": traceback.format_exc()}
    Path(path).with_suffix(".out").write_text(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1])
