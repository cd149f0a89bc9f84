"""The refusal of a chat from which the template leaves out something that decides what is learnt."""

import itertools
from collections.abc import Collection, Sequence

from onward.data.chat.dialect import USE_CHATML, TemplateDialect, Tools
from onward.data.chat.fitting import INSTRUCTING_ROLES
from onward.data.chat.marks import MARK, around, mark, throughout
from onward.data.chat.messages import Message
from onward.data.rows import BadRow


def refuse_omissions(
    messages: Sequence[Message], tools: Tools, dialect: TemplateDialect, learnt: Collection[int], prompt_differs: bool
) -> None:
    """`learnt` numbers the replies that must be whole. Others may lose their reasoning, as they do at inference."""
    marking = _Marking(dialect)
    marked_tools = marking.tools(tools, messages)
    marked = [marking.message(message, number in learnt) for number, message in enumerate(messages)]
    text = dialect.render(marked, marked_tools)
    if prompt_differs:
        own = set(MARK.findall(str(marked[-1])))
        text = dialect.render(marked[:-1], marked_tools, prompt=True) + "".join(own & set(MARK.findall(text)))
    shown = set(MARK.findall(text))
    missing = dict.fromkeys(what for number, what in marking.needed.items() if number not in shown)
    if missing:
        raise BadRow(f"the chat template drops {' and '.join(missing)}", USE_CHATML)


class _Marking:
    def __init__(self, dialect: TemplateDialect) -> None:
        self._dialect = dialect
        self._numbers = itertools.count()
        self.needed: dict[str, str] = {}  # what each mark stands for

    def tools(self, tools: Tools, messages: Sequence[Message]) -> Tools:
        # Some datasets list the tools in the system turn as well, for templates that write none.
        instructions = "".join(one["content"] for one in messages if one["role"] in INSTRUCTING_ROLES)
        marked = []
        for tool in tools or []:
            name = tool["function"].get("name") if isinstance(tool.get("function"), dict) else None
            if isinstance(name, str) and f'"{name}"' not in instructions.replace("'", '"'):
                tool = tool | {"function": tool["function"] | {"name": name + self._mark("the list of tools")}}
            marked.append(tool)
        return marked or None

    def message(self, message: Message, learnt: bool) -> Message:
        role, content = message["role"], message["content"]
        if role == "tool":
            return message | {"content": self._need(around(content, "", self._next()), "a tool's result")}
        if role != "assistant":
            return message | {"content": self._need(throughout(content, self._numbers), f"a {role} turn")}

        marked = dict(message)
        if calls := message.get("tool_calls"):
            marked["tool_calls"] = [self._dialect.call(call, {"key": self._mark("tool calls")}) for call in calls]
        if responses := message.get("tool_responses"):
            marked["tool_responses"] = [one | {"response": self._mark("a tool's result")} for one in responses]
        if content and learnt:
            thought, tag, answer = throughout(content, self._numbers).rpartition("</think>")
            marked["content"] = self._need(thought, "a reply's reasoning") + tag
            marked["content"] += self._need(answer, "the text beside a tool call" if calls else "text of a reply")
        elif content and not calls and not content.rstrip().endswith(">"):
            marked["content"] = self._need(around(content, "", self._next()), "an earlier reply")
        for key in {"reasoning_content", self._dialect.reasoning_key or ""} & set(message):
            if learnt:
                marked[key] = self._need(throughout(message[key], self._numbers), "a reply's reasoning")
        return marked

    def _next(self) -> str:
        return mark(next(self._numbers))

    def _mark(self, what: str) -> str:
        return self._need(self._next(), what)

    def _need(self, text: str, what: str) -> str:
        self.needed |= dict.fromkeys(MARK.findall(text), what)
        return text
