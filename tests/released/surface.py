"""What a program can rely on: public names, signatures, flags and JSON fields, as plain data.

To record a release: python -m tests.released.surface > tests/released/COMMIT.json
"""

import contextlib
import dataclasses
import enum
import importlib
import inspect
import io
import json
import re
import tempfile
from pathlib import Path

from kvcache.cli import main
from tests.cli.test_plan_log import LLAMA_CPP
from tests.cli.test_replay import MOONCAKE
from tests.engine.folders import write_model
from tests.models.samples import LLAMA_8B

API = Path(__file__).parents[2] / "docs" / "api.md"
PACKAGES = ("", ".cells", ".cli", ".conformance", ".engine", ".hf")
COMMANDS = ("demo", "generate", "check", "plan", "replay", "explain")
PROTOCOLS = ("__enter__", "__exit__", "__len__", "_repr_svg_")
# Callers get these from the library, so their constructors are not public.
HANDED_OUT = ("Sequence", "Step", "Picture", "Model")


def signature(function):
    """A [name, kind, default] for each parameter."""
    return [
        [name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for name, each in inspect.signature(function).parameters.items()
    ]


def members(cls):
    """By name: a method's signature, an enum member's value, or None for an attribute."""
    if issubclass(cls, enum.Enum):
        return {member.name: member.value for member in cls}
    found = {}
    if dataclasses.is_dataclass(cls):
        found = {field.name: None for field in dataclasses.fields(cls)}
    for base in reversed(cls.__mro__):
        for name, member in vars(base).items() if base.__module__.startswith("kvcache") else ():
            found[name] = signature(member) if inspect.isfunction(member) else None
    public = (name for name in found if not name.startswith("_") or name in PROTOCOLS)
    constructor = ["__init__"] * ("__init__" in found and cls.__name__ not in HANDED_OUT)
    if cls.__module__.startswith("kvcache.cells"):  # the cache uses more of them than is public
        shown = re.findall(r"`(\w+)[`(]", API.read_text("utf-8").partition("## `kvcache.cells`")[2])
        public = (name for name in public if name in (*shown, *PROTOCOLS))
    return {name: found[name] for name in (*constructor, *public)}


def python_names():
    found = {}
    for package in (importlib.import_module(f"kvcache{suffix}") for suffix in PACKAGES):
        for name in package.__all__:
            value, path = getattr(package, name), f"{package.__name__}.{name}"
            found[path] = signature(value) if inspect.isfunction(value) else None
            if inspect.isclass(value):
                found |= {f"{path}.{member}": each for member, each in members(value).items()}
                found |= {f"{path} is a {base.__name__}": None for base in value.__mro__[1:-1]}
    return found


def output_of(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        main(list(map(str, arguments)))
    return out.getvalue()


def flags():
    """Each command's flags, and the choices of those that have them."""
    found = {}
    for command in ("", *COMMANDS):
        options = output_of(*command.split(), "--help").partition("options:")[2]
        for line in re.findall(r"^  (-\S+(?: \S+)*)", options, re.MULTILINE):
            names = [word.rstrip(",") for word in line.split() if word.startswith("-")]
            choices = re.search(r"\{(.*?)\}", line)
            for name in names:
                found[f"kvcache {command} {name}"] = None
                for choice in choices[1].split(",") if choices else ():
                    found[f"kvcache {command} {name} {choice}"] = None
    return found


def json_fields():
    """The path of each field that the commands print, with the type of its value."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        config, log, trace = folder / "8b.json", folder / "log", folder / "trace"
        for path, text in ((config, json.dumps(LLAMA_8B)), (log, LLAMA_CPP), (trace, MOONCAKE)):
            path.write_text(text)
        runs = {
            "demo": ["demo"],
            "generate": ["generate", "hello", "--model", write_model(folder), "--max-tokens=2"],
            "check": ["check", "tests.conformance.adapters:OnlyHits", "--examples=20"],
            "plan": ["plan", config, "--budget=12GiB", "--weights=4GiB"],
            "plan --log": ["plan", "--log", log, "--cache-type=q8_0"],
            "replay": ["replay", trace, "--model", config, "--capacity=4k"],
            "explain": ["explain"],
            "explain TOPIC": ["explain", "cells"],
        }
        results = {name: json.loads(output_of(*run, "--json")) for name, run in runs.items()}
    return dict(field for name, result in results.items() for field in _fields(f"{name}: ", result))


def _fields(path, value):
    if value is not None:
        yield path, type(value).__name__
    if isinstance(value, dict):
        for name, each in value.items():
            yield from _fields(f"{path}.{name}", each)
    elif isinstance(value, list):
        for each in value:
            if not isinstance(each, list):
                yield from _fields(f"{path}[]", each)


PARTS = {"python": python_names, "flags": flags, "json": json_fields}

if __name__ == "__main__":
    parts = (
        ",\n".join(f"    {json.dumps(key)}: {json.dumps(each)}" for key, each in describe().items())
        for describe in PARTS.values()
    )
    named = (f'  "{name}": {{\n{part}\n  }}' for name, part in zip(PARTS, parts, strict=True))
    print("{\n" + ",\n".join(named) + "\n}")
