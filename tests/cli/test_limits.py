"""Huge input is streamed, or refused by a stated limit. Each command runs with little memory."""

import gzip
import itertools
import json
import subprocess
import sys

import pytest

from kvcache.replay import records, trace
from kvcache.servers import logs
from kvcache.servers.logs import events
from tests.cli.test_plan_log import LLAMA_CPP
from tests.cli.test_replay import MOONCAKE, totals

MIB = 1 << 20
CAPPED = """
import resource, sys
from kvcache.cli import main
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + (200 << 20),) * 2)
sys.exit(main(sys.argv[1:]))
"""
NOISE = "slot update_slots: id 0 | task 7 | prompt processing progress, n_past = 2048\n"

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def capped(*arguments, **options):
    command = [sys.executable, "-c", CAPPED, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    return done.returncode, done.stdout, done.stderr


def sparse(path):
    with path.open("wb") as file:
        file.truncate(3_000_000_000)


def gzipped(piece, start=b""):
    """Members one after another are one gzip file: 4 GiB in 4 MB."""
    data = gzip.compress(start) + gzip.compress(piece * (MIB // len(piece))) * 4096
    return lambda path: path.write_bytes(data)


@pytest.mark.slow
@linux
@pytest.mark.parametrize(
    ("command", "write", "message"),
    [
        ("plan --log", sparse, "larger than the limit of 2.0 GiB"),
        ("plan --log", gzipped(b"\n"), "unpacks to over 400 times"),
        ("replay", gzipped(b"1,", b"["), "the limit"),
        ("replay", gzipped(b"1 " * 500 + b"\n"), "unpacks to over 400 times"),
        ("replay", gzipped(b"\n"), "the limit"),
        ("replay", lambda path: path.write_text("1 " * 9 * MIB), "line 1: it is longer than"),
        ("replay", lambda path: path.write_text("\n" * 18 * MIB + "1"), "MiB of blanks"),
        ("plan", sparse, "neither a config.json"),
        ("plan", lambda p: p.write_text(json.dumps({"model_type": "x" * 10**7})), "left out"),
    ],
    ids=itertools.count(),
)
def test_what_is_beyond_a_limit_gets_one_short_line(tmp_path, command, write, message):
    write(tmp_path / "file")
    status, out, err = capped(*command.split(), tmp_path / "file")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert len(err) < 1100


@linux
@pytest.mark.slow
def test_a_log_larger_than_the_memory_is_streamed(tmp_path):
    with (tmp_path / "log").open("w") as file:
        file.writelines([LLAMA_CPP, *[NOISE * 10_000] * 600, LLAMA_CPP])
    with (tmp_path / "log").open() as file:
        status, out, _ = capped("plan", "--log", "-", "--json", stdin=file)
    assert (status, len(json.loads(out)["loads"])) == (0, 2)


@linux
@pytest.mark.slow
def test_a_trace_larger_than_the_memory_is_streamed(tmp_path):
    with (tmp_path / "trace").open("w") as file:
        file.writelines([" ".join(map(str, range(10_000))) + "\n"] * 6000)
    status, out, _ = capped("replay", tmp_path / "trace", "--json")
    assert (status, totals(out)) == (0, [(5999 * 9999, 60_000_000)])


@pytest.mark.parametrize("offset", range(0, 900, 97))
def test_a_load_is_read_wherever_a_block_of_the_log_ends(cli, tmp_path, offset):
    for edge in (events._BLOCK, events._BLOCK - events._LONGEST_EVENT):
        (tmp_path / "log").write_text("x" * (edge - offset) + "\n" + LLAMA_CPP + NOISE * 100)
        (load,) = json.loads(cli("plan", "--log", tmp_path / "log", "--json")[1])["loads"]
        assert (load["total_bytes"], sum(load["devices"].values())) == (2734 * MIB,) * 2


@pytest.mark.parametrize("block", range(1, 60, 7))
def test_a_record_is_read_wherever_a_block_of_the_trace_ends(cli, tmp_path, block, monkeypatch):
    monkeypatch.setattr(records, "_BLOCK", block)
    for text, expected in ((MOONCAKE, (1024, 2130)), ("100 200 300\n" * 9, (16, 27))):
        (tmp_path / "trace").write_text(text)
        assert totals(cli("replay", tmp_path / "trace", "--json")[1]) == [expected]


def test_too_many_requests_or_loads_are_refused(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(trace, "MOST_REQUESTS", 1)
    monkeypatch.setattr(logs, "_MOST_LOAD_LINES", 3)
    for command, text in (("replay", MOONCAKE), ("plan --log", LLAMA_CPP)):
        (tmp_path / "file").write_text(text)
        status, _, err = cli(*command.split(), tmp_path / "file")
        assert (status, "than the limit of" in err) == (2, True)
