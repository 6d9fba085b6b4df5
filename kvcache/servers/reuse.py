"""Is a resend reused, and is a next turn? If not, which cause do further probes single out?

One miss is no fault, since other users' requests can evict ours. The steps gather tries, and
`conclude` only reads them, so it also works when the budget has ended a step early.
"""

import enum
from typing import NamedTuple

from kvcache.servers import advice
from kvcache.servers.agenda import Agenda, Probe
from kvcache.servers.discovery import PARTS
from kvcache.servers.lengths import BEYOND_ANY_BLOCK, LengthSearch, Reach
from kvcache.servers.report import RUN_AGAIN, Answer, Cause, Question
from kvcache.servers.runner import Run, Runner

RESEND, NEXT_TURN = "resend", "next turn"
LEAST_TRIES = 3
_MOST_TRIES = 16
_MISSES_IN_A_ROW = 5
_TRIES_TO_FORGIVE = 10  # one miss


class Habit(enum.Enum):
    ALWAYS = enum.auto()
    SOMETIMES = enum.auto()
    NEVER = enum.auto()
    UNCLEAR = enum.auto()


class Loss(NamedTuple):
    """Lost reuse, from which a finding is made."""

    run: Run
    cause: Cause | None
    evidence: str
    """What told the cause from the others, or why nothing did."""


def habit(run: Run, least_hits: int = LEAST_TRIES) -> Habit:
    hits, misses = run.hits, run.misses
    if not hits:
        return Habit.NEVER if misses >= LEAST_TRIES else Habit.UNCLEAR
    if misses >= (3 if run.meter.is_counted else 5):
        return Habit.SOMETIMES
    is_steady = hits >= (_TRIES_TO_FORGIVE + 3 * (misses - 1) if misses else least_hits)
    return Habit.ALWAYS if is_steady else Habit.UNCLEAR


