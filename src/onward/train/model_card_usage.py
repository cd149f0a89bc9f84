"""The program in a model card: it loads the model, and uses it in the form in which it was trained.

Whatever a user wrote stands in it as a `repr`, which is one line of text and never code.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from onward.checkpoint.run_record import Origins
from onward.data.encoder import Encoder
from onward.models import dequantized
from onward.models.files import CONFIG, TOKENIZER_CONFIG
from onward.models.loading import FOUR_BITS, position_limit
from onward.recipe.model_inputs import ModelInputs
from onward.settings.schema import Settings

_SAMPLE = "Hello!"
_REPLY_TOKENS = 256


@dataclass(frozen=True)
class Usage:
    inputs: ModelInputs
    settings: Settings
    origins: Origins
    precision: torch.dtype  # the run's
    is_adapter: bool
    base: str  # the model that the run started from, as the user gave it
    folder: Path  # where the card will be
    is_in_run: bool  # that folder is the run's `final/`

    def program(self) -> str:
        loading = self._load_adapter() if self.is_adapter else self._load_model()
        if self._generates:
            use = self._generate()
        elif self.origins.labels:
            use = self._classify()
        else:
            use = self._score()
        lines = [
            'folder = "."  # the folder that holds this file; change it to run these lines elsewhere',
            *loading,
            *self._load_tokenizer(),
            "",
            *use,
        ]
        return "\n".join([*self._imports(), "", *lines, ""])

    @property
    def _generates(self) -> bool:
        return self.inputs.model_spec.kind.generates

    @property
    def _model_class(self) -> str:
        return self.inputs.model_spec.auto_class_name

    @property
    def _tokenizer_class(self) -> str:
        """Beside a config of some types, AutoTokenizer would rebuild another model's tokenizer by that type's rules."""
        own, files = type(self.inputs.tokenizer), self.inputs.tokenizer_files
        is_borrowed = files is not None and files.folder != self.inputs.model_spec.files.folder
        return own.__name__ if is_borrowed and own.__module__.startswith("transformers.") else "AutoTokenizer"

    @property
    def _trust(self) -> list[str]:
        files = self.inputs.tokenizer_files
        has_code = self.inputs.model_spec.files.named_classes(CONFIG) or (
            files and files.named_classes(TOKENIZER_CONFIG)
        )
        return ["trust_remote_code=True"] if self.settings.trust_remote_code and has_code else []

    def _imports(self) -> list[str]:
        lines, names = ["import torch"], [self._model_class]
        if self.inputs.tokenizer is not None:
            names.append(self._tokenizer_class)
        if self.is_adapter:
            names.append("GenerationConfig" if self._generates else "AutoConfig")
            names += ["BitsAndBytesConfig"] if self.settings.load_in_4bit else []
            names += filter(None, [dequantized.options_class(self.inputs.model_spec.config)])
            lines.append("import peft")
            if not self.inputs.model_spec.files.commit:
                lines += ["import json", "import os"] if self._asks_the_run else ["import os"]
        return [*sorted(lines), f"from transformers import {', '.join(sorted(names))}"]

    def _model_options(self) -> list[str]:
        options = _keywords(self.inputs.model_spec.attention_options)
        if self.is_adapter or not self._generates:  # as the evaluation computed
            options.append(f"dtype={self.precision}")
        return [*options, *self._trust]

    def _load_model(self) -> list[str]:
        return [f"model = {self._model_class}.from_pretrained({', '.join(['folder', *self._model_options()])})"]

    def _load_tokenizer(self) -> list[str]:
        if self.inputs.tokenizer is None:
            return []
        return [f"tokenizer = {self._tokenizer_class}.from_pretrained({', '.join(['folder', *self._trust])})"]

    def _load_adapter(self) -> list[str]:
        """Not by AutoPeftModel, which adds random rows to the embeddings where the tokenizer has more tokens."""
        model_spec = self.inputs.model_spec
        lines, options = [self._find_base()], self._model_options()
        source = ["base", f"revision={model_spec.files.commit!r}"] if model_spec.files.commit else ["base"]
        if not self._generates:
            lines += [
                f"config = AutoConfig.from_pretrained({', '.join([*source, *self._trust])})",
                f"config.id2label = dict(enumerate({list(model_spec.config.id2label.values())!r}))",
                "config.label2id = {label: number for number, label in config.id2label.items()}",
                f"config.problem_type = {model_spec.config.problem_type!r}",
                f"config.get_text_config().pad_token_id = {model_spec.config.get_text_config().pad_token_id!r}",
            ]
            options += ["config=config", "ignore_mismatched_sizes=True"]
        if self.settings.load_in_4bit:
            four_bits = ", ".join(_keywords(FOUR_BITS | {"bnb_4bit_compute_dtype": self.precision}))
            lines.append(f"four_bits = BitsAndBytesConfig({four_bits})  # the adapter has learnt beside these weights")
            options.append("quantization_config=four_bits")
        if quantization := dequantized.options_class(model_spec.config):
            options.append(f"quantization_config={quantization}(dequantize=True)")
        lines.append(f"model = {self._model_class}.from_pretrained({', '.join([*source, *options])})")
        if model_spec.is_resized:
            size = model_spec.config.get_text_config().vocab_size
            lines.append(f"model.resize_token_embeddings({size}, mean_resizing=False)  # the adapter has the new rows")
        if self.settings.load_in_4bit:
            lines += [
                "for module in model.modules():  # or some CPUs would repack the weights, and round otherwise",
                "    module.support_avx512bf16_for_cpu = False",
            ]
        if self._generates:
            lines.append("model.generation_config = GenerationConfig.from_pretrained(folder)  # peft does not read it")
        as_trained = "" if self.precision == torch.float32 else ", autocast_adapter_dtype=False"
        return [*lines, f"model = peft.PeftModel.from_pretrained(model, folder{as_trained})"]

    def _find_base(self) -> str:
        files = self.inputs.model_spec.files
        if files.commit:
            return f"base = {self.base!r}"
        if relative := self._relative_base():
            return f"base = os.path.join(folder, {relative!r})  # where the base model is"
        lines = [
            "# Where the base model is. adapter_config.json has the path that the training command gave.",
            "base = os.path.expanduser(peft.PeftConfig.from_pretrained(folder).base_model_name_or_path)",
        ]
        if self._asks_the_run:
            lines += [
                'if os.path.isfile(record := os.path.join(folder, "..", "run.json")):  # the run has the full path',
                '    with open(record, "rb") as file:',
                '        base = json.load(file)["origins"]["model"]',
            ]
        return "\n".join(lines)

    def _relative_base(self) -> str | None:
        """The way from the card to a local base, if it names no folder that the user did not type."""
        typed = Path(self.base)
        relative = Path(os.path.relpath(self.inputs.model_spec.files.folder.resolve(), self.folder.resolve()))
        return relative.as_posix() if not typed.is_absolute() and set(relative.parts) <= {"..", *typed.parts} else None

    @property
    def _asks_the_run(self) -> bool:
        """A relative path holds only in the folder where it was typed, which the card may not name."""
        is_typed_in_full = os.path.isabs(os.path.expanduser(self.base))
        return self.is_in_run and not is_typed_in_full and self._relative_base() is None

    def _generate(self) -> list[str]:
        limit = position_limit(self.inputs.model_spec.config)
        length = f"max_length={limit}" if limit and limit <= 2 * _REPLY_TOKENS else f"max_new_tokens={_REPLY_TOKENS}"
        shown = "reply" if self.inputs.tokenizer is None else "tokenizer.decode(reply, skip_special_tokens=True)"
        return [
            *self._prompt(),
            "inputs = torch.tensor([ids], device=model.device)",
            f"output = model.generate(input_ids=inputs, attention_mask=torch.ones_like(inputs), {length})",
            "reply = output[0, len(ids) :].tolist()",
            f"print({shown})",
        ]

    def _prompt(self) -> list[str]:
        """Lines that set `ids`."""
        tokenizer, forms = self.inputs.tokenizer, self.origins.forms
        if tokenizer is None:
            return ["ids = [0]  # your prompt, in the token ids of the training data"]
        lines = [f"prompt = {_SAMPLE!r}"]
        if tokenizer.chat_template and ("chat" in forms or not {"prompt", "text"}.intersection(forms)):
            return [*lines, *self._chat()]
        text = "prompt"
        if "prompt" in forms and self.settings.prompt_separator is None:
            lines.append('separator = "" if prompt[-1].isspace() else "\\n"  # "" too if replies began with a space')
            text = "prompt + separator"
        elif "prompt" in forms and self.settings.prompt_separator:
            text = f"prompt + {self.settings.prompt_separator!r}"
        if closing := Encoder(tokenizer).closing:
            return [*lines, f"ids = tokenizer.encode({text})[: -{len(closing)}]  # the text has not ended yet"]
        return [*lines, f"ids = tokenizer.encode({text})"]

    def _chat(self, *, with_reply: bool = False) -> list[str]:
        kwargs = self.settings.chat_template_kwargs or {}
        turns = {"system": repr(self.origins.system_prompt)} if self.origins.system_prompt else {}
        form = "{}" if self._template_reads_text(kwargs) else '[{{"type": "text", "text": {}}}]'
        turns |= {"user": "prompt", "assistant": "reply"} if with_reply else {"user": "prompt"}
        options = [
            "messages",
            f"add_generation_prompt={not with_reply}",
            "return_dict=False",
            *([f"**{kwargs!r}"] if kwargs else []),
        ]
        return [
            "messages = [",
            *(f'    {{"role": "{role}", "content": {form.format(content)}}},' for role, content in turns.items()),
            "]",
            f"ids = tokenizer.apply_chat_template({', '.join(options)})",
        ]

    def _template_reads_text(self, kwargs: dict[str, Any]) -> bool:
        """Templates for models that also see images may read only typed parts."""

        def shows(content: Any) -> bool:
            try:
                chat = [{"role": "user", "content": content}]
                return _SAMPLE in self.inputs.tokenizer.apply_chat_template(chat, tokenize=False, **kwargs)
            except Exception:  # a template is a program, and can fail in any way
                return False

        return shows(_SAMPLE) or not shows([{"type": "text", "text": _SAMPLE}])

    def _score(self) -> list[str]:
        """A reward model reads a prompt with its reply."""
        lines = [f"prompt, reply = {_SAMPLE!r}, 'Hello! How can I help?'"]
        if "chat" in self.origins.forms:
            lines += self._chat(with_reply=True)
        else:
            separator = "\n" if self.settings.prompt_separator is None else self.settings.prompt_separator
            lines += [
                f"ids = {Encoder(self.inputs.tokenizer).opening!r}",
                f"ids += tokenizer.encode(prompt + {separator!r} + reply, add_special_tokens=False)",
                "ids += [tokenizer.eos_token_id]",
            ]
        return [
            *lines,
            "with torch.no_grad():",
            "    score = model(input_ids=torch.tensor([ids], device=model.device)).logits.item()",
            "print(score)",
        ]

    def _classify(self) -> list[str]:
        if self.inputs.tokenizer is None:
            lines = ['inputs = {"input_ids": torch.tensor([[0]], device=model.device)}  # ids as in the training data']
        else:
            lines = self._encode_texts()
        return [
            *lines,
            "with torch.no_grad():",
            "    logits = model(**inputs).logits",
            "labels = [model.config.id2label[number] for number in logits.argmax(-1).tolist()]",
            "print(labels)",
        ]

    def _encode_texts(self) -> list[str]:
        texts = f"texts = {[_SAMPLE]!r}  # a row's several text fields are joined by a newline"
        if "pair" in self.origins.forms:
            texts = f"texts = {[(_SAMPLE, 'Goodbye!')]!r}"
        options = f'padding=True, truncation=True, max_length={self.settings.max_length}, return_tensors="pt"'
        return [texts, f"inputs = tokenizer(texts, {options}).to(model.device)"]


def _keywords(options: dict[str, Any]) -> list[str]:
    return [f"{key}={value!r}" for key, value in options.items()]
