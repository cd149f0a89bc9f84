"""How a model's files hold its weights, which decides what loading them takes."""

import contextlib

import torch

from onward.errors import InputError
from onward.models.dtypes import commonest_dtype
from onward.recipe.build import frozen_dtype
from onward.recipe.inputs import Inputs
from onward.recipe.runtime_config import RuntimeConfig


def stored_dtype(inputs: Inputs) -> torch.dtype:
    """That of most weights. A config may be silent or wrong about it, but asking it spares a download."""
    files, config = inputs.model_spec.files, inputs.model_spec.config
    found = None
    if not files.commit:  # never the Hub's cache: a plan must not depend on what has been downloaded
        with contextlib.suppress(InputError):  # loading reports damage
            paths = [path for path in files.weights_in_folder() if path.suffix == ".safetensors"]
            found = commonest_dtype(files.read_headers(paths).values())
    dtype = found or config.dtype or config.get_text_config().dtype
    return dtype if isinstance(dtype, torch.dtype) else torch.float32


def is_converted(inputs: Inputs, choices: RuntimeConfig) -> bool:
    if inputs.settings.load_in_4bit or inputs.model_spec.is_dequantized:
        return True
    return stored_dtype(inputs) != frozen_dtype(inputs.settings, choices)


def is_read_unmapped(inputs: Inputs, choices: RuntimeConfig) -> bool:
    """Frozen weights that are converted on a CPU, but for those in torch's own format, which is always mapped."""
    files = inputs.model_spec.files
    known = "*.index.json" if files.commit else "*"  # all that the Hub gives before the weights
    names = {path.name.removesuffix(".index.json") for path in files.folder.glob(known)}
    is_pickled = "pytorch_model.bin" in names and "model.safetensors" not in names
    is_frozen_here = choices.device == "cpu" and bool(inputs.settings.lora_rank)
    return is_frozen_here and not is_pickled and is_converted(inputs, choices)
