"""What is needed to read one entry of the data."""

from collections.abc import Sequence
from dataclasses import dataclass

from onward.data.encoder import Encoder
from onward.data.formats.layout import Named
from onward.data.formats.records import DatasetFormat
from onward.data.origins import Origin
from onward.settings.schema import Settings
from onward.settings.tasks import TASK_SETTINGS, Feedback


@dataclass(frozen=True)
class EntrySpec:
    """All that decides an entry's tokens."""

    origins: Sequence[Origin]
    formats: Sequence[DatasetFormat]  # that the task takes
    named: Named
    settings: Settings
    encoder: Encoder | None
    vocab_size: int
    max_length: int
    max_rows: int | None
    system_prompt: str | None  # the setting's text
    keep_columns: bool = False
    keep_questions: bool = False  # whether an example also holds its row as a question
    asks: bool = False  # whether rows are read as prompts, and so need no reply

    @property
    def feedback(self) -> Feedback | None:
        return None if self.asks else TASK_SETTINGS[self.settings.task].feedback

    @property
    def has_shards(self) -> bool:
        return self.origins[0].shard is not None

    @property
    def keeps_extras(self) -> bool:
        return self.keep_columns or self.keep_questions or self.asks or self.feedback in ("margins", "labels")

    @property
    def named_fields(self) -> tuple[str, ...]:
        """All that the settings name. A prompt_field with commas may be one name or several."""
        names = [name for names in self.named.values() for name in names]
        prompt = "".join(self.named.get("prompt", ()))
        if "," in prompt:
            names += prompt.split(",")
        return tuple(names)
