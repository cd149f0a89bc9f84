"""How a model's files hold its weights, which decides what loading them takes."""

import contextlib
import math
from collections import Counter

import torch
from safetensors import SafetensorError, safe_open

from onward.recipe.build import frozen_dtype
from onward.recipe.choices import Choices
from onward.recipe.inputs import Inputs

_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def stored_dtype(inputs: Inputs) -> torch.dtype:
    """That of most weights. A config may be silent or wrong about it, but asking it spares a download."""
    files, config = inputs.blueprint.files, inputs.blueprint.config
    counts: Counter[str] = Counter()
    # Never the Hub's cache: a plan must not depend on what has been downloaded.
    for path in () if files.commit else files.folder.glob("model*.safetensors"):
        with contextlib.suppress(OSError, SafetensorError), safe_open(path, "pt") as file:  # loading reports damage
            for tensor in map(file.get_slice, file.keys()):
                counts[tensor.get_dtype()] += math.prod(tensor.get_shape())
    found = (_DTYPES[name] for name, _ in counts.most_common() if name in _DTYPES)
    dtype = next(found, config.dtype or config.get_text_config().dtype)
    return dtype if isinstance(dtype, torch.dtype) else torch.float32


def is_converted(inputs: Inputs, choices: Choices) -> bool:
    return inputs.settings.load_in_4bit or stored_dtype(inputs) != frozen_dtype(inputs.settings, choices)


def is_read_unmapped(inputs: Inputs, choices: Choices) -> bool:
    """Frozen weights that are converted on a CPU, but for those in torch's own format, which is always mapped."""
    files = inputs.blueprint.files
    known = "*.index.json" if files.commit else "*"  # all that the Hub gives before the weights
    names = {path.name.removesuffix(".index.json") for path in files.folder.glob(known)}
    is_pickled = "pytorch_model.bin" in names and "model.safetensors" not in names
    is_frozen_here = choices.device == "cpu" and bool(inputs.settings.lora_rank)
    return is_frozen_here and not is_pickled and is_converted(inputs, choices)
