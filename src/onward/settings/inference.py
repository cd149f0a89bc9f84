"""The settings of `onward generate`, `onward chat` and `onward eval`."""

from typing import Annotated, Literal

from pydantic import Field

from onward.settings.fields import SettingsGroup
from onward.settings.values import (
    Arguments,
    AutoSwitch,
    Columns,
    Count,
    InputPath,
    Lower,
    ModelName,
    NotNegative,
    Positive,
    Separator,
    Size,
    Text,
    Whole,
)


class DecodingSettings(SettingsGroup):
    """How replies are drawn"""

    max_completion_length: Count = Field(256, description="The most tokens in one reply.")
    temperature: NotNegative = Field(0.0, description="0 takes the likeliest token.")
    top_p: Annotated[Positive, Field(le=1)] = Field(1.0, description="Draw from this share of the probability.")
    top_k: Whole = Field(0, description="Draw from this many of the likeliest tokens; 0 keeps all.")
    seed: Whole = Field(42, description="Seeds the draws, together with each row's number.")


class LoadingSettings(SettingsGroup):
    """How the model is loaded"""

    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16"], Lower] = Field(
        "auto", description="`auto` is fp32 for a run that trained in it, and otherwise chosen as in training."
    )
    device: Annotated[Literal["auto", "cpu", "cuda", "mps"], Lower] = Field("auto", description="Where the model runs.")
    memory_budget: Size | None = Field(None, description="The memory for which batches are sized, such as 8GiB.")
    load_in_4bit: AutoSwitch = Field(
        "auto", description="Keep the linear layers in 4 bits; `auto` does so if the run did."
    )
    model_revision: Text | None = Field(None, description="A branch, tag or commit on the Hub.")
    trust_remote_code: bool = Field(False, description="Run the Python code that comes with the model.")
    tokenizer: ModelName | None = Field(None, description="A Hub name, a folder, or `bytes`. Default: the model's.")


class PromptSettings(SettingsGroup):
    """How prompts are written, by default as in the run"""

    system_prompt: str | None = Field(None, description="Text or a file, for chats that have none. Empty for none.")
    chat_template: InputPath | None = Field(None, description="A Jinja file, another tokenizer, or a template's name.")
    chat_template_kwargs: Arguments | None = Field(None, description="Arguments for the chat template, in JSON.")
    prompt_separator: Separator | None = Field(None, description="The text between a plain prompt and its reply.")
    eos_token: Text | None = Field(None, description="The token that ends a reply. Default: the tokenizer's.")


class RowSettings(SettingsGroup):
    """How rows are read, by default as in the run"""

    text_field: Columns | None = Field(None, description="The field that holds plain text, or a classifier's input.")
    prompt_field: Text | None = Field(None, description="The field that holds the prompt.")
    completion_field: Text | None = Field(None, description="The field that holds the completion.")
    messages_field: Text | None = Field(None, description="The field that holds a chat's messages.")
    label_field: Text | None = Field(None, description="The field that holds the label.")
    max_samples: Count | None = Field(None, description="Take only this many rows, from the start.")
    max_length: Count | None = Field(None, description="Where the loss, or a classifier, cuts an example.")
    train_on: Annotated[Literal["responses", "last_response", "all"], Lower] | None = Field(
        None, description="The tokens that the loss covers."
    )


class InferenceSettings(RowSettings, PromptSettings, LoadingSettings, DecodingSettings):
    pass
