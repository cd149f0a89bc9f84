"""What a job generates, and how."""

from typing import Any, NamedTuple

from onward.data.chat.template import end_of_turn_tokens
from onward.generation.decoder import last_position
from onward.models import companions
from onward.recipe.inputs import Inputs
from onward.recipe.model_inputs import ModelInputs
from onward.recipe.sampling import step_examples
from onward.settings.schema import Settings

_PROMPT_MARGIN = 64  # tokens that a template may add to a chat to ask for a reply


class DecodingNeed(NamedTuple):
    rows: int  # over all ranks
    prompt: int  # the longest, in tokens
    completion: int


def decoding_need(inputs: Inputs) -> DecodingNeed | None:
    """None for a job whose settings ask for no replies."""
    settings, sets = inputs.settings, inputs.data.evaluation.values()
    if inputs.task.takes_prompts:
        rows = step_examples(settings) * inputs.task.samples_per_row
        return DecodingNeed(rows, inputs.data.longest_document, settings.completion_limit)
    if not (settings.eval_metrics and sets):
        return None
    longest = min(inputs.longest_example, max(int(source.lengths.max()) for source in sets))
    prompt = longest + _PROMPT_MARGIN
    prompt = min(prompt, last_position(inputs.model_spec.config) or prompt)
    return DecodingNeed(max(map(len, sets)), prompt, settings.completion_limit)


def generation_settings(model: ModelInputs, settings: Settings, *, pretokenized: bool) -> Any:
    generation = companions.generation_settings(model.model_spec, from_scratch=settings.from_scratch)
    tokenizer, inherited, learnt = model.tokenizer, companions.end_tokens(generation), []
    if tokenizer is not None:
        learnt = [tokenizer.eos_token_id, *end_of_turn_tokens(tokenizer, settings.chat_template_kwargs)]
        # The base's numbers may be those of another tokenizer, and mean words here. Its own would list its end token.
        are_own = settings.tokenizer in (None, settings.model) and tokenizer.eos_token_id in inherited
        if not (pretokenized or are_own):
            special = {*tokenizer.get_added_vocab().values(), *tokenizer.all_special_ids}
            inherited = [token for token in inherited if token in special]
        if not pretokenized:
            generation.pad_token_id = tokenizer.pad_token_id
    companions.stop_at(generation, [token for token in (*learnt, *inherited) if token is not None])
    return generation


def stop_tokens(model: ModelInputs, settings: Settings, *, pretokenized: bool) -> tuple[int, ...]:
    """Those at which a job, its exported model and the commands all stop."""
    return tuple(companions.end_tokens(generation_settings(model, settings, pretokenized=pretokenized)))
