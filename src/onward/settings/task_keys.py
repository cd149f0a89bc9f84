"""The settings of the post-training tasks. `tasks.py` says which task takes which."""

from typing import Annotated, Literal

from pydantic import Field

from onward.settings.fields import SettingsGroup, setting
from onward.settings.values import (
    Count,
    Floats,
    Lower,
    ModelName,
    NotNegative,
    Positive,
    RewardFunctions,
    SwitchAsScale,
    Text,
    Whole,
)


class TaskKeys(SettingsGroup):
    """A part of `ResultSettings`."""

    loss_type: Annotated[Text, Lower] | None = setting(None, "The form of the task's loss. The task's page lists them.")
    beta: NotNegative | None = setting(
        None,
        "How closely the model is held to the reference. Default: 0.1, or 0 for `grpo`. For `distill`, 0 is the "
        "forward KL divergence and 1 the reverse. Default: 0, or 1 with `on_policy`.",
        "memory",
    )
    ref_model: ModelName | None = setting(
        None, "The reference of `dpo`, `kto` and `grpo`. Default: the model as the run began.", "path", "memory"
    )
    label_smoothing: Annotated[NotNegative, Field(lt=0.5)] = setting(
        0.0, "The share of pairs taken to be the wrong way round, for `loss_type` `robust` or `simpo`."
    )
    simpo_gamma: NotNegative = setting(0.5, "The margin that `loss_type: simpo` aims for.")
    sft_weight: NotNegative = setting(
        0.0, "The weight of the chosen replies' cross-entropy, which `dpo` adds to its loss."
    )
    desirable_weight: NotNegative = setting(1.0, "The weight in `kto` of the rows labelled true.")
    undesirable_weight: NotNegative = setting(1.0, "The weight in `kto` of the rows labelled false.")
    center_rewards_coefficient: NotNegative = setting(
        0.0, "The weight of the term that keeps a reward model's mean at 0."
    )
    teacher_model: ModelName | None = setting(None, "The model that `distill` imitates.", "path", "memory")
    on_policy: bool = setting(False, "Distill on the model's own replies to the rows' prompts.", "tokens", "memory")
    max_completion_length: Count | None = setting(
        None,
        "The most tokens in a generated reply. Default: 256, or 512 where the task learns from its replies.",
        "memory",
    )
    temperature: Positive | None = setting(
        None, "At which replies are sampled, and their loss is computed. Default: 1."
    )
    top_p: Annotated[Positive, Field(le=1)] = setting(1.0, "Sample from this share of the probability.")
    top_k: Whole = setting(0, "Sample from this many of the likeliest tokens; 0 keeps all.")
    reward_funcs: RewardFunctions = setting(
        (),
        "Functions as `file.py:name`, reward models' folders, or `exact_match`, `contains`, `number` or `json`.",
        "code",
        "path",
    )
    reward_weights: Floats = setting((), "A weight for each reward function. Default: 1 for each.")
    num_generations: Count = setting(8, "Replies sampled for each prompt.", "memory")
    num_iterations: Count = setting(1, "Steps that learn from each set of samples.")
    epsilon: Positive = setting(0.2, "How far a token's probability ratio may fall below 1 before it is clipped.")
    epsilon_high: Positive | None = setting(None, "How far it may rise above 1. Default: `epsilon`.")
    scale_rewards: Annotated[Literal["group", "batch", "none"], Lower, SwitchAsScale] = setting(
        "group", "Whose standard deviation of the reward divides an advantage."
    )
    mask_truncated_completions: bool = setting(False, "Do not learn from replies that reach `max_completion_length`.")
