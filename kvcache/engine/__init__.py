"""A small NumPy inference engine on the cache's public API: the worked example for engine authors.

Read `model` first. It has the whole loop, and `attention` and `delta_rule` have the two kinds of
layer that talk to the cache.

>>> import kvcache as kv
>>> model = tiny_model(["window", "full", "recurrent"])
>>> cache = kv.Cache(model.layers, capacity=256)
>>> with cache.begin([1, 2, 3]) as seq:
...     len(list(model.generate(cache, seq, max_tokens=5)))
5
"""

from kvcache.engine.model import Model
from kvcache.engine.pretrained import load
from kvcache.engine.text import Tokenizer
from kvcache.engine.tiny import tiny_model

__all__ = ["Model", "Tokenizer", "load", "tiny_model"]
