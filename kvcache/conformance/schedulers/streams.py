"""A pretend device: work runs in order on each stream, and in any order between streams.

There are no threads. Work runs, all at once, when its stream's delay has passed or when somebody
waits for it. So one script always gives one order.
"""

import collections
from collections.abc import Callable, Iterable
from typing import Any


class DeviceError(RuntimeError):
    """The oracle made a pass or a transfer fail."""


class Task:
    """Work that was launched. If it has `failed`, all that it wrote is garbage."""

    def __init__(
        self, streams: "Streams", stream: str, work: Callable[[], Any], after: list["Task"]
    ) -> None:
        self.stream, self.work, self.after, self.failed = stream, work, after, False
        self.tick, self.weights = streams.ticks, streams.weights  # when it was launched
        self.has_started = self.has_ended = False
        self.value: Any = None
        self._streams = streams

    def done(self) -> bool:
        return self.has_ended

    def wait(self) -> None:
        self._streams.run(self)

    def result(self) -> Any:
        """Wait, and return what the work returned, or raise `DeviceError`."""
        self.wait()
        if self.failed:
            raise DeviceError(f"the work on stream {self.stream!r} failed")
        return self.value


class Streams:
    def __init__(self, names: Iterable[str], tally: collections.Counter[str]) -> None:
        self.queues: dict[str, collections.deque[Task]] = {n: collections.deque() for n in names}
        self.delays = dict.fromkeys(self.queues, 0)
        self.failing: set[str] = set()  # the streams whose next work fails
        self.ticks = 0
        self.weights = 0  # how many reloads there have been
        self.current: Task | None = None
        self._tally = tally

    @property
    def busy(self) -> list[str]:
        return [name for name, queue in self.queues.items() if queue]

    def launch(self, work: Callable[[], Any], stream: str, after: list[Task]) -> Task:
        queue = self.queues[stream]
        queue.append(task := Task(self, stream, work, [*after, *list(queue)[-1:]]))
        self._tally[f"work on {stream!r}"] += 1
        if not self.current:
            self.run_due()
        return task

    def run_due(self) -> None:
        while task := next((q[0] for q in self.queues.values() if q and self._is_due(q[0])), None):
            self.run(task)

    def synchronize(self) -> None:
        while busy := self.busy:
            self.run(self.queues[busy[0]][-1])

    def run(self, task: Task) -> None:
        """Run a task now, after all that it has to wait for."""
        needed = [task]
        while needed:
            if earlier := [each for each in needed[-1].after if not each.has_ended]:
                needed.append(earlier[0])
            elif not (ready := needed.pop()).has_ended:
                self._execute(ready)

    def _is_due(self, task: Task) -> bool:
        is_free = all(earlier.has_ended for earlier in task.after)
        return is_free and self.ticks >= task.tick + self.delays[task.stream]

    def _execute(self, task: Task) -> None:
        if task.has_started:
            raise RuntimeError(f"a deadlock: work on stream {task.stream!r} waits for itself")
        task.has_started, task.failed = True, task.stream in self.failing
        self.failing.discard(task.stream)
        self._tally[f"a failure on {task.stream!r}"] += task.failed
        outer, self.current = self.current, task
        try:
            task.value = task.work()
        finally:
            self.current, task.has_ended = outer, True
            self.queues[task.stream].popleft()
