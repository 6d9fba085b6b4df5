"""The state of each kind of recurrent layer, from the fields of a config.

The shapes are those of transformers' cache. `conv` is the last inputs of a short convolution.
"""

from collections.abc import Callable

from kvcache.layers import Recurrent
from kvcache.models import patterns
from kvcache.models.fields import Fields

State = Callable[[Fields], Recurrent]


def delta_rule(fields: Fields) -> Recurrent:
    sizes = {"num_key_heads": 16, "key_head_dim": 128, "num_value_heads": 32, "value_head_dim": 128}
    sizes["conv_kernel_dim"] = 4
    return patterns.delta_rule(*(fields.size(f"linear_{n}", default=d) for n, d in sizes.items()))


def olmo_delta_rule(fields: Fields) -> Recurrent:
    """The same, with defaults that follow from the attention's sizes."""
    heads = fields.size("num_attention_heads")
    key_heads = fields.size("linear_num_key_heads", default=heads)
    key_dim = fields.size(
        "linear_key_head_dim", default=fields.size("hidden_size") * 3 // 4 // key_heads
    )
    return patterns.delta_rule(
        key_heads,
        key_dim,
        fields.size("linear_num_value_heads", default=heads),
        fields.size("linear_value_head_dim", default=2 * key_dim),
        fields.size("linear_conv_kernel_dim", default=4),
    )


def kimi_delta_rule(fields: Fields) -> Recurrent:
    flat = {"num_heads": 32, "head_dim": 128, "conv_kernel_dim": 4}
    heads, dim, width = (fields.size(f"linear_{name}", default=n) for name, n in flat.items())
    own = Fields(fields.mapping("linear_attn_config"))
    heads, dim = own.size("num_heads", default=heads), own.size("head_dim", default=dim)
    width = own.size("short_conv_kernel_size", default=width)
    return patterns.delta_rule(heads, dim, heads, dim, width)


def bailing_delta_rule(fields: Fields) -> Recurrent:
    heads = fields.size("linear_num_heads", "num_attention_heads")
    dim = fields.size("linear_head_dim", "head_dim")
    width = fields.size("linear_conv_kernel_dim", "short_conv_kernel_size", default=4)
    return patterns.delta_rule(heads, dim, heads, dim, width)


def mamba(fields: Fields) -> Recurrent:
    return patterns.mamba(_inner(fields), fields.size("mamba_d_state", default=16), _width(fields))


def pure_mamba(fields: Fields) -> Recurrent:
    """With no MLP, `intermediate_size` is the mixer's. FalconMamba's `expand` disagrees with it."""
    inner = fields.size("intermediate_size", default=_inner(fields))
    return patterns.mamba(inner, fields.size("state_size", default=16), _width(fields))


def zamba(fields: Fields) -> Recurrent:
    """Mamba-1's, cut into heads."""
    heads, shapes = fields.size("n_mamba_heads"), mamba(fields).shapes
    inner, state = shapes["state"]
    return Recurrent({**shapes, "state": (heads, inner // heads, state)})


def mamba2(
    fields: Fields, dim_names: tuple[str, ...] = ("mamba_d_head", "mamba_head_dim")
) -> Recurrent:
    heads = fields.size(
        "mamba_n_heads", "mamba_num_heads", "n_mamba_heads", "num_heads", default=128
    )
    dim = fields.get(*dim_names, default="auto")
    inner = fields.size("mamba_d_ssm", default=_inner(fields))
    fields.get("chunk_size")  # of its scan, which keeps nothing
    return patterns.mamba2(
        heads,
        inner // heads if dim == "auto" else fields.size(*dim_names),
        fields.size("mamba_n_groups", "mamba_num_groups", "mamba_ngroups", "n_groups"),
        fields.size("mamba_d_state", "ssm_state_size", "mamba_state_dim", "state_size"),
        _width(fields),
    )


def pure_mamba2(fields: Fields) -> Recurrent:
    return mamba2(fields, ("head_dim",))


def short_convolution(fields: Fields) -> Recurrent:
    return Recurrent({"conv": (fields.size("hidden_size"), fields.size("conv_L_cache"))})


def lightning(fields: Fields) -> Recurrent:
    dim = fields.size("head_dim")
    return Recurrent({"state": (fields.size("num_attention_heads"), dim, dim)})


def gated_linear_unit(fields: Fields) -> Recurrent:
    """RecurrentGemma's RG-LRU."""
    size, width = fields.size("lru_width", "hidden_size"), fields.size("conv1d_width", default=4)
    return Recurrent({"conv": (size, max(width - 1, 1)), "state": (size,)})


def zaya(fields: Fields) -> Recurrent:
    """Queries and keys pass two convolutions, and half of each value comes one token late."""
    heads, kv_heads, dim = map(
        fields.size, ("num_attention_heads", "num_key_value_heads", "head_dim")
    )
    width = fields.size("cca_time0", default=2) + fields.size("cca_time1", default=2) - 2
    return Recurrent({"conv": ((heads + kv_heads) * dim, width), "state": (kv_heads * dim // 2,)})


def inkling(fields: Fields) -> Recurrent:
    """A convolution each on the keys, the values, the attention's output and the MLP's."""
    rows, hidden = (
        fields.size("num_key_value_heads") * fields.size("head_dim"),
        fields.size("hidden_size"),
    )
    width = fields.size("conv_kernel_size", "sconv_kernel_size", default=4)
    channels = {"conv": rows, "conv_1": rows, "conv_2": hidden, "conv_3": hidden}
    return Recurrent({name: (size, width) for name, size in channels.items()})


def _inner(fields: Fields) -> int:
    return fields.size("mamba_expand", "expand", default=2) * fields.size("hidden_size")


def _width(fields: Fields) -> int:
    return fields.size("mamba_d_conv", "conv_kernel", default=4)
