"""The `system_prompt` setting, which is either the text or a file that holds it."""

import os
import re
from pathlib import Path

from onward.data.readers.opening import open_text
from onward.errors import InputError

# One word with a text file's ending or a path's start; or, where it has both, also several words.
_LIKE_A_PATH = re.compile(r"\S+\.(txt|md|text|prompt)|(~|\.{1,2})/\S+|(~|\.{0,2}|\S+)/.*\.(txt|md)", re.IGNORECASE)


class Verbatim(str):
    """The text itself, even where it is also a file's name."""


def read_system_prompt(setting: str | None) -> tuple[str | None, Path | None]:
    """The text, and the file that it came from."""
    if not setting:
        return None, None
    if isinstance(setting, Verbatim):
        return str(setting), None
    name = os.path.expanduser(setting)
    if not os.path.isfile(name):
        if _LIKE_A_PATH.fullmatch(setting):
            raise InputError(
                f"system_prompt: there is no file {setting}.",
                f"Check the path, which starts from {Path.cwd()}, or give the text itself.",
            )
        return setting, None
    with open_text(Path(name)) as file:
        text = file.read().replace("\r\n", "\n").rstrip("\n")  # an editor ends the last line
    if not text.strip():
        raise InputError(f"system_prompt: {setting} is empty.", "Write the prompt into it, or leave the setting out.")
    return text, Path(name)
