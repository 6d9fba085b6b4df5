"""What a later kvcache has stored is a miss, and is left alone."""

import pytest

from kvcache.storage import catalogue, record, writer
from tests.storage.test_folder import files
from tests.storage.test_store import new, once
from tests.support import MIXES, serve, tokens


def assert_newer_entries_are_left_alone(place, contents, monkeypatch, layers):
    with monkeypatch.context() as patch:
        patch.setattr(record, "VERSION", "4")
        once(place, tokens(600), layers)
    before = contents()
    # The same entries; then others, which would take over some of their links.
    for prompt in (tokens(600), [*tokens(600)[:590], 1001], tokens(600) + tokens(20, 1)):
        with new(place, layers) as cache:
            reuse = serve(cache, prompt)
            cache.flush()
            serve(cache, prompt)
        assert reuse.from_store == 0
        assert "upgrade kvcache" in str(reuse)
        assert before.items() <= contents().items()
    monkeypatch.setattr(record, "READABLE_VERSIONS", (*record.READABLE_VERSIONS, "4"))
    assert once(place, tokens(600), layers).length == 599


@pytest.mark.parametrize("mix", ["full", "full+state"])
@pytest.mark.parametrize("in_parts", [False, True])
def test_newer_entries_and_their_links_are_left_alone(tmp_path, monkeypatch, mix, in_parts):
    if in_parts:
        monkeypatch.setattr(catalogue, "PART_BYTES", 8192)
        monkeypatch.setattr(writer, "_HEAD_BYTES", 64)  # as if their headers were long

    def contents():
        return {path: path.read_bytes() for path in files(tmp_path)}

    assert_newer_entries_are_left_alone(tmp_path, contents, monkeypatch, MIXES[mix])


def test_damage_to_the_version_is_not_taken_for_a_newer_one(tmp_path, caplog):
    once(tmp_path, tokens(40))
    for path in files(tmp_path):
        path.write_bytes(path.read_bytes().replace(b'"version":"3"', b'"version":"7"'))
    with new(tmp_path) as cache:
        assert serve(cache, tokens(40)).length == 0
    assert "is damaged" in caplog.text
    assert once(tmp_path, tokens(40)).length == 39
