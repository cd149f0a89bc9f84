"""Begin, end and pad tokens that a row holds already, and that must not be learnt a second time."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from onward.data.encoder import Encoder
from onward.data.formats.records import Marked, Tokens
from onward.data.rows import BadRow
from onward.engine.examples import IGNORED

_MOST_ZEROS = 3  # at an edge of a row of token ids; no text gives more


class SpecialTokens:
    def __init__(self, encoder: Encoder) -> None:
        self._tokenizer = tokenizer = encoder.tokenizer
        self._opening, self._closing = (
            [str(tokenizer.convert_ids_to_tokens(token)) for token in ids] for ids in (encoder.opening, encoder.closing)
        )
        self._ending = [str(tokenizer.eos_token)] if tokenizer.eos_token else []
        added = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
        self._special = tuple({*added, *tokenizer.all_special_tokens})

    def trimmed(self, text: str, *, start: bool = True, end: bool = True) -> str:
        """A text that spells out its begin or end token keeps one of each, at the very edge."""
        if start and (found := _leading(text, self._opening)):
            text = "".join(self._opening) + text[found:]
        if end and (found := _trailing(text, self._ending)):
            text = text[:-found] + self._ending[0]
        return text

    def trimmed_prompt(self, prompt: Marked) -> Marked:
        text = self.trimmed(prompt.text, end=False)
        removed = len(prompt.text) - len(text)
        return Marked(
            self.trimmed(text, start=False), [(start - removed, end - removed) for start, end in prompt.spans]
        )

    def bare(self, text: str) -> str:
        """Without the tokens that the tokenizer puts around a classifier's text."""
        text = text[_leading(text, self._opening) :]
        return text[: len(text) - _trailing(text, self._closing)]

    def undoubled(self, chat: Marked) -> Marked:
        """Where a turn spells out the token that the template writes next to it, one of the two goes."""
        text, spans = chat
        begin, end = self._tokenizer.bos_token, self._tokenizer.eos_token
        ends_of_replies = (_last_of(self._special, text[max(0, stop - 64) : stop]) for _, stop in spans)
        for token in sorted(filter(None, {begin, end, *ends_of_replies})):
            runs = re.finditer(f"{re.escape(token)}((?:\\s*{re.escape(token)})+)", text)
            for run in reversed(list(runs)):
                if self._is_at_joint(run, Marked(text, spans), is_both=token == begin == end):
                    first, last = run.span(1)
                    text = text[:first] + text[last:]
                    spans = [(_moved(start, first, last), _moved(stop, first, last)) for start, stop in spans]
        return Marked(text, spans)

    def _is_at_joint(self, run: re.Match[str], chat: Marked, *, is_both: bool) -> bool:
        if not chat.text[: run.start()].strip():
            return True
        if is_both:  # the template itself may end a turn and begin the next with this one token
            return any(stop == run.end() for _, stop in chat.spans)
        if any(run.start() < stop <= run.end() for _, stop in chat.spans):
            return True
        if any(start <= run.start() < stop for start, stop in chat.spans):
            return False  # within a reply, which may well be about such tokens
        after = chat.text[run.end() :].lstrip()
        return not after or after.startswith(self._special)

    def unpadded(self, document: Tokens) -> Tokens:
        """Without the pad or end tokens that fill it up at either side, if its labels would have them learnt."""
        ids, labels = document
        if len(ids) < 2:
            return document
        start, end = self._padding(ids, at_end=False), len(ids) - self._padding(ids[::-1], at_end=True)
        if (labels[: start + 1] == IGNORED).all():
            start = 0
        if (labels[end:] == IGNORED).all():
            end = len(ids)
        if (start, end) == (0, len(ids)):
            return document
        labels = labels[start:end].copy()
        labels[:1] = IGNORED
        return Tokens(ids[start:end], labels)

    def _padding(self, ids: NDArray[np.int64], *, at_end: bool) -> int:
        """How many of these tokens, which start at an edge of the row, are padding."""
        tokenizer, token, run = self._tokenizer, int(ids[0]), _run_length(ids)
        is_pad, is_end = token == tokenizer.pad_token_id, token == tokenizer.eos_token_id
        follows_end = at_end and run < len(ids) and ids[run] == tokenizer.eos_token_id
        if follows_end and (is_pad or (token == 0 and run > 1)):
            return run
        if run < 2 or not (is_pad or is_end):
            return 0
        # The first after the text may be its end token, and the last before it its begin token.
        ends_text = is_end or "end" in str(tokenizer.pad_token).lower()
        return run - (ends_text if at_end else token == tokenizer.bos_token_id)


def check_for_zeros(document: Tokens) -> None:
    """Scripts pad with 0 whatever the tokenizer's pad token is."""
    for ids, labels in (document, (document.input_ids[::-1], document.labels[::-1])):
        run = _run_length(ids) if len(ids) and ids[0] == 0 else 0
        if _MOST_ZEROS < run < len(ids) and (labels[:run] != IGNORED).any():
            raise BadRow(
                f"input_ids has {run} zeros at one end, which look like padding and would be learnt",
                "Remove the padding, or add an attention_mask with 0 for it.",
            )


def _run_length(ids: NDArray[np.int64]) -> int:
    return int(np.argmax(ids != ids[0])) or len(ids)


def _leading(text: str, tokens: Sequence[str]) -> int:
    """The characters at the text's start that spell these tokens, once or more, with white space before them."""
    rest, spelled = text, "".join(tokens)
    while spelled and rest.lstrip().startswith(spelled):
        rest = rest.lstrip()[len(spelled) :]
    return len(text) - len(rest)


def _trailing(text: str, tokens: Sequence[str]) -> int:
    rest, spelled = text, "".join(tokens)
    while spelled and rest.rstrip().endswith(spelled):
        rest = rest.rstrip()[: -len(spelled)]
    return len(text) - len(rest)


def _last_of(tokens: Sequence[str], text: str) -> str | None:
    text = text.rstrip()
    if not text.endswith(tuple(tokens)):
        return None
    return max((token for token in tokens if text.endswith(token)), key=len)


def _moved(place: int, first: int, last: int) -> int:
    """Where a place in a text is once the characters from `first` to `last` are gone."""
    return place - min(max(place - first, 0), last - first)
