"""Imports point only downward, and the public names are the ones that must be kept."""

import ast
import importlib
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "kvcache"
LEVELS = [
    "__main__",
    "cli",
    "engine conformance lessons replay",
    "__init__",
    "hf",
    "planner",
    "cache",
    "step",
    "sequence",
    "pictures lookup prompts state",
    "core",
    "storage",
    "pools",
    "settings",
    "prefix",
    "cells formats",
    "kernels",
    "layers hub",
    "files inputs extras memory stats",
    "arrays errors",
]
DEPTH = {part: depth for depth, level in enumerate(LEVELS) for part in level.split()}


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            base = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for top, *rest in ((base + alias.name).split(".") for alias in node.names):
                if top == "kvcache":
                    yield rest[0] if rest else "__init__"


def test_imports_point_only_downward():
    upward = []
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        upward += [(path, p) for p in imported_parts(path) if p != own and DEPTH[p] <= DEPTH[own]]
    assert upward == []


PUBLIC = {
    "kvcache": "Attention Cache CacheFullError CorruptDataError InvalidInputError KVCacheError "
    "Picture Plan PoolKind PoolStats Reason Recurrent Reuse RewindError Rope Sequence Shared Stats "
    "Step UnsupportedError dequantize hf layers_from_config plan quantize",
    "kvcache.cells": "CellArray PositionIndex",
    "kvcache.cli": "main",
    "kvcache.conformance": "Adapter Feed Finding Refused Report Setup check replay",
    "kvcache.engine": "Model Tokenizer load tiny_model",
    "kvcache.hf": "attach",
}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_names(name):
    assert importlib.import_module(name).__all__ == PUBLIC[name].split()
