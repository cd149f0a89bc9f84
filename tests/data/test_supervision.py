"""Which part of what a template writes is learnt, and which chats a template cannot teach."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from onward.data.chat.messages import Turn, read_turns
from onward.data.chat.template import ChatTemplate, end_of_turn_tokens
from onward.data.rows import BadRow
from onward.data.tokenizer import byte_tokenizer, load_tokenizer
from onward.settings.load import load_settings

PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "Its name."}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "The tide.", "parameters": PARAMETERS}}]
PROMPT = "{% if add_generation_prompt %}<assistant>{% endif %}"


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def user(content, **more):
    return say("user", content, **more)


def reply(content, **more):
    return say("assistant", content, **more)


def calling(content="", arguments=None, count=1, **more):
    function = {"name": "tide", "arguments": arguments or {"port": "North"}}
    return reply(content, tool_calls=[{"id": "call00001", "type": "function", "function": function}] * count, **more)


RESULT = say("tool", "gauge 137", tool_call_id="call00001", name="tide")
TWO_ROUNDS = [user("Q1"), reply("A1"), user("Q2"), reply("A2")]
THOUGHTFUL = [user("Q1"), reply("A1", reasoning_content="T1"), user("Q2"), reply("A2", reasoning_content="T2")]


def shown(tokenizer, messages, tools=None, train_on="responses", remarks=None, **kwargs):
    """Each document, with «» around what is learnt."""
    turns = read_turns(messages)
    remark = ([] if remarks is None else remarks).append
    documents = []
    for text, spans in ChatTemplate(tokenizer).mark(turns, tools, train_on, remark, kwargs):
        for start, end in reversed(spans):
            text = f"{text[:start]}«{text[start:end]}»{text[end:]}"
        documents.append(text)
    return documents


def supervised(documents):
    return re.findall("«(.*?)»", "".join(documents), re.DOTALL)


@pytest.fixture
def writing(subwords):
    """A tokenizer whose template writes each message as `turn`."""

    def writing(turn="<{{ m.role }}>{{ m.content }}</s>", start="", end=PROMPT):
        tokenizer = subwords()
        tokenizer.chat_template = start + "{% for m in messages %}" + turn + "{% endfor %}" + end
        return tokenizer

    return writing


def test_each_reply_follows_the_history_that_it_would_see(chatting):
    assert shown(chatting("channels"), [user("Q1"), calling(reasoning_content="T0"), RESULT, *THOUGHTFUL[1:]]) == [
        "<|head|>user<|body|>Q1<|im_end|><|head|>assistant"
        '« thinks<|body|>T0<|im_end|><|head|>assistant calls<|body|>{"port": "North"}<|eom|>»'
        "<|head|>tool<|body|>gauge 137<|im_end|><|head|>assistant"
        "« thinks<|body|>T1<|im_end|><|head|>assistant says<|body|>A1<|eot|>»",
        '<|head|>user<|body|>Q1<|im_end|><|head|>assistant calls<|body|>{"port": "North"}<|eom|>'
        "<|head|>tool<|body|>gauge 137<|im_end|><|head|>assistant says<|body|>A1<|im_end|>"
        "<|head|>user<|body|>Q2<|im_end|><|head|>assistant"
        "« thinks<|body|>T2<|im_end|><|head|>assistant says<|body|>A2<|eot|>»",
    ]


def test_a_system_turn_that_moves_to_the_last_question_is_before_every_reply(chatting, writing):
    messages = [say("system", "S"), *TWO_ROUNDS]
    expected = ["[INST]SQ1[/INST]«A1</s>»", "[INST]Q1[/INST]A1</s>[INST]SQ2[/INST]«A2</s>»"]
    assert shown(chatting("brackets"), messages) == ["<s>" + text for text in expected]
    only_in_a_prompt = (
        "{% if m.role == 'user' %}[INST]{{ messages[0].content if loop.last and messages[0].role == 'system' }}"
        "{{ m.content }}[/INST]{% elif m.role == 'assistant' %}{{ m.content }}</s>{% endif %}"
    )
    assert shown(writing(only_in_a_prompt, end=""), messages) == expected


def test_under_train_on_all_each_turn_is_learnt_once(chatting):
    learnt = "".join(supervised(shown(chatting("thinking"), [*THOUGHTFUL, user("Q3")], train_on="all")))
    assert re.findall(r"[QTA]\d", learnt) == ["Q1", "T1", "A1", "Q2", "T2", "A2", "Q3"]


def test_under_train_on_all_a_weight_of_0_holds_for_any_turn(writing):
    messages = [user("Q1", weight=0), reply("A1", weight=0), *TWO_ROUNDS[2:]]
    assert shown(writing(), messages, train_on="all") == [
        "«<user>»Q1«</s><assistant>»A1</s>«<user>Q2</s><assistant>A2</s>»"
    ]


@pytest.mark.parametrize("train_on", ["responses", "all"])
@pytest.mark.parametrize("family", ["inside", "responses", "thinking", "channels", "headers"])
@pytest.mark.parametrize(
    "messages",
    [
        pytest.param([calling(), RESULT, reply("High.")], id="a turn"),
        pytest.param([calling(), RESULT, calling(), RESULT, reply("High.")], id="one id twice"),
        pytest.param([calling(), RESULT | {"content": "<gauge>"}, reply("High.")], id="a tag alone"),
        pytest.param([calling(), user("<tool_response>gauge</tool_response>"), reply("High.")], id="a user turn"),
        pytest.param(
            [calling(tool_responses=[{"id": "call00001", "response": {"gauge": 1}}]), reply("High.")], id="its own"
        ),
    ],
)
def test_tool_output_is_context_and_never_learnt(messages, family, train_on, chatting):
    documents = shown(chatting(family), [user("Q"), *messages], train_on=train_on)
    learnt = "".join(supervised(documents))
    assert "gauge" in documents[-1]
    assert "gauge" not in learnt
    assert learnt.count("High.") == 1
    assert learnt.count("North") == sum("tool_calls" in message for message in messages)


def test_a_result_inside_the_turn_is_left_out_with_its_tags(chatting):
    message = calling("High.", tool_responses=[{"name": "tide", "response": {"gauge": 137}}])
    assert shown(chatting("responses"), [user("Q"), message]) == [
        "<|head|>user\nQ</s>"
        '<|head|>assistant\n«<call>{"port": "North"}</call>»<result>{"gauge": 137}</result>«High.</s>»'
    ]
    messages = [user("Q"), calling("I will look."), RESULT, reply("High.")]
    assert supervised(shown(chatting("inside"), messages)) == [
        '<call>{"port": "North"}</call>I will look.</s>',
        "High.</s>",
    ]


def test_no_end_token_is_learnt_in_the_middle_of_a_turn(writing):
    messages = [user("Q"), reply("A1"), reply("A2", weight=0)]
    assert shown(writing(), messages) == ["<user>Q</s><assistant>«A1»</s><assistant>A2</s>"]
    calls_apart = writing(
        "<{{ m.role }}>{{ m.content }}</s>"
        "{% for c in m.tool_calls %}<assistant>{{ c.function.arguments | tojson }}</s>{% endfor %}"
    )
    assert supervised(shown(calls_apart, [user("Q"), calling("Hm")])) == ["Hm", '<assistant>{"port": "North"}</s>']


@pytest.mark.parametrize(
    ("family", "messages", "tools", "dropped"),
    [
        ("prefilled", [user("Q"), reply("<think>T</think>A")], None, "reasoning"),
        ("prefilled", [user("Q"), reply("T</think>A"), user("Q"), reply("A")], None, "reasoning"),
        ("prefilled", THOUGHTFUL, None, "reasoning"),
        ("chatml", THOUGHTFUL, None, "reasoning"),
        ("chatml", [user("Q"), calling("A")], None, "tool calls"),
        ("chatml", [user("Q"), calling(weight=0), RESULT, reply("A")], None, "tool calls"),
        ("chatml", TWO_ROUNDS, TOOLS, "the list of tools"),
        ("headers", [user("Q"), calling(count=2)], None, "tool calls"),
        ("headers", [user("Q"), calling("I will look.")], None, "the text beside a tool call"),
        ("inside", [user("Q"), calling(), RESULT | {"tool_call_id": "other"}, reply("A")], None, "a tool's result"),
        ("strict", [user("Q"), calling(), RESULT, reply("A")], None, "No tool role"),
    ],
)
@pytest.mark.parametrize("train_on", ["responses", "all"])
def test_what_a_template_would_drop_is_refused(family, messages, tools, dropped, train_on, chatting):
    with pytest.raises(BadRow, match=dropped) as raised:
        shown(chatting(family), messages, tools, train_on)
    assert "chatml" in raised.value.remedy


def test_a_dropped_question_is_refused(writing):
    with pytest.raises(BadRow, match="a user turn"):
        shown(writing("{% if loop.revindex < 3 %}<{{ m.role }}>{{ m.content }}</s>{% endif %}"), TWO_ROUNDS)


def test_what_cannot_matter_may_be_dropped(chatting):
    assert supervised(shown(chatting(), [*THOUGHTFUL[:3], reply("A2")], train_on="last_response")) == ["A2<|im_end|>"]
    assert supervised(shown(chatting("strict"), [*TWO_ROUNDS[:2], RESULT])) == ["A1<|eot|>"]
    assert supervised(shown(chatting(), [say("system", json.dumps(TOOLS)), *TWO_ROUNDS[:2]], TOOLS)) == ["A1<|im_end|>"]


@pytest.mark.parametrize(
    ("turn", "message", "expected"),
    [
        ("{{ m.thought }}:{{ m.content }}", reply("A", reasoning_content="T"), "T:A"),
        ("{{ m.reasoning_content }}:{{ m.content.split('</think>')[-1] }}", reply("<think>T</think>A"), "T:A"),
        ("<think>{{ m.reasoning_content }}</think>{{ m.content }}", reply("<think>T</think>A"), "<think>T</think>A"),
        ("{{ m.content }}{# </think> #}", reply("A", reasoning_content="T"), "<think>\nT\n</think>\n\nA"),
    ],
)
def test_reasoning_goes_where_the_template_reads_it(turn, message, expected, writing):
    tokenizer = writing("<{{ m.role }}>" + turn + "</s>")
    assert supervised(shown(tokenizer, [user("Q"), message])) == [expected + "</s>"]


@pytest.mark.parametrize("role", ["system", "developer"])
def test_instructions_that_the_template_rejects_join_a_question(role, chatting):
    remarks, tokenizer = [], chatting("strict")
    messages = [say(role, "S1"), *TWO_ROUNDS[:2], say(role, "S2"), *TWO_ROUNDS[2:]]
    by_hand = [user("S1\n\nQ1"), reply("A1"), user("S2\n\nQ2"), reply("A2")]
    assert shown(tokenizer, messages, remarks=remarks) == shown(tokenizer, by_hand)
    assert all(f"{role} turns put into a user turn" in remark for remark in remarks)
    assert remarks


def test_a_developer_turn_is_a_system_turn_where_the_template_knows_only_that(chatting):
    assert shown(chatting("brackets"), [say("developer", "S"), *TWO_ROUNDS[:2]]) == ["<s>[INST]SQ1[/INST]«A1</s>»"]


@pytest.mark.parametrize(
    "written",
    ["{{ a | tojson }}", "{{ a }}", "{{ '' + a }}", "{% if a is string %}{{ a }}{% else %}{{ a | tojson }}{% endif %}"],
)
def test_arguments_give_the_same_text_however_they_came(written, writing):
    calls = "{% for c in m.tool_calls %}{% set a = c.function.arguments %}" + written + "{% endfor %}"
    tokenizer, arguments = writing("<{{ m.role }}>{{ m.content }}" + calls + "</s>"), {"city": "東京", "days": [1, 2]}
    texts = [json.dumps(arguments, **style) for style in ({}, {"separators": (",", ":")}, {"indent": 2})]
    for form in (arguments, *texts, json.dumps(texts[0])):
        learnt = supervised(shown(tokenizer, [user("Q"), calling(arguments=form)]))
        assert learnt == ['{"city": "東京", "days": [1, 2]}</s>']


def test_template_arguments_reach_the_template_row_by_row(writing):
    template = ChatTemplate(writing("<{{ m.role }}>{{ m.content }}{{ '<|eot|>' if quick else '</s>' }}"))
    turns, remarks = [Turn(message, None) for message in TWO_ROUNDS[:2]], []
    for kwargs, end in (({"quick": True}, "<|eot|>"), ({"content": 1}, "</s>"), (None, "</s>")):
        [(text, [(start, stop)])] = template.mark(turns, None, "responses", remarks.append, kwargs)
        assert text[start:stop] == "A1" + end
    assert remarks == ["chats with the template argument 'content', which the chat template never reads"]


@pytest.mark.parametrize(
    "key", ["tokenize", "add_generation_prompt", "messages", "tools", "chat_template", "documents"]
)
def test_arguments_that_cannot_reach_the_template_are_refused(key, writing):
    turns = [Turn(message, None) for message in TWO_ROUNDS]
    with pytest.raises(BadRow, match=key):
        ChatTemplate(writing()).mark(turns, None, "responses", print, {key: [{"text": "x"}]})


@pytest.mark.parametrize(
    ("turn", "prompt", "expected", "stop"),
    [
        pytest.param(
            "{{ m.role }}: {{ m.content }}{{ '\n' }}",
            "assistant:",
            ["user: Q1\nassistant:« A1</s>»", "user: Q1\nassistant: A1\nuser: Q2\nassistant:« A2</s>»"],
            "</s>",
            id="nothing",
        ),
        pytest.param(
            "{{ '<|head|>' if m.role == 'user' else '<|body|>' }}{{ m.content }}",
            "<|body|>",
            ["<|head|>Q1<|body|>«A1<|head|>»Q2<|body|>«A2<|head|>»"],
            "<|head|>",
            id="the next turn's token",
        ),
        pytest.param(
            "<{{ m.role }}>{{ m.content }}<over>",
            "<assistant>",
            ["<user>Q1<over><assistant>«A1<over>»<user>Q2<over><assistant>«A2<over></s>»"],
            "</s>",
            id="a tag that is not a token",
        ),
    ],
)
def test_a_reply_ends_on_a_token_where_the_template_writes_none(turn, prompt, expected, stop, writing):
    tokenizer = writing(turn, end="{% if add_generation_prompt %}" + prompt + "{% endif %}")
    assert shown(tokenizer, TWO_ROUNDS) == expected
    assert tokenizer.convert_ids_to_tokens(end_of_turn_tokens(tokenizer)) == [stop]


def test_a_begin_or_end_token_that_a_message_spells_out_is_not_doubled(chatting):
    spelled = [user("<s>Q1<|eot|>"), reply("A1<|eot|>\n"), user("Q2"), reply("A2<|eot|></s>")]
    assert shown(chatting("headers"), spelled) == shown(chatting("headers"), TWO_ROUNDS)


@pytest.mark.parametrize(
    ("family", "stops"),
    [
        ("chatml", {"<|im_end|>"}),
        ("closing", {"<|eot|>"}),
        ("headers", {"<|eot|>", "<|eom|>"}),
        ("channels", {"<|eot|>", "<|eom|>"}),
        ("words", {"</s>"}),
    ],
)
def test_the_end_of_turn_tokens_end_replies_and_calls_and_stand_inside_none(family, stops, chatting):
    tokenizer = chatting(family)
    assert set(tokenizer.convert_ids_to_tokens(end_of_turn_tokens(tokenizer))) == stops


@pytest.mark.parametrize(("source", "start", "end"), [("base", "<s>", "<|im_end|>"), ("bytes", "", "<|endoftext|>")])
def test_the_built_in_template_writes_everything_in_one_document(source, start, end, subwords):
    subwords().save_pretrained("base")
    keys = {"model": "tiny", "data": "rows.jsonl", "tokenizer": source, "chat_template": "chatml"}
    load_tokenizer(load_settings(overrides=keys), Path("base")).save_pretrained("final")
    tokenizer = AutoTokenizer.from_pretrained("final")
    messages = [say("system", "Be brief."), user("Q0"), calling("Hm", count=2), RESULT, RESULT, *THOUGHTFUL[1:]]

    [document] = shown(tokenizer, messages, TOOLS)

    assert re.sub("[«»]", "", document) == tokenizer.apply_chat_template(messages, tools=TOOLS, tokenize=False)
    assert document.startswith(start + "<|im_start|>system\nBe brief.")
    assert json.dumps(TOOLS[0]) in document
    assert document.count("gauge 137") == 2
    call = '\n<tool_call>\n{"name": "tide", "arguments": {"port": "North"}}\n</tool_call>'
    thought = [f"<think>\nT{number}\n</think>\n\nA{number}{end}" for number in (1, 2)]
    assert supervised([document]) == ["Hm" + call * 2 + end, *thought]
    assert tokenizer.convert_ids_to_tokens(end_of_turn_tokens(tokenizer)) == [end]


def published(name):
    """A model's template as TRL ships it, on a tokenizer that has its special tokens."""
    trl = find_spec("trl") or pytest.skip("needs trl")
    path = Path(trl.origin).parent / "chat_templates" / f"{name}.jinja"
    if not path.exists():
        pytest.skip(f"this version of trl has no template {name}")
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = path.read_text()
    tags = re.findall(r"<\|\w+\|?>|<\w+\|>|<\w+_of_\w+>|</?think>|</?tool_call>", tokenizer.chat_template)
    tokenizer.add_special_tokens({"bos_token": "<bos>", "extra_special_tokens": sorted(set(tags))})
    return tokenizer


