"""Older formats of `run.json`, as the present one. No other code knows that they existed."""

from typing import Any


def migrate(document: dict[str, Any]) -> dict[str, Any]:
    if old := document.get("plan", {}).pop("origins", None):
        commits = {key: old.pop(f"{key}_commit") for key in ("model", "tokenizer")}
        document["origins"] = old | {"commits": {key: commit for key, commit in commits.items() if commit}}
        document["settings"] |= dict.fromkeys(("system_prompt", "chat_template_kwargs", "prompt_separator"))
    return document
