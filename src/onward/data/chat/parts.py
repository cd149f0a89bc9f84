"""A message's content, in each service's spelling, as pieces of text, reasoning, tool calls and tool results."""

import re
import reprlib
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from onward.data.chat.tools import first_of, read_calls
from onward.data.rows import BadRow, SkipRow
from onward.data.values import as_json, as_list, as_number, as_text, is_empty, transposed

WEIGHT_KEYS = (
    "weight",
    "loss_weight",
    "loss",
    "loss_scale",
    "loss_mask",
    "step_loss_mask",
    "train",
    "training",
    "trainable",
)
DETAIL_KEYS = ("train_detail", "training_detail")
MARK_KEYS = frozenset((*WEIGHT_KEYS, *DETAIL_KEYS, "masked"))

# A part has one of these as its `type`. In Bedrock and Vertex AI it has no type, and one of them as a key.
_SPELLINGS = {
    "text": "text input_text output_text summary_text reasoning_text refusal",
    "reasoning": "reasoning thinking reasoningContent",
    "calls": "tool_call tool_calls tool_use server_tool_use mcp_tool_use toolUse function_call functionCall",
    "result": "tool_result tool_response toolResult function_call_output function_response functionResponse",
    "media": "image image_url input_image audio audio_url input_audio output_audio video video_url file input_file "
    "document document_url inlineData inline_data fileData file_data",
    "nothing": "cachePoint redacted_thinking",  # neither holds any text that a model could write
}
_KINDS = {spelling: kind for kind, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_TEXT_KEYS = ("text", "value", "content", "refusal")
# With any other key, an object that has a `text` is somebody's data and not a part.
_KEYS_OF_TEXT = MARK_KEYS.union(
    _TEXT_KEYS,
    ("type", "id", "index", "cache_control", "citations", "annotations", "logprobs"),
    ("thought", "thoughtSignature", "thought_signature"),
)
_MEDIA_TYPE = re.compile("image|audio|video")


class MessagePart(NamedTuple):
    kind: Literal["text", "reasoning", "calls", "result"]
    value: Any  # text, a list of calls, or a tool's message


def read_mark(item: Mapping[str, Any], what: str) -> bool | None:
    """Whether a turn or a part is to be learnt. None where it does not say."""
    marks = []
    for key in (*WEIGHT_KEYS, "masked"):
        if is_empty(item.get(key)):
            continue
        number = as_number(item[key])
        if number not in (0, 1):
            raise BadRow(
                f"{what} has the {key} {reprlib.repr(item[key])}",
                "A turn is learnt in full or not at all. Give 1 or 0, or true or false.",
            )
        if key != "masked":
            marks.append(bool(number))
        elif number:
            marks.append(False)
    return all(marks) if marks else None


def read_content(content: Any, what: str) -> list[MessagePart]:
    if isinstance(content, Mapping) and isinstance(content.get("type"), list):
        content = transposed(content)
    if isinstance(content, Mapping):
        parts = [content]
        if "type" not in content:
            raise _not_text(content, what)
    elif isinstance(content, list | tuple):
        parts = list(content)
        if parts and not any(isinstance(part, Mapping) for part in parts):
            raise _not_text(content, what)
    else:
        return [MessagePart("text", as_text(content, f"the content of {what}"))]
    return [piece for part in parts for piece in read_part(part, what)]


def read_text(content: Any, what: str) -> str:
    pieces = read_content(content, what)
    if any(piece.kind not in ("text", "reasoning") for piece in pieces):
        raise BadRow(f"{what} should be text, but holds a tool call or its result")
    return "".join(piece.value for piece in pieces)


def are_text_parts(value: Any) -> bool:
    if not isinstance(value, list) or not value or not all(isinstance(part, Mapping) for part in value):
        return False
    return all(_kind(_filled(part))[0] in ("text", "nothing") for part in value)


def read_part(part: Any, what: str) -> list[MessagePart]:
    if not isinstance(part, Mapping):
        return [MessagePart("text", as_text(part, f"the content of {what}"))]
    part = _filled(part)
    kind, spelling = _kind(part)
    if kind is None:
        raise _not_text(part, what)
    if kind == "media":
        raise SkipRow(f"a content part of the type {spelling!r}: onward trains on text, not images or audio")
    if not MARK_KEYS.isdisjoint(part) and read_mark(part, f"a part of {what}") is False:
        raise BadRow(f"a part of {what} has a weight of its own", "Put the weight on the turn: it is learnt whole.")
    if kind == "text":
        text = as_text(first_of(part, _TEXT_KEYS), f"the content of {what}")
        return [MessagePart("reasoning" if part.get("thought") else "text", text)]
    if kind == "reasoning":
        thought = first_of(part, (*_TEXT_KEYS, spelling)) or part.get("summary")
        if spelling == "reasoningContent" and isinstance(thought, Mapping):
            thought = thought.get("reasoningText")
            thought = thought.get("text") if isinstance(thought, Mapping) else thought
        return [MessagePart("reasoning", read_text(thought, f"the reasoning of {what}"))]
    if kind == "calls":
        return [MessagePart("calls", read_calls(first_of(part, (*_TEXT_KEYS, spelling)) or part, what))]
    if kind == "result":
        return [read_result(part.get(spelling, part), what)]
    return []


def read_result(result: Any, what: str) -> MessagePart:
    if not isinstance(result, Mapping):
        result = {"content": result}
    output = first_of(result, ("content", "output", "response", "value", "text", "result"))
    message = {"role": "tool", "content": result_text(output, what)}
    if identity := first_of(result, ("tool_call_id", "tool_use_id", "toolUseId", "call_id", "id")):
        message["tool_call_id"] = identity
    if name := result.get("name"):
        message["name"] = name
    return MessagePart("result", message)


def result_text(output: Any, what: str) -> str:
    """A tool gives text, parts, or any JSON value."""
    if is_empty(output) or isinstance(output, str):
        return as_text(output, f"the content of {what}")
    if isinstance(output, list) and output and all(isinstance(part, Mapping) for part in output):
        blocks = [_filled(part) for part in output]
        parts = [{"text": as_json(part["json"])} if part.keys() == {"json"} else part for part in blocks]  # Bedrock's
        if all(_is_part_of_result(part) for part in parts):
            return read_text(parts, what)
    return as_json(output)


def _is_part_of_result(part: Mapping[str, Any]) -> bool:
    """A tool may well list records such as {"type": "file", "name": ...}, which are not parts."""
    kind, spelling = _kind(part)
    return kind == "text" or (kind == "media" and isinstance(part.get("source", part.get(spelling)), Mapping))


def vertex_parts(value: Any, what: str) -> list[Any]:
    """Vertex AI's `parts` may also be bare texts, or a single one."""
    parts = [value] if isinstance(value, str) else transposed(value)
    parts = [parts] if isinstance(parts, Mapping) else as_list(parts, f"the parts of {what}")
    return [{"text": part} if isinstance(part, str) else part for part in parts]


def _filled(part: Mapping[str, Any]) -> Mapping[str, Any]:
    return {key: value for key, value in part.items() if value is not None}


def _kind(part: Mapping[str, Any]) -> tuple[str | None, str]:
    spelling = str(part.get("type") or next((key for key in part if key in _KINDS), ""))
    kind = _KINDS.get(spelling)
    if kind == "text":
        filled = {key for key, value in part.items() if not is_empty(value)}
        return (kind if filled <= _KEYS_OF_TEXT else None), spelling
    if spelling.endswith("_tool_result"):  # Anthropic's server tools, whose results stand within the reply
        return "result", spelling
    if kind is None and _MEDIA_TYPE.search(spelling):
        return "media", spelling
    return kind, spelling


def _not_text(value: Any, what: str) -> BadRow:
    return BadRow(
        f"the content of {what} should be text or parts of a known type, but holds {reprlib.repr(value)}",
        "To train on a JSON value, write it as text with json.dumps.",
    )
