import pytest

import kvcache as kv
from kvcache import engine
from tests.engine.folders import write_model


def test_a_loaded_model_stops_where_the_window_that_was_left_out_would_apply(tmp_path):
    sizes = {"sliding_window": 8, "max_position_embeddings": 8}
    model, _ = engine.load(write_model(tmp_path, model_type="mistral", **sizes))
    cache = kv.Cache(model.layers, 64)
    with pytest.raises(kv.UnsupportedError, match="window of 8 would apply"):
        model.forward(cache, {cache.begin(): range(9)})
