"""Name a model's rows by all that shapes them, so that a changed model reuses nothing stale.

The name is the `adapter` of `Cache.begin`. It comes from a *full check*, which reads every weight.
That costs about half a decoded token, so it is made once for a new prompt. The tokens after it run
on trust, and one more full check confirms them before they are kept for others.
"""

import hashlib
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvcache.hf import patches, stored_names
from kvcache.hf.snapshot import Snapshot, attribute_names

_log = logging.getLogger("kvcache.hf")


@dataclass(frozen=True)
class Options:
    """See `attach` for what each means."""

    check_weights: bool = True
    reuse_with_hooks: bool = False
    is_trial: bool = False
    """In a trial the name never changes, or a model that keeps a past of its own would pass."""


class Name(NamedTuple):
    adapter: bytes | None
    older: tuple[bytes | None, ...] = ()
    """The name under which a store may have rows from before `model_id`s were checked, if any."""


class _Check(NamedTuple):
    settings: dict[str, str]
    glance: list[object]
    digest: bytes
    """Of the settings and of every tensor's bytes."""


class Identity:
    def __init__(
        self,
        model: Any,
        forward: Any,
        options: Options,
        *,
        has_store: bool,
        has_own_id: bool,
        on_spoiled: Callable[[], None],
    ) -> None:
        """`on_spoiled` is called when rows turn out not to be those of the name that they have."""
        self._model, self._forward, self._options = model, forward, options
        self._has_own_id, self._on_spoiled = has_own_id, on_spoiled
        self._classes = {type(each) for each in model.modules()}
        self._last: _Check | None = None
        self._name = Name(None)
        self._weights_on_trust = self._name_on_trust = False
        self._private = os.urandom(16)  # for code, which no other process could name
        self._patches: list[object] = []
        self._patch_sets = 0
        # The digest of the model that the `stored_names` stand for, if it was attached so.
        self._as_built: bytes | None = None
        self._sample = b""
        if has_store and stored_names.is_as_built(model):
            self._as_built = self._check(Snapshot(model), full=True).digest
            self._sample = stored_names.sample(model)

    def patches(self) -> list[patches.Patch]:
        return patches.find(self._model, self._forward, attribute_names, self._classes)

    def name(self, found: list[Any], *, full: bool) -> Name:
        """`found` is what `patches` gave. Unless `full`, a glance decides whether to read all."""
        if self._options.is_trial:
            return self._name
        snapshot, before = Snapshot(self._model), self._last
        check = self._check(snapshot, full=full and self._options.check_weights)
        name = self._named(snapshot, check.digest, [each.code for each in found])
        changed = before is not None and check.digest != before.digest
        if (self._weights_on_trust and changed) or (self._name_on_trust and name != self._name):
            self._on_spoiled()
        if changed:
            _log.info("The model has changed, so its earlier rows are not reused.")
        self._weights_on_trust, self._name_on_trust = not full, False
        self._last, self._name = check, name
        return name

    def trust(self) -> None:
        """Note that rows are about to be computed under the last name, with no check at all."""
        self._weights_on_trust = self._name_on_trust = True

    def confirm(self) -> None:
        """Make the full check that rows computed on trust are waiting for, if there are any."""
        if self._weights_on_trust:
            self.name(self.patches(), full=True)

    def _check(self, snapshot: Snapshot, *, full: bool) -> _Check:
        settings, glance, last = snapshot.settings, snapshot.glance(), self._last
        if last and not full and (settings, glance) == (last.settings, last.glance):
            return last
        return _Check(settings, glance, _digest(settings, snapshot.contents()))

    def _named(self, snapshot: Snapshot, digest: bytes, code: list[object]) -> Name:
        mode = stored_names.adapter(self._model, snapshot.modules.values(), self._sample)
        if code != self._patches:
            self._patches, self._patch_sets = code, self._patch_sets + 1
        if code:
            return Name(_digest(digest, mode, self._private, self._patch_sets))
        if digest != self._as_built:
            return Name(_digest(digest, mode))
        # A `model_id` of the caller's own does not say which weights it stands for.
        return Name(_digest(digest, mode), (mode,)) if self._has_own_id else Name(mode)


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(ascii(parts).encode()).digest()
