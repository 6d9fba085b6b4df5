"""Render a model's chat template to the same text as transformers does."""

import datetime
import json
from collections.abc import Mapping
from typing import Any, NoReturn

import kvcache as kv
from kvcache._util.extras import require


def render(template: str, special_tokens: Mapping[str, Any], message: str) -> str:
    """One turn of a user's, ready for the answer."""
    sandbox = require("jinja2.sandbox", "engine")
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=["jinja2.ext.loopcontrols", _generation_tag()],
    )
    environment.filters["tojson"] = _to_json
    try:
        return str(
            environment.from_string(template).render(
                special_tokens,
                messages=[{"role": "user", "content": message}],
                tools=None,  # a name that is not defined would pass `is not none`
                documents=None,
                add_generation_prompt=True,
                raise_exception=_refuse,
                strftime_now=lambda format: datetime.datetime.now().strftime(format),
            )
        )
    except Exception as error:  # a template is a program, and may raise anything
        raise kv.InvalidInputError(f"the model's chat template failed: {error}") from error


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
