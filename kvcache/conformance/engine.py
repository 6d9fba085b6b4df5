"""The cache under test, in this process or in another, where its crash or hang cannot hurt us."""

import contextlib
import faulthandler
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from typing import IO, Any

from kvcache.conformance import targets
from kvcache.conformance.adapter import Adapter, Refused, Setup
from kvcache.conformance.schedulers.host import Host
from kvcache.conformance.violation import Violation
from kvcache.errors import (
    CacheFullError,
    InvalidInputError,
    KVCacheError,
    RewindError,
    UnsupportedError,
)

_REFUSALS = Refused, CacheFullError, RewindError, UnsupportedError, InvalidInputError
_SET_UP_SECONDS = 300


class Engine:
    """Calls an adapter. A failure while setting up is an error; one after that is a `Violation`."""

    timeout = Adapter.timeout

    def __init__(self, target: targets.Target) -> None:
        self._class = targets.load(target)
        self._adapter: Adapter | Host | None = None

    @property
    def alive(self) -> bool:
        return True

    def describe(self) -> targets.Description:
        return targets.describe(self._class)

    def open(self, setup: Setup) -> None:
        """Start an example with a new cache."""
        self.close()
        try:
            self._adapter = self._class(setup)
        except Exception as error:
            raise InvalidInputError(
                f"{self._class.__name__} could not be built: {_summary(error)}"
            ) from error

    def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return getattr(self._adapter, method)(*args, **kwargs)
        except Exception as error:
            if isinstance(error, _REFUSALS) and method not in (*targets.VIEWS, "release"):
                raise Refused(str(error), getattr(error, "nearest", None)) from None
            rule = "audit" if method == "audit" else "crash"
            raise Violation(
                rule, f"{method} raised an error", "no error", _summary(error)
            ) from None

    def call_each(self, calls: list[tuple[Any, ...]]) -> list[Any]:
        return [self.call(*call) for call in calls]

    def close(self) -> None:
        adapter, self._adapter = self._adapter, None
        with contextlib.suppress(Exception):  # a fault may have left it in any state
            if adapter:
                adapter.close()


class IsolatedEngine(Engine):
    """The same calls, passed to an `Engine` in a child process, which is restarted if it dies."""

    def __init__(self, target: str) -> None:
        self._target = target
        self._child: subprocess.Popen[bytes] | None = None
        self._log: IO[bytes]

    @property
    def alive(self) -> bool:
        return self._child is not None

    def describe(self) -> targets.Description:
        description: targets.Description = self._set_up("describe")
        self.timeout = description.timeout
        return description

    def open(self, setup: Setup) -> None:
        if self._child:  # a fault may have left the last cache in a state that aborts its teardown
            with contextlib.suppress(Violation):
                self._ask(_SET_UP_SECONDS, "close")
        self._set_up("open", setup)

    def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return self._ask(self.timeout, "call", method, *args, **kwargs)

    def call_each(self, calls: list[tuple[Any, ...]]) -> list[Any]:
        return list(self._ask(self.timeout, "call_each", calls))

    def close(self) -> None:
        if child := self._child:
            self._child = None
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                child.communicate(timeout=5)  # at the end of its input it tidies up and leaves
            child.kill()
            child.wait()
            self._log.close()

    def _set_up(self, *request: Any) -> Any:
        try:
            if not self._child:
                self._start()
            return self._ask(_SET_UP_SECONDS, *request)
        except Violation as failure:
            raise InvalidInputError(
                f"{self._target} could not be set up: {failure.actual}"
            ) from None

    def _start(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the child)
        code = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
        self._child = subprocess.Popen(
            [sys.executable, "-c", code, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={"PYTHONHASHSEED": "0", **os.environ},  # or a set of strings changes its order
        )
        self._ask(_SET_UP_SECONDS, "load", self._target)

    def _ask(self, timeout: float, *args: Any, **kwargs: Any) -> Any:
        child = self._child
        assert child and child.stdin and child.stdout
        logged = os.fstat(self._log.fileno()).st_size
        try:
            child.stdin.write(pickle.dumps((timeout, args, kwargs)))
            child.stdin.flush()
            error, result = pickle.load(child.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            status = child.wait()
            self._log.seek(logged)
            lines = self._log.read().decode(errors="replace").strip().splitlines()
            self.close()
            raise _death(status, lines, timeout) from None
        if error:
            raise error
        return result


def engine_for(target: targets.Target, isolate: bool) -> Engine:
    """It is isolated only if a child process can import the class."""
    importable = isinstance(target, str)
    if not isinstance(target, str):
        module = sys.modules.get(targets.load(target).__module__)
        importable = getattr(module, target.__qualname__, None) is target
        importable &= target.__module__ != "__main__"
    return IsolatedEngine(targets.name_of(target)) if isolate and importable else Engine(target)


def _death(status: int, log: list[str], timeout: float) -> Violation:
    where = next((line.strip() for line in log if line.startswith("  File ")), "")
    if any(line.startswith("Timeout (") for line in log):
        return Violation(
            "hang", "the engine did not answer", "an answer", f"none in {timeout:g} s: {where}"
        )
    fatal = next((n for n, line in enumerate(log) if line.startswith("Fatal Python")), len(log))
    last_words = " | ".join(filter(None, log[max(fatal - 1, 0) : fatal + 1]))
    return Violation(
        "crash", "the engine's process died", "no error", f"status {status}: {last_words}"
    )


def serve() -> None:
    """The child's loop. What the engine prints goes to the log, and so cannot garble a reply."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    faulthandler.enable()
    engine = None
    while requests.peek(1):  # type: ignore[attr-defined, unused-ignore]
        timeout, (method, *args), kwargs = pickle.load(requests)
        faulthandler.dump_traceback_later(timeout, exit=True)  # it fires even inside native code
        error: Exception | None = None
        result = None
        try:
            if method == "load":
                engine = Engine(*args)
            else:
                result = getattr(engine, method)(*args, **kwargs)
        except (KVCacheError, Violation) as raised:
            error = raised
        faulthandler.cancel_dump_traceback_later()
        try:
            reply = pickle.dumps((error, result))
        except Exception as failure:
            problem = f"the adapter's result for {args[:1]} cannot be pickled: {failure}"
            reply = pickle.dumps((InvalidInputError(problem), None))
        replies.write(reply)
        replies.flush()
    if engine:
        engine.close()


def _summary(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({os.path.basename(frame.filename)}:{frame.lineno})"
