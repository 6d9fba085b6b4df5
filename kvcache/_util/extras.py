"""Import what only an extra installs, or say how to get it."""

import importlib
from typing import Any

from kvcache.errors import UnsupportedError


def require(module: str, extra: str) -> Any:
    try:
        found = importlib.import_module(module)
    except ImportError as error:
        raise _missing(error.name or module, extra) from error
    if getattr(found, "__file__", "") is None:  # Python took a plain folder of that name for it
        raise _missing(module, extra)
    return found


def _missing(module: str, extra: str) -> UnsupportedError:
    return UnsupportedError(
        f"{module} is not installed; it comes with kvcache's '{extra}' extra "
        f"(in a checkout: pip install '.[{extra}]')"
    )
