import errno
import fcntl
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from onward import signals
from onward.data import entries
from onward.data.cache import CachedTokens, TokenChunk, cache_folder, open_cache_entry
from onward.data.counts import Tally
from onward.errors import Stopped, TemporaryError

KEY, OTHER_KEY = "a" * 32, "b" * 32
TEXT = [{"text": "some text"}, {"text": "more"}]
PAIRS = [{"prompt": "some text", "completion": "more", "other": "else"}]
STALLED_BUILD = f"""
import sys, numpy
from onward.data.cache import TokenChunk, open_cache_entry
from onward.data.counts import Tally

with open_cache_entry("{KEY}", 10) as writer:
    writer.write(TokenChunk(numpy.array([7, 8]), [2]))
    print("building", flush=True)
    sys.stdin.readline()
    writer.commit(Tally())
"""


def cached_or_three(key):
    """The entry for the key. If there is none, it is built of three tokens."""
    with open_cache_entry(key, 10) as opened:
        if isinstance(opened, CachedTokens):
            return opened
        opened.write(TokenChunk(np.array([1, 2, 3]), [3]))
        return opened.commit(Tally())


def entry_names():
    return sorted(path.name for path in cache_folder().iterdir() if path.name not in ("locks", "memos"))


@pytest.fixture
def builds(monkeypatch):
    calls, build = [], entries.RowTokenizer
    monkeypatch.setattr(entries, "RowTokenizer", lambda *arguments: calls.append(1) or build(*arguments))
    return calls


