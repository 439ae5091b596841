"""Checks a chat's messages and tools, and puts them in the form that chat templates expect."""

import re
from dataclasses import dataclass
from typing import Literal

from modelfleet_engine.server.body import parse_json
from modelfleet_engine.server.fields import Fields, Json
from modelfleet_engine.spec.errors import RequestError

MAX_TOOLS = 128
_ROLES = ("system", "developer", "user", "assistant", "tool")

ToolChoice = Literal["none", "auto", "required", "named"]


@dataclass(frozen=True, kw_only=True)
class ToolFunction:
    name: str
    schema: Json
    is_strict: bool


@dataclass(frozen=True, kw_only=True)
class Conversation:
    messages: list[Json]
    tools: list[Json]  # The tools as the client gave them, for the prompt.
    tool_choice: ToolChoice
    functions: list[ToolFunction]  # The functions that `tool_choice` allows.
    parallel_tool_calls: bool
    add_generation_prompt: bool
    template_variables: Json


def parse_conversation(fields: Fields) -> Conversation:
    messages = [_message(message) for message in fields.each("messages")]
    if not messages:
        raise fields.invalid("messages", "must be a list of at least one message")
    tools = fields.take("tools")
    tools = [] if tools is None else tools
    if not isinstance(tools, list) or len(tools) > MAX_TOOLS:
        raise fields.invalid("tools", f"must be a list of at most {MAX_TOOLS} tools")
    functions = [_function(Fields(tool, f"tools[{index}]")) for index, tool in enumerate(tools)]
    tool_choice, functions = _tool_choice(fields, functions)
    return Conversation(
        messages=messages,
        tools=tools,
        tool_choice=tool_choice,
        functions=functions,
        parallel_tool_calls=fields.flag("parallel_tool_calls", default=True) and tool_choice != "named",
        add_generation_prompt=fields.flag("add_generation_prompt", default=True),
        template_variables=fields.mapping("chat_template_kwargs") or {},
    )


def _function(tool: Fields) -> ToolFunction:
    if tool.text("type") != "function":
        raise tool.invalid("type", "must be function")
    fields = tool.nested("function")
    name = fields.required_text("name")
    if not re.fullmatch(r"[\w.:/-]{1,128}", name, re.ASCII):
        raise fields.invalid("name", "must be up to 128 letters, digits and _ . : / -")
    fields.text("description")
    schema = fields.mapping("parameters") or {"additionalProperties": False}
    return ToolFunction(name=name, schema={"type": "object"} | schema, is_strict=fields.flag("strict"))


def _tool_choice(fields: Fields, functions: list[ToolFunction]) -> tuple[ToolChoice, list[ToolFunction]]:
    """Returns the kind of `tool_choice`, and the functions that it allows."""
    match fields.take("tool_choice"):
        case "none":
            return "none", []
        case None | "auto":
            return "auto" if functions else "none", functions
        case "required" if functions:
            return "required", functions
        case {"type": "function", "function": {"name": name}} if any(f.name == name for f in functions):
            return "named", [function for function in functions if function.name == name]
    raise fields.invalid(
        "tool_choice", "must be none or auto; with tools, it may also be required or name one of them"
    )


def _message(fields: Fields) -> Json:
    role = fields.text("role")
    if role not in _ROLES:
        raise fields.invalid("role", f"must be one of {', '.join(_ROLES)}")
    # Templates know the system role only by its older name.
    message: Json = {"role": "system" if role == "developer" else role, "content": _content(fields, role)}
    if name := fields.text("name"):
        message["name"] = name
    if role == "tool":
        message["tool_call_id"] = fields.required_text("tool_call_id")
    if role == "assistant":
        if calls := [_tool_call(call) for call in fields.each("tool_calls")]:
            message["tool_calls"] = calls
        older_name = fields.text("reasoning_content")
        if reasoning := fields.text("reasoning") or older_name:
            message["reasoning"] = message["reasoning_content"] = reasoning
        fields.take("parsed")  # The openai client's own copy of `content`.
    for key in ("tool_calls", "annotations"):
        fields.allow_only(key, ([],))
    fields.refuse_the_rest()
    return message


def _tool_call(call: Fields) -> Json:
    function = call.nested("function")
    name, text = function.required_text("name"), function.text("arguments")
    try:
        arguments = parse_json(text or "{}")
    except RequestError:
        arguments = None
    if not isinstance(arguments, dict):
        raise function.invalid("arguments", "must be a JSON object in a string")
    # Templates write the arguments out as JSON themselves.
    return {
        "id": call.text("id") or "",
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


def _content(fields: Fields, role: str) -> str:
    value = fields.take("content")
    if isinstance(value, str):
        return value
    if value is None and role == "assistant":
        return ""
    if isinstance(value, list) and all(
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
        for part in value
    ):
        return "\n".join(part["text"] for part in value)
    raise fields.invalid("content", "must be a string or a list of text parts")
