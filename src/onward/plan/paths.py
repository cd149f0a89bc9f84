"""Whether a job takes the fast path, and whether it is compiled."""

from onward.errors import InputError
from onward.models.fast import architectures, proof
from onward.models.loading import quiet_transformers
from onward.recipe.inputs import Inputs


def choose_fast_path(inputs: Inputs) -> tuple[bool, str]:
    settings = inputs.settings
    if settings.fast_path is False:
        return False, "as set"
    obstacle = _obstacle(inputs)
    if obstacle is None:
        try:
            with quiet_transformers():
                error = proof.relative_error(inputs.blueprint)
        except Exception as failure:  # whatever goes wrong, the stock path is still right
            obstacle = f"its check on a shrunken model failed with {failure!r:.200}"
        else:
            if error < proof.TOLERANCE:
                return True, f"on a shrunken model, loss and gradient match stock transformers within {error:.0e}"
            obstacle = f"on a shrunken model it differs from stock transformers by {error:.0e}"
    if settings.fast_path is True:
        raise InputError(f"fast_path: true cannot hold: {obstacle}.", "Use fast_path: auto.")
    return False, f"{obstacle}; the stock path keeps examples apart"


def _obstacle(inputs: Inputs) -> str | None:
    if inputs.settings.task != "lm":
        return "it serves language modelling only"
    if {"lm_head", "embed_out"} & set(inputs.settings.lora_target_modules):
        return "the output layer has an adapter"
    return architectures.obstacle(inputs.blueprint.config, inputs.longest_example)


def choose_compile(inputs: Inputs, device: str, precision: str, fast_path: bool) -> tuple[bool, str]:
    return False, "off"
