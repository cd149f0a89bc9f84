"""How to tell another trainer's config, and what to write for its keys where they come as flags or arguments."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

# The keys that tell a trainer. The others build on Trainer, so an earlier one wins.
_TELLING_KEYS = {
    "Axolotl": "base_model sequence_len num_epochs sample_packing val_set_size pretraining_dataset",
    "LLaMA-Factory": "stage finetuning_type template cutoff_len dataset dataset_dir lora_target peft_config "
    "adapter_name_or_path",
    "TRL": "use_peft lora_r packing dataset_text_field dataset_config dataset_train_split datasets max_seq_length "
    "completion_only_loss assistant_only_loss disable_dropout teacher_model_name_or_path cpo_alpha",
    "Trainer": "model_name_or_path dataset_name per_device_train_batch_size gradient_accumulation_steps optim "
    "warmup_ratio eval_strategy evaluation_strategy save_strategy do_train",
}
# onward has these too, so they only tell TRL from Trainer.
_SHARED_WITH_TRL = ("beta", "loss_type", "max_length", "reward_funcs", "num_generations", "desirable_weight")
PEERS = tuple(_TELLING_KEYS)

_RENAMED = {
    "model": "base_model model_name_or_path",
    "data": "datasets dataset dataset_name train_dataset",
    "eval_data": "eval_dataset",
    "max_length": "sequence_len max_seq_length cutoff_len block_size",
    "batch_size, for a whole step over all ranks": "per_device_train_batch_size gradient_accumulation_steps "
    "micro_batch_size",
    "num_train_epochs": "num_epochs epochs",
    "learning_rate": "lr",
    "optimizer": "optim",
    "warmup_steps, where a value below 1 is a fraction of the run": "warmup_ratio",
    "precision": "bf16 fp16",
    "lora_rank": "lora_r",
    "activation_checkpointing": "gradient_checkpointing",
}
FOREIGN_KEYS = {key: f"Write {own}." for own, keys in _RENAMED.items() for key in keys.split()}


def peer_of(values: Mapping[str, Any], path: Path) -> str | None:
    """None for onward's own config, even one with a stray key of another trainer's."""
    found = [peer for peer, keys in _TELLING_KEYS.items() if not values.keys().isdisjoint(keys.split())]
    if "data" in values or not found:
        return None
    if "model" in values:  # as in LLaMA-Factory's v1
        return (
            "LLaMA-Factory" if {"peft_config", "train_dataset"} & values.keys() and "LLaMA-Factory" in found else None
        )
    # TRL's command reads YAML, and transformers' scripts read JSON.
    is_trl_command = path.suffix.lower() != ".json" and "dataset_name" in values and "block_size" not in values
    if found == ["Trainer"] and (is_trl_command or not values.keys().isdisjoint(_SHARED_WITH_TRL)):
        return "TRL"
    return found[0]
