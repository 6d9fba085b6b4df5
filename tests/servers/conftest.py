import json
import random
import secrets

import pytest

from kvcache._util.network import proxy_variables
from tests.cli.conftest import cli  # noqa: F401
from tests.servers.toy import serving


@pytest.fixture(autouse=True)
def no_keys_and_no_chance(monkeypatch):
    monkeypatch.setattr(secrets, "choice", random.Random(0).choice)
    for name in ("KVCACHE_API_KEY", "OPENAI_API_KEY", "OPENAI_BASE_URL", *proxy_variables()):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def check(cli):  # noqa: F811
    """The exit status and the JSON of a check of a toy server, with small prompts."""

    def check(toy, *arguments, path=""):
        with serving(toy) as url:
            status, out, err = cli("check", url + path, "--json", "--prompt-tokens=600", *arguments)
        assert out, err
        return status, json.loads(out)

    return check
