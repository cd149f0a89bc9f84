"""The kinds of model that a task may train."""

from dataclasses import dataclass
from typing import Any

import transformers


@dataclass(frozen=True)
class ModelKind:
    description: str
    auto_class_name: str
    peft_task_type: str
    pipeline_tag: str
    generates: bool  # otherwise it has a head of its own, which gives one output for a padded row

    @property
    def auto_class(self) -> Any:
        return getattr(transformers, self.auto_class_name)


CAUSAL_LM = ModelKind("causal language model", "AutoModelForCausalLM", "CAUSAL_LM", "text-generation", generates=True)
CLASSIFIER = ModelKind(
    "sequence classifier", "AutoModelForSequenceClassification", "SEQ_CLS", "text-classification", generates=False
)
