import json
from types import SimpleNamespace

import pytest

from tests.cli.conftest import cli  # noqa: F401


@pytest.fixture
def read(cli, tmp_path):  # noqa: F811
    """`plan --log --json` on the pieces of a log. `counts` are each request's prompt and reuse."""

    def read(*pieces, options=()):
        (tmp_path / "log").write_text("".join(pieces), "utf-8")
        status, out, error = cli("plan", "--log", tmp_path / "log", "--json", *options)
        result = SimpleNamespace(status=status, error=error, **json.loads(out or "{}"))
        if out:
            result.counts = [(r["prompt_tokens"], r["reused_tokens"]) for r in result.requests]
        return result

    return read
