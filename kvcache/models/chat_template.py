"""Render a model's chat template to the same text as transformers does."""

import contextlib
import datetime
import json
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from kvcache._util.extras import require
from kvcache.errors import InvalidInputError

_LONGEST_MESSAGE = 200  # a template's error may quote a private message


class ChatTemplate:
    """A template is a program that comes with the model, so it runs in jinja's sandbox."""

    def __init__(self, source: str) -> None:
        environment = require("jinja2.sandbox", "engine").ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols", _generation_tag()],
        )
        environment.filters["tojson"] = _to_json
        now = datetime.datetime.now()
        environment.globals.update(
            raise_exception=_refuse, strftime_now=lambda format: now.strftime(format)
        )
        with _any_failure():
            self._template = environment.from_string(source)

    def render(
        self, messages: list[dict[str, Any]], tools: list[Any] | None, variables: Mapping[str, Any]
    ) -> str:
        """Ready for the answer, unless the `variables` say otherwise."""
        # A name that is not defined would pass `is not none`.
        defaults = {"documents": None, "add_generation_prompt": True}
        with _any_failure():
            return str(
                self._template.render({**defaults, **variables}, messages=messages, tools=tools)
            )


@contextlib.contextmanager
def _any_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = str(error)[:_LONGEST_MESSAGE]
        raise InvalidInputError(f"the model's chat template failed: {cause}") from error


def _generation_tag() -> type:
    """`{% generation %}` marks the assistant's words for training. It changes no text."""
    from jinja2 import ext, nodes, parser

    class GenerationTag(ext.Extension):
        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: parser.Parser) -> nodes.Node:
            next(parser.stream)
            return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))

    return GenerationTag


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter would sort the keys, and escape the text for HTML."""
    options = {"indent": indent, "separators": separators, "sort_keys": sort_keys}
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
