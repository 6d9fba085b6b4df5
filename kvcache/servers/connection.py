"""JSON over HTTP to one host, within a budget. No error that leaves here has the API key in it."""

import email.utils
import json
import os
import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvcache._util import network
from kvcache._util.extras import require
from kvcache.errors import InvalidInputError, KVCacheError, shortened
from kvcache.servers.keys import OPENAI_KEY, OWN_KEY, may_have_openai_key

_LARGEST_REPLY = 32 << 20
_ATTEMPTS = 3  # for a server that redirects, or that wants the other key
_MOST_WAITS = 6  # for a server that is busy. Without Retry-After they add up to a minute


class Unreachable(KVCacheError):
    """There is no point in asking again: it is down, too slow, or wants another key."""


class BadReply(KVCacheError):
    """This request got an error or nonsense. Another may do better."""

    def __init__(self, message: str, status: int = 200) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_passing(self) -> bool:
        """Whether it is about the server's state, and so says nothing about the request."""
        return self.status in (429, 502, 503, 504)


class OverBudget(KVCacheError):
    pass


@dataclass
class Budget:
    requests: int = 300
    tokens: int = 1_000_000
    """Those of prompts and answers together."""
    seconds: float = 300


class Timed(NamedTuple):
    found: Any
    seconds: float
    """Of the exchange that succeeded, without any wait for a busy server."""


class Connection:
    """Owns the HTTP client, and the clock, and counts what has been `spent`."""

    def __init__(self, url: str, budget: Budget, timeout: float) -> None:
        self._httpx = httpx = require("httpx", "server")
        address = _checked_address(httpx, url)
        self.origin, self.path = str(address.copy_with(path="/")).rstrip("/"), address.path
        self.budget, self.spent = budget, Budget(0, 0, 0)
        self.progress: Callable[[int], None] = lambda requests: None
        self._timeout = timeout
        self._started, self._lock = time.monotonic(), threading.Lock()
        self.is_loopback = network.is_loopback(address.host)
        self._client = _client_for(httpx, address.scheme, self.is_loopback)
        self._client.headers["Content-Type"] = "application/json"
        self.key_variable: str | None = None
        self._key = ""
        self._use_key(OWN_KEY)

    def close(self) -> None:
        self._client.close()

    def get(self, path: str) -> Any:
        """What is there, or None. A server that lists nothing may still answer."""
        try:
            return self._request(path, None, min(self._timeout, 15))[0]
        except BadReply:
            return None

    def post(self, path: str, body: dict[str, Any], tokens: int, seconds: float) -> Timed:
        """The request is about `tokens` long with its answer, and should take about `seconds`."""
        return self._request(path, body, self._timeout + 3 * seconds, tokens)

    def shortage(self, requests: int, tokens: int, seconds: float) -> str | None:
        """The option whose budget does not have this much left, if there is one."""
        for name, more in (("requests", requests), ("tokens", tokens), ("seconds", seconds)):
            if getattr(self.spent, name) + more > getattr(self.budget, name):
                return name
        return None

    def redact(self, text: str) -> str:
        return text.replace(self._key, "[the key]") if self._key else text

    def safe(self, text: object) -> str:
        """The server's words, to be shown to the user."""
        return shortened(" ".join(self.redact(str(text)).split()))

    def _request(self, path: str, body: object, timeout: float, tokens: int = 0) -> Timed:
        url, attempts, waits = self._httpx.URL(self.origin + path), 0, 0
        while attempts < _ATTEMPTS:
            left, started = self._spend(0 if waits else tokens), time.monotonic()
            response, data = self._exchange(url, body, timeout, left)
            status, seconds = response.status_code, time.monotonic() - started
            asked = _retry_after(response.headers.get("retry-after", ""))
            if status in (429, 503) and waits < (_MOST_WAITS if status == 429 or asked else 2):
                wait = 2**waits if asked is None else asked
                if wait > left - seconds:
                    raise OverBudget(
                        f"the server is busy (status {status}), and a wait of {wait:,.0f} s does "
                        f"not fit in the budget of --max-seconds {self.budget.seconds:,.0f}"
                    )
                time.sleep(wait)
                waits += 1
                continue
            attempts += 1
            if response.next_request:
                url = self._redirected(url, response.next_request.url)
            elif status in (401, 403):
                if not self._key and may_have_openai_key(self.origin) and self._use_key(OPENAI_KEY):
                    continue
                if status == 401 or body is not None:
                    raise Unreachable(self._key_advice(status))
                break
            else:
                break
        return Timed(self._parsed(path, status, data), seconds)

    def _spend(self, tokens: int) -> float:
        """Returns the seconds that are left."""
        with self._lock:
            spent = self.spent
            spent.seconds = time.monotonic() - self._started
            if name := self.shortage(1, tokens, 0):
                raise self._over_budget(name)
            spent.requests, spent.tokens = spent.requests + 1, spent.tokens + tokens
            self.progress(spent.requests)
            return self.budget.seconds - spent.seconds

    def _over_budget(self, name: str) -> OverBudget:
        return OverBudget(f"the budget of --max-{name} {getattr(self.budget, name):,.0f} ran out")

    def _exchange(self, url: Any, body: object, timeout: float, left: float) -> tuple[Any, bytes]:
        httpx, method, data = self._httpx, "GET" if body is None else "POST", bytearray()
        sent = None if body is None else json.dumps(body)  # as ASCII, even for half an emoji
        deadline = time.monotonic() + min(timeout, left)
        limits = httpx.Timeout(min(timeout, left), connect=min(timeout, left, 10))
        try:
            with self._client.stream(method, url, content=sent, timeout=limits) as response:
                for piece in response.iter_bytes():
                    data += piece
                    if len(data) > _LARGEST_REPLY:
                        raise BadReply(f"the server's answer is over {_LARGEST_REPLY >> 20} MiB")
                    if time.monotonic() > deadline:
                        raise httpx.ReadTimeout("")
        except httpx.ReadTimeout:
            if left < timeout:
                raise self._over_budget("seconds") from None
            raise Unreachable(
                f"{self.origin} did not answer within {timeout:.0f} s; if it is just slow, or "
                "still loading, raise --timeout"
            ) from None
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError, OverflowError) as error:
            # The last two are the socket's, for a proxy whose name or port cannot be one.
            cause = self.safe(error) or type(error).__name__
            cause += "" if self.is_loopback else network.proxy_note()
            raise Unreachable(f"cannot talk to {self.origin}: {cause}") from None
        finally:
            self.spent.seconds = time.monotonic() - self._started
        return response, bytes(data)

    def _redirected(self, old: Any, new: Any) -> Any:
        if (new.scheme, new.host, new.port) != (old.scheme, old.host, old.port):
            where = self.safe(f"{new.scheme}://{new.netloc.decode()}")
            raise Unreachable(
                f"{self.origin} redirects to {where}, which is not followed; give that URL if you "
                "trust it"
            )
        return new

    def _parsed(self, path: str, status: int, data: bytes) -> Any:
        text = data.decode(errors="replace")
        try:
            found = json.loads(text)
        except (ValueError, RecursionError):
            found = None
        error = found.get("error") if isinstance(found, dict) else None
        if status == 200 and found is not None and not error:
            return found
        words = error.get("message", error) if isinstance(error, dict) else error or text
        what = f"status {status}" if status != 200 else "an error" if error else "what is not JSON"
        raise BadReply(f"{path} answered with {what}: {self.safe(words)[:300]}", status)

    def _use_key(self, variable: str) -> bool:
        if not (key := os.environ.get(variable, "").strip()):
            return False
        if not (key.isascii() and key.isprintable()):
            raise InvalidInputError(f"{variable} has a character that no API key has")
        self.key_variable, self._key = variable, key
        self._client.headers["Authorization"] = f"Bearer {key}"
        return True

    def _key_advice(self, status: int) -> str:
        if self._key:
            return f"{self.origin} refuses the API key in {self.key_variable} (status {status})"
        return f"{self.origin} wants an API key (status {status}); put it in {OWN_KEY}"


