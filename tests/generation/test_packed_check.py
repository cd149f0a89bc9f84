"""A model that the packed cache does not serve still decodes, and the user is told why it is slower."""

import pytest

from onward.generation import packed_check
from onward.generation.packed_cache import PackedCache
from support import tiny

ADVANCE = PackedCache.advance


@pytest.mark.parametrize(
    ("advance", "said"),
    [
        (ADVANCE, None),
        (lambda cache, tokens: 1 / 0, "failed with ZeroDivisionError"),
        (lambda cache, tokens: 2 * ADVANCE(cache, tokens), "differs from stock transformers"),
    ],
    ids=["sound", "fails", "differs"],
)
def test_a_fallback_is_announced_once_with_its_cause(monkeypatch, capsys, advance, said):
    monkeypatch.setattr(packed_check, "_verdicts", {})
    monkeypatch.setattr(PackedCache, "advance", advance)
    assert [packed_check.serves(tiny.tiny_config(), 32) for _ in range(2)] == [said is None] * 2
    notes = capsys.readouterr().err
    assert notes.count(said) == 1 if said else "key-value cache" not in notes
