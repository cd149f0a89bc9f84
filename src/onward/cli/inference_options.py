"""What `generate`, `chat` and `eval` share: MODEL, and a flag for each of their settings."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click
from pydantic import BaseModel

from onward import stages
from onward.cli.options import flag_for
from onward.settings.inference import DecodingSettings, InferenceSettings, LoadingSettings, PromptSettings, RowSettings
from onward.settings.load import validated

if TYPE_CHECKING:
    from onward.inference.api import LoadedModel


class ModelCommand(click.Command):
    """Its callback gets `model`, its own options, and the settings that were given as `flags`."""

    groups: Sequence[type[BaseModel]] = (DecodingSettings, LoadingSettings, PromptSettings)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.context_settings["token_normalize_func"] = lambda token: token.replace("_", "-")
        self.epilog = "MODEL is a run's folder, a checkpoint, a model's or an adapter's folder, or a Hub name."
        self._fields = {key: field for group in self.groups for key, field in group.model_fields.items()}
        self.params.insert(0, click.Argument(["model"], shell_complete=click.Path().shell_complete))
        self.params += [flag_for(key, field) for key, field in self._fields.items()]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # In `--trust-remote-code MODEL` the switch stands alone.
        switches = {param.opts[0] for param in self.params if getattr(param, "flag_value", None) == "true"}
        args = [
            f"{word}=true"
            if word.replace("_", "-") in switches and after.lower() not in ("auto", "true", "false")
            else word
            for word, after in zip(args, [*args[1:], ""], strict=False)
        ]
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        given = {key: ctx.params.pop(key) for key in self._fields}
        ctx.params["flags"] = {key: value for key, value in given.items() if value is not None}
        return super().invoke(ctx)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        records = {param.name: record for param in self.get_params(ctx) if (record := param.get_help_record(ctx))}
        with formatter.section("Options"):
            formatter.write_dl([record for name, record in records.items() if name not in (*self._fields, "model")])
        for group in self.groups:
            with formatter.section(str(group.__doc__)):
                formatter.write_dl([records[key] for key in group.model_fields], col_max=38)


class ModelAndDataCommand(ModelCommand):
    groups = (*ModelCommand.groups, RowSettings)


def open_model(model: str, flags: Mapping[str, Any]) -> "LoadedModel":
    validated(InferenceSettings, flags)  # a typing error need not wait for the import
    with stages.importing():
        from onward.inference.api import LoadedModel

    with stages.stage("Reading the model's config and tokenizer"):
        return LoadedModel(model, **flags)
