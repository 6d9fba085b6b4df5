"""The store in `version_2/`, whose entries are in parts, must open in every release.

Never write it again. It has the prompt of `version_1/`, with its first piece and its checkpoints in
parts.
"""

import shutil
from pathlib import Path

import kvcache as kv
from tests.storage.test_version_1 import IDENTITY, LAYERS, PROMPT, SETTINGS, assert_whole


def test_the_store_opens_whole(tmp_path):
    store = shutil.copytree(Path(__file__).parent / "version_2" / "store", tmp_path / "store")
    assert sum(b'"version":"2"' in path.read_bytes() for path in store.glob("v1/*")) > 8
    with kv.Cache(LAYERS, 4096, store=store, **SETTINGS) as cache:
        assert_whole(cache.begin(PROMPT[:105] + [0] * 165, **IDENTITY), 100)
        assert_whole(cache.begin(PROMPT, **IDENTITY), 269)
        assert cache.stats().store_errors == 0
