"""The packed cache serves a model once a shrunken one has given stock transformers' logits through it."""

from typing import Any

import numpy as np
import torch

from onward import console
from onward.engine import rng
from onward.errors import in_one_line
from onward.generation.packed_cache import PackedCache
from onward.models.fast import architectures, parity_check, shrinking
from onward.models.kinds import CAUSAL_LM
from onward.models.loading import ModelSpec, quiet_transformers

_PROMPTS, _STEPS, _WINDOW, _PREFILL_TOKENS = (9, 3, 6), 2, 4, 8
_verdicts: dict[str, bool] = {}  # by config


def serves(config: Any, longest: int) -> bool:
    """Whether all that a row remembers is the keys and values of plain attention."""
    kinds = getattr(config.get_text_config(), "layer_types", None) or ()
    if architectures.obstacle(config, longest) or not set(kinds) <= {"full_attention", "sliding_attention"}:
        return False
    key = config.to_json_string(use_diff=False)
    if key not in _verdicts:
        fault = _fault(config)
        if fault:
            console.note(f"Generation uses transformers' key-value cache, since on a shrunken model onward's {fault}.")
        _verdicts[key] = fault is None
    return _verdicts[key]


def _fault(config: Any) -> str | None:
    try:
        with quiet_transformers(), torch.no_grad(), rng.preserved(host_only=True):
            rng.seed_host(0)
            error = _relative_error(config)
    except MemoryError:
        raise
    except Exception as failure:  # an architecture's code can fail in any way on a shrunken config
        return f"failed with {in_one_line(failure)}"
    return None if error < parity_check.TOLERANCE else f"differs from stock transformers by {error:.0e}"


def _relative_error(config: Any) -> float:
    model_spec = ModelSpec(None, config, CAUSAL_LM, keeps_layout=True)  # type: ignore[arg-type]
    model = shrinking.random_model(parity_check.small_model(model_spec), _WINDOW)
    rows = [np.random.randint(0, shrinking.VOCABULARY, length + _STEPS, dtype=np.int64) for length in _PROMPTS]
    cache = PackedCache(model, torch.device("cpu"), _PREFILL_TOKENS, lambda: None)
    steps = [cache.start([row[:-_STEPS] for row in rows], _STEPS + 1)]
    steps += [cache.advance([int(row[place]) for row in rows]) for place in range(-_STEPS, 0)]
    alone = [model(input_ids=torch.tensor(row)[None], use_cache=False).logits[0, -_STEPS - 1 :] for row in rows]
    truth = torch.stack(alone, dim=1)
    return float((torch.stack(steps) - truth).norm() / truth.norm())
