"""The setting `added_tokens`, as far as the tokenizer goes."""

import re
from collections.abc import Mapping, Sequence

from tokenizers import AddedToken
from transformers import PreTrainedTokenizerBase

from onward.data.chat.named import MARKERS


def add_tokens(tokenizer: PreTrainedTokenizerBase, tokens: Sequence[str]) -> Mapping[int, Sequence[int]]:
    """Returns, for the id of each token that the vocabulary lacked, the ids that spelled it before."""
    if not tokens:
        return {}
    vocabulary, added = tokenizer.get_vocab(), tokenizer.get_added_vocab()
    pieces = {token: tokenizer.encode(token, add_special_tokens=False) for token in tokens if token not in vocabulary}
    for token in dict.fromkeys(tokens):
        if token not in added:
            # Decoding leaves special tokens out, which suits a turn's markers and would not suit a word or a tag.
            is_special = token in MARKERS or bool(re.fullmatch(r"<\|.+\|>", token))
            tokenizer.add_tokens([AddedToken(token, normalized=False, special=is_special)], special_tokens=is_special)
    vocabulary = tokenizer.get_vocab()
    return {vocabulary[token]: ids for token, ids in pieces.items()}
