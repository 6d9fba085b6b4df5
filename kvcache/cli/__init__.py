"""The `kvcache` command: one module a subcommand, and the only code that prints.

The exit status is 0, 1 for a finding, or 2 for bad input, which gets one line and no traceback.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import kvcache as kv
from kvcache.cli import check, demo, exercise, explain, generate, measure, output, plan, replay

__all__ = ["main"]

_COMMANDS = {
    "demo": demo,
    "generate": generate,
    "measure": measure,
    "check": check,
    "plan": plan,
    "replay": replay,
    "explain": explain,
    "exercise": exercise,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise kv.InvalidInputError(f"{message} (see `{self.prog} --help`)")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="kvcache", description=kv.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"kvcache {kv.__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND")
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
    output.tolerate_any_text()
    try:
        arguments = parser.parse_args(argv)
        if arguments.command is None:
            parser.print_help()
            return 0
        status: int = _COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
        return status
    except kv.KVCacheError as error:
        output.note(f"kvcache: {' '.join(str(error).split())}")
        return 2
    except MemoryError:
        output.note("kvcache: there is not enough memory for this; give a smaller input")
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader has what it wanted; stop Python's last flush complaining
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
