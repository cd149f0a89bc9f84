"""The samples of an on-policy run, one JSON object a line."""

COMPLETIONS = "completions.jsonl"
