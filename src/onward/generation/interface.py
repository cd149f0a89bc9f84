"""What any decoder takes and gives: prompts and seeds in, tokens and log-probabilities out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol


@dataclass(frozen=True)
class Sampling:
    max_completion_length: int = 256
    temperature: float = 0.0  # 0 takes the likeliest token
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    stop_tokens: tuple[int, ...] = ()


class Request(NamedTuple):
    """Several samples of a prompt are several requests, with a seed for each."""

    prompt: Sequence[int]
    seed: int = 0


class Completion(NamedTuple):
    token_ids: list[int]  # with the stop token
    logprobs: list[float]  # at the temperature, or at 1 if greedy, and before top_p and top_k
    finished: bool  # whether it ended on a stop token
    entropy: float = 0.0  # of the distributions that its tokens were sampled from, summed; 0 if greedy


# Is told each token as it is drawn: the request's place, the token, and whether the reply ends with it.
Watcher = Callable[[int, int, bool], None]


class Decoder(Protocol):
    def generate(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        *,
        should_stop: Callable[[], bool] = bool,
        watcher: Watcher | None = None,
    ) -> list[Completion] | None:
        """In the order of the requests. None after `should_stop`, which is asked before each call of the model."""
