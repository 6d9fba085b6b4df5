"""Take the steps of a check in order, the main questions first, and write the report."""

import functools

from kvcache.servers import advice
from kvcache.servers.agenda import Agenda, Probe
from kvcache.servers.agreement import ByLogprobs, Verdict
from kvcache.servers.client import Client
from kvcache.servers.discovery import PARTS
from kvcache.servers.lengths import LengthSearch, Reach
from kvcache.servers.report import Finding, Report, Result
from kvcache.servers.reuse import LEAST_TRIES, Habit, Loss, ReuseCheck, habit
from kvcache.servers.runner import Run, Runner
from kvcache.servers.script import write_script
from kvcache.servers.warm_output import OUTPUT, OutputCheck, WrongOutput

# Behind two replicas, this many hits in a row come by luck once in a thousand runs.
_RESEND_HITS, _NEXT_TURN_HITS = 6, 4
_OTHERS = 4, 16, 64  # prompts that are sent to push one out
_PAST_THE_GAP = 0.5  # of a prompt that has lost its middle. The part before the gap is a seventh
_SHOWN_CHARACTERS = 60
_OUTPUT_OF = "the output of "


class Examination:
    """Owns the `report`, which holds what was learnt even if the server stops answering."""

    def __init__(self, client: Client) -> None:
        self._client, server, safe = client, client.server, client.connection.safe
        model = server.model
        self.report = Report(
            server.name, safe(server.version), model and safe(model), safe(server.main.path)
        )
        self._runner = Runner(client)

    @property
    def failure(self) -> Exception | None:
        """What ended the examination early."""
        return self._runner.failure

    def run(self, prompt_tokens: int | None, answer_tokens: int | None) -> None:
        runner = self._runner
        self._agenda = agenda = Agenda(self._client, prompt_tokens, answer_tokens)
        self._lengths = lengths = LengthSearch(runner, agenda)
        self._reuse, self._output = ReuseCheck(runner, agenda, lengths), OutputCheck(runner, agenda)
        runner.attempt("a length that hits", lengths.search)
        if lengths.reach is Reach.HIT:
            self._ask_main_questions()
            self._look_further()
        elif lengths.reach in (Reach.NOT_MEASURABLE, Reach.MISSED_SO_FAR):
            # A hit that we cannot see may still be wrong.
            runner.attempt("the controls", self._output.gather_controls)
            runner.attempt("small faults in warm output", self._output.gather_proof)
            for probe in agenda.resend(), agenda.long_answer():
                self._compare(probe)
            self._look_further()
        self._write_report()

    def _ask_main_questions(self) -> None:
        agenda, reuse, output, attempt = (
            self._agenda,
            self._reuse,
            self._output,
            self._runner.attempt,
        )
        resend, turn, long = agenda.resend(), agenda.next_turn(), agenda.long_answer()
        for probe in resend, turn:
            attempt(probe.name, functools.partial(reuse.gather, probe, LEAST_TRIES))
        attempt("the cause of lost reuse", reuse.gather_causes)
        attempt("a cold run", lambda: self._runner.learn_to_run_cold(agenda.prompt))
        attempt("the controls", output.gather_controls)
        self._compare(resend)
        attempt("small faults in warm output", output.gather_proof)
        self._compare(long)
        attempt(long.name, reuse.gather_long_answer)
        # A template that loses the turn may also render its cold run otherwise, as with a time.
        is_lost = habit(self._runner.run_of(turn)) in (Habit.NEVER, Habit.SOMETIMES)
        if self._runner.can_run_cold and not is_lost:
            self._compare(turn)
        for probe, hits in (resend, _RESEND_HITS), (turn, _NEXT_TURN_HITS):
            if not self.failure:
                attempt(probe.name, functools.partial(reuse.gather, probe, hits))
        if not self.failure:
            attempt("the cause of lost reuse", reuse.gather_causes)

    def _look_further(self) -> None:
        agenda = self._agenda
        for probe in agenda.shared_prefix(), agenda.edit(), agenda.return_after_another():
            self._compare(probe)
            self._measure(probe)
        for probe in *agenda.repeats(), agenda.side_by_side():
            self._compare(probe)
        self._measure(agenda.lost_middle())
        if not self._output.wrong_runs():
            self._push_out()

    def _push_out(self) -> None:
        """Send ever more other prompts in between, until ours is gone or the budget is near."""
        client, size = self._client, self._agenda.prompt
        for others in _OTHERS:
            probe, tokens = self._agenda.pushed_out(others), (others + 8) * size
            if name := client.connection.shortage(
                others + 8, tokens, 2 * tokens * client.prompt_rate
            ):
                self._runner.obstacles[probe.name] = f"--max-{name} leaves too little for it"
                return
            self._compare(probe)
            if self._output.wrong_runs() or self._runner.run_of(probe).misses or self.failure:
                return

    def _compare(self, probe: Probe) -> None:
        self._runner.attempt(_OUTPUT_OF + probe.name, functools.partial(self._output.gather, probe))

    def _measure(self, probe: Probe) -> None:
        run = self._runner.run_of(probe)
        if self._lengths.reach is Reach.HIT and not (run.hits or run.misses):
            self._runner.attempt(probe.name, functools.partial(self._runner.measure, run))

    def _write_report(self) -> None:
        report, runner, judge = self.report, self._runner, self._output.judge
        report.questions, losses = self._reuse.conclude()
        report.questions[OUTPUT], wrong = self._output.conclude()
        report.findings = [*map(self._lost_reuse, losses), *map(self._wrong, filter(None, [wrong]))]
        runs = [run for run in runner.runs.values() if run.tries]
        if self._lengths.last and self._lengths.reach is not Reach.HIT:
            runs = [self._lengths.last, *runs]
        report.probes = list(map(self._result, runs))
        if any(each.tries for each in report.probes):
            report.reuse_measured_by = runner.meter.method
        report.output_compared_by = judge.method if judge else None
        report.logprob_limit = round(judge.limit, 4) if isinstance(judge, ByLogprobs) else None
        tries = runner.run_of(self._agenda.lost_middle()).tries
        if any((runner.meter.share(each) or 0) > _PAST_THE_GAP for each in tries):
            report.approximations.append(advice.on_lost_middle(report.server))
        report.not_checked = self._limits()

    def _result(self, run: Run) -> Result:
        verdict = self._output.verdict(run)
        if verdict is Verdict.SAME and not self._output.was_hit(run):
            verdict = None  # two cold runs agree, whatever the cache does
        hits, tries = run.hits, run.hits + run.misses
        return Result(run.probe.name, *run.typical, hits, tries, verdict, self._output.gap(run))

    def _limits(self) -> list[str]:
        agenda, runner, main, lines = self._agenda, self._runner, self._client.server.main, []
        if agenda.shortened_by:
            lines.append(
                f"prompts above {agenda.prompt:,} tokens and answers above {agenda.answer:,}: "
                f"{agenda.shortened_by} allows no more"
            )
        if not main.dialect.is_chat:
            lines.append("chat, and so the chat template: the server does not answer it")
        elif absent := [words for part, words in PARTS.items() if part not in agenda.parts()]:
            lines.append(f"a chat with {' or '.join(absent)}: it was refused, or is too long")
        long = runner.run_of(agenda.long_answer())
        said = long.trials[0][0].reference.answer_tokens if long.trials else None
        if said and 2 * said + 8 < long.probe.arguments[1]:
            lines.append(f"{long.probe.name}: the model stopped after {said} tokens")
        if self._lengths.reach is Reach.HIT and not runner.can_run_cold:
            lines.append(
                "the output of a next turn, and of the new end of an edited prompt: the server was "
                "not seen to bypass its cache, so there is no cold run to compare with"
            )
        steps: dict[str, dict[str, None]] = {}  # by their obstacle, in order and each once
        for step, obstacle in runner.obstacles.items():
            run = runner.runs.get(step.removeprefix(_OUTPUT_OF))
            steps.setdefault(obstacle, {})[run.probe.name if run and not run.tries else step] = None
        return lines + [f"{'; '.join(names)}: {obstacle}" for obstacle, names in steps.items()]

    def _lost_reuse(self, loss: Loss) -> Finding:
        run, meter = loss.run, self._runner.meter
        size, reused = run.typical
        message = (
            f"The {run.probe.name} was reused in {run.tally}, by {meter.method}, though the server "
            f"had just computed its {size:,} tokens. {loss.evidence} "
            f"{advice.on_lost_reuse(self.report.server, loss.cause)}"
        )
        script = write_script(self._client, run.probe, "reuse", self._runner.can_run_cold)
        return Finding(
            "reuse", run.probe.name, message.strip(), size, reused or 0, script, loss.cause
        )

    def _wrong(self, wrong: WrongOutput) -> Finding:
        probe, redact = wrong.run.probe, self._client.connection.redact
        why = advice.on_wrong_output(self.report.server, wrong.cause)
        message = f"A warm answer is not what a cold run gives. {wrong.evidence} {why}"
        cold, warm = redact(wrong.example.reference.text), redact(wrong.example.warm.text)
        parts_at = next(
            (at for at, (a, b) in enumerate(zip(cold, warm, strict=False)) if a != b), 0
        )
        shown = slice(max(parts_at + _SHOWN_CHARACTERS // 2, _SHOWN_CHARACTERS))
        script = write_script(self._client, probe, "logits", self._runner.can_run_cold)
        return Finding("logits", probe.name, message, cold[shown], warm[shown], script, wrong.cause)
