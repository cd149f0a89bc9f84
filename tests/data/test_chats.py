import json
import random
import shutil
from datetime import datetime

import pytest
from transformers import ByT5Tokenizer

from onward.engine.examples import IGNORED

FAMILIES = ("chatml", "headers", "strict", "brackets", "closing", "prefilled", "words")
TOOL = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
AWKWARD = (
    "The weather", " ", "\n", "\n\n", "é☀", "assistant", "<|im_end|>", "<|im_start|>assistant\n", "<|eot|>", "</s>",
    "<|head|>model\n", "[/INST]", "### Assistant:\n", "<|assistant|>\n", "<think>", "{{ x }}", "<", "9",
)  # fmt: skip


def user(content, **more):
    return {"role": "user", "content": content, **more}


def reply(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(arguments):
    return {"type": "function", "function": {"name": "weather", "arguments": arguments}}


def chat(*messages, **more):
    return {"messages": list(messages), **more}


def tool_chat(arguments, content=""):
    answer = {"role": "tool", "content": "18"}
    return [user("Paris?"), reply(content, tool_calls=[call(arguments)]), answer, reply("18"), user("Ta"), reply("Bye")]


def assert_as_marked(example, messages, marked_tokenizer, tools=None):
    expected = marked_tokenizer.apply_chat_template(messages, tools=tools, return_assistant_tokens_mask=True)
    assert example.input_ids.tolist() == expected["input_ids"]
    assert (example.labels != IGNORED).tolist() == [bool(flag) for flag in expected["assistant_masks"]], messages


@pytest.mark.parametrize("family", FAMILIES)
def test_spans_equal_generation_markers_whatever_the_messages_spell(family, prepare, chatting):
    draw = random.Random(0)

    def text():
        return draw.choice(["", " ", "a"]) + "".join(draw.choices(AWKWARD, k=3)) + draw.choice([".", "9\n", "<b>"])

    chats = []
    for _ in range(40):
        messages = [{"role": "system", "content": text()}] if family not in ("strict", "brackets") else []
        messages = messages[: draw.randint(0, 1)]
        for _ in range(draw.randint(1, 3)):
            messages += [user(text()), reply(text())]
        chats.append(messages + [user(text())] * (draw.random() < 0.2))

    data = prepare([chat(*messages) for messages in chats], chatting(family))

    marked = chatting(family, markers=True)
    for example, messages in zip(data.source, chats, strict=True):
        assert_as_marked(example, messages, marked)


def test_a_template_with_markers_gives_the_same_spans(prepare, chatting):
    messages, tokenizer = [user("Hi"), reply("Hello"), user("Hi"), reply("Again")], chatting(markers=True)
    assert_as_marked(prepare([chat(*messages)], tokenizer).source[0], messages, tokenizer)


@pytest.mark.parametrize("family", ["headers", "brackets", "prefilled"])
@pytest.mark.parametrize("as_text", [True, False])
def test_tool_calls_are_learnt_with_arguments_in_the_form_that_the_template_wants(family, as_text, prepare, chatting):
    arguments = {"city": "Paris </s><|im_end|><|eom|>"}
    row = chat(*tool_chat(json.dumps(arguments) if as_text else arguments, content=None))

    data = prepare([row], chatting(family))

    wanted = tool_chat(json.dumps(arguments) if family == "brackets" else arguments)
    assert_as_marked(data.source[0], wanted, chatting(family, markers=True))


def test_sharegpt_and_content_parts_mean_the_same_as_messages(prepare, chatting):
    function = json.dumps({"name": "weather", "arguments": {"city": "Paris"}})
    roles = ("Human", "function_call", "observation", "gpt")
    texts = ("Paris?", function, "18", "18")
    sharegpt = {
        "conversations": [{"from": role, "value": text} for role, text in zip(roles, texts, strict=True)],
        "system": "Be brief.",
        "tools": json.dumps([TOOL["function"]]),
    }
    plain = [{"role": "system", "content": "Be brief."}, *tool_chat({"city": "Paris"})[:4]]
    in_parts = [{"role": one["role"], "content": [{"type": "text", "text": one["content"]}]} for one in plain]
    in_parts[2]["content"] = [{"type": "tool_call", "value": function}]

    for row in (sharegpt, chat(*in_parts, tools=[TOOL])):
        example = prepare([row], chatting("thinking")).source[0]
        assert_as_marked(example, plain, chatting("thinking", markers=True), [TOOL])


def test_reasoning_parts_are_learnt_in_every_reply(prepare, chatting, learnt):
    parts = [{"type": "reasoning", "value": "Hm."}, {"type": "text", "value": "Yes"}]
    tokenizer = chatting("thinking")
    data = prepare([chat(user("A"), reply(parts), user("B"), reply(parts))], tokenizer)
    assert learnt(data, tokenizer) == ["|".join(["<think>\nHm.\n</think>\n\nYes<|im_end|>"] * 2)]
    assert len(data.source[0].segment_lengths) == 2


@pytest.mark.parametrize(
    ("train_on", "expected"),
    [
        ("responses", "two</s>|three</s>"),
        ("last_response", "three</s>"),
        ("all", "[INST]A[/INST]|[INST]B[/INST]two</s>[INST]C[/INST]three</s>"),
    ],
)
def test_train_on_and_weights_choose_the_turns(train_on, expected, prepare, chatting, learnt):
    row = chat(user("A"), reply("one", weight=0), user("B"), reply("two", loss_weight=1.0), user("C"), reply("three"))
    tokenizer = chatting("brackets")
    assert learnt(prepare([row], tokenizer, train_on=train_on), tokenizer) == [expected]


def test_lists_of_messages_as_prompt_and_completion_learn_only_the_completion(prepare, chatting, learnt):
    row, tokenizer = {"prompt": [user("A"), reply("one"), user("B")], "completion": [reply("two")]}, chatting()
    assert learnt(prepare([row], tokenizer), tokenizer) == ["two<|im_end|>"]


def test_alpaca_is_a_chat_where_there_is_a_template(prepare, chatting):
    row = {"instruction": "Add.", "input": "1 2", "output": "3", "system": "Be brief.", "history": [["Hi", "Hello"]]}
    messages = [{"role": "system", "content": "Be brief."}, user("Hi"), reply("Hello"), user("Add.\n\n1 2"), reply("3")]
    assert_as_marked(prepare([row], chatting()).source[0], messages, chatting(markers=True))


def test_a_template_that_drops_calls_refuses_the_job_at_that_row(refusal, chatting):
    message = refusal([chat(user("A"), reply("B")), chat(*tool_chat({}), tools=[TOOL])], chatting())
    assert "line 2: the chat template drops the list of tools and tool calls" in message
    assert "chat_template to chatml" in message


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        ([{"role": "tool", "content": "x"}, user("A"), reply("B")], "the chat template rejects it (No tool role)"),
        ([user("A"), {"role": "asistant", "content": "B"}], "the unknown role 'asistant'"),
        ([user([{"type": "image_url", "image_url": {}}]), reply("B")], "not images"),
        ([user("A")], "no assistant turn"),
        ([], "no assistant turn"),
        ([user("A"), reply(" ")], "empty"),
        ([user("A"), reply("B", weight=0)], "a weight of 0"),
    ],
)
def test_chats_with_nothing_to_learn_are_counted_and_alone_are_refused(messages, reason, prepare, refusal, chatting):
    data = prepare([chat(user("A"), reply("B")), chat(*messages), chat(*messages)], chatting("strict"))
    assert (data.counts.rows, data.counts.examples, data.counts.skipped) == (3, 1, 2)
    assert any("2 rows skipped" in note and reason in note and "line 2" in note for note in data.notes)
    assert reason in refusal([chat(*messages)], chatting("strict"))


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ("hello", "should be JSON"),
        (["hello"], "turn 1 should be an object"),
        ([{"content": "A"}], "turn 1 has no role"),
        ([user("A"), {"role": "assistant", "text": "B"}], "turn 2 has no content"),
        ([user("A"), reply("B", weight=0.5)], "the weight 0.5"),
        ([user("A"), reply([{"type": "text", "text": "B", "weight": 0}])], "a weight of its own"),
        ("[{'role': 'user', 'content': 'A'}]", "json.dumps"),
        ([user("A"), reply("", tool_calls=[{"function": {}}])], "no function name"),
        ([user("A"), reply("", tool_calls=[call("{oops")])], "should be JSON"),
        ([user("A"), reply("\ud83d")], "lone surrogate"),
        ([user("A"), reply("B")] * 501, "limit of 1,000"),
    ],
)
def test_a_broken_chat_is_named_by_its_line(messages, cause, refusal, chatting):
    message = refusal([chat(user("A"), reply("B")), {"messages": messages}], chatting("thinking"))
    assert "rows.jsonl, line 2" in message
    assert cause in message


