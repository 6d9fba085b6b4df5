"""`kvcache plan --log`: what was really allocated and reused, and what went wrong."""

import argparse
import dataclasses
from collections.abc import Iterator, Mapping

import kvcache as kv
from kvcache._util import files
from kvcache._util.memory import describe
from kvcache.cli import options, output
from kvcache.servers.logs import LARGEST_LOG, read_log
from kvcache.servers.logs.loads import Load
from kvcache.servers.logs.record import Log, Request
from kvcache.servers.logs.verdict import Verdict, counted, judge

_HALVES = {"k": "keys", "v": "values"}
_MOST_SHOWN = 20  # requests
_LOUDER = "llama-server logs its caches only if it is started with `-lv 4`"
_NO_CAUSE = "the log does not say why"
_WHOLE_LOG = "give the server's log from its start, standard error included"


def run(arguments: argparse.Namespace) -> int:
    asked = {half: name for half, name in options.cache_types(arguments).items() if half in _HALVES}
    name = files.shown(arguments.log)
    with files.open_text(arguments.log, LARGEST_LOG, errors="replace") as text:
        log = read_log(text)
    loads, verdict = log.loads.done, judge(log)
    findings = list(_load_findings(loads, asked))
    has_load = any(each.has_size or each.failed or each.hit_rate is not None for each in loads)
    has_requests = verdict.requests or verdict.findings or log.evictions
    if not (has_load or has_requests) or (asked and not loads):
        raise kv.InvalidInputError(f"{name} shows no KV cache being allocated; {_advice(log)}")
    if asked and not findings:
        _require_formats(name, loads, asked)
    is_confirmed = not findings and any(
        load.states_formats and load.formats(half.upper())
        for load in loads
        for half in asked or load.asked
    )
    findings += verdict.findings
    summary = _summary(log, verdict, findings)
    if arguments.json:
        output.as_json(_as_json(log, verdict, findings) | {"summary": summary})
    else:
        for number, load in enumerate(loads, 1):
            _show_load(number, load)
        _show_requests(verdict, _unit(log))
        confirmation = ["the cache has the format that was asked for"] * is_confirmed
        guesses = [f"a guess, and no finding: {guess}" for guess in verdict.guesses]
        for line in confirmation + findings + guesses:
            output.say(f"{line[0].upper()}{line[1:].rstrip('.')}.")
            output.say()
        output.say(summary)
    return 1 if findings else 0


def _advice(log: Log) -> str:
    if log.is_quiet:
        return _LOUDER
    if log.server:
        return f"{_WHOLE_LOG}, and up to where {log.server} has loaded a model"
    return (
        f"{_WHOLE_LOG}. Logs of llama.cpp, Ollama, vLLM and SGLang are understood. {_LOUDER}, and "
        "may crash before it has logged why, as with a quantised V cache and `-fa off`"
    )


def _load_findings(loads: list[Load], asked: Mapping[str, str]) -> Iterator[str]:
    """What the command line asks for counts, and otherwise what the log says was asked for."""
    for number, load in enumerate(loads, 1):
        why = f" ({load.warnings[-1]})" if load.warnings else ""
        for half, wanted in sorted((asked or load.asked).items()):
            for found in set(load.formats(half.upper())) - {wanted}:
                yield (
                    f"load {number}: {_HALVES[half]} were asked for in {wanted}, "
                    f"but are in {found}{why}"
                )
        if load.failed:
            is_memory = "allocate buffer for" in (load.cause or "")
            what = "the cache could not be allocated" if is_memory else "the load failed"
            yield f"load {number}: {what}: {load.cause or _NO_CAUSE}"


def _require_formats(name: str, loads: list[Load], asked: Mapping[str, str]) -> None:
    if not all(load.states_formats for load in loads):
        raise kv.InvalidInputError(
            f"{name} shows a cache but not its format; give the whole log of the load, or "
            "leave the cache type out"
        )
    if not any(load.formats(half.upper()) for load in loads for half in asked):
        halves = " or ".join(_HALVES[half] for half in asked)
        raise kv.InvalidInputError(
            f"the model in {name} stores no {halves}, so their format has no effect"
        )


def _unit(log: Log) -> str:
    return "prefill batch" if log.has_batches else "request"


