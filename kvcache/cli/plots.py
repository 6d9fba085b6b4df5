"""A plot, saved to the file that the user named."""

import contextlib
from collections.abc import Iterator
from typing import Any

import kvcache as kv
from kvcache._util.extras import require


def check(path: str) -> None:
    """Refuse before the work is done, and not after."""
    require("matplotlib.figure", "plan")
    if path.rpartition(".")[2].lower() not in ("png", "svg", "pdf", "jpg", "jpeg"):
        raise kv.InvalidInputError(
            f"--plot needs a name that ends in .png, .svg or .pdf, not {path}"
        )


@contextlib.contextmanager
def axes_saved_to(path: str) -> Iterator[Any]:
    check(path)
    figure = require("matplotlib.figure", "plan").Figure(figsize=(8, 5), layout="constrained")
    yield figure.subplots()
    try:
        figure.savefig(path)
    except OSError as error:
        raise kv.InvalidInputError(f"cannot write {path}: {error.strerror}") from error
