"""The model that `ref_model` or `teacher_model` names. It reads the trained model's tokens, and never changes."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onward.data.datasets import combined
from onward.engine import rng
from onward.errors import InputError
from onward.models.fast.scorer import FastLanguageModel
from onward.models.loading import ModelSpec, position_limit, quiet_transformers
from onward.models.scores import Scorer
from onward.models.stock import StockLanguageModel
from onward.recipe.model_inputs import ModelInputs, load_model_inputs
from onward.recipe.model_source import find_source
from onward.recipe.runtime_config import RuntimeConfig
from onward.settings.load import validated
from onward.settings.schema import FROZEN_MODEL_KEYS, Settings
from onward.stages import stage


@dataclass(frozen=True)
class FrozenModel:
    key: str  # the setting that names it
    inputs: ModelInputs

    @property
    def model_spec(self) -> ModelSpec:
        return self.inputs.model_spec

    @property
    def commit(self) -> str | None:
        """Of what the setting names, if that is on the Hub."""
        return self.inputs.commits.get("adapter" if self.inputs.source.adapter else "model")

    @property
    def folders(self) -> list[Path]:
        return list(self.inputs.folders.values())

    def checksum(self) -> str:
        """Reads the weights' files through, and so downloads them."""
        found = self.inputs.model_fingerprints(with_weights=True)
        self.inputs.source.check_base(found["model"])
        return combined(found["model"], found.get("adapter"))

    def load(self, choices: RuntimeConfig) -> Scorer:
        """Whole on every rank, in the dtype in which the job computes."""
        with stage(f"Loading {self.key}"), quiet_transformers(), rng.preserved():
            model, _ = self.model_spec.pretrained(choices.dtype)
            return frozen_scorer(model.to(choices.torch_device), choices)


def frozen_scorer(model: Any, choices: RuntimeConfig) -> Scorer:
    model.requires_grad_(False).eval()
    # A young student may sample one of its padding rows, which stand for no text, and which a teacher may lack.
    last = model.config.get_text_config().vocab_size - 1
    model.get_input_embeddings().register_forward_pre_hook(lambda _, given: (given[0].clamp(max=last), *given[1:]))
    return FastLanguageModel(model, choices.loss_chunk_tokens) if choices.fast_path else StockLanguageModel(model)


def find_frozen_model(
    settings: Settings, trained: ModelInputs, commits: Mapping[str, str], longest: int
) -> FrozenModel | None:
    """No weights are loaded. `longest` is the most tokens that it may be given at once."""
    key = next((key for key in FROZEN_MODEL_KEYS if getattr(settings, key)), None)
    if key is None:
        return None
    name = getattr(settings, key)
    inputs = load_frozen_inputs(key, name, commits.get(key), settings)
    refuse_other_tokens(key, name, trained, inputs)
    config = inputs.model_spec.config
    positions = None if getattr(config.get_text_config(), "rope_parameters", None) else position_limit(config)
    if positions and longest > positions:
        cause = f"{key}: {name} has {positions} positions, and an example may have {longest} tokens."
        raise InputError(cause, "Lower max_length.")
    return FrozenModel(key, inputs)


def load_frozen_inputs(key: str, name: str, commit: str | None, job: Settings, task: str = "lm") -> ModelInputs:
    """`task` is one that trains its kind of model."""
    given = {"model": name, "model_revision": commit, "trust_remote_code": job.trust_remote_code, "task": task}
    own = validated(Settings, given | {"data": ()})
    try:
        adapter = find_source(own, {}).adapter
        inputs = load_model_inputs(own.model_copy(update={"lora_rank": adapter.rank if adapter else 0}))
    except InputError as error:
        raise InputError(f"{key}: {error.cause.removeprefix('model: ')}", error.remedy) from None
    if inputs.model_spec.is_prequantized:
        raise InputError(f"{key}: {name} is quantized, which only the trained model may be.", "Name its original.")
    return inputs


def refuse_other_tokens(key: str, name: str, trained: ModelInputs, frozen: ModelInputs) -> None:
    if difference := _difference_of_vocabularies(trained, frozen, may_lack_padding=key == "teacher_model"):
        raise InputError(
            f"{key}: {name} would misread the model's tokens, since {difference}.",
            "Choose a model with the same tokenizer, such as another size of the same family.",
        )


def _difference_of_vocabularies(trained: ModelInputs, frozen: ModelInputs, *, may_lack_padding: bool) -> str | None:
    """Rows past the tokenizer's last token are padding, which only rounds the table's size."""
    own_rows, rows = (one.model_spec.config.get_text_config().vocab_size for one in (trained, frozen))
    if trained.tokenizer is None:  # the rows are token ids, so the size is all that can be compared
        return None if rows == own_rows else f"it has {rows:,} tokens in place of {own_rows:,}"
    if frozen.tokenizer is None:
        return "it has no tokenizer files to show that its ids mean the same"
    own, other = trained.tokenizer.get_vocab(), frozen.tokenizer.get_vocab()
    if differing := sorted(token for token in own.keys() | other.keys() if own.get(token) != other.get(token)):
        return f"their tokenizers differ in {len(differing):,} tokens, such as {differing[0]!r}"
    needed = min(own_rows, max(own.values()) + 1) if may_lack_padding else own_rows
    return f"it has {rows:,} rows of embeddings, and {needed:,} are needed" if rows < needed else None
