"""What the planner compiles on a GPU that lacks bf16, or on a machine that lacks a compiler."""

from types import SimpleNamespace

import pytest

from onward.errors import InputError
from onward.planner import fast_path
from onward.planner.search import first_choices
from onward.settings.load import load_settings


def chosen(precision, **settings):
    """Whether the model is compiled, and whether the update of 8-bit moments is."""
    given = {"model": "m", "data": "d.jsonl", "optimizer": "adamw_8bit", "precision": precision} | settings
    inputs = SimpleNamespace(settings=load_settings(None, given))
    compiled, _ = fast_path.choose_compile(inputs, "cuda", precision, True)
    return compiled, first_choices(inputs.settings, "cuda", precision, True, compiled).compile_update


def test_nothing_in_bf16_is_compiled_for_a_gpu_without_it(monkeypatch):
    assert chosen("pure_bf16") == (True, True)
    monkeypatch.setattr(fast_path, "has_bf16", lambda device: False)
    assert (chosen("fp16"), chosen("bf16"), chosen("pure_bf16")) == ((True, True), (False, True), (False, False))
    with pytest.raises(InputError, match="this GPU has no bf16"):
        chosen("bf16", compile=True)


def test_the_update_is_not_compiled_without_a_compiler(monkeypatch):
    """Or every resume would take the stored plan for one whose compiler has gone."""
    monkeypatch.setattr(fast_path, "missing_compiler", lambda device: "there is no C++ compiler")
    assert chosen("bf16") == (False, False)
