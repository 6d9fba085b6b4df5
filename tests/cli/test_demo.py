import json

import pytest

pytestmark = pytest.mark.slow  # the demo compiles a kernel for each format


def test_the_demo_computes_its_figures(cli):
    status, out, _ = cli("demo", "--json")
    result = json.loads(out)
    assert status == 0
    assert result["window_resend"]["reused_tokens"] == [0, 10_428]
    assert result["window_resend"]["nbytes"] < result["window_resend"]["full_size_nbytes"] / 3
    assert [each["reason"] for each in result["miss"]["requests"]] == ["cold", "state", "partial"]
    assert result["formats"]["q4_0"]["row_bytes"] == 72


def test_the_demo_fits_80_columns(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    _, out, _ = cli("demo")
    assert out.count("bit-identical") == 5
    assert max(map(len, out.splitlines())) <= 80
