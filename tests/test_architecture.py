"""Imports point only downward and make no circle, and the public surface stays small."""

import ast
import graphlib
import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import kvcache as kv
from tests.support import simulate

PACKAGE = Path(__file__).parent.parent / "kvcache"
LEVELS = [
    "__main__",
    "cli",
    "exercises",
    "engine conformance lessons replay servers",
    "__init__",
    "hf",
    "models calibration",
    "cache",
    "step",
    "sequence",
    "storage pictures",
    "tensors policy",
    "core",
    "prefix",
    "cells",
    "layers table reuse events",
    "_util",
    "errors",
    "stats",
    "spec",
]
DEPTH = {part: depth for depth, level in enumerate(LEVELS) for part in level.split()}
BOOKS = ("core", "prefix", "cells", "policy")


def imports(*parts):
    """Each (file, name) that the files of some parts import, or with none given of all."""
    for path in PACKAGE.rglob("*.py"):
        if part_of(path) not in (parts or DEPTH):
            continue
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                base = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((path, base + alias.name) for alias in node.names)


def part_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def test_imports_point_only_downward():
    assert {part_of(path) for path in PACKAGE.rglob("*.py")} == DEPTH.keys()
    upward = []
    for path, name in imports():
        top, part, *_ = *name.split("."), "__init__"
        if top == "kvcache" and part != part_of(path) and DEPTH[part] <= DEPTH[part_of(path)]:
            upward.append((path, name))
    assert upward == []


@pytest.mark.parametrize(
    ("parts", "unknown"),
    [
        (BOOKS, r"kvcache\.(tensors|storage)|numba|llvmlite|torch|safetensors"),
        (["spec"], r"kvcache"),
        (["cells", "prefix", "policy"], r"kvcache\.layers"),
        (["policy"], r"kvcache\.(cells|prefix\.(tree|checkpoints)|core\.(?!settings))"),
        (["tensors"], r"kvcache\.(prefix|core\.(manager|sequence_state|prefix_cache|resume))"),
        (["models"], r"kvcache\.(sequence|step|core\.(manager|sequence_state))"),
        (["hf", "engine", "conformance", "lessons"], r"kvcache\.(prefix|core\.(?!settings))"),
    ],
)
def test_a_part_knows_nothing_of_what_is_not_its_job(parts, unknown):
    assert [(path, name) for path, name in imports(*parts) if re.match(unknown, name)] == []


def test_no_files_import_each_other_in_a_circle():
    """Imports for types, and those inside functions, count too."""

    def module_of(path):
        return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)

    modules, needs = {module_of(path) for path in PACKAGE.rglob("*.py")}, {}
    for path, name in imports():
        parent = name.rpartition(".")[0]
        candidates = (name, f"{name}.__init__", parent, f"{parent}.__init__")
        if found := next((each for each in candidates if each in modules), None):
            needs.setdefault(module_of(path), set()).add(found)
    assert len(needs) > 100
    graphlib.TopologicalSorter(needs).prepare()


def test_importing_the_package_loads_none_of_the_tools():
    code = "import sys, kvcache; print(*sys.modules); kvcache.plan, kvcache.hf, kvcache.Picture"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    parts = {name.split(".")[1] for name in loaded if name.startswith("kvcache.")}
    tools = (
        "cli conformance engine exercises hf lessons models pictures replay servers spec storage"
    )
    assert "core" in parts
    assert parts.isdisjoint(["calibration", *tools.split()])
    assert {"numba", "rich", "safetensors"}.isdisjoint(loaded)


def test_each_module_in_the_root_has_a_public_class():
    homes = {getattr(getattr(kv, name), "__module__", "") for name in kv.__all__}
    modules = {f"kvcache.{path.stem}" for path in PACKAGE.glob("[!_]*.py")}
    assert modules - {"kvcache.spec"} <= homes  # that one is to be read, and is no part of the API


def test_the_walk_in_the_docs_names_each_file_that_a_token_passes():
    cache = kv.Cache([kv.Attention(1, 8), kv.Attention(1, 8, window=4)], 4096, tensors=False)
    passed = set()
    sys.setprofile(lambda frame, *_: passed.add(Path(frame.f_code.co_filename)))
    try:
        simulate(cache, [7, 8])
    finally:
        sys.setprofile(None)
    books = {f"{p.parent.name}/{p.name}" for p in passed if p.parent.name in BOOKS}
    page = (PACKAGE.parent / "docs" / "architecture.md").read_text("utf-8")
    walk = page.partition("## A token's path")[2].partition("\n## ")[0]
    assert books == set(re.findall(rf"\b(?:{'|'.join(BOOKS)})/\w+\.py", walk))


def test_the_docs_count_the_files_and_functions_that_a_prompt_passes():
    def counts(*layers):
        cache, called = kv.Cache(layers, 4096, tensors=False), set()
        sys.setprofile(lambda frame, *_: called.add(frame.f_code))
        try:
            simulate(cache, range(40))
        finally:
            sys.setprofile(None)
        ours = [c for c in called if PACKAGE in Path(c.co_filename).parents and c.co_name[0] != "<"]
        return len({code.co_filename for code in ours}), len(ours)

    full, window = kv.Attention(1, 8), kv.Attention(1, 8, window=4)
    page = (PACKAGE.parent / "docs" / "architecture.md").read_text("utf-8")
    said = re.findall(r"about (\d+) files and (\d+) functions", " ".join(page.split()))
    assert [tuple(map(int, each)) for each in said] == [
        pytest.approx(counts(*layers), rel=0.1) for layers in ([full], [full, window])
    ]


PUBLIC = {
    "kvcache": "Attention Cache CacheFullError Calibration Cleared CorruptDataError "
    "InvalidInputError KVCacheError Parallel Picture Plan PoolKind PoolStats Reason Recurrent "
    "Removed Reuse "
    "RewindError Rope Sequence Shared Stats Step Stored Table UnsupportedError dequantize hf "
    "layers_from_config plan quantize",
    "kvcache.cells": "CellArray PositionIndex",
    "kvcache.cli": "main",
    "kvcache.conformance": "Adapter Chunk DeviceError Feed Finding Oracle Refused Report "
    "SchedulerAdapter Setup check replay state_machine",
    "kvcache.engine": "Model Tokenizer load tiny_model",
    "kvcache.hf": "attach calibrate",
}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_names(name):
    assert importlib.import_module(name).__all__ == PUBLIC[name].split()
