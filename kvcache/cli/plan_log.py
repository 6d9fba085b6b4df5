"""`kvcache plan --log`: what was really allocated and reused, and what went wrong."""

import argparse
import collections
import dataclasses
from collections.abc import Iterator, Mapping

import kvcache as kv
from kvcache._util import files
from kvcache._util.memory import describe
from kvcache.cli import options, output
from kvcache.servers.logs import LARGEST_LOG, Log, read_log
from kvcache.servers.logs.loads import Load
from kvcache.servers.logs.requests import Request

_HALVES = {"k": "keys", "v": "values"}
_MOST_SHOWN = 20  # requests
_LOUDER = "llama-server logs its caches only if it is started with `-lv 4`"


def run(arguments: argparse.Namespace) -> int:
    asked = {half: name for half, name in options.cache_types(arguments).items() if half in _HALVES}
    name = files.shown(arguments.log)
    with files.open_text(arguments.log, LARGEST_LOG, errors="replace") as text:
        log = read_log(text)
    if not log.loads and (asked or not log.requests):
        advice = (
            f"give the log of a model being loaded, standard error included. {_LOUDER}, and may "
            "crash before it has logged why, as with a quantised V cache and `-fa off`"
        )
        raise kv.InvalidInputError(
            f"{name} shows no KV cache being allocated; {_LOUDER if log.is_quiet else advice}"
        )
    findings = list(_load_findings(log.loads, asked))
    if asked and not findings:
        _require_formats(name, log.loads, asked)
    is_confirmed = not findings and any(
        load.states_formats and load.formats(half.upper())
        for load in log.loads
        for half in asked or load.asked
    )
    findings += _reuse_findings(log.requests)
    if arguments.json:
        output.as_json(_as_json(log, findings))
    else:
        for number, load in enumerate(log.loads, 1):
            _show_load(number, load)
        if log.is_quiet and not log.loads:
            output.say(f"No load is shown: {_LOUDER}.")
        _show_requests(log.requests)
        for line in ["the cache has the format that was asked for"] * is_confirmed + findings:
            output.say(f"{line[0].upper()}{line[1:].rstrip('.')}.")
    return 1 if findings else 0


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
            is_memory = "allocate" in (load.cause or "")
            what = "the cache could not be allocated" if is_memory else "the load failed"
            yield f"load {number}: {what}: {load.cause}"


def _require_formats(name: str, loads: list[Load], asked: Mapping[str, str]) -> None:
    if not all(load.states_formats for load in loads):
        raise kv.InvalidInputError(
            f"{name} gives a cache's size but not its format; give the whole log of the load, or "
            "leave the cache type out"
        )
    if not any(load.formats(half.upper()) for load in loads for half in asked):
        halves = " or ".join(_HALVES[half] for half in asked)
        raise kv.InvalidInputError(
            f"the model in {name} stores no {halves}, so their format has no effect"
        )


def _reuse_findings(requests: list[Request]) -> Iterator[str]:
    """One for each cause, told by the request that lost the most."""
    by_cause = collections.defaultdict(list)
    for number, request in enumerate(requests, 1):
        if request.cause:
            cached = request.cached_tokens or request.prompt_tokens or 0
            by_cause[request.cause].append((cached, -number, request.reused_tokens))
    for cause, lost in by_cause.items():
        cached, number, reused = max(lost)
        others = f" ({len(lost):,} requests lost reuse in this way)" if lost[1:] else ""
        count = f"{reused:,} of {cached:,} tokens" if cached else "nothing"
        was = "seems to have been" if requests[-number - 1].is_a_guess else "was"
        yield f"request {-number:,} reused {count}, though its prompt {was} cached{others}: {cause}"


def _as_json(log: Log, findings: list[str]) -> dict[str, object]:
    loads = [
        {"k": load.formats("K"), "v": load.formats("V"), "total_bytes": load.nbytes}
        | dataclasses.asdict(load)
        for load in log.loads
    ]
    return {
        "total_bytes": log.loads[-1].nbytes if log.loads else None,
        "loads": loads,
        "requests": list(map(dataclasses.asdict, log.requests)),
        "findings": findings,
    }


def _show_load(number: int, load: Load) -> None:
    sizes = [describe(load.nbytes)] if load.nbytes else []
    sizes += [f"{load.tokens:,} tokens"] if load.tokens else []
    model = f" ({load.model})" if load.model else ""
    output.say(f"Load {number}{model}: {', '.join(sizes) or 'no cache'}")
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
    if load.failed:
        output.say(f"failed: {load.cause}", "  ")
    for warning in load.warnings:
        output.say(f"warning: {warning}", "  ")
    output.say()


def _show_requests(requests: list[Request]) -> None:
    if not requests:
        return
    total = sum(each.prompt_tokens or 0 for each in requests)
    reused = sum(each.reused_tokens or 0 for each in requests)
    last = f" The last {_MOST_SHOWN}:" * (len(requests) > _MOST_SHOWN)
    output.say(f"Requests: {len(requests):,}. They reused {reused:,} of {total:,} tokens.{last}")
    rows = [
        [number, each.prompt_tokens or "?", each.reused_tokens, "lost" * bool(each.cause)]
        for number, each in list(enumerate(requests, 1))[-_MOST_SHOWN:]
    ]
    output.table(["request", "prompt", "reused", ""], rows, left=0)
    output.say()
