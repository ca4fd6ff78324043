"""Chat templates, rendered as transformers renders them but without importing it."""

import datetime
import functools
import json
from collections.abc import Mapping
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None

# No clock reading may enter a store: shards made on different days would disagree.
TODAY = datetime.datetime(2025, 1, 1)
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
OTHER_TEMPLATE = "set `chat_template: chatml`, or give another template that takes it whole"
_LOOP_COUNTERS = frozenset({"first", "last", "index", "index0"})
_DICT_ATTRIBUTES = frozenset(dir(dict))


class Template:
    def __init__(self, source: str, tokens: Mapping[str, Any], arguments: Mapping[str, Any] | None = None) -> None:
        arguments = arguments or {}
        self._compiled, self.reads = _compiled(source)
        self.unread = sorted(arguments.keys() - self.reads)
        self.reads_date = "strftime_now" in source
        self._variables = {**self._compiled.environment.globals, "documents": None, **tokens, **arguments}

    def render(self, messages: list[Message], tools: Tools = None, *, prompt: bool = False) -> str:
        """`prompt` adds the generation prompt: the header that asks the model for its answer."""
        variables = {**self._variables, "messages": messages, "tools": tools, "add_generation_prompt": prompt}
        try:
            return "".join(self._compiled.root_render_func(self._compiled.new_context(variables, shared=True)))
        except Exception as error:  # A template is a program, and can fail in any way.
            raise ValueError(f"the chat template refuses this chat ({error}); {OTHER_TEMPLATE}") from error


@functools.lru_cache(maxsize=16)
def _compiled(source: str) -> tuple[jinja2.Template, set[str]]:
    """Also gives the variables that the template reads."""
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols])
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(
        raise_exception=_refuse,
        strftime_now=lambda form: TODAY.strftime(form),
        namespace=_Namespace,
        dict=lambda *pairs, **items: dict(*pairs, **items),
    )
    try:
        tree = sandbox.parse(source)
        read, compiled = jinja2.meta.find_undeclared_variables(tree), sandbox.from_string(tree)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"The chat template is not valid Jinja: line {error.lineno}: {error.message}") from None
    compiled.globals = {}  # They are among the variables; Jinja would list them again for each rendering.
    return compiled, read


class WatchedMessage(dict[str, Any]):
    """Remembers which of its keys a template has asked for."""

    def __init__(self, message: Message) -> None:
        super().__init__(message)
        self._asked: set[object] = set()

    def __getitem__(self, key: str) -> Any:
        self._asked.add(key)
        return super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        self._asked.add(key)
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._asked.add(key)
        return super().get(key, default)

    def items(self) -> Any:
        self._asked.update(self)
        return super().items()


def unread_keys(message: Message) -> set[str]:
    """A function, as a method would hide the key of that name from a template."""
    return message.keys() - message._asked if isinstance(message, WatchedMessage) else set()


def with_reasoning_aliases(message: Message) -> Message:
    """Templates read a turn's reasoning under different names."""
    for key in REASONING_KEYS:
        if key in message:
            return {"thinking": message[key], **message, "reasoning_content": message[key]}
    return message


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # `message.role` would otherwise cost an exception each time.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES and attribute in obj:
            return obj[attribute]
        if type(obj) is LoopContext and attribute in _LOOP_COUNTERS:  # Numbers, which need none of the slow checks.
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


class _Namespace(Namespace):
    """Holds no private names, through which a template could reach Python's own protocols."""

    def __init__(self, /, *pairs: Any, **items: Any) -> None:
        super().__init__()
        for name, value in dict(*pairs, **items).items():
            _Namespace.__setitem__(self, name, value)

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace may not hold {name!r}")
        Namespace.__setitem__(self, name, value)


class _Generation(jinja2.ext.Extension):
    """Reads `{% generation %}` blocks as plain text. Such marks often leave out the end-of-turn token."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
