"""The gated delta rule in torch, in fp32, with its gradient written out.

For each token, a head's state decays, S = exp(g) S. It is corrected towards the value, S += k u' with
u = beta (v - S'k), and is read, o = S'q. Within a chunk of tokens, the corrections u solve one triangular system.
So only the chunks take turns: first the first chunk of every segment, then every second one, and so on.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from onward.engine.examples import starts_of
from onward.models.fast.layout import reorder
from onward.models.fast.recurrent.levels import Level

CHUNK_TOKENS = 64
_EPSILON = 1e-6  # under the root of a query's or a key's length, as in transformers and fla
_LEAST_LOG_DECAY = -30.0  # nothing is left by then, and smaller factors make subnormal numbers, which are slow


class _Chunking(NamedTuple):
    """The longest segment comes first in every turn, so that those that go on are the first of the turn before."""

    counts: tuple[int, ...]  # of the chunks in each turn
    by_length: torch.Tensor  # the segments
    by_place: torch.Tensor  # the inverse of that
    to_chunks: torch.Tensor
    to_tokens: torch.Tensor
    padding: torch.Tensor
    is_real: torch.Tensor


def _chunking(level: Level) -> _Chunking:
    order = np.argsort(np.negative(level.lengths), kind="stable")
    lengths, starts = np.array(level.lengths)[order], np.array(starts_of(level.lengths))[order]
    turns, segments = np.nonzero(np.arange(0, lengths[0], CHUNK_TOKENS)[:, None] < lengths)
    places = turns[:, None] * CHUNK_TOKENS + np.arange(CHUNK_TOKENS)
    is_real = (places < lengths[segments, None]).ravel()
    to_chunks = (starts[segments, None] + np.minimum(places, lengths[segments, None] - 1)).ravel()
    to_tokens = np.flatnonzero(is_real)[np.argsort(to_chunks[is_real])]
    indices = order, np.argsort(order), to_chunks, to_tokens, np.flatnonzero(~is_real), is_real
    return _Chunking(tuple(np.bincount(turns).tolist()), *map(level.indices, indices))


def delta_rule(
    level: Level, initial: torch.Tensor | None, *rows: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """`rows` are the queries, keys and values, of (tokens, heads, size), and g and beta, of (tokens, heads)."""
    chunking, heads = level.derived(_chunking), rows[2].shape[1]
    *vectors, log_decay, beta = (reorder(part, chunking.to_chunks, chunking.to_tokens) for part in rows)
    # Padding neither decays the state nor corrects it.
    numbers = [part * chunking.is_real[:, None] for part in (log_decay, beta)]
    chunks = [part.unflatten(0, (-1, CHUNK_TOKENS)) for part in (*vectors, *numbers)]
    if initial is not None:
        initial = reorder(initial, chunking.by_length, chunking.by_place).flatten(0, 1)
    starts = starts_of([count * heads for count in chunking.counts])
    going_on = chunking.counts if level.is_continued else (*chunking.counts[1:], 0)
    turns = [_Turn(slice(starts[at], starts[at + 1]), count * heads) for at, count in enumerate(going_on)]
    if torch.is_grad_enabled():
        outputs, final = _DeltaRule.apply(turns, initial, *chunks)
    else:
        outputs, final, _ = _forward(turns, initial, *chunks)
    outputs = reorder(outputs.flatten(0, 1), chunking.to_tokens, chunking.to_chunks, chunking.padding)
    if final is not None:
        final = reorder(final.unflatten(0, (-1, heads)), chunking.by_place, chunking.by_length)
    return outputs, final


class _Turn(NamedTuple):
    rows: slice  # one for each head of each chunk
    going_on: int  # the first that many need their state after the chunk

    @property
    def size(self) -> int:
        return int(self.rows.stop - self.rows.start)

    @property
    def first_rows(self) -> slice:
        return slice(self.rows.start, self.rows.start + self.going_on)


def _by_head(chunks: torch.Tensor, heads: int) -> torch.Tensor:
    """A new tensor of (chunks times heads, tokens, size). A head of queries or keys may serve several of values."""
    shared = chunks.transpose(1, 2)[:, :, None].expand(-1, -1, heads // chunks.shape[2], -1, -1)
    return shared.to(torch.float32, copy=True, memory_format=torch.contiguous_format).flatten(0, 2)


def _by_token(rows: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    shared = rows.view(len(like), like.shape[2], -1, *rows.shape[1:])
    chunks = (shared.sum(2) if shared.shape[2] > 1 else shared[:, :, 0]).transpose(1, 2)
    return chunks.to(like.dtype, copy=True, memory_format=torch.contiguous_format).view(like.shape)


def _unit(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    factor = (torch.linalg.vector_norm(rows, dim=-1, keepdim=True).square() + _EPSILON).rsqrt()
    return rows.mul_(factor), factor


def _dot(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return (left * right).sum(-1, keepdim=True)


def _decay(log: torch.Tensor) -> torch.Tensor:
    return log.clamp(_LEAST_LOG_DECAY, 0).exp_()


class _Terms:
    """What does not depend on the state. The backward pass forms it again, which halves what a layer keeps."""

    def __init__(self, query: torch.Tensor, key: torch.Tensor, log_decay: torch.Tensor, beta: torch.Tensor) -> None:
        heads = beta.shape[2]
        self.query, self.query_factor = _unit(_by_head(query, heads))
        self.key, self.key_factor = _unit(_by_head(key, heads))
        self.beta, total = _by_head(beta[..., None], heads), _by_head(log_decay[..., None], heads).cumsum(1)
        self.since_start, self.until_end = _decay(total), _decay(total[:, -1:] - total)
        self.between = _decay(total - total.mT).tril_()
        self.scale = query.shape[-1] ** -0.5
        self.scores = (self.query @ self.key.mT).mul_(self.between).mul_(self.scale)

    def inverse(self) -> torch.Tensor:
        """Of the system for the corrections. The decays change it by a similarity, so they are put in afterwards."""
        system = (self.key @ self.key.mT).mul_(self.beta)
        identity = torch.eye(CHUNK_TOKENS, device=system.device)
        inverse: torch.Tensor = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)
        return self.between * inverse


def _forward(
    turns: list[_Turn], initial: torch.Tensor | None, *chunks: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor | None, list[torch.Tensor]]:
    """The outputs, the final states, and what the backward pass needs."""
    query, key, value, log_decay, beta = chunks
    terms = _Terms(query, key, log_decay, beta)
    inverse, residuals = terms.inverse(), _by_head(value, value.shape[2]).mul_(terms.beta)
    of_query, of_key = terms.since_start * terms.scale, terms.since_start * terms.beta
    outputs, corrections, states, state = [], [], [], initial
    for turn in turns:
        rows, first, residual = turn.rows, turn.first_rows, residuals[turn.rows]
        if state is not None:
            state = state[: turn.size]
            residual.addcmul_(terms.key[rows] @ state, of_key[rows], value=-1)
        corrections.append(inverse[rows] @ residual)
        outputs.append(terms.scores[rows] @ corrections[-1])
        if state is not None:
            outputs[-1].addcmul_(terms.query[rows] @ state, of_query[rows])
        after = terms.key[first].mT @ (corrections[-1][: turn.going_on] * terms.until_end[first])
        state = after if state is None else after.addcmul_(state[: turn.going_on], terms.since_start[first, -1:])
        states.append(state)
    final = None
    if turns[-1].going_on:
        later = [*(turn.size for turn in turns[1:]), 0]
        final = torch.cat([own[size:] for own, size in zip(states, later, strict=True)][::-1])
    return _by_token(torch.cat(outputs), value), final, [inverse, torch.cat(corrections), *states]


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, turns: list[_Turn], initial: torch.Tensor | None, *chunks: torch.Tensor) -> Any:
        outputs, final, kept = _forward(turns, initial, *chunks)
        ctx.turns = turns
        ctx.save_for_backward(initial, *chunks, *kept)
        return outputs, final

    @staticmethod
    def backward(ctx: Any, for_outputs: torch.Tensor, for_final: torch.Tensor | None) -> Any:
        initial, query, key, value, log_decay, beta, inverse, corrections, *states = ctx.saved_tensors
        terms, heads = _Terms(query, key, log_decay, beta), value.shape[2]
        for_outputs = _by_head(for_outputs, heads)
        turned = _turns_back(ctx.turns, terms, inverse, corrections, [initial, *states], for_outputs, for_final)
        for_residuals, for_query, for_reading, for_writing, for_last_decay, for_initial = turned

        # Within the chunk. A key has two parts: it reads earlier corrections, and it writes its own.
        for_scores = (for_outputs @ corrections.mT).mul_(terms.between).mul_(terms.scale)
        for_system = (for_residuals @ corrections.mT).mul_(terms.between).tril_(-1)
        del for_outputs
        for_query.mul_(terms.since_start).baddbmm_(for_scores, terms.key)
        for_reading.mul_(terms.since_start).baddbmm_(for_system, terms.key)  # with the opposite sign, and without beta
        for_writing.mul_(terms.until_end).baddbmm_(for_scores.mT, terms.query)
        for_writing.baddbmm_(for_system.mul_(terms.beta).mT, terms.key, alpha=-1)

        # A token's total decay scales what reads there by its exponential, and what writes there by the inverse.
        along_query = _dot(for_query, terms.query)
        along_reading, along_writing = _dot(for_reading, terms.key), _dot(for_writing, terms.key)
        for_beta = _dot(for_residuals, _by_head(value, heads)) - along_reading
        along_reading *= terms.beta
        for_total = along_query - along_reading - along_writing
        for_log_decay = for_total.flip(1).cumsum(1).flip(1) + for_last_decay

        for_query.addcmul_(terms.query, along_query, value=-1).mul_(terms.query_factor)
        for_key = for_writing.addcmul_(for_reading, terms.beta, value=-1)
        for_key.addcmul_(terms.key, along_reading - along_writing).mul_(terms.key_factor)
        gradients = for_query, for_key, for_residuals.mul_(terms.beta), for_log_decay, for_beta
        return None, for_initial, *map(_by_token, gradients, (query, key, value, log_decay, beta))


def _turns_back(
    turns: list[_Turn],
    terms: _Terms,
    inverse: torch.Tensor,
    corrections: torch.Tensor,
    states: list[torch.Tensor | None],
    for_outputs: torch.Tensor,
    for_final: torch.Tensor | None,
) -> tuple[Any, ...]:
    """The gradients that pass through the states, of which there is one before each turn and one after the last."""
    for_residuals = terms.scores.mT @ for_outputs  # the corrections', until their turn has come
    for_query, for_reading, for_writing = (torch.zeros_like(terms.key) for _ in range(3))
    for_last_decay = torch.zeros_like(terms.beta[:, :1])
    of_query, of_key = terms.since_start * terms.scale, terms.since_start * -terms.beta
    for_state: Any = None
    for turn, before, after in reversed(list(zip(turns, states, states[1:], strict=False))):
        rows, first = turn.rows, turn.first_rows
        if for_final is not None:
            ending = for_final[0 if for_state is None else len(for_state) : turn.size]
            for_state = ending if for_state is None else torch.cat([for_state, ending])
        if for_state is not None and after is not None:
            for_residuals[first].addcmul_(terms.key[first] @ for_state, terms.until_end[first])
            for_writing[first].baddbmm_(corrections[first], for_state.mT)
            for_last_decay[first] = (for_state * after).sum((1, 2), keepdim=True)
        for_residuals[rows] = inverse[rows].mT @ for_residuals[rows]
        if before is None:
            return for_residuals, for_query, for_reading, for_writing, for_last_decay, None
        for_query[rows].baddbmm_(for_outputs[rows], before[: turn.size].mT, alpha=terms.scale)
        for_reading[rows].baddbmm_(for_residuals[rows], before[: turn.size].mT)
        for_before = terms.query[rows].mT @ (for_outputs[rows] * of_query[rows])
        for_before.baddbmm_(terms.key[rows].mT, for_residuals[rows] * of_key[rows])
        if for_state is not None:
            for_before[: turn.going_on].addcmul_(for_state, terms.since_start[first, -1:])
        for_state = for_before
    return for_residuals, for_query, for_reading, for_writing, for_last_decay, for_state
