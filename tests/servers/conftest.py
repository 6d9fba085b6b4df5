import json
import random
import secrets

import pytest

from kvcache._util.network import proxy_variables
from kvcache.servers import connection
from tests.cli.conftest import cli  # noqa: F401
from tests.servers.toy import serving


@pytest.fixture(autouse=True)
def no_keys_and_no_chance(monkeypatch):
    monkeypatch.setattr(secrets, "choice", random.Random(0).choice)
    for name in ("KVCACHE_API_KEY", "OPENAI_API_KEY", "OPENAI_BASE_URL", *proxy_variables()):
        monkeypatch.delenv(name, raising=False)


class Clock:
    """Only a sleep moves it by much, so no test depends on this machine's speed."""

    now = 0.0

    def monotonic(self):
        self.now += 1e-4
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    time = monotonic


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    monkeypatch.setattr(connection, "time", clock := Clock())
    return clock


@pytest.fixture
def check(cli, clock):  # noqa: F811
    """The exit status and the JSON of a check of a toy server, which runs by the `clock`."""

    def check(toy, *arguments, path=""):
        toy.clock = clock
        with serving(toy) as url:
            status, out, err = cli("check", url + path, "--json", *arguments)
        assert out, err
        return status, json.loads(out)

    return check