@pytest.fixture
def builder():
    """Another process, half way through a build, which goes on when its stdin closes."""
    with subprocess.Popen(
        [sys.executable, "-c", STALLED_BUILD], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        assert child.stdout.readline() == b"building\n"
        yield child


def test_a_second_launch_tokenizes_nothing_and_says_the_same(prepare, write, builds):
    rows = [*TEXT, {"text": ""}]
    first = prepare(write("a/data.jsonl", rows))
    second = prepare(write("b/data.jsonl", rows))
    prepare("a/data.jsonl", max_length=5)
    assert len(builds) == 1
    assert second.counts == first.counts
    assert second.notes == tuple(note.replace("a/data", "b/data") for note in first.notes)


def test_whatever_changes_the_tokens_changes_the_entry(prepare, subwords, chatting):
    other_end = subwords()
    other_end.eos_token = "<|eot|>"
    alpaca = [{"instruction": "a", "output": "b"}]
    variants = [
        prepare(PAIRS),
        prepare(PAIRS * 2),
        prepare(PAIRS, subwords()),
        prepare(PAIRS, other_end),
        prepare(PAIRS, max_length=12),
        prepare(PAIRS, train_on="all"),
        prepare(PAIRS, completion_field="other"),
        prepare(alpaca, chatting("chatml")),
        prepare(alpaca, chatting("words")),
    ]
    assert len({data.source.fingerprint for data in variants}) == len(variants)


@pytest.mark.parametrize("name", ["tokens.bin", "ends.bin", "labels.bin", "manifest.json"])
@pytest.mark.parametrize("damage", [lambda content: content[:-2], lambda content: b"\xff" + content[1:]])
def test_a_damaged_entry_is_built_again_with_a_warning(name, damage, prepare, learnt, capsys):
    prepare(PAIRS)
    [path] = cache_folder().glob(f"*/{name}")
    path.write_bytes(damage(path.read_bytes()))
    assert learnt(prepare(PAIRS)) == ["more<|endoftext|>"]
    assert "is damaged" in capsys.readouterr().err


def test_one_process_builds_and_the_other_waits(builder, monkeypatch):
    monkeypatch.setattr(signals, "leave_if_stopped", builder.stdin.close)  # reached only while waiting
    assert cached_or_three(KEY).tokens.tolist() == [7, 8]


def test_a_stop_signal_ends_the_wait(builder):
    with signals.catching(), pytest.raises(Stopped):
        os.kill(os.getpid(), signal.SIGTERM)
        cached_or_three(KEY)


def test_a_killed_build_does_no_harm_and_is_cleared_away(builder):
    cached_or_three(OTHER_KEY)
    assert len(entry_names()) == 2, "a build in progress is left alone"
    builder.kill()
    builder.wait()
    cached_or_three("c" * 32)
    assert entry_names() == [OTHER_KEY, "c" * 32]
    assert cached_or_three(KEY).tokens.tolist() == [1, 2, 3]


def test_launches_at_the_same_time_build_once(prepare, write, builds):
    path = write("a.jsonl", TEXT * 500)
    with ThreadPoolExecutor(3) as pool:
        assert len({data.source.fingerprint for data in pool.map(prepare, [path] * 3)}) == 1
    assert len(builds) == 1


def test_a_stopped_or_refused_build_leaves_nothing(prepare, refusal, monkeypatch):
    refusal([*TEXT, {"other": 1}])
    build = entries.RowTokenizer
    monkeypatch.setattr(entries, "RowTokenizer", lambda *given: os.kill(os.getpid(), signal.SIGTERM) or build(*given))
    with signals.catching(), pytest.raises(Stopped):
        prepare(TEXT)
    assert entry_names() == []


def test_a_file_that_changes_during_the_build_is_refused(refusal, write, monkeypatch):
    build = entries.RowTokenizer
    monkeypatch.setattr(entries, "RowTokenizer", lambda *given: write("rows.jsonl", TEXT * 2) and build(*given))
    assert "changed while it was being read" in refusal(TEXT)


def test_a_cache_that_cannot_be_written_names_the_remedy(refusal, write, monkeypatch):
    monkeypatch.setenv("ONWARD_CACHE", write("a-file", ""))
    assert "Set ONWARD_CACHE" in refusal(TEXT)


def test_the_default_folder_follows_xdg(monkeypatch):
    monkeypatch.delenv("ONWARD_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", "elsewhere")
    assert cache_folder() == Path("elsewhere/onward/tokens")


def open_to_others():
    return [path for path in (cache_folder(), *cache_folder().rglob("*")) if path.stat().st_mode & 0o077]


def test_the_cache_is_its_owners_alone_whatever_the_umask():
    before = os.umask(0)
    try:
        cached_or_three(KEY)
    finally:
        os.umask(before)
    assert open_to_others() == []


def test_a_cache_that_others_can_read_is_tightened():
    cached_or_three(KEY)
    for path in (cache_folder(), *cache_folder().rglob("*")):
        path.chmod(0o755)
    cached_or_three(KEY)
    assert open_to_others() == []


def test_other_things_in_the_folder_are_left_alone(write):
    names = [f"{KEY}/tokens.bin", f"{OTHER_KEY}/notes.txt", "building-site/tokens.bin", "building-site/builder.json"]
    paths = [Path(write(cache_folder() / name, "mine")) for name in names]
    assert cached_or_three(KEY).tokens.tolist() == [1, 2, 3]
    assert [path.read_text() for path in paths] == ["mine"] * 4


def test_a_build_on_another_machine_is_left_alone(builder, monkeypatch):
    builder.kill()
    builder.wait()
    monkeypatch.setattr("socket.gethostname", lambda: "another")
    cached_or_three(OTHER_KEY)
    assert len(entry_names()) == 2


def test_with_locks_that_hold_on_one_machine_two_builds_do_not_mix(builder, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    first = cached_or_three(KEY)
    builder.stdin.close()
    assert builder.wait() == 0
    assert first.tokens.tolist() == cached_or_three(KEY).tokens.tolist() == [1, 2, 3]
    assert entry_names() == [KEY]


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, 524])
def test_a_file_system_without_locks_holds_a_cache(number, monkeypatch, capsys):
    def refuse(*_):
        raise OSError(number, "no locks")

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert cached_or_three(KEY).tokens.tolist() == [1, 2, 3]
    assert "has no locks" in capsys.readouterr().err


def test_a_build_is_verified_before_it_is_used():
    with open_cache_entry(KEY, 10) as writer:
        writer.write(TokenChunk(np.array([1, 2, 3]), [3]))
        [tokens] = cache_folder().glob("*/tokens.bin")
        tokens.write_bytes(bytes(6))
        with pytest.raises(TemporaryError, match="does not read back"):
            writer.commit(Tally())
    assert cached_or_three(KEY).tokens.tolist() == [1, 2, 3]
