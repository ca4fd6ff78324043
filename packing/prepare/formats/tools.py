"""Tools and calls to them, in OpenAI's form, which chat templates read."""

import json
import re

from packing.prepare.formats.values import as_list, as_object, as_string, is_empty, parse_json, unpacked
from packing.prepare.rows import Record

_ID_KEYS = ("call_id", "toolUseId", "id")
_ARGUMENT_KEYS = ("parameters", "input", "args")
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
# Bedrock's `toolConfig` and Gemini's entries each hold several tools.
_LISTS_OF_TOOLS = ("tools", "functionDeclarations", "function_declarations")


def _objects(name: str, value: object) -> list[Record]:
    if type(value) is list:
        return [as_object(f"one of {name}", item) for item in value]
    items = None if is_empty(value) else unpacked(name, value)
    return [] if items is None else _objects(name, [items] if isinstance(items, dict) else as_list(name, items))


def tool_calls(value: object) -> list[Record]:
    return [_tool_call(call) for call in _objects("tool_calls", value)]


def vendor_call(block: Record) -> Record:
    """A call as Anthropic, Bedrock, Gemini and OpenAI's Responses write it: a name, arguments and perhaps an id."""
    function = {key: block[key] for key in ("name", "arguments", *_ARGUMENT_KEYS) if key in block}
    identifier = next((block[key] for key in _ID_KEYS if key in block), None)
    return _tool_call({"function": function} if identifier is None else {"id": identifier, "function": function})


def written_calls(value: object) -> tuple[str, list[Record]]:
    """The content of a turn whose role says that it is a call: any reasoning before the calls, and the calls."""
    before = ""
    if isinstance(value, str):
        if value.lstrip().startswith("<think>") and "</think>" in value:
            start = len(value) - len(value.partition("</think>")[2].lstrip())
            before, value = value[:start].rstrip(), value[start:]
        if value.lstrip().startswith("<tool_call>") and not _TAGGED_CALL.sub("", value).strip():
            value = _TAGGED_CALL.findall(value)
    return before, tool_calls(value)


def _tool_call(call: Record) -> Record:
    if "function" not in call:
        outer: Record = {key: call.pop(key) for key in ("id", "type") if key in call}
        call = {**outer, "function": call}
    function = as_object("a tool call's function", call["function"])
    as_string("a tool call's name", function.get("name"))
    if "arguments" not in function:
        function["arguments"] = next((function.pop(key) for key in _ARGUMENT_KEYS if key in function), {})
    # OpenAI keeps the arguments in a string. Chat templates expect an object, and would quote the string again.
    if isinstance(function["arguments"], str):
        try:
            parsed = parse_json(function["arguments"])
        except json.JSONDecodeError:
            parsed = None
        if isinstance(parsed, dict):
            function["arguments"] = parsed
    return {**call, "type": call.get("type", "function"), "function": function}


def tool_list(value: object, *, is_responses: bool = False) -> list[Record]:
    """A bare `{name, description, parameters}` stays as it is, since its trainers show it to the model so."""
    tools = []
    for tool in _objects("tools", value):
        inner = (
            None
            if "name" in tool or "function" in tool
            else next((tool[key] for key in _LISTS_OF_TOOLS if key in tool), None)
        )
        if inner is not None:
            tools += [each if "function" in each else _function(each) for each in tool_list(inner)]
        elif "toolSpec" in tool:
            tools.append(_function(as_object("toolSpec", tool["toolSpec"])))
        elif "input_schema" in tool or (is_responses and tool.get("type") == "function" and "name" in tool):
            tools.append(_function(tool))
        elif "functionCallingConfig" not in tool:  # Gemini's `toolConfig` lists none.
            tools.append(tool)
    return tools


def _function(tool: Record) -> Record:
    function = {key: value for key, value in tool.items() if key not in ("type", "cache_control")}
    for key in ("input_schema", "inputSchema", "parametersJsonSchema"):
        if key in function:
            schema = as_object(key, function.pop(key))
            function["parameters"] = schema.get("json", schema)
    return {"type": "function", "function": function}
