"""Is a warm answer the one that a cold run gives?

It is faulty if one probe's answers are wrong again and again. It is sound only if there were hits,
none differed beyond rounding, and faults that we planted in cold prompts did show.
"""

import dataclasses
from statistics import median
from typing import NamedTuple

from kvcache.servers import probes
from kvcache.servers.agenda import Agenda, Probe
from kvcache.servers.agreement import (
    ByLogprobs,
    ByText,
    Controls,
    Difference,
    Verdict,
    compare,
    median_gap,
)
from kvcache.servers.client import SHORT_ANSWER
from kvcache.servers.dialects import Reply
from kvcache.servers.report import RUN_AGAIN, Answer, Cause, Question
from kvcache.servers.reuse import Habit, habit
from kvcache.servers.runner import Run, Runner

OUTPUT = "warm output"
_CONTROLS = 5
_PLANTED_AT = 0.15, 0.5, 0.85  # where among a prompt's words each trial's fault is
_PLANTED_ONE_IN = 20
_MOST_CONFIRMED = 3  # one fault often shows in every probe


class WrongOutput(NamedTuple):
    """What a finding is made from."""

    run: Run
    cause: Cause | None
    evidence: str
    example: Difference


class OutputCheck:
    def __init__(self, runner: Runner, agenda: Agenda) -> None:
        self._runner, self._agenda, self._client = runner, agenda, runner.client
        self._controls = Controls()
        self._planted: dict[str, list[Difference]] = {}
        self.judge: ByLogprobs | ByText | None = None

    def gather_controls(self) -> None:
        client, controls = self._client, self._controls
        while len(controls.repeated) < 4:
            prompt = "AT"[len(controls.repeated) // 2]
            _, first, *others = (client.ask(prompt, cold=True) for _ in range(4))
            controls.repeated += [self._compare(first, other) for other in others]
        raw = client.server.raw
        has_logprobs = any(each.gap is not None for each in controls.repeated)
        # Only raw completions go on from the middle of an answer. Nor do they dwell on the first
        # letters, as the answer in a chat may.
        is_raw = raw is not None
        while len(controls.restarted) < _CONTROLS:
            prompt = client.text(self._agenda.short_resend().arguments[0])
            first = client.ask(prompt, tokens=2 * SHORT_ANSWER, raw=is_raw)
            if is_raw and has_logprobs and not first.choices:
                is_raw = False
                continue
            if is_raw and self._runner.can_run_cold and (split := self._split(prompt, first)):
                controls.split.append(split)
            restarted = client.ask(self._restarted(prompt), cold=True, raw=is_raw)
            controls.restarted.append(self._compare(first, restarted))
        if 2 * len(controls.split) < _CONTROLS:
            controls.split.clear()
        self.judge = (ByLogprobs if has_logprobs else ByText)(controls)

    def gather_proof(self) -> None:
        """Try prompts whose every word matters to the answer, until one settles the question."""
        agenda, server = self._agenda, self._client.server
        has_both = server.raw not in (None, server.main)
        candidates = [agenda.recital(), *[agenda.recital().raw()] * has_both]
        if isinstance(self.judge, ByLogprobs):  # these are cheap, but seldom change a word
            candidates[:0] = [agenda.shuffle(), *[agenda.short_resend().raw()] * has_both]
        for probe in candidates:
            if not self._is_settled():
                self._gather_with_planted(probe)
        was_hit = self.was_hit(self._runner.run_of(agenda.recital()))
        if not (self._is_settled() or was_hit) and self._is_resend_steady():
            self._gather_with_planted(agenda.recital(is_long=True))

    def gather(self, probe: Probe) -> None:
        """One trial, and more until its verdict is sure."""
        run = self._runner.run_of(probe)
        if not run.trials:
            self._runner.compare(run)
        while self.judge and self.verdict(run) is Verdict.UNSURE:
            if len(self._series(run)) >= self.judge.most_trials:
                return
            if len(self.wrong_runs()) >= _MOST_CONFIRMED:
                return
            self._runner.compare(run)

    def verdict(self, run: Run) -> Verdict | None:
        """Of the differences alone, whether or not there was a hit."""
        series = self._series(run)
        return self.judge.verdict(series) if self.judge and series else None

    def gap(self, run: Run) -> float | None:
        gaps = sorted(each.gap for each in self._series(run) if each.gap is not None)
        return round(gaps[len(gaps) // 2], 4) if gaps else None

    def was_hit(self, run: Run) -> bool:
        """A long recital's answer hides its hit from the clock, but it is a resend as any other."""
        is_timed_resend = run.probe == self._agenda.recital(True) and not run.meter.is_counted
        return run.hits > 0 or (is_timed_resend and self._is_resend_steady())

    def wrong_runs(self) -> list[Run]:
        return self._runs_with(Verdict.WRONG)

    def conclude(self) -> tuple[Question, WrongOutput | None]:
        if wrong := self.wrong_runs():
            names = "; ".join(run.probe.name for run in wrong)
            return Question(Answer.FAULTY, f"wrong in: {names}"), self._explain(wrong)
        if unsure := self._runs_with(Verdict.UNSURE):
            reason = f"the output of {unsure[0].probe.name} differed, too seldom or little to judge"
            return Question(Answer.UNKNOWN, reason, RUN_AGAIN), None
        if self._proof():
            reason = (
                "as in a cold run, where a change to 5% of the words anywhere in a prompt showed"
            )
            return Question(Answer.SOUND, reason), None
        return self._why_not_known(), None

    def _why_not_known(self) -> Question:
        obstacles = self._runner.obstacles
        if not any(run.hits for run in self._runner.runs.values()):
            reason = "no request was seen to hit the cache"
            return Question(Answer.UNKNOWN, reason, "run it again once reuse is shown")
        if obstacle := obstacles.get("the controls") or obstacles.get(
            "small faults in warm output"
        ):
            return Question(Answer.UNKNOWN, obstacle, RUN_AGAIN)
        if not any(self.was_hit(self._runner.runs[name]) for name in self._planted):
            reason = "the prompts that would show a small fault were not seen to hit the cache"
            return Question(Answer.UNKNOWN, reason, "run it again once a resend is reused")
        if self._planted.get(self._agenda.recital(is_long=True).name):
            return Question(
                Answer.UNKNOWN,
                "no warm answer was wrong, but only long prompts were seen to hit the cache, and "
                "this model's answer does not show a change to 5% of one",
                "have the server count reused tokens and give logprobs, or cache smaller blocks",
            )
        return Question(
            Answer.UNKNOWN,
            "no warm answer was wrong, but a change to 5% of a prompt does not stand out from how "
            "much this server's answers vary",
            "try a model that follows instructions, less quantisation, or a server that gives "
            "logprobs and repeats itself",
        )

    def _explain(self, wrong: list[Run]) -> WrongOutput:
        assert self.judge
        run = next((each for each in wrong if self._cause(each)), wrong[0])
        series, badness = self._series(run), self.judge.badness
        example = max(series, key=lambda each: (each.parted, badness(each)))
        return WrongOutput(run, self._cause(run), self.judge.evidence(series), example)

    def _cause(self, run: Run) -> Cause | None:
        """A probe names a cause only if a plain resend, which lacks that one thing, was right."""
        plain = self._runner.run_of(self._agenda.resend())
        if not self.judge or self.verdict(plain) is not Verdict.SAME or not plain.hits:
            return None
        # A small fault in every hit is found by some probes and missed by others, by chance.
        right, wrong = (median(map(self.judge.badness, self._series(e))) for e in (plain, run))
        short = self._agenda.shuffle(), self._agenda.short_resend().raw()
        if wrong < 3 * right or any(each.probe in short for each in self.wrong_runs()):
            return None
        if run.probe == self._agenda.long_answer():
            return Cause.MOVED_STATE
        resends = probes.resend, probes.shuffle, probes.recital, probes.repeats
        if any(each.probe.function in resends for each in self.wrong_runs()):
            return None
        return {
            probes.parting: Cause.KEPT_TOO_MUCH,
            probes.return_after_another: Cause.RESTORE,
            probes.pushed_out: Cause.RESTORE,
            probes.side_by_side: Cause.BATCH,
        }.get(run.probe.function)

    def _gather_with_planted(self, probe: Probe) -> Run:
        run, planted = self._runner.run_of(probe), self._planted.setdefault(probe.name, [])
        while len(run.trials) < len(_PLANTED_AT):
            self._runner.compare(run)
        self.gather(probe)
        if self.verdict(run) is Verdict.SAME and self.was_hit(run):
            for trial, place in list(zip(run.trials, _PLANTED_AT, strict=False))[len(planted) :]:
                planted.append(self._plant(probe, trial[0].reference, place))
        return run

    def _plant(self, probe: Probe, reference: Reply, place: float) -> Difference:
        """What a cold run gives with 5% of the words changed, as a stale cache would have them.

        Where the cache cannot be bypassed, the words before the change may be reused. A fault in
        them moves the warm runs just as far, so it cannot make this one stand out from those.
        """
        *turns, last = reference.turns
        label, *words = last.split(" ")
        count = max(round(len(words) / _PLANTED_ONE_IN), 1)
        start = round(place * (len(words) - count - 1))
        for at in range(start, start + count):
            words[at] = self._client.text.other_word(words[at])
        turns.append(" ".join([label, *words]))
        tokens = reference.tokens_asked
        changed = self._client.ask(*turns, tokens=tokens, cold=True, raw=probe.is_raw)
        return self._compare(reference, changed)

    def _proof(self) -> Run | None:
        """A probe that was right on its hits, and would not have been with a small fault."""
        runs = [self._runner.runs[name] for name in self._planted]
        runs = [run for run in runs if len(self._planted[run.probe.name]) == len(_PLANTED_AT)]
        # Raw completions meet the same cache, and a small model's answer to them tells more. They
        # count only if the judged endpoint's own warm runs are nearer the cold than its planted.
        judged = [run for run in runs if not run.probe.is_raw]
        planted = [each for run in judged for each in self._planted[run.probe.name]]
        warm = [each for run in judged for each in self._series(run)]
        if median_gap(planted) <= 1.5 * median_gap(warm):
            runs = judged
        judge = self.judge
        for run in runs:
            if judge and judge.can_tell(self._planted[run.probe.name], self._series(run)):
                return run
        return None

    def _is_settled(self) -> bool:
        return bool(self.wrong_runs() or (self._proof() and not self._runs_with(Verdict.UNSURE)))

    def _split(self, prompt: str, first: Reply) -> Difference | None:
        """Prefill the first half of an answer that was decoded, and compare what follows."""
        middle = len(first.text) // 2
        cut = max(first.text.rfind(" ", 0, middle + 1), 0) or middle
        rest = self._client.ask(prompt + first.text[:cut], cold=True, raw=True)
        skipped = rest.size - first.size
        is_aligned = first.prompt_tokens and 0 < skipped < (first.answer_tokens or 0)
        if not is_aligned or (rest.cached_tokens or 0) > first.size / 4:
            return None
        tail = dataclasses.replace(first, text=first.text[cut:], choices=first.choices[skipped:])
        return self._compare(tail, rest)

    def _series(self, run: Run) -> list[Difference]:
        """The differences that decide a run's verdict. Empty answers decide nothing."""
        if not (self.judge and run.trials):
            return []
        badness = self.judge.badness
        if run.probe.function is probes.pushed_out:  # its prompts are alike and independent
            series = [each for trial in run.trials for each in trial[1:]]
        else:  # picking each trial's worst pair would make rounding look larger than it is
            by_pair = zip(*run.trials, strict=False)
            series = list(max(by_pair, key=lambda pair: sum(map(badness, pair))))
        if isinstance(self.judge, ByLogprobs):
            return [each for each in series if each.gap is not None]
        return [each for each in series if each.tokens]

    def _runs_with(self, verdict: Verdict) -> list[Run]:
        return [run for run in self._runner.runs.values() if self.verdict(run) is verdict]

    def _is_resend_steady(self) -> bool:
        return habit(self._runner.run_of(self._agenda.resend())) is Habit.ALWAYS

    def _restarted(self, prompt: str) -> str:
        """With another sixth letter. The very first token matters far more than any other."""
        return prompt[:5] + ("Q" if prompt[5] != "Q" else "Z") + prompt[6:]

    def _compare(self, reference: Reply, other: Reply) -> Difference:
        return compare(reference, other, self._client.text.characters_per_token)