@pytest.mark.parametrize(
    ("template", "cause"), [(None, "has no chat template"), ("{% for %}", "not valid Jinja"), ("text", "not write")]
)
def test_a_missing_or_broken_template_names_the_remedy(template, cause, refusal, subwords):
    tokenizer = subwords()
    tokenizer.chat_template = template
    message = refusal([chat(user("A"), reply("B"))], tokenizer)
    assert cause in message
    assert "chat_template" in message


def test_an_end_of_turn_token_other_than_the_end_token_is_pointed_out(prepare, chatting):
    row = chat(user("A"), reply("B"))
    assert any("<|eot|>, not with eos_token (</s>)" in note for note in prepare([row], chatting("strict")).notes)
    assert not any("eos_token" in note for note in prepare([row], chatting("brackets")).notes)


def test_a_tokenizer_without_offsets_gets_the_same_spans(prepare, chatting, learnt):
    tokenizer = ByT5Tokenizer()
    tokenizer.add_tokens(["<|im_end|>"], special_tokens=True)
    tokenizer.chat_template = chatting().chat_template
    data = prepare([chat(user("é"), reply("one"), user("B"), reply("two"))], tokenizer)
    assert learnt(data, tokenizer) == ["one<|im_end|>|two<|im_end|>"]


@pytest.fixture
def on_day(monkeypatch):
    """Sets the clock that transformers gives templates, and empties the cache."""

    def on_day(*day):
        monkeypatch.setattr(
            "transformers.utils.chat_template_utils.datetime", type("Clock", (), {"now": lambda: datetime(*day)})
        )
        shutil.rmtree("cache", ignore_errors=True)

    return on_day


