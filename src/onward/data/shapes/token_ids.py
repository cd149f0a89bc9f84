"""Rows that are token ids already."""

import numpy as np

from onward.core.examples import IGNORED
from onward.data.rows import BadRow
from onward.data.shapes.records import Context, Shape, TokenRow, Tokens, Values
from onward.data.values import as_ids


def read_token_ids(values: Values, context: Context) -> Tokens:
    ids = as_ids(values["input_ids"], "input_ids")
    lists = {role: as_ids(values[role], role) for role in ("labels", "attention_mask") if values.get(role) is not None}
    for role, items in lists.items():
        if len(items) != len(ids):
            raise BadRow(f"there are {len(ids)} input_ids but {len(items)} of {role}", "Give one for each token.")
    labels = lists.get("labels", ids)
    if "attention_mask" in lists and not (real := lists["attention_mask"] != 0).all():
        context.remark("rows whose padding (attention_mask 0) is removed")
        ids, labels = ids[real], labels[real]
    return Tokens(ids, np.concatenate([np.full(min(1, len(ids)), IGNORED), labels[1:]]))


MASK = {"attention_mask": ("attention_mask",)}

TOKEN_IDS = Shape(
    "token ids",
    "supervised",
    lambda values, context: TokenRow([read_token_ids(values, context)]),
    required={"input_ids": ("input_ids",)},
    optional={"labels": ("labels",), **MASK},
    outranks=("chat", "Alpaca", "prompt and completion", "text"),
    pretokenized=True,
)
