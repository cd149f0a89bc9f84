"""What to write in place of the keys that people know from Trainer, TRL and Axolotl."""

from onward.settings.optimizers import OPTIMIZERS

_BATCH = (
    "Write batch_size: the examples in one optimizer step over all ranks, which is the per-device size times the "
    "accumulation steps times the devices. onward splits a step into micro-batches itself."
)
_ADVICE = {
    _BATCH: "per_device_train_batch_size gradient_accumulation_steps micro_batch_size train_batch_size "
    "auto_find_batch_size",
    "Leave it out: evaluation uses micro-batches of micro_batch_tokens.": "per_device_eval_batch_size eval_batch_size "
    "eval_accumulation_steps",
    "Write max_length.": "sequence_len max_seq_length max_seq_len block_size cutoff_len",
    f"Write optimizer, which takes: {', '.join(OPTIMIZERS)}.": "optim",
    "Leave it out, or write precision: fp32, bf16, fp16 or pure_bf16.": "bf16 fp16 tf32 mixed_precision "
    "torch_dtype dtype",
    "Write model.": "base_model model_name_or_path model_name",
    "Write model_revision.": "revision revision_of_model",
    "Leave it out: the class comes from the model's config.": "model_type tokenizer_type",
    "Write tokenizer.": "tokenizer_name tokenizer_config",
    "Write data: a path or a list of paths, with no type, or in Python the rows themselves.": "datasets dataset "
    "dataset_name train_file train_dataset pretraining_dataset",
    "Write eval_data.": "test_datasets validation_file eval_dataset",
    "Write eval_fraction.": "val_set_size val_size",
    "Write text_field.": "dataset_text_field",
    "Write max_samples.": "max_train_samples",
    "Write num_train_epochs, unless max_steps is set.": "num_epochs epochs",
    "Write learning_rate.": "lr",
    "Write lr_scheduler_type.": "lr_scheduler",
    "Write warmup_steps: a value below 1 is a fraction of the run.": "warmup_ratio",
    "Write min_lr_ratio, and for wsd decay_steps.": "cosine_min_lr_ratio lr_scheduler_kwargs",
    "Write activation_checkpointing: full, or leave it to memory_budget.": "gradient_checkpointing "
    "gradient_checkpointing_kwargs",
    "Leave it out: the fast path never pads, and keeps examples apart.": "sample_packing eval_sample_packing packing "
    "padding_free pad_to_sequence_len group_by_length",
    "Leave it out: the fast path chooses the attention kernel.": "flash_attention attn_implementation sdp_attention "
    "xformers_attention",
    "Write offload_activations.": "activation_offloading",
    "Write compile.": "torch_compile",
    "Write lora_rank; any rank above 0 turns LoRA on.": "adapter lora_r use_peft r",
    "Leave it out: every linear layer but the head is the default.": "lora_target_linear",
    "Leave it out: there are no 8-bit weights, only load_in_4bit.": "load_in_8bit",
    "Write train_on: responses, last_response or all.": "train_on_inputs completion_only_loss assistant_only_loss "
    "roles_to_train",
    "Write eos_token; no padding token is needed.": "special_tokens",
    "Write eval_steps: a number of steps, a fraction of the run, or epoch.": "eval_strategy evaluation_strategy "
    "evals_per_epoch do_eval",
    "Write save_steps (a number, a fraction of the run, or epoch) or save_minutes.": "save_strategy saves_per_epoch",
    "Write logging_steps.": "logging_strategy",
    "Write loss_fn, which is given the log-probabilities of one example's targets.": "compute_loss_func",
    "Write parallel: fsdp, with nproc_per_node.": "deepspeed fsdp fsdp_config",
    "Write report_to: wandb and run_name; W&B reads WANDB_PROJECT itself.": "wandb_project wandb_name wandb_entity "
    "wandb_watch wandb_log_model",
    "Write report_to: tensorboard.": "use_tensorboard logging_dir",
    "Leave it out: the same command always resumes where it stopped.": "auto_resume_from_checkpoints",
    "Leave it out: tokens are cached by content, in the folder that ONWARD_CACHE names.": "dataset_prepared_path",
    "Write device: cpu.": "use_cpu no_cuda",
    "Write messages_field.": "field_messages",
    "Write task: dpo, kto, reward, distill or grpo, with its settings at the top level.": "rl trl",
    "Write beta.": "dpo_beta rl_beta pref_beta",
    "Write teacher_model.": "teacher_model_name_or_path",
    "Leave it out, and upload final/ when the run is complete.": "push_to_hub hub_model_id hub_strategy",
    "Leave it out: onward reads its own token cache.": "remove_unused_columns dataloader_num_workers "
    "dataloader_pin_memory dataset_processes dataset_num_proc",
    "Leave it out: onward has nothing like it.": "strict plugins neftune_noise_alpha "
    "loss_watchdog_threshold loss_watchdog_patience label_smoothing_factor",
    "Merge that adapter into its model, and give the result as model.": "lora_model_dir",
    "Write seed.": "data_seed",
    "Write deterministic.": "full_determinism",
}
FOREIGN_KEYS = {key: advice for advice, keys in _ADVICE.items() for key in keys.split()}