@pytest.mark.parametrize(
    ("name", "with_tools"),
    [("gemma3", False), ("phi3", False), ("smollm2", False), ("llama3_1", True), ("qwen2_5", True), ("gemma4", True)],
)
def test_published_templates_give_the_spans_of_the_generation_markers_in_trl(name, with_tools):
    messages = [user("Q0"), calling(), RESULT, *TWO_ROUNDS[1:]] if with_tools else TWO_ROUNDS
    tools, marked = TOOLS if with_tools else None, published(f"{name}_training")
    encoded = marked.apply_chat_template(messages, tools=tools, return_assistant_tokens_mask=True)
    ids = [token for token, flag in zip(encoded["input_ids"], encoded["assistant_masks"], strict=True) if flag]

    [document] = shown(published(name), messages, tools)

    assert re.sub("[«»]", "", document) == published(name).apply_chat_template(messages, tools=tools, tokenize=False)
    # TRL also marks what follows an end-of-turn token, which no model writes.
    expected = marked.decode(ids).replace("\n", "").removesuffix(marked.eos_token)
    assert "".join(supervised([document])).replace("\n", "") == expected


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss", "glm4moe"])
def test_published_templates_that_drop_earlier_reasoning_learn_all_of_it(name):
    tokenizer = published(name)
    tokenizer.chat_template = tokenizer.chat_template.replace("strftime_now", "")
    documents = shown(tokenizer, THOUGHTFUL)
    for number, document in zip((1, 2), documents, strict=True):
        history = THOUGHTFUL[: 2 * number - 1]
        prompt = tokenizer.apply_chat_template(history, add_generation_prompt=True, tokenize=False)
        assert document.partition("«")[0] == prompt
        assert re.findall(r"[QTA]\d", *supervised([document])) == [f"T{number}", f"A{number}"]


@pytest.mark.parametrize(
    ("name", "stops"),
    [
        ("gemma3", {"<end_of_turn>"}),
        ("gemma4", {"<turn|>", "<|tool_response>"}),
        ("phi3", {"<|end|>"}),
        ("llama3_1", {"<|eot_id|>", "<|eom_id|>"}),
        ("gptoss", {"<|return|>", "<|call|>"}),
        ("glm4moe", {"<|user|>", "<|observation|>"}),
    ],
)
def test_the_end_of_turn_tokens_of_published_templates(name, stops):
    tokenizer = published(name)
    assert set(tokenizer.convert_ids_to_tokens(end_of_turn_tokens(tokenizer))) == stops
