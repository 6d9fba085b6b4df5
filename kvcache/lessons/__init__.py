"""The lessons of the guide. `kvcache explain` and `docs/guide/` both show these.

A lesson is passages of Markdown, each ending in Python that runs as in a notebook: it shows what it
prints, and its last value if that is a picture. The last passage may have no code.
"""

import ast
import contextlib
import io
import re
import textwrap
from collections.abc import Iterator
from importlib import resources
from typing import Any, NamedTuple

import kvcache as kv

CHAPTERS = {
    "attention": ["quantisation"],
    "pages": ["cells"],
    "forking": ["shifting"],
    "hashes": [],
    "eviction": [],
    "windows": [],
    "state": ["checkpoints"],
    "in-flight": ["spec"],
}
"""Each step's lesson, which has an exercise of the same name, and the short ones that follow it."""
TOPICS = tuple(topic for step, more in CHAPTERS.items() for topic in (step, *more))


class Passage(NamedTuple):
    text: str
    code: str = ""
    printed: str = ""
    picture: kv.Picture | None = None


def title(topic: str) -> str:
    return _source(topic).partition("\n")[0].removeprefix("# ")


def passages(topic: str) -> Iterator[Passage]:
    parts = re.split(r"```python\n(.*?)```", _source(topic).partition("\n")[2], flags=re.DOTALL)
    names: dict[str, Any] = {}
    for text, code in zip(parts[:-1:2], parts[1::2], strict=True):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            value = _run(code, names)
        picture = value if isinstance(value, kv.Picture) else None
        lines = (textwrap.fill(line, 79) for line in printed.getvalue().splitlines())
        yield Passage(text.strip(), code.strip(), "\n".join(lines), picture)
    if ending := parts[-1].strip():
        yield Passage(ending)


def _source(topic: str) -> str:
    return (resources.files(__name__) / f"{topic}.md").read_text("utf-8")


def _run(code: str, names: dict[str, Any]) -> object:
    block = ast.parse(code)
    last = block.body.pop() if isinstance(block.body[-1], ast.Expr) else None
    exec(compile(block, "<lesson>", "exec"), names)
    return eval(ast.unparse(last), names) if last else None
