import pytest

from kvcache._util.network import is_loopback


@pytest.mark.parametrize(
    "host",
    [
        *("localhost", "LOCALHOST.", "llm.localhost", "127.0.0.1", "127.8.9.10", "127.1"),
        *("2130706433", "0.0.0.0", "::1", "0:0:0:0:0:0:0:1", "::ffff:127.0.0.1", "::"),
    ],
)
def test_every_spelling_of_this_machine_is_loopback(host):
    assert is_loopback(host)


@pytest.mark.parametrize(
    "host", ["localhost.example", "127.0.0.1.example", "128.0.0.1", "::2", "notlocalhost", "a..é"]
)
def test_nothing_else_is(host):
    assert not is_loopback(host)
