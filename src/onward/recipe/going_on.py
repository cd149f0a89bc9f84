"""Training that goes on from an adapter or a finished run: how the settings follow it, and what the user is told."""

from onward.errors import InputError
from onward.recipe.model_source import ModelSource
from onward.settings.schema import Settings

# The settings that shape a prompt, and that no file of a model holds.
_PROMPT_KEYS = ("system_prompt", "chat_template_kwargs", "prompt_separator")


def fit_settings(settings: Settings, source: ModelSource) -> Settings:
    """Under LoRA the adapter itself goes on training, so the new one must have room for it."""
    adapter = source.adapter
    if adapter is None or not settings.lora_rank:
        return settings
    remedy = (
        f"Set lora_rank to {adapter.rank}. For a new adapter, first merge this one, as `onward export --merge` does."
    )
    if settings.lora_rank < adapter.rank:
        raise InputError(
            f"lora_rank: {settings.lora_rank} cannot hold the adapter {settings.model}, of rank {adapter.rank}.",
            remedy,
        )
    if settings.freeze:
        raise InputError(
            f"freeze cannot hold still a part of the adapter {settings.model}, which goes on training whole.",
            "Leave out freeze, or first merge the adapter, as `onward export --merge` does.",
        )
    if settings.use_rslora and not adapter.config.get("use_rslora") and not adapter.is_uniform:
        raise InputError(
            f"The layers of the adapter {settings.model} differ in rank or alpha, so use_rslora would change it.",
            "Leave out use_rslora.",
        )
    alpha = adapter.alpha_for(settings.lora_rank, use_rslora=settings.use_rslora)
    if not adapter.is_uniform and (settings.lora_rank != adapter.rank or settings.lora_alpha not in (None, alpha)):
        raise InputError(
            f"The layers of the adapter {settings.model} differ in rank or alpha, so neither can change.",
            f"Leave out lora_alpha. {remedy}",
        )
    return settings.model_copy(update={"lora_alpha": settings.lora_alpha or alpha})


def notes(settings: Settings, source: ModelSource) -> list[str]:
    found, adapter = [], source.adapter
    if adapter and settings.lora_rank:
        growth = f", and grows to rank {settings.lora_rank}" if settings.lora_rank > adapter.rank else ""
        found.append(f"its adapter, of rank {adapter.rank} on {source.files.name}, goes on training{growth}")
        if adapter.in_4bit and not settings.load_in_4bit:
            found.append("the adapter has learnt beside 4-bit weights; set load_in_4bit to start from the same model")
    elif adapter:
        found.append(
            f"its adapter is merged into {source.files.name}, and every parameter trains; "
            f"with lora_rank: {adapter.rank} the adapter itself would go on training"
        )
        if settings.precision == "pure_bf16":
            found.append("pure_bf16 rounds the merged weights, which loses the adapter's smallest changes")
    if source.run:
        dropped = [key for key in _PROMPT_KEYS if source.run.record.settings[key] and getattr(settings, key) is None]
        found += [f"it was trained with {key}, which this job does not set" for key in dropped]
    return found