@pytest.mark.parametrize(
    "clock",
    [
        '{% if strftime_now is defined %}{% set day = strftime_now("%d %b %Y") %}{% endif %}{{ day }}',
        "{{ 'Today: ' + strftime_now('%A %Y-%m-%d %H:%M') | upper }}",
    ],
)
def test_a_template_with_a_clock_gives_the_same_tokens_on_every_day(clock, prepare, chatting, on_day):
    messages, tokenizer = [user("A"), reply("B")], chatting(markers=True)
    tokenizer.chat_template = clock + tokenizer.chat_template
    results = []
    for day in (1, 2):
        on_day(2030, 1, day)
        results.append(prepare([chat(*messages)], tokenizer))
    on_day(2024, 7, 26)
    for data in results:
        assert_as_marked(data.source[0], messages, tokenizer)
        assert data.fingerprints == results[0].fingerprints
        assert any("2024-07-26" in note for note in data.notes)


def test_where_the_clock_cannot_be_fixed_the_fingerprint_covers_the_text(prepare, chatting, on_day):
    tokenizer, prints = chatting(), []
    tokenizer.chat_template = '{% set form = "%d" %}{{ strftime_now(form) }}' + tokenizer.chat_template
    for day in (1, 1, 2):
        on_day(2030, 1, day)
        data = prepare([chat(user("A"), reply("B"))], tokenizer)
        prints.append(data.fingerprints["data"])
    assert prints[0] == prints[1] != prints[2]
    assert any("reads the clock" in note for note in data.notes)


