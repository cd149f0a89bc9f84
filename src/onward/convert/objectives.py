"""The settings of preference tuning, GRPO and distillation, which Axolotl and LLaMA-Factory take from TRL."""

from onward.convert.conversion import OFF, UNUSED, Conversion
from onward.settings.tasks import REFERENCE_FREE, DpoSettings, GrpoSettings

_TRL_REWARDS = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")


def pair_loss(job: Conversion, kinds: list[str], *keys: str, weights: str = "", smoothing: str = "") -> None:
    """TRL adds up several losses by their weights, and onward takes one of them beside `sft`."""
    try:
        shares = dict(zip(kinds, map(float, job.names(weights) or ["1"] * len(kinds)), strict=True))
    except ValueError:
        job.refuse("It should have a number for each loss.", weights)
        shares = dict.fromkeys(kinds, 1.0)
    if sft := shares.pop("sft", None):
        job.write("sft_weight", sft, *keys, weights)
    kind = next(iter(shares), "sft")
    if list(shares.values()) != [1] or kind not in DpoSettings.loss_types:
        known = ", ".join(DpoSettings.loss_types)
        job.refuse(f"There is no loss {' + '.join(kinds)}. onward has one of {known}, with sft_weight.", *keys, weights)
        return
    job.write("loss_type", kind, *keys, weights)
    if job.number(smoothing) and kind == "sigmoid":
        job.refuse("onward does not smooth the sigmoid loss. Its nearest is the loss robust.", smoothing)
    elif job.number(smoothing) and kind in ("robust", "simpo"):
        job.copy_number("label_smoothing", smoothing)
    if kind == "simpo":
        job.copy_number("simpo_gamma", "simpo_gamma")
    job.spare(UNUSED, smoothing, "simpo_gamma")


def uses_reference(job: Conversion) -> bool:
    return job.value_of("task") in ("dpo", "kto") and job.value_of("loss_type") not in REFERENCE_FREE


def sft_term(job: Conversion, key: str, default: float = 0) -> None:
    if job.number(key, default):
        job.copy_number("sft_weight", key, default)
    job.spare(OFF, key)


def sampling(job: Conversion, section: str = "") -> None:
    for key in ("max_completion_length", "temperature", "top_p"):
        job.copy_number(key, section + key)
    if job.number(f"{section}top_k", 0) > 0:
        job.copy_number("top_k", f"{section}top_k")
    job.spare(OFF, f"{section}top_k")
    template_arguments(job, f"{section}chat_template_kwargs")


def template_arguments(job: Conversion, key: str) -> None:
    if job.get(key):
        job.write("chat_template_kwargs", job.get(key), key)
    job.spare(OFF, key)


def grpo(job: Conversion, section: str = "") -> None:
    sampling(job, section)
    for key in ("beta", "num_iterations", "epsilon", "epsilon_high"):
        job.copy_number(key, section + key)
    job.write("num_generations", job.count(f"{section}num_generations", 8), f"{section}num_generations")
    job.copy_flag("mask_truncated_completions", f"{section}mask_truncated_completions")
    scale = job.text(f"{section}scale_rewards", "group").lower()
    job.write("scale_rewards", {"yes": "group", "no": "none"}.get(scale, scale), f"{section}scale_rewards")
    kind = job.text(f"{section}loss_type")
    if kind and kind not in GrpoSettings.loss_types:
        job.refuse(f"There is no loss {kind}. onward has {', '.join(GrpoSettings.loss_types)}.", f"{section}loss_type")
    else:
        job.copy_text("loss_type", f"{section}loss_type")
    correction = f"{section}use_bias_correction_kl"
    if job.value_of("beta") and not job.flag(correction, True):
        job.refuse("onward always weighs the KL term by the probability ratio.", correction)
    job.spare("onward does the same.", correction)
    _rewards(job, f"{section}reward_funcs", f"{section}reward_weights")


def _rewards(job: Conversion, key: str, weights: str) -> None:
    model = "reward_model_name_or_path"  # TRL puts it first
    functions = [name if "/" in name else f"./{name}" for name in job.names(model)]
    for name in job.names(key):
        module, _, function = (f"trl.rewards.{name}" if name in _TRL_REWARDS else name).rpartition(".")
        if "/" in name:  # a reward model
            functions.append(name)
        elif module and all(part.isidentifier() for part in (*module.split("."), function)):
            functions.append(f"{module}:{function}")
        else:
            job.refuse(f"{name} is not a function in a module. Call it from a reward function of your own.", key)
    job.write("reward_funcs", functions or None, model, key, todo="" if functions else "Name them, as file.py:name.")
    if functions and job.get(weights):
        job.write("reward_weights", job.get(weights), weights)
    job.spare(UNUSED, weights)
