"""The shapes of row that onward knows. To add one, write its conversion and list it in SHAPES."""

from typing import Any

from onward.data.chat.messages import Turn, read_tools, read_turns
from onward.data.rows import BadRow, LongText, SkipRow
from onward.data.shapes.classes import CLASS_SHAPES, joined_text
from onward.data.shapes.records import Chat, Context, Marked, Record, Shape, Values
from onward.data.shapes.token_ids import TOKEN_IDS
from onward.data.values import as_list, as_text


def _text(values: Values, context: Context) -> Record:
    first = values["text"][0]
    if not isinstance(first, LongText):
        return joined_text(values)
    if all(block.isspace() for block in first.blocks()):
        raise SkipRow("no text")
    return first


def _prompt_and_completion(values: Values, context: Context) -> Record:
    prompt, completion = values["prompt"], values["completion"]
    if isinstance(prompt, list) or isinstance(completion, list):
        asked = _turns_or_one(prompt, "user", "the prompt")
        answered = _turns_or_one(completion, "assistant", "the completion")
        unlearnt = [turn._replace(learn=False) for turn in asked] if context.train_on != "all" else asked
        return _templated([*unlearnt, *answered], values, context)
    if values.get("system") or values.get("tools"):
        context.remark("system and tools fields left out, since only a chat template writes them")
    return _untemplated(as_text(prompt, "the prompt"), as_text(completion, "the completion"), context)


def _turns_or_one(value: Any, role: str, what: str) -> list[Turn]:
    return read_turns(value if isinstance(value, list) else [{"role": role, "content": as_text(value, what)}])


def _untemplated(prompt: str, completion: str, context: Context) -> Marked:
    if not completion.strip():
        raise SkipRow("an empty completion")
    if not prompt[-1:].isspace():
        prompt += "\n"
    text = prompt + completion
    return Marked(text, [(0 if context.train_on == "all" else len(prompt), len(text))])


def _alpaca(values: Values, context: Context) -> Record:
    parts = (as_text(values.get(role), f"the {role}") for role in ("instruction", "input"))
    prompt = "\n\n".join(part for part in parts if part.strip())
    output = as_text(values["output"], "the output")
    history = as_list(values.get("history"), "the history")
    if context.template is None and not history:
        return _prompt_and_completion({**values, "prompt": prompt, "completion": output}, context)
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        raise BadRow("the history should be a list of [instruction, output] pairs")
    messages = [
        {"role": role, "content": content}
        for pair in (*history, (prompt, output))
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]
    return _templated(read_turns(messages), values, context)


def _chat(values: Values, context: Context) -> Record:
    return _templated(read_turns(as_list(values["messages"], "the messages")), values, context)


def _templated(turns: list[Turn], values: Values, context: Context) -> Chat:
    if context.template is None:
        raise BadRow(
            "the row is a chat, and the tokenizer has no chat template",
            "Set chat_template to a Jinja file or to the name of a tokenizer that has one, or use an instruct model.",
        )
    system = as_text(values.get("system"), "the system prompt")
    if system and turns and turns[0].message["role"] != "system":
        turns = [*read_turns([{"role": "system", "content": system}]), *turns]
    elif system and turns and turns[0].message["content"] != system:
        context.remark("system fields left out, since the chat has a system turn of its own")
    tools, kwargs = read_tools(values.get("tools")), context.chat_template_kwargs
    documents = context.template.mark(turns, tools, context.train_on, context.remark, kwargs)
    return Chat([Marked(as_text(text, "the chat"), spans) for text, spans in documents])


_CHAT_EXTRAS = {"system": ("system", "system_prompt"), "tools": ("tools", "functions")}

SHAPES = (
    TOKEN_IDS,
    Shape(
        "chat",
        "supervised",
        _chat,
        required={"messages": ("messages", "conversations", "conversation")},
        optional=_CHAT_EXTRAS,
    ),
    Shape(
        "Alpaca",
        "supervised",
        _alpaca,
        required={"instruction": ("instruction",), "output": ("output", "response")},
        optional={"input": ("input", "context"), "history": ("history",), **_CHAT_EXTRAS},
        outranks=("text",),  # Stanford Alpaca's `text` repeats the other fields
    ),
    Shape(
        "prompt and completion",
        "supervised",
        _prompt_and_completion,
        required={
            "prompt": ("prompt", "question", "query", "input"),
            "completion": ("completion", "response", "answer", "output"),
        },
        optional=_CHAT_EXTRAS,
    ),
    Shape("text", "text", _text, required={"text": ("text",)}, optional={}),
    *CLASS_SHAPES,
)
