"""Run a learner's file, and put whatever goes wrong in it into words."""

import ast
import io
import reprlib
import sys
import time
import traceback
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from kvcache.spec import CacheFullError

PATIENCE = 1.0
"""The seconds of CPU time after which a call counts as an endless loop."""


class Mistake(Exception):
    """The learner's code failed, or gave an answer that makes no sense. The message says how."""


class _EndlessLoop(BaseException):
    """Not an `Exception`, so that the loop itself does not catch it."""


class Program:
    """A loaded file. What it prints is collected in `printed`, to be shown beside its calls."""

    def __init__(self, source: str, filename: str) -> None:
        self.filename, self._lines = filename, source.split("\n")
        self.printed: list[str] = []
        self._patience, self._deadline = PATIENCE, 0.0
        try:
            tree = ast.fix_missing_locations(_WatchLoops().visit(ast.parse(source, filename)))
            code = compile(tree, filename, "exec")
        except (SyntaxError, ValueError) as error:
            raise Mistake("".join(traceback.format_exception_only(error)).rstrip()) from None
        self._module = sys.modules["kvcache_exercise"] = types.ModuleType("kvcache_exercise")
        names = vars(self._module)
        names.update(print=self._print, __go_on__=self._go_on, __watched__=self._watched)
        self.run("Loading the file", lambda: exec(code, names))

    def build(self, name: str, *arguments: Any) -> Any:
        """An instance of one of the file's classes."""
        if not hasattr(self._module, name):
            raise Mistake(f"{self.filename} needs a class named {name}, as its starter has.")
        return self.call(self._module, name, *arguments)

    def call(self, owner: Any, method: str, *arguments: Any, may_refuse: bool = False) -> Any:
        if not hasattr(owner, method):
            raise Mistake(f"{type(owner).__name__} needs a method {method}, as its starter has.")
        return self.run(method, lambda: getattr(owner, method)(*arguments), may_refuse)

    def run(self, what: str, action: Callable[[], Any], may_refuse: bool = False) -> Any:
        self._deadline = time.process_time() + self._patience
        try:
            return action()
        except _EndlessLoop as error:
            self._patience = PATIENCE / 25  # or shrinking would spend all its time waiting
            headline = f"{what} did not return. Does this loop ever end?"
            raise Mistake(f"{headline}\n{self._where(error)}") from None
        except NotImplementedError as error:
            raise Mistake(f"There is a TODO left to write.\n{self._where(error)}") from None
        except (Exception, SystemExit) as error:
            if may_refuse and type(error).__name__ == "CacheFullError":  # the learner's own too
                raise CacheFullError(str(error)) from None
            headline = f"{what} raised {type(error).__name__}: {error}".rstrip(": ")
            raise Mistake(f"{headline}\n{self._where(error)}".rstrip()) from None

    def _where(self, error: BaseException) -> str:
        """The last few of the learner's lines in the traceback, and the variables at the last."""
        frames = [
            (frame, line)
            for frame, line in traceback.walk_tb(error.__traceback__)
            if frame.f_code.co_filename == self.filename
        ]
        lines = []
        for frame, line in frames[-3:]:
            lines.append(f'  File "{self.filename}", line {line}, in {frame.f_code.co_name}')
            lines.append(f"    {self._lines[line - 1].strip()}")
        if frames and frames[-1][0].f_code.co_name != "<module>":
            for name, value in frames[-1][0].f_locals.items():
                if isinstance(value, int | str | list | tuple | dict | set | range):
                    lines.append(f"      {name} = {reprlib.repr(value)}")
        return "\n".join(lines)

    def _print(self, *values: object, **options: Any) -> None:
        options["file"] = text = io.StringIO()
        print(*values, **options)
        self.printed += text.getvalue().splitlines()

    def _go_on(self) -> bool:
        if time.process_time() > self._deadline:
            raise _EndlessLoop
        return True

    def _watched(self, items: Iterable[Any]) -> Iterator[Any]:
        return (item for item in items if self._go_on())


class _WatchLoops(ast.NodeTransformer):
    """Makes each turn of a loop look at the time. Unlike a signal, that works on any system."""

    def visit_While(self, node: ast.While) -> ast.AST:
        self.generic_visit(node)
        go_on = ast.Call(ast.Name("__go_on__", ast.Load()), [], [])
        node.test = ast.BoolOp(ast.And(), [go_on, node.test])
        return node

    def visit_For(self, node: ast.For | ast.comprehension) -> ast.AST:
        self.generic_visit(node)
        node.iter = ast.Call(ast.Name("__watched__", ast.Load()), [node.iter], [])
        return node

    visit_comprehension = visit_For
