"""Every setting, once. A class's docstring is its heading in `--help` and on the reference page."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from onward.schedules import ScheduleKind
from onward.settings import optimizers
from onward.settings.values import (
    Arguments,
    AutoCount,
    AutoSwitch,
    BelowOne,
    BlockShare,
    Columns,
    Count,
    DataEntries,
    Duration,
    Interval,
    Lower,
    Names,
    NotNegative,
    Positive,
    Ratio,
    Separator,
    Size,
    Steps,
    Text,
    Whole,
)

if TYPE_CHECKING:
    OptimizerName = str
else:
    OptimizerName = Literal[*optimizers.OPTIMIZERS]

LENGTH_KEYS = ("max_steps", "num_train_epochs", "max_train_tokens")
BATCH_KEYS = ("batch_size", "batch_tokens")
ALTERNATIVES: tuple[tuple[str, ...], ...] = (LENGTH_KEYS, BATCH_KEYS, ("eval_data", "eval_fraction"))


def _key(default: Any, description: str) -> Any:
    return Field(default, description=description)


class _Group(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, protected_namespaces=())


class ResultSettings(_Group):
    """Settings that decide the result"""

    model: Text = _key(..., "A Hub name or a local folder.")
    model_revision: Text | None = _key(None, "A branch, tag or commit. A resume uses the commit of the first start.")
    trust_remote_code: bool = _key(False, "Run the Python code that comes with the model.")
    from_scratch: bool = _key(False, "Start from random weights, with the model's config alone.")
    tokenizer: Text | None = _key(None, "A Hub name, a folder, or the built-in `bytes`. Default: the model's.")
    task: Annotated[Literal["lm", "classify"], Lower] = _key("lm", "Predict the next token, or a row's label.")

    data: DataEntries = _key(..., "Files, folders, globs or `hf:owner/name`. Repeat the flag for several.")
    eval_data: DataEntries = _key((), "Held-out data, given like `data`. Each entry gets a loss of its own.")
    eval_fraction: BelowOne = _key(0.0, "The share of `data` to hold out for evaluation.")
    max_samples: Count | None = _key(None, "Train on at most this many rows.")
    eval_max_samples: Count | None = _key(None, "Evaluate on at most this many examples of each set.")
    text_field: Columns | None = _key(None, "The field of plain text; several, comma-separated, are joined.")
    prompt_field: Text | None = _key(None, "The field of the prompt.")
    completion_field: Text | None = _key(None, "The field of the completion.")
    messages_field: Text | None = _key(None, "The field of a chat's turns.")
    label_field: Text | None = _key(None, "The field of the class. Columns of a table with no header are 1, 2, 3.")
    chat_template: Text | None = _key(None, "A Jinja file, or a tokenizer whose template to use.")
    chat_template_kwargs: Arguments | None = _key(
        None, 'Arguments for the chat template, such as `{"enable_thinking": false}`. Those of a row win.'
    )
    system_prompt: Text | None = _key(
        None, "Text, or a file that holds it: the system turn of every row that has none."
    )
    prompt_separator: Separator | None = _key(
        None,
        "What stands between a plain prompt and its completion. Default: nothing where either has white space at the "
        "joint, and otherwise a newline.",
    )
    eos_token: Text | None = _key(None, "The token that ends a text or a turn. Default: the tokenizer's.")
    train_on: Annotated[Literal["responses", "last_response", "all"], Lower] = _key(
        "responses", "The tokens of a prompt or a chat that the loss covers."
    )
    max_length: Count | None = _key(
        None, "Tokens in one example. Default: 2048, or the longest row if that is longer, up to the model's limit."
    )

    batch_size: Count | None = _key(None, "Examples in one optimizer step, over all ranks. Default: 16.")
    batch_tokens: Count | None = _key(None, "For plain text: tokens in one step, a multiple of `max_length`.")
    max_steps: Count | None = _key(None, "The run's length in optimizer steps.")
    num_train_epochs: Positive | None = _key(None, "The run's length in passes over the data. Default: 1.")
    max_train_tokens: Count | None = _key(None, "The run's length in input tokens, rounded up to a whole step.")

    optimizer: Annotated[OptimizerName, Lower] = _key(optimizers.DEFAULT, optimizers.REMARKS)
    learning_rate: NotNegative | None = _key(None, "The peak rate. Default: 2e-5; 2e-4 with LoRA; 1e-3 from scratch.")
    weight_decay: NotNegative = _key(0.0, "Decoupled decay. Norms and biases get none.")
    adam_beta1: BelowOne = _key(0.9, "AdamW's decay of the gradient's mean.")
    adam_beta2: BelowOne = _key(0.999, "AdamW's decay of the gradient's square.")
    adam_epsilon: Positive = _key(1e-8, "Added to AdamW's denominator.")
    max_grad_norm: NotNegative = _key(1.0, "Clip the gradient to this norm; 0 turns clipping off.")
    lr_scheduler_type: Annotated[ScheduleKind, Lower] = _key("cosine", "The rate's course after the warm-up.")
    warmup_steps: Steps = _key(0.03, "Steps of linear warm-up; below 1, a fraction of the run.")
    decay_steps: Steps | None = _key(None, "The closing steps over which `wsd` decays. Default: 0.1 of the run.")
    min_lr_ratio: Ratio = _key(0.0, "The floor of the decay, as a share of the peak.")

    gradient_method: Annotated[Literal["bp", "fmad", "zo"], Lower] = _key(
        "bp", "Backprop, forward-mode derivatives, or central differences."
    )
    directions: Count = _key(1, "Random directions that `fmad` and `zo` average in a step.")
    zo_epsilon: Positive = _key(1e-3, "The half-width of `zo`'s central difference.")
    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16"], Lower] = _key(
        "auto", "`bf16` and `fp16` are mixed: trained weights keep fp32 masters."
    )

    lora_rank: Whole = _key(0, "Train LoRA adapters of this rank; 0 trains every weight.")
    lora_alpha: Positive | None = _key(None, "LoRA's scale times its rank. Default: twice the rank.")
    lora_dropout: BelowOne = _key(0.0, "Dropout on the adapters' input.")
    lora_target_modules: Names = _key((), "The layers to adapt. Default: every linear layer but the head.")
    lora_modules_to_save: Names = _key((), "Modules to train whole beside the adapters.")
    load_in_4bit: bool = _key(False, "QLoRA: keep the frozen linear layers in 4 bits.")

    resume_from_checkpoint: Text | None = _key(None, "Branch a new `output_dir` from another run's checkpoint.")
    seed: Whole = _key(42, "Decides the order of examples, new weights, dropout and the held-out share.")


class RoundingSettings(_Group):
    """Settings that decide only the rounding and the dropout masks"""

    micro_batch_tokens: AutoCount = _key("auto", "Most tokens in one forward pass. A longer example runs alone.")
    activation_checkpointing: BlockShare = _key(
        "auto", "Blocks to recompute in the backward pass: `auto`, `none`, `full` or a fraction."
    )
    memory_budget: Size | None = _key(
        None, "Peak memory of each process, such as 3.5GiB. Default: the device's total less a margin."
    )
    compile: AutoSwitch = _key("auto", "Compile the pointwise regions and the loss.")
    fast_path: AutoSwitch = _key("auto", "Pack examples without padding and compute the loss in chunks.")
    device: Annotated[Literal["auto", "cpu", "cuda", "mps"], Lower] = _key("auto", "Where to train.")
    deterministic: bool = _key(True, "False allows faster GPU kernels, and gives up identical bits.")
    parallel: Annotated[Literal["auto", "ddp", "fsdp"], Lower] = _key(
        "auto", "Whether each rank holds the whole model or a shard."
    )
    nproc_per_node: Count = _key(1, "Ranks to start on this machine.")
    nnodes: Count = _key(1, "Machines in the job.")
    node_rank: Whole | None = _key(None, "This machine's place among them, from 0.")
    rdzv_endpoint: Text | None = _key(None, "The host:port of the first machine, where the others join.")


class RecordSettings(_Group):
    """Settings that never change the weights"""

    output_dir: Text = _key("runs/default", "The run's folder.")
    overwrite_output_dir: bool = _key(False, "Replace a run of other settings. The same run still carries on.")
    logging_steps: Interval | None = _key(
        None, "Steps between log entries, or `epoch`. Default: every step, or about 1,000 entries in a long run."
    )
    eval_steps: Interval = _key(0.25, "Steps between evaluations, or `epoch`. The first and last are always run.")
    save_steps: Interval = _key(0, "Steps between checkpoints, or `epoch`; 0 saves by the clock alone.")
    save_minutes: NotNegative = _key(10.0, "Minutes between checkpoints; 0 saves by steps alone.")
    save_total_limit: Count = _key(3, "The newest checkpoints to keep.")
    keep_steps: Interval = _key(0, "Also save at every multiple of this step, and keep those for good.")
    metric_for_best_model: Text = _key("eval_loss", "The evaluation figure that picks the best checkpoint.")
    greater_is_better: bool | None = _key(
        None, "Whether that figure should rise. Required for one whose direction onward does not know."
    )
    save_dtype: Annotated[Literal["auto", "fp32", "bf16", "fp16"], Lower] = _key(
        "auto", "The type of `final/`. `auto`: as the model came; fp32 from scratch and for adapters."
    )
    stop_at_step: Count | None = _key(None, "Save and exit 75 on reaching this step. The schedule stays as it is.")
    time_limit: Duration | None = _key(None, "Save and exit 75 within this time of the start, such as 3h50m.")
    report_to: Names = _key((), "Trackers: `tensorboard`, `wandb`.")
    run_name: Text | None = _key(None, "The name in reports and trackers. Default: the folder's.")
    allow_changes: Names = _key((), "The keys, comma-separated, whose change a resume accepts.")

    @property
    def best_metric(self) -> str:
        """As the log names it. Like Trainer, the setting may leave `eval_` out."""
        return f"eval_{self.metric_for_best_model.removeprefix('eval_')}"


GROUPS = (ResultSettings, RoundingSettings, RecordSettings)


class Settings(RecordSettings, RoundingSettings, ResultSettings):
    """A job. `None` stands for a default that depends on other settings; the properties resolve it."""

    @property
    def peak_rate(self) -> float:
        if self.learning_rate is not None:
            return self.learning_rate
        return 1e-3 if self.from_scratch else 2e-4 if self.lora_rank else 2e-5

    @property
    def optimizer_kind(self) -> optimizers.OptimizerKind:
        return optimizers.OPTIMIZERS[self.optimizer]

    @property
    def lora_scale_alpha(self) -> float:
        return self.lora_alpha or 2.0 * self.lora_rank

    def examples_per_step(self, max_length: int) -> int:
        return self.batch_tokens // max_length if self.batch_tokens else self.batch_size or 16

    def resolved(self, max_length: int) -> "Settings":
        """With the defaults that decide the result written out, so that spelling one out is no change."""
        update: dict[str, Any] = {"learning_rate": self.peak_rate, "max_length": max_length}
        if not self.batch_tokens:
            update["batch_size"] = self.examples_per_step(max_length)
        if not any(getattr(self, key) for key in LENGTH_KEYS):
            update["num_train_epochs"] = 1.0
        if self.lora_rank:
            update["lora_alpha"] = self.lora_scale_alpha
        if self.lr_scheduler_type == "wsd" and self.decay_steps is None:
            update["decay_steps"] = 0.1
        return self.model_copy(update=update)
