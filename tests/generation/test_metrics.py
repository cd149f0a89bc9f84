import numpy as np
import pytest

from onward.data.questions import Question
from onward.errors import InputError
from onward.generation.interface import Completion
from onward.generation.metrics import BUILT_IN
from onward.generation.scoring import Reply, ReplyScorer, TrainerState
from onward.usercode import Reference, UserCodeError

CHAT = [{"role": "user", "content": "2 + 2?"}]
REPLIES = [
    Reply(Question([1], CHAT, "4", {"level": 1}, "sums.jsonl, line 1"), Completion([52, 256], [0, 0], True), "4"),
    Reply(Question([2], "3 + 3?", None, {}, "sums.jsonl, line 2"), Completion([55], [0], False), "7"),
]


def score(*metrics):
    return ReplyScorer([Reference.of(metric) for metric in metrics], "eval_metrics")(REPLIES, TrainerState(3, 9))


@pytest.mark.parametrize(
    ("metric", "reply", "answer", "expected"),
    [
        ("exact_match", " yes\n", "yes", 1),
        ("exact_match", "Yes", "yes", 0),
        ("exact_match", "<think>no</think>\n\nyes", "yes", 1),
        ("contains", "It is Paris.", "Paris", 1),
        ("contains", "<think>Paris?</think>Rome", "Paris", 0),
        ("number", "So 3 x 400 = $1,200.00.", "3 * 400\n#### 1200", 1),
        ("number", "It is -5", "5", 0),
        ("number", "10-5", "5", 1),
        ("number", "about .5", "0.50", 1),
        ("number", "1,2,3", "3", 1),
        ("number", "none", "3", 0),
        ("number", "3", "three", None),
        ("json", '```json\n{"b": 2.0, "a": [1]}\n```', '{"a":[1],"b":2}', 1),
        ("json", '{"a": true}', '{"a": 1}', 0),
        ("json", "[" * 100_000, "[]", 0),
        ("json", "{}", "no JSON", None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_built_in_metrics(metric, reply, answer, expected):
    assert BUILT_IN[metric](reply, answer) == expected


def test_functions_are_called_as_trl_calls_them():
    seen = {}

    def spy(prompts, completions, log_metric, log_extra, **others):
        seen.update(others, prompts=list(prompts), completions=list(completions))
        log_metric("calls", 1)
        log_extra("guess", ["a", "b"])
        completions.clear()
        return np.array([0.5, 1])

    async def later(completions):
        return [None, len(completions)]

    scores = score(spy, later, "exact_match")
    assert scores.by_name == {"spy": [0.5, 1], "later": [None, 2], "exact_match": [1, None]}
    assert (scores.logged, scores.extra_columns) == ({"calls": [1]}, {"guess": ["a", "b"]})
    assert seen.pop("trainer_state").global_step == 3
    assert seen == {
        "prompts": [CHAT, "3 + 3?"],
        "completions": [[{"role": "assistant", "content": "4"}], "7"],
        "completion_ids": [[52, 256], [55]],
        "level": [1, None],
    }


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda **_: [1], "returned 1 scores for 2 completions"),
        (lambda **_: 1.0, "returned 1.0"),
        (lambda **_: [1, float("nan")], "returned nan for sums.jsonl, line 2"),
        (lambda **_: ["1", 1], "returned '1' for sums.jsonl, line 1"),
        (lambda solution, **_: [1, 1], "takes solution, which is not a column"),
        (lambda **_: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_faulty_function_is_named_with_its_line(function, message):
    with pytest.raises(UserCodeError, match=message) as caught:
        score(function)
    assert "test_metrics.py, line" in caught.value.cause


@pytest.mark.parametrize(("names", "message"), [(["bleu"], "no built-in metric bleu"), (["json"] * 2, "named json")])
def test_bad_names_are_refused(names, message):
    with pytest.raises(InputError, match=message):
        score(*names)
