"""The new config's text: the settings, where each came from, and what became of the other keys."""

import io
import re
import textwrap
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from onward.checksums import new_checksum
from onward.console import printable
from onward.convert.conversion import ConfigLine, Conversion
from onward.settings.schema import Settings

_WIDTH = 116
_COMMENT_COLUMN = 34
_SEAL = re.compile(r"(.*)# Checksum (\w+)\. [^\n]*\n", re.DOTALL)


def config_text(job: Conversion) -> str:
    lines = _comment(f"Converted by `onward convert` from {job.source.name}, a config of {job.peer}.")
    for key in Settings.model_fields:
        if key in job.entries:
            lines.append(f"{key}:")
            for entry in job.entries[key]:
                lines += _entry(entry)
        elif key in job.lines:
            line = job.lines[key]
            lines += _annotated(f"{key}:" if line.value is None else f"{key}: {_flow(line.value)}", line)
    for heading, notes in (("What differs", job.differences), ("Not needed", job.spared)):
        if notes:
            lines += ["", f"# {heading}:"]
            lines += [line for note in listed(notes) for line in _comment(note, "- ")]
    text = "\n".join([*lines, "", ""])
    return f"{text}# Checksum {_checksum(text)}. Once you edit this file, `onward convert` will not replace it.\n"


def is_untouched(path: Path) -> bool:
    """Whether the file is an earlier conversion that nobody has edited."""
    found = _SEAL.fullmatch(path.read_text("utf-8", "replace"))
    return found is not None and found[2] == _checksum(found[1])


def listed(notes: dict[str, list[str]]) -> list[str]:
    return [f"{', '.join(dict.fromkeys(keys))}: {text}" if keys else text for text, keys in notes.items()]


def _checksum(text: str) -> str:
    return new_checksum(text.encode()).hexdigest()[:8]


def _entry(entry: ConfigLine) -> list[str]:
    first, *others = (f"{key}: {_flow(value)}" for key, value in entry.value.items())
    origin = re.sub(r", \w+\[\d+\]\.", ", ", entry.origin)  # an old entry's keys, with its place named once
    return [*_annotated(f"  - {first}", ConfigLine(None, origin, entry.todo)), *(f"    {other}" for other in others)]


def _annotated(text: str, line: ConfigLine) -> list[str]:
    remark = line.origin
    if line.todo:
        remark = f"TODO: {line.todo} ({line.origin})" if line.origin else f"TODO: {line.todo}"
    return [f"{text:<{_COMMENT_COLUMN}}  # {_one_line(remark)}" if remark else text]


def _comment(text: str, bullet: str = "") -> list[str]:
    indents = f"# {bullet}", "# " + " " * len(bullet)
    wrapper = textwrap.TextWrapper(_WIDTH, *indents, break_long_words=False, break_on_hyphens=False)
    return wrapper.wrap(_one_line(text))


def _one_line(text: str) -> str:
    """A line break in an old key would end the comment, and what follows it would be a setting."""
    return printable(" ".join(text.split()))


def _flow(value: Any) -> str:
    """On one line, and in YAML 1.1, so that every reader takes `2e-05` for a number and `no` for a word."""
    writer, stream = YAML(typ="safe", pure=True), io.StringIO()
    writer.version, writer.default_flow_style, writer.width = (1, 1), True, 2**30
    writer.dump([value], stream)
    return stream.getvalue().partition("[")[2].rstrip().removesuffix("]")
