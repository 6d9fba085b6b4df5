"""Find a model's files: in a folder, or by name on the Hugging Face hub."""

import os
import re
from pathlib import Path

from kvcache._util.extras import require
from kvcache.errors import InvalidInputError

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


class ModelFiles:
    """A folder wins over a hub name. From the hub, a file is downloaded when it is asked for."""

    def __init__(self, source: str | os.PathLike[str], extra: str = "engine") -> None:
        self._extra = extra
        if not isinstance(source, str | os.PathLike):
            raise InvalidInputError(f"a model is a folder or a hub name, not {source!r}")
        self.name = os.fspath(source)
        path = os.path.expanduser(self.name)
        self._folder = Path(path) if os.path.isdir(path) else None
        if not self._folder and os.path.exists(path):
            raise InvalidInputError(f"{self.name} is a file; give the folder that has config.json")
        if not self._folder and not (isinstance(source, str) and _HUB_NAME.fullmatch(source)):
            raise InvalidInputError(f"there is no folder {self.name!r}, and it is not a hub name")

    def find(self, name: str, *, large: bool = False) -> Path | None:
        """The file, or None if the model has none. A `large` download shows its progress."""
        if self._folder:
            return self._folder / name if (self._folder / name).exists() else None
        utils = require("huggingface_hub.utils", self._extra)
        silence = not (large or utils.are_progress_bars_disabled())
        if silence:
            utils.disable_progress_bars()
        try:
            return self._download(name)
        finally:
            if silence:
                utils.enable_progress_bars()

    def get(self, name: str, *, large: bool = False) -> Path:
        """As `find`, for a file that must be there."""
        if path := self.find(name, large=large):
            return path
        raise InvalidInputError(f"{self.name} has no {name}")

    def _download(self, name: str) -> Path | None:
        hub = require("huggingface_hub", self._extra)
        errors = require("huggingface_hub.errors", self._extra)
        try:
            return Path(hub.hf_hub_download(self.name, name))
        except errors.GatedRepoError as error:
            raise InvalidInputError(
                f"{self.name} is gated: accept its terms at huggingface.co, then `hf auth login`"
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise InvalidInputError(
                f"{self.name} is neither a folder nor a model that you can see at huggingface.co"
            ) from error
        except Exception as error:  # its HTTP client, and so its errors, change between versions
            origin = error.__cause__ or error
            if getattr(getattr(origin, "response", None), "status_code", None) == 404:
                return None
            offline = hub.constants.HF_HUB_OFFLINE and name != "config.json"
            if offline or hub.try_to_load_from_cache(self.name, name) is not None:
                return None  # what was downloaded is all there is, or the hub said so earlier
            cause = str(origin).strip().partition("\n")[0]
            raise InvalidInputError(
                f"{self.name} is not a folder, and its {name} could not be downloaded: {cause}"
            ) from error
