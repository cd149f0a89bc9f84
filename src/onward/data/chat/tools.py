"""Tools and their calls, from each service's spelling to OpenAI's, which templates expect."""

import reprlib
from collections.abc import Mapping
from typing import Any

from onward.data.rows import BadRow
from onward.data.values import as_list, is_empty, json_in_cell, unpacked

_GROUP_KEYS = ("functionDeclarations", "function_declarations")  # Vertex AI's
_SCHEMA_KEYS = ("input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema")
_ARGUMENT_KEYS = ("arguments", "parameters", "input", "args")
_ID_KEYS = ("call_id", "toolUseId", "id")
_VERTEX_TYPES = ("OBJECT", "ARRAY", "STRING", "NUMBER", "INTEGER", "BOOLEAN", "NULL")


def first_of(item: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    return next((item[key] for key in keys if not is_empty(item.get(key))), None)


def read_tools(value: Any, config: Any = None) -> list[Any] | None:
    """Bedrock lists the tools in its `toolConfig`. Vertex AI's field of that name holds none."""
    config = unpacked(config, "the tool configuration")
    lists = (value, config.get("tools") if isinstance(config, Mapping) else config)
    return [tool for listed in lists if not is_empty(listed) for tool in _tools_in(listed)] or None


def _tools_in(value: Any) -> list[Any]:
    value = unpacked(value, "the tools")
    if isinstance(value, Mapping):
        if (group := first_of(value, _GROUP_KEYS)) is not None:
            return _tools_in(group)
        if not all(isinstance(member, list) for member in value.values()):
            return [] if "cachePoint" in value else [_read_tool(value)]
    return [tool for item in as_list(value or None, "the tools") for tool in _tools_in(item)]


def _read_tool(tool: Mapping[str, Any]) -> dict[str, Any]:
    inner = json_in_cell(first_of(tool, ("function", "toolSpec")) or tool)
    if not isinstance(inner, Mapping) or not isinstance(inner.get("name"), str):
        raise BadRow(
            f"each tool should be an object with its name and parameters, but one is {reprlib.repr(tool)}",
            "Describe it as a function, or remove it: a service's built-in tools have no form in a chat template.",
        )
    function = {}
    for key, value in inner.items():
        if key == "parameters" or key in _SCHEMA_KEYS:
            schema = json_in_cell(value)
            if key == "inputSchema" and isinstance(schema, Mapping):
                schema = json_in_cell(schema.get("json", schema))
            function["parameters"] = _with_json_types(schema)
        elif key != "cache_control" and (key != "type" or inner is not tool):
            function[key] = value
    return {**tool, "function": function} if "function" in tool else {"type": "function", "function": function}


def _with_json_types(schema: Any) -> Any:
    """Vertex AI writes a schema's types in capitals."""
    if isinstance(schema, list):
        return [_with_json_types(item) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    return {
        key: value.lower() if key == "type" and value in _VERTEX_TYPES else _with_json_types(value)
        for key, value in schema.items()
    }


def read_calls(value: Any, what: str) -> list[dict[str, Any]]:
    """Read one call or a list of them. Arguments stay text or an object, since templates differ in which they take."""
    if is_empty(value):
        return []
    value = unpacked(value, f"the tool call of {what}")
    is_one = isinstance(value, Mapping) and not all(isinstance(member, list) for member in value.values())
    return [_read_call(call, what) for call in ([value] if is_one else as_list(value or None, f"the calls of {what}"))]


def _read_call(call: Any, what: str) -> dict[str, Any]:
    call = unpacked(call, f"the tool call of {what}")
    function = json_in_cell(call.get("function", call)) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise BadRow(f"the tool call of {what} has no function name: {reprlib.repr(call)}")
    arguments = first_of(function, _ARGUMENT_KEYS) or {}
    identity = first_of(call, _ID_KEYS)
    read = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return read if identity is None else {"id": identity, **read}
