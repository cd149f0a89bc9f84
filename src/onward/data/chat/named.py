"""The chat templates that `chat_template` can name."""

from importlib import resources
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from onward.errors import InputError


class Markers(NamedTuple):
    end: str  # of a turn
    others: tuple[str, ...]


# Each has a Jinja file of its name. The first is for a tokenizer that has the markers of none.
NAMED_TEMPLATES = {
    "chatml": Markers("<|im_end|>", ("<|im_start|>",)),
    "llama3": Markers("<|eot_id|>", ("<|start_header_id|>", "<|end_header_id|>")),
    "gemma": Markers("<end_of_turn>", ("<start_of_turn>",)),
}
MARKERS = frozenset(token for end, others in NAMED_TEMPLATES.values() for token in (end, *others))


def named_template(name: str, tokenizer: PreTrainedTokenizerBase) -> str:
    """Its text. It adds no token, so it ends a turn with one that the tokenizer has."""
    own_end = NAMED_TEMPLATES[name].end
    has_own_end = own_end in tokenizer.get_added_vocab()
    if not has_own_end and tokenizer.eos_token is None:
        raise InputError(
            f"{name} needs an end token, and the tokenizer has none.",
            f"Set eos_token to one of its tokens, or added_tokens to {own_end}.",
        )
    end = f"'{own_end}'" if has_own_end else "eos_token"
    # Models whose tokenizer starts every text with a token do badly without it.
    starts_with_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
    choices = f"{{%- set end_of_turn = {end} %}}\n{{%- set starts_with_bos = {str(starts_with_bos).lower()} %}}\n"
    return choices + resources.files("onward.data.chat").joinpath(f"{name}.jinja").read_text(encoding="utf-8")


def template_remedy(tokenizer: PreTrainedTokenizerBase | None) -> str:
    """Which template to name for a tokenizer that has none. The sentence has no full stop yet."""
    added = tokenizer.get_added_vocab() if tokenizer is not None else {}
    for name, markers in NAMED_TEMPLATES.items():
        if markers.end in added:
            return f"Set chat_template to {name}, whose {markers.end} this tokenizer has, or use an instruct model"
    return "Set chat_template to chatml, which is built in and suits any tokenizer, or use an instruct model"