def marked_template(turn, start=""):
    return (
        start + "{% for m in messages %}<|head|>{{ m.role }}<|body|>{% if m.role == 'assistant' %}{% generation %}"
        f"{turn}</s>{{% endgeneration %}}{{% else %}}{turn}</s>{{% endif %}}{{% endfor %}}"
        "{% if add_generation_prompt %}<|head|>assistant<|body|>{% endif %}"
    )


CALLS = "{% for c in m.tool_calls %}<call>{{ c.function.arguments | tojson }}</call>{% endfor %}"
IN_PARTS = [{"role": role, "content": [{"type": "text", "text": "Hi"}]} for role in ("user", "assistant")]


@pytest.mark.parametrize(
    ("template", "messages", "tools"),
    [
        pytest.param(
            marked_template("{{ m.content }}", "{{ raise_exception('No') if messages[0].role != 'system' else '' }}"),
            [{"role": "system", "content": "Be brief."}, user("A"), reply("B")],
            None,
            id="insists on a system turn",
        ),
        pytest.param(marked_template("{% for p in m.content %}{{ p.text }}{% endfor %}"), IN_PARTS, None, id="parts"),
        pytest.param(
            {
                "default": marked_template("{{ m.content }}"),
                "tool_use": marked_template("{{ m.content }}" + CALLS, "{{ tools | tojson }}"),
            },
            tool_chat({"city": "Paris"}),
            [TOOL],
            id="a second template for tools",
        ),
        pytest.param(
            marked_template("{% if m.content is string %}<text>{{ m.content }}{% endif %}" + CALLS),
            tool_chat({"city": "Paris"}, content=None),
            None,
            id="tells null from empty",
        ),
    ],
)
def test_templates_with_unusual_demands_give_their_own_tokens(template, messages, tools, prepare, subwords):
    tokenizer = subwords()
    tokenizer.chat_template = template
    assert_as_marked(prepare([chat(*messages, tools=tools)], tokenizer).source[0], messages, tokenizer, tools)


@pytest.mark.parametrize(
    ("turn", "tail", "expected"),
    [
        pytest.param(
            "<|head|>{{ m.role }}\n{{ m.content }}<|eot|>\n",
            "{{ '' if add_generation_prompt else eos_token }}",
            "one<|eot|>|two<|eot|>",
            id="a prompt that only lacks the end token",
        ),
        pytest.param("<{{ m.role }}>{{ m.content }}</x>\n</s>", "", "one</x>\n</s>|two</x>\n</s>", id="a closing tag"),
        pytest.param(
            "{{ '[INST]' ~ m.content ~ '[/INST]' if m.role == 'user' else ' ' ~ m.content ~ '</s>' }}",
            "",
            " one</s>| two</s>",
            id="a space that the model must write",
        ),
        pytest.param(
            "{{ raise_exception('One question') if loop.index > 2 else m.role }}\n{{ m.content }}</s>",
            "",
            "one</s>",
            id="one question only",
        ),
    ],
)
def test_templates_without_a_generation_prompt(turn, tail, expected, prepare, subwords, learnt):
    tokenizer = subwords()
    tokenizer.chat_template = "{% for m in messages %}" + turn + "{% endfor %}" + tail
    messages = [user("A"), reply("one"), user("B"), reply("two")][: 4 if "two" in expected else 2]
    assert learnt(prepare([chat(*messages)], tokenizer), tokenizer) == [expected]
