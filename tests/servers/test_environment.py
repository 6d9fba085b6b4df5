"""Keys, proxies and certificates. Other machines are stood in for, and never connected to."""

import json
import ssl
import subprocess
import sys

import httpx
import pytest

from kvcache._util import network
from kvcache.servers import connection
from kvcache.servers.keys import may_have_openai_key
from tests.servers.test_manners import refusal
from tests.servers.toy import Toy, serving


@pytest.mark.parametrize(
    ("url", "base", "allowed"),
    [
        ("https://api.openai.com/v1", "", True),
        ("https://API.openai.com:443", "http://[broken", True),
        ("http://api.openai.com", "", False),
        ("https://api.openai.com:8443", "", False),
        ("https://api.openai.com.example", "", False),
        ("https://example/api.openai.com", "", False),
        ("http://localhost:8080", "", False),
        ("http://localhost:8080", " http://LOCALHOST:8080/v1/\n", True),
        ("http://localhost:8081", "http://localhost:8080/v1", False),
        ("https://llm.example", "https://llm.example:443/v1", True),
        ("http://llm.example", "https://llm.example/v1", False),
        ("https://llm.example", "https://llm.example@other.example", False),
        ("https://llm.example", "https://llm.example:port", False),
    ],
)
def test_openais_key_is_sent_only_to_its_owner(cli, monkeypatch, url, base, allowed):
    sent = set()

    def refuse(request):
        sent.add(request.headers.get("Authorization"))
        return httpx.Response(401)

    client = httpx.Client(transport=httpx.MockTransport(refuse))
    monkeypatch.setattr(connection, "_client_for", lambda *_: client)
    monkeypatch.setenv("OPENAI_API_KEY", "s3cret")
    monkeypatch.setenv("OPENAI_BASE_URL", base)
    assert ("put it in KVCACHE_API_KEY" not in refusal(cli, url)) == allowed
    assert ("Bearer s3cret" in sent) == may_have_openai_key(url) == allowed


@pytest.mark.slow
def test_a_script_gives_openais_key_to_no_other_server_proxy_or_redirect(cli, monkeypatch):
    def run():
        command = sys.executable, "-I", "-S", "-c", script
        return subprocess.run(command, capture_output=True, text=True).stderr

    monkeypatch.setenv("OPENAI_API_KEY", "s3cret")
    with serving(toy := Toy("window", key="s3cret")) as url, serving(other := Toy()) as elsewhere:
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        monkeypatch.setenv("http_proxy", elsewhere)
        report = json.loads(cli("check", url, "--json")[1])
        script = report["findings"][0]["script"]
        assert (run(), other.keys) == ("", [])

        toy.intercept = lambda _: (302, {"Location": f"{elsewhere}/v1/models"}, b"")
        run()
        assert set(other.keys) == {None}

        toy.intercept, toy.keys = lambda _: None, []
        monkeypatch.delenv("OPENAI_BASE_URL")
        assert ("401" in run(), toy.keys) == (True, [None])


BAD_PROXIES = [
    ("ALL_PROXY", "socks5://me:s3cret@127.0.0.1:1"),
    ("NO_PROXY", "::1/128"),
    ("https_proxy", "ftp://me:s3cret@127.0.0.1"),
    ("HTTP_PROXY", "http://me:s3cret/@127.0.0.1"),
]
BAD_CERTIFICATES = [("SSL_CERT_FILE", "/no/such/file"), ("SSL_CERT_FILE", __file__)]


@pytest.mark.parametrize(("name", "value"), BAD_PROXIES + BAD_CERTIFICATES)
def test_a_bad_variable_is_named_where_it_applies(cli, monkeypatch, name, value):
    monkeypatch.setitem(sys.modules, "socksio", None)
    monkeypatch.setenv(name, value)
    with serving(Toy(key="right")) as url:
        assert "wants an API key" in refusal(cli, url)
        monkeypatch.setattr(network, "is_loopback", lambda host: False)
        line = refusal(cli, url)
    assert (name in line, "cannot be used" in line, "s3cret" in line) == (True, True, False)


def test_a_proxy_that_fails_is_named(cli, monkeypatch):
    monkeypatch.setattr(network, "is_loopback", lambda host: False)
    monkeypatch.setenv("HTTP_PROXY", "http://a..b")  # refused before any lookup
    with serving(Toy()) as url:
        assert refusal(cli, url).endswith("(with HTTP_PROXY set)")


@pytest.mark.slow
def test_on_loopback_the_environments_certificates_are_trusted(cli, monkeypatch, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    options = "req -x509 -newkey rsa:2048 -nodes -subj /CN=toy -addext subjectAltName=IP:127.0.0.1"
    files = "-keyout", key, "-out", certificate
    subprocess.run(["openssl", *options.split(), *files], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with serving(Toy(key="right"), context) as url:
        assert "CERTIFICATE_VERIFY_FAILED" in refusal(cli, url)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert "wants an API key" in refusal(cli, url)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "none.pem"))
        assert "none.pem cannot be used" in refusal(cli, url)
