"""The process that has an old release. It reads a pickled call, and writes the result to a file."""

import pickle
import pkgutil
import sys
from pathlib import Path

from kvcache.conformance import check, replay, targets


def _may_abort(target):
    return target.startswith("openvino")


def default_run(target):
    """A process takes seconds to start. For a class that none could import, none is started."""
    if _may_abort(target):
        return check(target)
    adapter = pkgutil.resolve_name(targets.BUILT_IN.get(target, target))
    return check(type("Local", (adapter,), {}))


def passes(target, setup, operations):
    try:
        replay(target, setup, operations, isolate=_may_abort(target))
    except AssertionError:
        return False
    return True


name, *arguments = pickle.load(sys.stdin.buffer)
result = {"default_run": default_run, "passes": passes}[name](*arguments)
Path(sys.argv[1]).write_bytes(pickle.dumps(result))