def _summary(log: Log, verdict: Verdict, findings: list[str]) -> str:
    """The last line: what the log showed, and what it did not."""
    loads, requests = log.loads.done, verdict.requests
    shown, unknown = [], []
    if loads:
        shown.append(counted(len(loads), "load"))
    if not any(load.has_size or load.failed for load in loads):
        unknown.append("the cache's size" + f" ({_LOUDER})" * log.is_quiet)
    if log.ends_in_a_load:
        unknown.append("that the last load finished")
    if requests:
        total = sum(each.prompt_tokens or each.reused_tokens or 0 for each in requests)
        reused = sum(each.reused_tokens or 0 for each in requests)
        about = "about " * any(each.is_estimate or not each.prompt_tokens for each in requests)
        shown.append(
            f"{counted(len(requests), _unit(log))}, which reused {about}{reused:,} of "
            f"{total:,} tokens"
        )
        if again := sum(map(_computed_again, requests)):
            shown.append(f"about {again:,} tokens that matched and were computed again")
        if unmatched := sum(each.matched_tokens is None for each in requests):
            unknown.append(f"whether {counted(unmatched, _unit(log))} could have reused more")
        if unread := len(log.requests) - len(requests):
            unknown.append(f"the reuse of {counted(unread, 'other request')}")
    elif loads and loads[-1].hit_rate is not None:
        shown.append(f"a hit rate of {loads[-1].hit_rate:.1%}")
        unknown.append("whether more could have been reused")
    elif not (loads and loads[-1].failed):
        hint = " (Ollama's Go runners log it with OLLAMA_DEBUG=1)" * (log.server == "Ollama")
        unknown.append(f"any request's reuse{hint}")
    if log.evictions:
        shown.append(f"{counted(log.evictions, 'eviction')} from the host's prompt cache")
    result = counted(len(findings), "finding") if findings else "No findings"
    result += f" and {counted(len(verdict.guesses), 'guess')}" * bool(verdict.guesses)
    parts = [(" The log shows", shown), (" It does not show", unknown)]
    return f"{result}." + "".join(f"{head}: {'; '.join(each)}." for head, each in parts if each)


def _computed_again(request: Request) -> int:
    """Leaves out what is within rounding, and the few tokens that a server always computes."""
    again = (request.matched_tokens or 0) - (request.reused_tokens or 0)
    return again if again >= max(64, (request.prompt_tokens or 0) / 1000) else 0


def _as_json(log: Log, verdict: Verdict, findings: list[str]) -> dict[str, object]:
    loads = log.loads.done
    return {
        "total_bytes": loads[-1].nbytes if loads else None,
        "loads": [
            {"k": load.formats("K"), "v": load.formats("V"), "total_bytes": load.nbytes}
            | dataclasses.asdict(load)
            for load in loads
        ],
        "requests": [
            {
                "prompt_tokens": request.prompt_tokens,
                "reused_tokens": request.reused_tokens,
                "is_estimate": request.is_estimate,
                "cached_tokens": request.matched_tokens if number in verdict.causes else None,
                "cause": verdict.causes.get(number),
            }
            for number, request in enumerate(verdict.requests, 1)
        ],
        "findings": findings,
        "guesses": verdict.guesses,
    }


def _show_load(number: int, load: Load) -> None:
    sizes = [describe(load.nbytes)] if load.nbytes else []
    sizes += [f"{load.tokens:,} tokens"] if load.tokens else []
    model = f" ({load.model})" if load.model else ""
    no_size = "no cache" if load.failed or load.has_size else "size not logged"
    output.say(f"Load {number}{model}: {', '.join(sizes) or no_size}")
    for pool in load.pools:
        formats = [f"{half} in {name}" for half, name in pool.formats.items()]
        shape = (
            [f"{pool.cells:,} cells, {pool.layers} layers"] if pool.cells and pool.layers else []
        )
        facts = [describe(pool.nbytes), *(formats or ["format not logged"]), *shape]
        output.say(f"{'draft, ' * pool.draft}{pool.kind}: {', '.join(facts)}", "  ")
    if not (load.pools or load.failed):
        output.say(f"K and V in {load.requested}" if load.requested else "format not logged", "  ")
    for device, nbytes in load.devices.items():
        output.say(f"on {device}: {describe(nbytes)}", "  ")
    if load.prefix_caching is not None:
        output.say(f"prefix caching: {'on' if load.prefix_caching else 'off'}", "  ")
    if load.block_size:
        output.say(f"block size: {counted(load.block_size, 'token')}", "  ")
    if load.hit_rate is not None:
        output.say(f"last hit rate: {load.hit_rate:.1%}", "  ")
    if load.failed:
        output.say(f"failed: {load.cause or _NO_CAUSE}", "  ")
    for warning in load.warnings:
        output.say(f"warning: {warning}", "  ")
    output.say()


def _show_requests(verdict: Verdict, unit: str) -> None:
    if not verdict.requests:
        return
    if len(verdict.requests) > _MOST_SHOWN:
        output.say(f"The last {_MOST_SHOWN} of {counted(len(verdict.requests), unit)}:")
    rows = [
        [
            number,
            _figure(each.prompt_tokens, each.is_estimate),
            _figure(each.matched_tokens, each.match_is_rounded),
            _figure(each.reused_tokens, each.is_estimate),
            "lost" * (number in verdict.causes),
        ]
        for number, each in list(enumerate(verdict.requests, 1))[-_MOST_SHOWN:]
    ]
    output.table([unit, "prompt", "matched", "reused", ""], rows, left=0)
    output.say()


def _figure(count: int | None, is_estimate: bool) -> str:
    return "?" if count is None else f"{'~' * is_estimate}{count:,}"
