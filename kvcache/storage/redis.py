"""A store's bytes in Redis or Valkey: one server, or a cluster. The server does the evicting."""

import contextlib
import functools
import math
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote_plus

from kvcache._util.extras import require
from kvcache.errors import InvalidInputError

SCHEMES = {
    "redis": "redis",
    "rediss": "rediss",
    "unix": "unix",
    "valkey": "redis",
    "valkeys": "rediss",
}
"""Each with the client's name for it."""

_PREFIX = "kvcache:1:"
# A URL may be shared with a program that wants these. A store needs bytes, and a few connections.
_IGNORED_OPTIONS = ("decode_responses", "encoding", "encoding_errors", "max_connections")
_MEMORY_SHARE = 0.5  # of its machine, that a server with no `maxmemory` is filled to
_BYTES_BETWEEN_CHECKS = 64 << 20
_EVICT = "let it evict with maxmemory-policy allkeys-lru"
_COMMANDS = "+get +getrange +set +del +strlen +info"


class Redis:
    limit = math.inf

    def __init__(self, url: str, timeout: float) -> None:
        self.name = without_secrets(url)
        self._errors = redis = require("redis", "redis")
        self._room = 0  # what may be written before the server's memory is looked at again
        once = redis.retry.Retry(redis.backoff.NoBackoff(), 1)  # for a connection gone stale
        options = {"socket_timeout": timeout, "socket_connect_timeout": timeout, "retry": once}
        options["socket_read_size"] = 1 << 20
        self._client: Any = None
        try:
            self._client = redis.Redis.from_url(_for_the_client(url), **options)
            self._is_cluster = _is_cluster(redis, self._client)
            if self._is_cluster:
                self._client.close()
                self._client = redis.RedisCluster.from_url(_for_the_client(url), **options)
            self._try_each_command()
        except Exception as error:  # the client's errors have no common base
            if self._client:
                self._client.close()
            cause = _without_url(error, url, redis)
            raise InvalidInputError(f"cannot open the store {self.name}: {cause}") from None

    def has(self, keys: Sequence[str]) -> list[bool]:
        """Asking for a key's length also counts as a use of it."""
        pipeline = self._client.pipeline(transaction=False)
        for key in keys:
            pipeline.strlen(_PREFIX + key)
        return [length > 0 for length in pipeline.execute()]

    touch = has

    def get(self, key: str) -> bytes | None:
        data: bytes | None = self._client.get(_PREFIX + key)
        return data

    def heads(self, keys: Sequence[str], count: int) -> list[bytes]:
        pipeline = self._client.pipeline(transaction=False)
        for key in keys:
            pipeline.getrange(_PREFIX + key, 0, count - 1)
        return [head or b"" for head in pipeline.execute()]

    def has_room(self, nbytes: int) -> bool:
        return nbytes <= self._room

    def make_room(self, nbytes: int) -> bool:
        """A server with no `maxmemory`, as by default, would grow until its machine killed it."""
        for memory in self._memory_of_each_server():
            most = _MEMORY_SHARE * memory.get("total_system_memory", 0)
            if memory.get("maxmemory") == 0 and 0 < most < memory["used_memory"]:
                raise OSError(f"Redis has half its machine's memory; set a maxmemory, and {_EVICT}")
        self._room = max(nbytes, _BYTES_BETWEEN_CHECKS)
        return True

    def put(self, items: Mapping[str, bytes]) -> None:
        self._room -= sum(map(len, items.values()))
        pipeline = self._client.pipeline(transaction=False)
        for key, data in items.items():
            pipeline.set(_PREFIX + key, data)
        # If the client raised an error itself, it would spend seconds quoting the value in it.
        for result in pipeline.execute(raise_on_error=False):
            if isinstance(result, self._errors.exceptions.OutOfMemoryError):
                raise OSError(f"Redis is out of memory; raise its maxmemory, or {_EVICT}")
            if isinstance(result, Exception):
                raise result

    def delete(self, key: str) -> None:
        self._client.delete(_PREFIX + key)

    def close(self) -> None:
        self._client.close()

    def _try_each_command(self) -> None:
        """So that a server which would never give a hit is an error now."""
        client, key = self._client, _PREFIX + secrets.token_hex(32)
        client.strlen(key)
        client.get(key)
        client.getrange(key, 0, 0)
        client.delete(key)
        with contextlib.suppress(self._errors.exceptions.OutOfMemoryError):  # it can still be read
            client.set(key, b"", xx=True)  # only if it exists, so nothing is left behind

    def _memory_of_each_server(self) -> list[dict[str, Any]]:
        # The client's `info` method imports as it runs, which fails while Python is shutting down.
        ask = functools.partial(self._client.execute_command, "INFO", "memory")
        try:
            if self._is_cluster:
                return [ask(target_nodes=node) for node in self._client.get_primaries()]
            return [ask()]
        except self._errors.ResponseError:  # many hosts forbid INFO
            return []


def without_secrets(url: str) -> str:
    """Its scheme, host and path; or only its scheme, if a password may have run into the others."""
    scheme, _, rest = url.partition("://")
    place = "..." if _is_ambiguous(rest) else re.split("[?#]", rest.rpartition("@")[2])[0]
    return f"{scheme}://{place}"


def _for_the_client(url: str) -> str:
    scheme, _, rest = url.partition("://")
    place, mark, query = rest.partition("?")
    options = query.split("&")
    kept = (o for o in options if unquote_plus(o.partition("=")[0]) not in _IGNORED_OPTIONS)
    return f"{SCHEMES[scheme.lower()]}://{place}{mark}{'&'.join(kept)}"


def _is_ambiguous(rest: str) -> bool:
    """An `@` after any of `/?#` may end a password that has one of those, or be part of one."""
    return bool(re.search("[/?#].*@", rest, re.DOTALL))


def _without_url(error: Exception, url: str, redis: Any) -> str:
    """Why a connection failed. The client's own words may quote any piece of the URL."""
    if isinstance(error, redis.AuthenticationError):
        return "it refused the user name or the password"
    if not isinstance(error, redis.RedisError | redis.exceptions.RedisClusterException):
        return (
            "its URL is malformed, or has an option that the client does not know; "
            "in a password, write / ? # & as %2F %3F %23 %26"
        )
    if _is_ambiguous(url.partition("://")[2]):
        return f"{type(error).__name__}; in a password, write / ? # & @ as %2F %3F %23 %26 %40"
    if isinstance(error, redis.ReadOnlyError):
        return "it is a read-only replica; name its primary"
    if re.search("unknown command .del", str(error), re.IGNORECASE):
        return "it keeps no data, so it may be a Sentinel; name the primary that it watches"
    # The client takes any refusal of CLUSTER SLOTS to mean that there is no cluster.
    if re.search("no permissions|NOPERM|cluster mode is not enabled", str(error), re.IGNORECASE):
        refusal = error if isinstance(error, redis.RedisError) else "it refused a cluster's command"
        return (
            f"{refusal}; its ACL needs ~{_PREFIX}* {_COMMANDS}, "
            "and in a cluster +cluster|slots +command +asking"
        )
    return str(error)


def _is_cluster(redis: Any, client: Any) -> bool:
    """Only a cluster refuses a command on keys of two slots, and asking needs no further rights."""
    try:
        client.delete(_PREFIX + "0" * 64, _PREFIX + "f" * 64)
    except (redis.exceptions.ClusterCrossSlotError, redis.exceptions.ClusterDownError):
        return True
    return False
