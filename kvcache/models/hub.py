"""Find a model's files: in a folder, or by name on the Hugging Face hub."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvcache._util import network
from kvcache._util.extras import require
from kvcache.errors import InvalidInputError

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_TAGGED_NAME = re.compile(r"\w[\w./-]+:\w[\w.-]*", re.ASCII)  # one letter would be a drive
_OFTEN_ABSENT = ("chat_template.jinja", "generation_config.json")
_OLLAMAS_FILE = "`ollama show --modelfile {}` has the path of its GGUF file after FROM"
_USES_OF_GGUF = "A GGUF file can be planned, by its path, but the engine cannot run one"


class ModelFiles:
    """A folder wins over a hub name. From the hub, a file is downloaded when it is asked for."""

    def __init__(self, source: str | os.PathLike[str], extra: str = "engine") -> None:
        self._extra = extra
        if not isinstance(source, str | os.PathLike):
            raise InvalidInputError(f"a model is a folder or a hub name, not {source!r}")
        self.name = name = os.fspath(source)
        path = os.path.expanduser(name)
        self._folder = Path(path) if os.path.isdir(path) else None
        if self._folder:
            return
        if os.path.exists(path):
            raise InvalidInputError(f"{name} is a file; give the folder that has config.json")
        if _TAGGED_NAME.fullmatch(name):
            raise InvalidInputError(
                f"{name} looks like an Ollama name, and is not a folder or a hub name; "
                f"{_OLLAMAS_FILE.format(name)}. {_USES_OF_GGUF}"
            )
        if not (isinstance(source, str) and _HUB_NAME.fullmatch(source)):
            raise InvalidInputError(f"there is no folder {name!r}, and it is not a hub name")

    def find(self, name: str, *, large: bool = False) -> Path | None:
        """The file, or None if the model has none. A `large` download shows its progress."""
        if self._folder:
            return self._folder / name if (self._folder / name).exists() else None
        with contextlib.nullcontext() if large else _quiet(self._module("utils")):
            return self._download(name)

    def get(self, name: str, *, large: bool = False) -> Path:
        """As `find`, for a file that must be there."""
        if path := self.find(name, large=large):
            return path
        if ggufs := [each for each in self._listing() if each.lower().endswith(".gguf")]:
            example = min(ggufs, key=lambda each: ("mmproj" in each, each))
            download = f"; `hf download {self.name} {example}` gets it" * (not self._folder)
            raise InvalidInputError(
                f"{self.name} has its model only as GGUF files, such as {example}{download}. "
                f"{_USES_OF_GGUF}"
            )
        raise InvalidInputError(f"{self.name} has no {name}")

    def _module(self, name: str = "") -> Any:
        return require(f"huggingface_hub.{name}".rstrip("."), self._extra)

    def _listing(self) -> list[str]:
        """The model's files, as far as they can be learnt. They only explain an error."""
        with contextlib.suppress(Exception):
            if self._folder:
                return os.listdir(self._folder)
            with _quiet(self._module("utils")):
                return list(self._module().HfApi().list_repo_files(self.name))
        return []

    def _download(self, name: str) -> Path | None:
        hub, errors = self._module(), self._module("errors")
        try:
            return Path(hub.hf_hub_download(self.name, name))
        except errors.HFValidationError as error:
            raise InvalidInputError(
                f"there is no folder {self.name!r}, and it is not a hub name"
            ) from error
        except errors.GatedRepoError as error:
            raise InvalidInputError(
                f"{self.name} is gated: accept its terms at huggingface.co, then `hf auth login`"
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise InvalidInputError(
                f"{self.name} is neither a folder nor a model that you can see at huggingface.co"
                + f". If it is Ollama's, {_OLLAMAS_FILE.format(self.name)}" * ("/" not in self.name)
            ) from error
        except Exception as error:  # its HTTP client, and so its errors, change between versions
            origin = error.__cause__ or error
            if getattr(getattr(origin, "response", None), "status_code", None) == 404:
                return None
            if (cached := hub.try_to_load_from_cache(self.name, name)) is not None:
                # What is not a path is a note that the hub has no such file.
                return Path(cached) if isinstance(cached, str) else None
            if hub.constants.HF_HUB_OFFLINE and self._is_needless(name):
                return None
            raise self._failure(name, origin) from None  # the error may quote a proxy's password

    def _is_needless(self, name: str) -> bool:
        """Offline, a file that the model lacks cannot be told from one that was not downloaded."""
        shards = self._module().try_to_load_from_cache(self.name, f"{name}.index.json")
        return name in _OFTEN_ABSENT or isinstance(shards, str)

    def _failure(self, name: str, error: BaseException) -> InvalidInputError:
        if self._module().constants.HF_HUB_OFFLINE:
            return InvalidInputError(
                f"{self.name} is not a folder, its {name} is not cached, and the hub is offline "
                "(HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set); unset that to download it"
            )
        try:
            self._module("utils").get_session()
        except Exception as unusable:
            return network.unusable_settings(unusable)
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        return InvalidInputError(
            f"{self.name} is not a folder, and its {name} is not cached and could not be "
            f"downloaded: {cause}{network.proxy_note()}"
        )


@contextlib.contextmanager
def _quiet(utils: Any) -> Iterator[None]:
    """Without the hub's progress bars, and without a line for each request that it tries again."""
    with contextlib.ExitStack() as stack:
        if not utils.are_progress_bars_disabled():
            utils.disable_progress_bars()
            stack.callback(utils.enable_progress_bars)
        if (level := utils.logging.get_verbosity()) == utils.logging.WARNING:
            utils.logging.set_verbosity_error()
            stack.callback(utils.logging.set_verbosity, level)
        yield