def _retry_after(header: str) -> float | None:
    """The seconds that a Retry-After asks for. It holds a number or a date."""
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", header):
        return max(float(header), 0.1)
    try:
        return max(email.utils.parsedate_to_datetime(header).timestamp() - time.time(), 1)
    except (ValueError, OverflowError):
        return None


def _client_for(httpx: Any, scheme: str, is_loopback: bool) -> Any:
    """The environment names the certificates to trust, and a proxy for other machines."""
    try:
        if is_loopback:  # httpx uses no proxy if it is given a transport
            return httpx.Client(transport=httpx.HTTPTransport(trust_env=scheme == "https"))
        return httpx.Client()
    except (OSError, ImportError, ValueError, httpx.InvalidURL) as error:
        raise network.unusable_settings(error) from None


def _checked_address(httpx: Any, url: str) -> Any:
    """No error repeats the URL, which may have a secret in it."""
    try:
        address = httpx.URL(url.strip())
    except (httpx.InvalidURL, ValueError):
        address = None
    if not (address and address.scheme in ("http", "https") and address.host):
        raise InvalidInputError("a server's URL looks like http://localhost:8080")
    if not 0 < (address.port or 80) < 2**16:
        raise InvalidInputError("the URL's port must be from 1 to 65,535")
    if address.userinfo or address.query:
        raise InvalidInputError(
            f"give the URL without a user, password or query, and any API key in {OWN_KEY}"
        )
    return address.copy_with(fragment=None)
