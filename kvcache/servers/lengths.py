"""Find a length of prompt at which the server hits, since a miss on a shorter one proves nothing.

Some servers cache only prompts of 1,024 tokens or more. vLLM caches a hybrid model in blocks of up
to 8,320 tokens, and with a drafter gives up the last block.
"""

import enum

from kvcache.servers.agenda import Agenda, Probe
from kvcache.servers.discovery import OTHER
from kvcache.servers.runner import Run, Runner

BEYOND_ANY_BLOCK = 2 * 8320
_BEYOND_ONE_TOKEN_BLOCKS = 256  # llama-server and Ollama match token by token
_LONGEST = 20_000
_GROWTH = 3.2
_MARGIN = 0.9  # we search a little below the probes' length, so that none falls short by chance
_RESENDS = 3  # of one prompt, which then has come twice to one of up to three replicas


class Reach(enum.Enum):
    HIT = enum.auto()
    MISSED_BEYOND_ANY_BLOCK = enum.auto()
    MISSED_IN_WHOLE_CONTEXT = enum.auto()
    MISSED_SO_FAR = enum.auto()
    NOT_MEASURABLE = enum.auto()


class LengthSearch:
    """Lengthens the agenda's prompt until there is a hit. Owns how far that `reach`ed."""

    def __init__(self, runner: Runner, agenda: Agenda) -> None:
        self._runner, self._agenda, self._first = runner, agenda, agenda.prompt
        self.reach = Reach.NOT_MEASURABLE
        self.last: Run | None = None
        """The resends at the last length."""
        self._has_missed = False

    def search(self) -> None:
        agenda, best = self._agenda, None
        is_by_token = self._runner.client.server.name != OTHER
        enough = _BEYOND_ONE_TOKEN_BLOCKS if is_by_token else BEYOND_ANY_BLOCK
        while (share := self._try_length()) < 0.5:
            assert self.last
            best = agenda.prompt if share else best
            has_missed = not best and self._has_missed
            self.reach = Reach.MISSED_SO_FAR if has_missed else Reach.NOT_MEASURABLE
            if has_missed and self.last.typical[0] > enough:
                self.reach = Reach.MISSED_BEYOND_ANY_BLOCK
                return
            if self._lengthen():
                continue
            if best:
                agenda.prompt = best
                break
            if has_missed and agenda.is_context_known and agenda.prompt > _BEYOND_ONE_TOKEN_BLOCKS:
                self.reach = Reach.MISSED_IN_WHOLE_CONTEXT if self._is_longest() else self.reach
            agenda.prompt = self._first
            return
        self.reach = Reach.HIT

    def _try_length(self) -> float:
        """The largest share of a hit, or 0. Some servers can go on from an answer, but not back."""
        runner, meter, client = self._runner, self._runner.meter, self._runner.client
        size = int(_MARGIN * self._agenda.prompt)
        run = Run(self._agenda.resend()._replace(arguments=(size, 1)), meter)
        meter.note_new_prompt(client.ask(prompt := client.text(size), tokens=1))
        while len(run.tries) < _RESENDS + 2 and not run.hits and run.misses < _RESENDS:
            run.tries.append(meter.observe(client.ask(prompt, tokens=1)))
            if meter.share(run.tries[-1]) is None and len(run.tries) >= 2:
                break
        onward = Run(self._shorter_continuation(size), meter)
        while not (run.hits or onward.hits) and len(onward.tries) < 1 + bool(run.misses):
            runner.measure(onward)
        self.last, self._has_missed = run, run.misses >= 2 and onward.misses >= 1
        tries = run.tries + onward.tries
        return max((meter.share(each) or 0 for each in tries if meter.is_hit(each)), default=0)

    def _shorter_continuation(self, size: int) -> Probe:
        """It ends before the resend did, so that its hit cannot be due to its length."""
        return self._agenda.continuation(max(size - 48, size // 2))

    def _lengthen(self) -> bool:
        agenda, client = self._agenda, self._runner.client
        wanted = min(int(_GROWTH * agenda.prompt), _LONGEST)
        wanted = _LONGEST if wanted > 0.7 * _LONGEST else wanted
        while client.connection.shortage(10, 10 * wanted, 8 * wanted * client.prompt_rate):
            wanted = int(0.8 * wanted)
            if wanted < 1.3 * agenda.prompt:
                return False
        return wanted > 1.05 * agenda.prompt and agenda.lengthen(wanted)

    def _is_longest(self) -> bool:
        return self._agenda.prompt > 0.75 * self._agenda.context
