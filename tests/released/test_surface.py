"""A program written against a release keeps working. The recorded files are never rewritten."""

import json
from pathlib import Path

import pytest

import kvcache as kv
from kvcache.cells import CellArray
from tests.released import surface

RELEASES = {
    path.stem: json.loads(path.read_text()) for path in Path(__file__).parent.glob("*.json")
}
releases = pytest.mark.parametrize("released", RELEASES.values(), ids=RELEASES)


def accepts_every_call_of(old, new):
    """Parameters keep their names, their places and any default. New ones are optional."""

    def by_position(parameters):
        return [name for name, kind, _ in parameters if kind.startswith("POSITIONAL")]

    now = {name: (kind, default) for name, kind, default in new}
    added = [each for each in new if each[0] not in {name for name, _, _ in old}]
    return (
        all(name in now and now[name] == (kind, was or now[name][1]) for name, kind, was in old)
        and by_position(new)[: len(by_position(old))] == by_position(old)
        and all(default is not None for _, _, default in added)
    )


@releases
def test_names_and_signatures(released):
    now = surface.python_names()
    assert [name for name in released["python"] if name not in now] == []
    for name, old in released["python"].items():
        if isinstance(old, list):
            assert accepts_every_call_of(old, now[name]), name
        else:
            assert now[name] == old, name


@releases
def test_flags(released):
    assert released["flags"].keys() - surface.flags().keys() == set()


@pytest.mark.slow
@releases
def test_json_fields(released):
    assert released["json"].items() - surface.json_fields().items() == set()


def test_attributes_that_only_instances_have():
    cells = CellArray(4)
    assert (cells.size, len(cells.tokens), len(cells.positions), len(cells.refs)) == (4, 4, 4, 4)
    assert kv.RewindError("gone", 3).nearest == 3
    assert str(kv.CacheFullError("full")) == "full"


@pytest.mark.parametrize(
    "new",
    [
        lambda b, a=1: 0,
        lambda a: 0,
        lambda a, b=2: 0,
        lambda a, c=0, b=1: 0,
        lambda a, b=1, *, c: 0,
    ],
)
def test_a_breaking_change_is_noticed(new):
    assert not accepts_every_call_of(surface.signature(lambda a, b=1: 0), surface.signature(new))
