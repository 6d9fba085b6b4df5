import numpy as np
import pytest

import kvcache as kv

pytestmark = pytest.mark.integration


def test_fp8_has_the_bytes_of_torchs_float8_e4m3fn():
    import torch

    bits = np.arange(0, 1 << 32, 1 << 12, dtype=np.uint32)  # every midpoint, and much between
    x = np.concatenate([bits - 1, bits, bits + 1]).view(np.float32)
    x = x[np.abs(x) < 464]
    theirs = torch.from_numpy(x).to(torch.float8_e4m3fn)
    np.testing.assert_array_equal(kv.quantize(x, "fp8"), theirs.view(torch.uint8).numpy())
    codes = torch.arange(256, dtype=torch.uint8)
    expected = codes.view(torch.float8_e4m3fn).float().numpy()
    np.testing.assert_array_equal(kv.dequantize(codes.numpy(), "fp8"), expected)
