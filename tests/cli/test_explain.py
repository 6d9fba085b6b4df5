import json

import pytest

from kvcache.lessons import TOPICS


@pytest.mark.parametrize("topic", TOPICS)
def test_a_lesson_fits_80_columns_with_no_colour(cli, topic, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    status, out, _ = cli("explain", topic)
    assert status == 0
    assert [line for line in out.splitlines() if len(line) > 80 or not line.isprintable()] == []
    steps = json.loads(cli("explain", topic, "--json")[1])["steps"]
    assert all(step["output"] and step["output"] in out for step in steps if step["code"])


def test_topics_are_listed_and_found_by_their_beginnings(cli):
    assert list(json.loads(cli("explain", "--json")[1])["topics"]) == list(TOPICS)
    for given, topic in (("fork", "forking"), ("Quantization", "quantisation"), ("index", "cells")):
        assert json.loads(cli("explain", given, "--json")[1])["topic"] == topic
    status, _, err = cli("explain", "s")
    assert status == 2
    assert ", ".join(TOPICS) in err
