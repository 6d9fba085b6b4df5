"""`kvcache plan --log`: what was really allocated, and whether it is what was asked for."""

import argparse
import dataclasses

import kvcache as kv
from kvcache._util import files
from kvcache._util.memory import describe
from kvcache.cli import options, output
from kvcache.models.logs import LARGEST_LOG, Load, read_loads

_HALVES = {"k": "keys", "v": "values"}


def run(arguments: argparse.Namespace) -> int:
    asked = {half: name for half, name in options.cache_types(arguments).items() if half in _HALVES}
    name = files.shown(arguments.log)
    with files.open_text(arguments.log, LARGEST_LOG, errors="replace") as text:
        loads = read_loads(text)
    if not loads:
        raise kv.InvalidInputError(
            f"{name} shows no KV cache being allocated; give the log of a model being loaded, "
            "standard error included"
        )
    findings = [
        f"load {number}: {_HALVES[half]} were asked for in {wanted}, but are in {found}"
        for number, load in enumerate(loads, 1)
        for half, wanted in asked.items()
        for found in load.formats(half.upper())
        if found != wanted
    ]
    findings += [
        f"load {n}: the cache could not be allocated"
        for n, each in enumerate(loads, 1)
        if each.failed
    ]
    if asked and not findings:
        if any(not (load.pools or load.requested) for load in loads):
            raise kv.InvalidInputError(
                f"{name} gives a cache's size but not its format; give the log from the start of "
                "the load"
            )
        if not any(load.formats(half.upper()) for load in loads for half in asked):
            halves = " or ".join(_HALVES[half] for half in asked)
            raise kv.InvalidInputError(
                f"the model in {name} stores no {halves}, so their format has no effect"
            )
    if arguments.json:
        described = [
            {
                "k": load.formats("K"),
                "v": load.formats("V"),
                "total_bytes": load.nbytes,
                **dataclasses.asdict(load),
            }
            for load in loads
        ]
        output.as_json({"total_bytes": loads[-1].nbytes, "loads": described, "findings": findings})
    else:
        for number, load in enumerate(loads, 1):
            _show(number, load)
        for line in findings or (["The cache has the format that was asked for."] if asked else []):
            output.say(line[0].upper() + line[1:])
    return 1 if findings else 0


def _show(number: int, load: Load) -> None:
    output.say(f"Load {number}{f' ({load.model})' if load.model else ''}: {describe(load.nbytes)}")
    for pool in load.pools:
        formats = ", ".join(f"{half} in {name}" for half, name in pool.formats.items())
        shape = (
            f", {pool.cells:,} cells, {pool.layers} layers" if pool.cells and pool.layers else ""
        )
        output.say(f"{pool.kind}: {describe(pool.nbytes)}, {formats}{shape}", "  ")
    if not (load.pools or load.failed):
        output.say(f"K and V in {load.requested}" if load.requested else "format not logged", "  ")
    for device, nbytes in load.devices.items():
        output.say(f"on {device}: {describe(nbytes)}", "  ")
    if load.failed:
        output.say("failed: there was not enough memory for the rest", "  ")
    for warning in load.warnings:
        output.say(f"warning: {warning}", "  ")
    output.say()