class ReuseCheck:
    def __init__(self, runner: Runner, agenda: Agenda, lengths: LengthSearch) -> None:
        self._runner, self._agenda, self._lengths = runner, agenda, lengths
        server = runner.client.server
        self._is_chat = server.main.dialect.is_chat
        self._has_both = self._is_chat and server.raw is not None

    def gather(self, probe: Probe, hits: int, misses: int = _MISSES_IN_A_ROW) -> None:
        """Try until there are that many hits, or misses, in a row, or a mixture is beyond doubt."""
        run = self._runner.run_of(probe)
        while len(run.tries) < _MOST_TRIES + len(run.trials):
            found = habit(run, hits)
            if found is not Habit.UNCLEAR and (found is not Habit.NEVER or run.misses >= misses):
                return
            self._runner.measure(run)

    def gather_long_answer(self) -> None:
        if self._habit(self._agenda.resend()) is Habit.ALWAYS:
            self.gather(self._agenda.long_answer(), hits=1, misses=LEAST_TRIES)

    def gather_causes(self) -> None:
        """Run the probes that `conclude` needs in order to tell the causes apart."""
        agenda = self._agenda
        resend, turn = self._habit(agenda.resend()), self._habit(agenda.next_turn())
        if resend in (Habit.SOMETIMES, Habit.NEVER) or turn is Habit.SOMETIMES:
            self._glance(agenda.resend_often(), tries=3)
        if resend is Habit.NEVER and not self._may_take_turns():
            self._glance(agenda.continuation())
            if self._has_both:
                self._glance(agenda.resend().raw())
        elif resend is Habit.ALWAYS and turn is Habit.NEVER:
            self._glance(agenda.continuation())
            self._glance(agenda.edit())
            for part in agenda.parts():
                self._glance(agenda.next_turn(without=part), tries=1)

    def conclude(self) -> tuple[dict[str, Question], list[Loss]]:
        if self._lengths.reach is not Reach.HIT:
            return self._without_a_hit()
        agenda, run_of = self._agenda, self._runner.run_of
        resend, turn = run_of(agenda.resend()), run_of(agenda.next_turn())
        questions = {RESEND: self._question(resend), NEXT_TURN: self._question(turn)}
        if Habit.SOMETIMES in (habit(resend), habit(turn)):
            return questions, [self._unsteady(resend if habit(resend) is Habit.SOMETIMES else turn)]
        if habit(resend) is Habit.NEVER:
            return questions, [self._lost_resend(resend)]
        losses = [self._lost_turn(turn, habit(resend))] if habit(turn) is Habit.NEVER else []
        if habit(resend) is Habit.ALWAYS:
            long = run_of(agenda.long_answer())
            if habit(long, 1) is not Habit.ALWAYS:
                questions[RESEND] = self._question(long, "after a long answer, ")
            if habit(long, 1) is Habit.NEVER:
                evidence = f"After a short answer it was reused in {resend.tally}."
                losses.append(Loss(long, Cause.NO_CHECKPOINT, evidence))
            elif habit(long, 1) is Habit.SOMETIMES:
                losses.append(Loss(long, None, "No probe showed why only some are lost."))
        return questions, losses

    def _without_a_hit(self) -> tuple[dict[str, Question], list[Loss]]:
        reach, run, losses = self._lengths.reach, self._lengths.last, []
        size = run.typical[0] if run else 0
        obstacle = self._runner.obstacles.get("a length that hits")
        if reach is Reach.NOT_MEASURABLE or not run:
            question = Question(
                Answer.UNKNOWN,
                obstacle
                or f"the server counted no reuse, and {size:,} tokens are too quick to time",
                "have the server count reused tokens (vLLM: --enable-prompt-tokens-details; "
                "SGLang: --enable-cache-report), or raise the budget",
            )
        elif reach is Reach.MISSED_SO_FAR:
            question = Question(
                Answer.UNKNOWN,
                f"no prompt of up to {size:,} tokens was reused, but some servers cache only "
                f"longer ones, and {obstacle or 'the budget or the context allows no more'}",
                f"raise --max-seconds and --max-tokens, to try {BEYOND_ANY_BLOCK:,} tokens",
            )
        else:
            question = Question(Answer.FAULTY, f"no prompt of up to {size:,} tokens was reused")
            evidence = "Nor was a prompt that went on from an answer"
            if reach is Reach.MISSED_BEYOND_ANY_BLOCK:
                evidence += ", and the server has no block that long."
                if self._is_chat and not self._has_both:
                    evidence += (
                        " With no raw completions to try, a chat template whose start changes "
                        "with each request would look the same."
                    )
                losses.append(Loss(run, Cause.NO_CACHE, evidence))
            else:
                evidence += (
                    ", and the server takes little more. Either it keeps no prompts, or its blocks "
                    "are too large for its context; no probe can tell which. "
                )
                evidence += advice.on_caching_that_may_be_off(self._runner.client.server.name)
                losses.append(Loss(run, None, evidence))
        return {RESEND: question, NEXT_TURN: question}, losses

    def _question(self, run: Run, condition: str = "") -> Question:
        reason = f"{condition}reused in {run.tally}"
        if habit(run) is not Habit.UNCLEAR:
            return Question(Answer.SOUND if habit(run) is Habit.ALWAYS else Answer.FAULTY, reason)
        if obstacle := self._runner.obstacles.get(run.probe.name):
            reason = f"{reason}, and then" if run.tries else f"{run.probe.name} was not tried:"
            to_settle = RUN_AGAIN
            if run.probe == self._agenda.long_answer() and obstacle != str(self._runner.failure):
                to_settle += ", or with fewer --answer-tokens if the server limits them"
            return Question(Answer.UNKNOWN, f"{reason} {obstacle}", to_settle)
        return Question(
            Answer.UNKNOWN,
            f"{reason}, which is too few or too mixed to tell",
            "run it again while nothing else uses the server",
        )

    def _unsteady(self, run: Run) -> Loss:
        often = self._runner.run_of(self._agenda.resend_often())
        # If a prompt that is sent twice always hits, one that is sent six times tells nothing.
        is_telling = self._habit(self._agenda.resend()) is not Habit.ALWAYS
        if is_telling and often.hits >= 2 and not often.misses:
            return Loss(run, Cause.REPLICAS, f"Sent six times, it was reused in {often.tally}.")
        return Loss(
            run,
            None,
            "Requests may go to several replicas, or other users' prompts may push ours out; no "
            "probe told which.",
        )

    def _lost_resend(self, run: Run) -> Loss:
        agenda = self._agenda
        if self._may_take_turns():
            return self._unsteady(run)
        if self._has_both and self._has_hit(agenda.resend().raw()):
            evidence = "Without the chat template it is reused, so each rendering differs early on."
            return Loss(run, Cause.TEMPLATE, evidence)
        was_told_apart = not self._has_both or self._has_missed(agenda.resend().raw())
        if was_told_apart and self._has_hit(agenda.continuation()):
            return Loss(run, Cause.NO_CHECKPOINT, "A prompt that goes on from an answer is reused.")
        return Loss(run, None, "No probe showed why.")

    def _lost_turn(self, run: Run, resend: Habit) -> Loss:
        agenda = self._agenda
        goes_on, goes_back = self._has_hit(agenda.continuation()), self._has_hit(agenda.edit())
        if resend is Habit.ALWAYS and self._is_chat and (goes_on or goes_back):
            parts = [PARTS[p] for p in agenda.parts() if self._has_hit(agenda.next_turn(without=p))]
            evidence = (
                "The cache reuses a prompt whose end was edited, so the turns must differ early on."
                if goes_back
                else "The cache can go on from an answer, so the earlier turn must have changed."
            )
            if parts:
                evidence += f" Without {' or without '.join(parts)}, the next turn is reused."
            return Loss(run, Cause.TEMPLATE, evidence)
        # Raw completions that bypass the cache miss too, so only the judged endpoint's count here.
        if resend is Habit.ALWAYS and not self._is_chat and self._has_missed(agenda.edit()):
            evidence = "A resend is reused, and a prompt whose end was edited is not."
            return Loss(run, Cause.WHOLE_PROMPTS, evidence)
        return Loss(
            run,
            None,
            "The template may change earlier turns, or the cache may reuse only whole prompts; no "
            "probe told which.",
        )

    def _may_take_turns(self) -> bool:
        """Whether resends may miss because replicas take requests in turn.

        Then next turns miss too. If they do not, the first resend has left a checkpoint for the
        later ones, as SGLang's cache of recurrent states does where prompts part.
        """
        is_turn_steady = self._habit(self._agenda.next_turn()) is Habit.ALWAYS
        return self._has_hit(self._agenda.resend_often()) and not is_turn_steady

    def _glance(self, probe: Probe, tries: int = 2) -> None:
        run = self._runner.run_of(probe)
        for _ in range(2 * tries):
            if run.hits + run.misses < tries:
                self._runner.measure(run)

    def _habit(self, probe: Probe) -> Habit:
        return habit(self._runner.run_of(probe))

    def _has_hit(self, probe: Probe) -> bool:
        run = self._runner.run_of(probe)
        return run.hits > run.misses

    def _has_missed(self, probe: Probe) -> bool:
        run = self._runner.run_of(probe)
        return run.misses > 0 and not run.hits
