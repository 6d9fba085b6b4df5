"""Run the probes against a server, and decide what is a finding.

Nothing is a finding until it has happened again with a fresh prompt, since other users' requests
can evict ours, and any one timing can be slow.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

from kvcache.servers import advice, agreement, probes
from kvcache.servers.agenda import TELLING_PROMPT, Probe, Reuse, Sizes, agenda, choose_sizes
from kvcache.servers.agreement import Difference, Verdict
from kvcache.servers.client import Client
from kvcache.servers.connection import BadReply, OverBudget, Unreachable
from kvcache.servers.dialects import Reply
from kvcache.servers.meter import CLOCK, COUNT, Meter
from kvcache.servers.report import Finding, Report, Result
from kvcache.servers.script import write_script

_MOST_CONFIRMED = 3  # one fault often shows in every probe
_CLEAR_MISS = 0.35  # by timing; the later tokens of a prompt take longer than the earlier ones
_SHOWN_CHARACTERS = 60
_MOST_SERVER_ERRORS = 3  # probes in a row

Judge = agreement.ByLogprobs | agreement.ByText


@dataclass
class _Run:
    """A probe, and what its trials have shown so far."""

    probe: Probe
    result: Result
    trials: list[list[Difference]] = field(default_factory=list)
    share: float | None = None
    """The most that any trial reused."""
    is_reuse_settled: bool = False


class Examination:
    """Owns the `report`, which holds what was learnt even if the server stops answering."""

    def __init__(self, client: Client) -> None:
        self._client, server, safe = client, client.server, client.connection.safe
        model = server.fields.get("model")
        self.report = Report(server.name, safe(server.version), model and safe(model))
        self.failure: Exception | None = None
        """What ended the examination early."""
        self._runs: list[_Run] = []
        self._controls: list[Difference] = []
        self._server_errors = 0

    def run(self, prompt_tokens: int | None, answer_tokens: int | None) -> None:
        sizes = choose_sizes(self._client, prompt_tokens, answer_tokens)
        self._meter = Meter(self._client, sizes.prompt)
        self.report.reuse_measured_by = self._meter.method
        self._note_limits(sizes)
        self._attempt("the controls", self._run_controls)
        for probe in agenda(sizes):
            self._attempt(probe.name, functools.partial(self._run_probe, probe))
        self._judge_reuse()
        self._judge_output()

    def _attempt(self, name: str, action: Callable[[], None]) -> None:
        cause = self.failure
        if not cause:
            try:
                action()
                self._server_errors = 0
                return
            except BadReply as error:
                cause = error
                self._server_errors = self._server_errors + 1 if error.status >= 500 else 0
                if self._server_errors == _MOST_SERVER_ERRORS:  # a proxy answers for a dead server
                    cause = self.failure = Unreachable(f"the server has stopped working: {error}")
            except (OverBudget, Unreachable) as error:
                cause = self.failure = error
        self.report.not_checked.append(f"{name}: {cause}")

    def _note_limits(self, sizes: Sizes) -> None:
        note = self.report.not_checked.append
        if sizes.shortened_by:
            note(
                f"prompts above {sizes.prompt:,} tokens and answers above {sizes.answer:,}: "
                f"{sizes.shortened_by} allows no more"
            )
        if not self._meter.method:
            note(
                "reuse: the server gives no count that was ever above 0, and a cold prompt is too "
                "quick to time; try a larger --prompt-tokens"
            )
        elif sizes.prompt < TELLING_PROMPT:
            note(f"reuse: a miss on a prompt under {TELLING_PROMPT} tokens proves nothing")
        if not self._meter.can_run_cold:
            note(
                "a cold run of the next turn, the shared prefix and the edit: the server was not "
                "seen to bypass its cache, so each may have been compared with another warm run"
            )

    def _run_controls(self) -> None:
        """Repeats with next to nothing to reuse show whether the server repeats itself at all."""
        for prompt in "AT":
            _, first, *others = (self._client.ask(prompt, cold=True) for _ in range(4))
            self._controls += [self._compare(first, other) for other in others]

    def _compare(self, reference: Reply, warm: Reply) -> Difference:
        return agreement.compare(reference, warm, self._client.characters_per_token)

    def _trial(self, probe: Probe) -> list[Difference]:
        pairs = probe.function(self._client.ask, self._client.text, *probe.arguments)
        return [self._compare(*pair) for pair in pairs]

    def _run_probe(self, probe: Probe) -> None:
        trial = self._trial(probe)
        first, warm = trial[0].reference, trial[0].warm
        run = _Run(probe, Result(probe.name, warm.prompt_tokens or probe.size), [trial])
        self._runs.append(run)
        self.report.probes.append(run.result)
        said = first.answer_tokens
        if probe.function is probes.resend and said and 2 * said + 8 < probe.arguments[1]:
            self.report.not_checked.append(f"{probe.name}: the model stopped after {said} tokens")
        is_counted = self._meter.method == COUNT
        if is_counted or (self._meter.method and probe.reuse is not Reuse.INCIDENTAL):
            self._measure(run, warm, tries=3 if probe.reuse is Reuse.REQUIRED else 2 - is_counted)

    def _measure(self, run: _Run, warm: Reply, tries: int) -> None:
        """Keep the best of the tries, and stop at a hit."""
        probe, client = run.probe, self._client
        for number in range(tries):
            if number or self._meter.method == CLOCK:
                ask = functools.partial(client.ask, tokens=1)
                warm = probe.function(ask, client.text, *probe.arguments)[0][1]
            size = warm.prompt_tokens or probe.size
            if (share := self._meter.share(warm, size)) is None:
                raise BadReply("the server did not say how much it reused")
            if run.share is None or share > run.share:
                run.share = share
                run.result.prompt_tokens, run.result.reused_tokens = size, round(share * size)
            if run.share >= 0.5:
                break
        run.is_reuse_settled = True

    def _judge_reuse(self) -> None:
        required = [r for r in self._runs if r.probe.reuse is Reuse.REQUIRED and r.is_reuse_settled]
        missed = [run for run in required if (run.share or 0) < 0.5]
        for run in missed:
            probe, size, reused = run.probe, run.result.prompt_tokens, run.result.reused_tokens or 0
            is_timed = self._meter.method != COUNT
            if is_timed and reused > _CLEAR_MISS * size:
                self.report.not_checked.append(
                    f"{probe.name}: it took about half a cold run's time, which is neither a clear "
                    "hit nor a clear miss"
                )
                continue
            why = advice.on_lost_reuse(self.report.server, probe, len(missed) < len(required))
            message = (
                f"The {probe.name} reused {'about ' * is_timed}{reused:,} of its {size:,} tokens "
                f"at best in 3 trials, by {self._meter.method}, though the server had just "
                f"computed them. {why}"
            )
            self._find("reuse", probe, message, size, reused)

    def _judge_output(self) -> None:
        firsts = [each for run in self._runs for each in run.trials[0]]
        has_logprobs = any(each.gap is not None for each in firsts)
        judge = (agreement.ByLogprobs if has_logprobs else agreement.ByText)(self._controls, firsts)
        self.report.output_compared_by = "logprobs" if has_logprobs else "text"
        if judge.doubt:
            self.report.not_checked.append(judge.doubt)
        for run in sorted(self._runs, key=lambda run: run.probe.size):  # the cheapest first
            if not any(each.tokens or each.gap is not None for each in run.trials[0]):
                self.report.not_checked.append(f"the output of {run.probe.name}: it was empty")
                continue
            if self._verdict(run, judge) is Verdict.UNSURE:
                name = f"whether the different output of {run.probe.name} is wrong"
                self._attempt(name, functools.partial(self._confirm, name, run, judge))

    def _verdict(self, run: _Run, judge: Judge) -> Verdict:
        worst = _worst_pair(run, judge)
        run.result.output = verdict = judge.verdict(worst)
        gaps = sorted(each.gap for each in worst if each.gap is not None)
        run.result.logprob_gap = round(gaps[len(gaps) // 2], 4) if gaps else None
        return verdict

    def _confirm(self, name: str, run: _Run, judge: Judge) -> None:
        if sum(each.rule == "logits" for each in self.report.findings) >= _MOST_CONFIRMED:
            self.report.not_checked.append(f"{name}: it is likely the fault already found")
            return
        while (verdict := self._verdict(run, judge)) is Verdict.UNSURE:
            if len(run.trials) == judge.most_trials:
                self.report.not_checked.append(f"{name}: rounding could explain it")
                return
            run.trials.append(self._trial(run.probe))
        if verdict is Verdict.WRONG:
            trials = _worst_pair(run, judge)
            why = advice.on_wrong_output(self.report.server, run.probe)
            message = f"A warm answer is not what a cold run gives. {judge.evidence(trials)} {why}"
            worst = max(trials, key=lambda each: (each.parted, judge.badness(each)))
            texts = (self._client.connection.redact(r.text) for r in (worst.reference, worst.warm))
            self._find("logits", run.probe, message, *(t[:_SHOWN_CHARACTERS] for t in texts))

    def _find(self, rule: str, probe: Probe, message: str, *values: int | str) -> None:
        expected, actual = values
        script = self._client.connection.redact(write_script(self._client, probe, rule))
        self.report.findings.append(Finding(rule, probe.name, message, expected, actual, script))


def _worst_pair(run: _Run, judge: Judge) -> list[Difference]:
    """Follow the one pair that differs most over all trials: picking each trial's worst pair
    would make rounding look larger than it is."""
    by_pair = list(zip(*run.trials, strict=True))
    return list(max(by_pair, key=lambda pair: sum(map(judge.badness, pair))))
