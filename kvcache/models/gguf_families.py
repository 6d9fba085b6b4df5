"""Each architecture of GGUF files that the planner knows, as data.

An entry is what llama.cpp or Ollama knows of it, and what its files therefore need not say.
"""

from dataclasses import dataclass

from kvcache.models.family import Positions
from kvcache.models.fields import MAX_LAYERS
from kvcache.models.patterns import CHUNKED, FULL, HYBRID, LINEAR, SLIDING

PAIRS, NONE, FIXED = Positions.PAIRS, Positions.NONE, Positions.FIXED


@dataclass(frozen=True)
class GgufFamily:
    period: int = 1
    """One layer in so many is of the kind `full`, and the rest are of the kind `others`."""
    others: str = SLIDING
    full: str = FULL
    full_first: bool = False
    """Whether that one is the first of its period. Otherwise it is the last."""
    window: int | None = None
    positions: Positions = Positions.HALVES
    unrotated: int = 0
    """The last layer in each so many applies no RoPE."""
    local_rope: bool = False
    """Whether window layers have a RoPE of their own, which is never scaled."""
    state: str = "mamba2"
    """What a layer with no KV heads keeps."""
    latent: bool = False


def _all(names: str, family: GgufFamily) -> dict[str, GgufFamily]:
    return dict.fromkeys(names.split(), family)


GGUF_FAMILIES = {
    # Full attention in every layer
    **_all(
        "apertus bailingmoe2 bitnet dbrx dots1 exaone falcon gemma glm4moe gptneox hunyuan-moe "
        "hy_v3 jais2 minimax-m2 nemotron olmoe paddleocr phi2 qwen2 qwen25vl qwen2moe qwen2vl "
        "qwen3 qwen3moe qwen3vl qwen3vlmoe seed_oss stablelm starcoder2",
        GgufFamily(),
    ),
    **_all(
        "arcee chameleon chatglm command-r deci deepseek ernie4_5 ernie4_5-moe granite "
        "granitemoe internlm2 llama minicpm mistral3 olmo",
        GgufFamily(positions=PAIRS),
    ),
    **_all(
        "bloom deepseek2-ocr glm4 gpt2 hrm_text hunyuan-dense hunyuan_vl minicpm3 minimax-m3 mpt "
        "nanbeige starcoder",
        GgufFamily(positions=FIXED),
    ),
    "smollm3": GgufFamily(positions=PAIRS, unrotated=4),
    # Windows and chunks
    "afmoe": GgufFamily(4, unrotated=4),
    "cohere2": GgufFamily(4, positions=PAIRS, unrotated=4),
    "cohere2moe": GgufFamily(4, full_first=True, positions=FIXED),
    "exaone4": GgufFamily(4, unrotated=4),
    "exaone-moe": GgufFamily(4, window=128, unrotated=4),
    "gemma2": GgufFamily(2, window=4096),
    **_all("gemma3 gemma4", GgufFamily(6, local_rope=True)),
    "gemma3n": GgufFamily(5, local_rope=True),
    **_all("gpt-oss gptoss", GgufFamily(2)),
    "laguna": GgufFamily(4, full_first=True, positions=FIXED),
    "llama4": GgufFamily(4, CHUNKED, window=8192, positions=PAIRS, unrotated=4),
    **_all("granite_swa mellum muse-glimmer step35", GgufFamily(4, positions=FIXED)),
    "mimo2": GgufFamily(6, local_rope=True),
    **_all("olmo2 olmo3", GgufFamily(4, local_rope=True)),
    "phi3": GgufFamily(MAX_LAYERS + 1),
    "phimoe": GgufFamily(MAX_LAYERS + 1, positions=FIXED),
    # Latent and sparse attention
    **_all(
        "deepseek2 deepseek32 glm-dsa glm4moelite hy_v4 mistral4",
        GgufFamily(positions=PAIRS, latent=True),
    ),
    "dots3note": GgufFamily(4, positions=FIXED, latent=True),
    # Recurrent layers
    **_all("qwen35 qwen35moe qwen3next", GgufFamily(4, LINEAR, state="delta rule")),
    **_all("kimi-k3 kimi-linear", GgufFamily(positions=NONE, state="kimi", latent=True)),
    "bailingmoe3": GgufFamily(positions=FIXED, state="kimi", latent=True),
    "minimax-01": GgufFamily(8, LINEAR, state="lightning"),
    **_all("jamba mamba", GgufFamily(positions=NONE, state="mamba")),
    **_all("mamba2 nemotron_h nemotron_h_moe", GgufFamily(positions=NONE)),
    "granitehybrid": GgufFamily(positions=PAIRS),
    "falcon-h1": GgufFamily(full=HYBRID),
    **_all("lfm2 lfm2moe", GgufFamily(MAX_LAYERS + 1, state="convolution")),
}
