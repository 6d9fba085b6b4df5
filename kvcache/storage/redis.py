"""A store's bytes in Redis or Valkey: one server, or a cluster. The server does the evicting."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from kvcache._util.extras import require
from kvcache.errors import InvalidInputError

SCHEMES = ("redis", "rediss", "unix")

_PREFIX = "kvcache:1:"


class Redis:
    limit = math.inf

    def __init__(self, url: str, timeout: float) -> None:
        self.name = without_secrets(url)
        self._errors = redis = require("redis", "redis")
        once = redis.retry.Retry(redis.backoff.NoBackoff(), 1)  # for a connection gone stale
        options = {"socket_timeout": timeout, "socket_connect_timeout": timeout, "retry": once}
        options["socket_read_size"] = 1 << 20
        try:
            self._client: Any = redis.Redis.from_url(url, **options)
            self._client.ping()
            if _is_cluster(redis, self._client):
                self._client.close()
                self._client = redis.RedisCluster.from_url(url, **options)
        except Exception as error:  # the client's errors have no common base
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

    def make_room(self, nbytes: int) -> bool:
        return True

    def put(self, items: Mapping[str, bytes]) -> None:
        pipeline = self._client.pipeline(transaction=False)
        for key, data in items.items():
            pipeline.set(_PREFIX + key, data)
        # If the client raised an error itself, it would spend seconds quoting the value in it.
        for result in pipeline.execute(raise_on_error=False):
            if isinstance(result, self._errors.exceptions.OutOfMemoryError):
                raise OSError(
                    "Redis is out of memory; raise its maxmemory, or let it evict with "
                    "maxmemory-policy allkeys-lru"
                )
            if isinstance(result, Exception):
                raise result

    def delete(self, key: str) -> None:
        self._client.delete(_PREFIX + key)

    def close(self) -> None:
        self._client.close()


def without_secrets(url: str) -> str:
    """Its scheme, host and path; or only its scheme, if a password may have run into the others."""
    scheme, _, rest = url.partition("://")
    place = "..." if _is_ambiguous(rest) else re.split("[?#]", rest.rpartition("@")[2])[0]
    return f"{scheme}://{place}"


def _is_ambiguous(rest: str) -> bool:
    """An `@` after any of `/?#` may end a password that has one of those, or be part of one."""
    return bool(re.search("[/?#].*@", rest, re.DOTALL))


def _without_url(error: Exception, url: str, redis: Any) -> str:
    """Why a connection failed. The client's own words may quote any piece of the URL."""
    if isinstance(error, redis.AuthenticationError):
        return "it refused the user name or the password"
    if not isinstance(error, redis.RedisError):
        return "its URL is malformed; in a password, write / ? # & as %2F %3F %23 %26"
    if _is_ambiguous(url.partition("://")[2]):
        return f"{type(error).__name__}; in a password, write / ? # & @ as %2F %3F %23 %26 %40"
    return str(error)


def _is_cluster(redis: Any, client: Any) -> bool:
    try:
        return bool(client.info("cluster").get("cluster_enabled"))
    except redis.ResponseError:  # some hosts forbid INFO
        return False
