"""The tokenizer that the settings ask for, with their template and end token applied."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from onward.data.added_tokens import add_tokens
from onward.data.chat.named import NAMED_TEMPLATES, named_template
from onward.data.readers.opening import open_text
from onward.errors import InputError
from onward.settings.schema import Settings

BYTES = "bytes"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tekken.json", "vocab.json", "vocab.txt", "*.model")


def load_tokenizer(
    settings: Settings,
    folder: Path | None,
    template_folder: Path | None = None,
    new_tokens: dict[int, Sequence[int]] | None = None,
) -> PreTrainedTokenizerBase | None:
    """None where the model has no tokenizer and none is asked for, which rows of `input_ids` do not need.

    `new_tokens` is filled with the id of each token that `added_tokens` makes, and the ids that spelled it before.
    """
    if folder is None or settings.tokenizer == BYTES:
        tokenizer = byte_tokenizer()
    elif has_tokenizer(folder):
        tokenizer = _load(folder, settings.tokenizer or settings.model, settings)
    elif settings.tokenizer:
        raise InputError(f"{settings.tokenizer} holds no tokenizer.", "Give tokenizer a folder or name that does.")
    elif settings.chat_template or settings.eos_token:
        raise no_tokenizer(settings, "chat_template or eos_token")
    elif settings.added_tokens:
        raise no_tokenizer(settings, "added_tokens")
    else:
        return None
    pieces = add_tokens(tokenizer, settings.added_tokens)
    if new_tokens is not None:
        new_tokens.update(pieces)
    if settings.eos_token:
        _set_end_token(tokenizer, settings.eos_token)
    template = settings.chat_template
    if template in NAMED_TEMPLATES and template_folder is None and not os.path.isfile(template):
        tokenizer.chat_template = named_template(template, tokenizer)
    elif template:
        tokenizer.chat_template = _load_template(template, template_folder, settings)
    return tokenizer


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES)


def no_tokenizer(settings: Settings, purpose: str) -> InputError:
    return InputError(
        f"{settings.model} has no tokenizer files, and {purpose} needs a tokenizer.",
        "Set tokenizer to a Hub name, a folder, or the built-in `bytes`.",
    )


def byte_tokenizer() -> PreTrainedTokenizerBase:
    """One token a byte, then an end token and a pad token.

    It is byte-level BPE without merges, since for some model types `AutoTokenizer` rebuilds any tokenizer as one.
    """
    visible = {ord(letter) for letter in pre_tokenizers.ByteLevel.alphabet()}
    substitutes = iter(sorted(code for code in visible if code > 255))
    vocabulary = {chr(byte if byte in visible else next(substitutes)): byte for byte in range(256)}
    end, pad = "<|endoftext|>", "<|pad|>"
    backend = Tokenizer(models.BPE(vocabulary | {end: 256, pad: 257}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=end, pad_token=pad)


def _load(location: Path | str, name: str, settings: Settings) -> PreTrainedTokenizerBase:
    try:
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            location, trust_remote_code=settings.trust_remote_code
        )
    except Exception as error:  # the Rust library raises the base class for a broken file
        raise InputError(
            f"Cannot load the tokenizer of {name}: {' '.join(str(error).split())}",
            "Check the name and its files, or set another.",
        ) from None
    return tokenizer


def names_a_tokenizer(chat_template: str) -> bool:
    """Whether the setting is another tokenizer's folder or Hub name, whose files `load_tokenizer` is then given."""
    path = Path(os.path.expanduser(chat_template))
    if os.path.exists(path):
        return path.is_dir()
    return path.suffix not in (".jinja", ".j2") and bool(re.fullmatch(r"[\w.-]+/[\w.-]+", chat_template))


def _load_template(name: str, folder: Path | None, settings: Settings) -> Any:
    path = Path(os.path.expanduser(name))
    if "{%" in name or "{{" in name:
        raise InputError("chat_template holds a template's text.", "Save it as a file, and give the file's path.")
    if os.path.isfile(path):
        with open_text(path) as file:
            return file.read()
    if folder is None:
        raise InputError(
            f"chat_template: there is no file or folder {name}.",
            f"Leave it out for the model's own, or give {', '.join(NAMED_TEMPLATES)}, a Jinja file, or a tokenizer's "
            "folder or owner/name.",
        )
    template = _load(folder, name, settings).chat_template
    if not template:
        raise InputError(f"The tokenizer of {name} has no chat template.", "Give chat_template one that has.")
    return template


def _set_end_token(tokenizer: PreTrainedTokenizerBase, token: str) -> None:
    if token not in tokenizer.get_vocab():
        special = ", ".join(list(tokenizer.get_added_vocab())[:12])
        raise InputError(
            f"eos_token {token!r} is not a token of the tokenizer.", f"Use one that is, such as: {special}"
        )
    tokenizer.eos_token = token
    # A loaded tokenizer never splits its end token, so this one must not either.
    tokenizer.add_special_tokens({"eos_token": token})
