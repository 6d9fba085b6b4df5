import numpy as np
import pytest

import kvcache as kv
from tests.support import normal
from tests.tensors.formats.test_formats import awkward_rows

pytestmark = pytest.mark.integration


@pytest.mark.parametrize("name", ["q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"])
def test_the_bytes_are_those_of_ggmls_reference_routine(name):
    from benchmarks import ggml

    rows = np.vstack([awkward_rows(), normal(5000, 96)])
    if name == "iq4_nl":  # for a block of zeros, ggml leaves the codes of the block before
        rows = rows[np.abs(rows).reshape(len(rows), 3, 32).max(axis=2).min(axis=1) > 1e-15]
    ours = kv.quantize(rows, name)
    np.testing.assert_array_equal(ours, ggml.reference_bytes(name, rows, ours.shape[1]))
