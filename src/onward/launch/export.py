"""A checkpoint as a Hugging Face model or adapter: `final/`, and `onward export`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from onward.core.snapshot import Snapshot
from onward.core.tensor_files import StoredTensor
from onward.errors import InputError
from onward.launch.model_card import model_card
from onward.models import export
from onward.models.loading import Blueprint, freeze_other_modalities, quiet_transformers
from onward.models.lora import add_lora
from onward.models.weights import DTYPES
from onward.recipe.inputs import fit_config
from onward.recipe.model_inputs import ModelInputs, load_model_inputs
from onward.settings.schema import Settings
from onward.store import files
from onward.store.checkpoints import Checkpoint
from onward.store.model_folder import check_export_target, writing_model
from onward.store.record import Origins, RunRecord, read_record

MODEL = "model"  # the name of the weights in a checkpoint


def write_model(
    target: Path, checkpoint: Checkpoint, model: ModelInputs, settings: Settings, *, merge: bool = False
) -> None:
    blueprint, record = model.blueprint, read_record(checkpoint.path)
    assert record is not None and record.origins is not None
    tensors = _weights(checkpoint)
    dtype, origins = _dtype(blueprint, settings), record.origins
    with quiet_transformers(), writing_model(target) as folder:
        if settings.lora_rank and not merge:
            with torch.device("meta"):
                adapted = add_lora(blueprint.skeleton(), settings, origins.new_weights, origins.trained)
            export.write_adapter_weights(folder, adapted, tensors, dtype)
            config_name, config = "adapter_config.json", export.adapter_config(adapted, blueprint)
        else:
            whole = _merged(blueprint, settings, origins, tensors) if merge else blueprint.skeleton()
            export.write_weights(folder, whole, _untied(whole) if merge else tensors, dtype)
            config_name, config = "config.json", export.model_config(whole, dtype)
        export.write_companions(folder, blueprint, model.tokenizer, from_scratch=settings.from_scratch)
        card = model_card(record, checkpoint, is_adapter=config_name != "config.json")
        files.write_file(folder / "README.md", [card.encode()])
        files.write_file(folder / config_name, [config])


def _weights(checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    snapshot = Snapshot(checkpoint)
    tensors: dict[str, StoredTensor] = snapshot.state(MODEL, lazy=True)["values"]
    return tensors


def _dtype(blueprint: Blueprint, settings: Settings) -> torch.dtype:
    if settings.save_dtype != "auto":
        return DTYPES[settings.save_dtype]
    came_in = blueprint.config.dtype or blueprint.config.get_text_config().dtype
    return (
        came_in if came_in in DTYPES.values() and not (settings.from_scratch or settings.lora_rank) else torch.float32
    )


def _merged(blueprint: Blueprint, settings: Settings, origins: Origins, tensors: Mapping[str, StoredTensor]) -> Any:
    """Under QLoRA the adapter has learnt beside the rounded weights, so it is merged into those."""
    base, _ = blueprint.pretrained(torch.float32, in_4bit_on=torch.device("cpu") if settings.load_in_4bit else None)
    if settings.load_in_4bit:
        base = base.dequantize()
    freeze_other_modalities(base)
    adapted = add_lora(base, settings, origins.new_weights, origins.trained)
    for name, parameter in adapted.named_parameters():
        if parameter.requires_grad:
            tensors[name].read_into(parameter)
    head, table = base.get_output_embeddings(), base.get_input_embeddings()
    if head is not None and any(hasattr(module, "base_layer") for module in (head, table)):
        layer = getattr(head, "base_layer", getattr(head, "original_module", head))
        layer.weight = torch.nn.Parameter(layer.weight.detach().clone())  # or a merge into one would change both
    merged = adapted.merge_and_unload()
    if head is not None and merged.get_output_embeddings().weight is not merged.get_input_embeddings().weight:
        merged.config.tie_word_embeddings = merged.config.get_text_config().tie_word_embeddings = False
    return merged


def _untied(model: Any) -> dict[str, torch.Tensor]:
    named = dict(model.named_parameters()) | dict(model.named_buffers())
    return {name: tensor for name, tensor in model.state_dict().items() if name in named}


def export_checkpoint(
    checkpoint: Checkpoint, folder: Path, *, merge: bool, dtype: str | None, model: str | None
) -> None:
    record = read_record(checkpoint.path)
    if record is None or record.origins is None:
        raise InputError(
            f"{checkpoint.path} was written by one's own loop, so onward does not know its model.",
            "Run the script: run.track restores the model, which you can then save.",
        )
    check_export_target(folder)
    origins = record.origins
    settings = _settings_of(record, origins, dtype, model)
    if merge and not settings.lora_rank:
        raise InputError("This run trained every weight, so there is no adapter to merge.", "Leave out --merge.")
    try:
        inputs = load_model_inputs(settings, origins.commits)
    except InputError as error:
        raise InputError(error.cause, "If the model that the run started from has moved, give --model.") from None
    if merge and inputs.blueprint.files.checksum(with_weights=True) != record.fingerprints["model"]:
        raise InputError(f"{settings.model} is not the model that the adapter was trained on.", "Give that as --model.")
    fit_config(inputs, settings, origins.labels, pretokenized=origins.pretokenized)
    write_model(folder, checkpoint, inputs, settings, merge=merge)


def _settings_of(record: RunRecord, origins: Origins, dtype: str | None, model: str | None) -> Settings:
    places = {"model": model or origins.model, "chat_template": origins.chat_template}
    if record.settings["tokenizer"]:
        places["tokenizer"] = origins.tokenizer
    return Settings.model_validate(record.settings | places | ({"save_dtype": dtype} if dtype else {}))
