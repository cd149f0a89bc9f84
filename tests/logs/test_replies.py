import json
import math

import pytest

from onward.logs.replies import LoggedReply, read_replies, remove_replies, steps_with_replies, write_replies

REPLY = LoggedReply(prompt="2 + 2?", answer="4", completion="4", finished=True, scores={"exact_match": 1.0})


def test_the_file_has_one_object_a_line_and_reads_back(tmp_path):
    odd = LoggedReply(set="wiki", prompt="Grüße\n\u2028\x85", completion="\ud83d", finished=False, scores={"f1": None})
    write_replies(tmp_path, 0, [REPLY, odd])
    first, _ = (tmp_path / "replies/step-0.jsonl").read_bytes().splitlines()
    assert json.loads(first) == {
        "set": None,
        "prompt": "2 + 2?",
        "answer": "4",
        "completion": "4",
        "finished": True,
        "scores": {"exact_match": 1.0},
    }
    assert read_replies(tmp_path, 0) == [REPLY, odd]


def test_a_score_that_is_not_finite_is_null(tmp_path):
    write_replies(tmp_path, 3, [LoggedReply(prompt="", completion="", finished=True, scores={"f1": math.nan})])
    assert read_replies(tmp_path, 3)[0].scores == {"f1": None}


def test_a_damaged_line_is_named(tmp_path):
    write_replies(tmp_path, 3, [REPLY, REPLY])
    path = tmp_path / "replies/step-3.jsonl"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="line 2 "):
        read_replies(tmp_path, 3)


def test_a_resume_removes_later_steps_but_not_the_users_files(tmp_path):
    remove_replies(tmp_path)
    for step in (0, 2, 10):
        write_replies(tmp_path, step, [REPLY])
    (tmp_path / "replies/step-99.jsonl").write_text("mine")
    remove_replies(tmp_path, after_step=2)
    assert steps_with_replies(tmp_path) == [0, 2, 99]
    remove_replies(tmp_path)
    assert steps_with_replies(tmp_path) == [99]
