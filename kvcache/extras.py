"""Import what only an extra installs, or say how to get it."""

import importlib
from typing import Any

from kvcache.errors import UnsupportedError


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UnsupportedError(
            f"{error.name or module} is not installed; it comes with kvcache's '{extra}' extra "
            f"(in a checkout: pip install '.[{extra}]')"
        ) from error
