"""Runs chat templates in a sandbox that offers what Transformers offers them."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ringserve.errors import RequestError, StartupError


class Template:
    def __init__(self, source: str) -> None:
        self.source = source
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        try:
            self._compiled = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(
                f"The chat template is not valid Jinja at line {error.lineno}: {error.message} "
                "Correct it, or give another with --chat-template."
            ) from None

    def render(self, variables: Mapping[str, Any]) -> str:
        context = self._compiled.new_context(dict(variables))
        try:
            return "".join(self._compiled.root_render_func(context))
        except _Refusal as refusal:
            # A reason that the template did not spell out itself may quote the user.
            reason = str(refusal) if str(refusal) in self.source else "check their roles and order"
            problem = f"refuses these messages: {reason.rstrip('.')}"
        except Exception as error:  # a template is a program, and can fail in any way
            problem = f"failed on these messages ({type(error).__name__}); check their fields"
        finally:
            # Macros and the context refer to each other, and that cycle must not keep users' text.
            context.vars.clear()
            context.parent.clear()
        raise RequestError(f"The model's chat template {problem}.", param="messages")


class _Refusal(Exception):
    pass


def _refuse(message: str) -> NoReturn:
    raise _Refusal(message)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance variable)

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes for HTML and sorts keys, which no model was trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
