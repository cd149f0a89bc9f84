"""The reward of examples/grpo.yaml: a third for each field of the order that a reply has right."""

import json


def right_fields(completions, messages, **columns):
    orders = [json.loads(chat[-1]["content"]) for chat in messages]
    return [_share(reply[0]["content"], order) for reply, order in zip(completions, orders, strict=True)]


def _share(reply, order):
    try:
        given = json.loads(reply)
    except ValueError:
        return 0.0
    if not isinstance(given, dict):
        return 0.0
    return sum(given.get(field) == value for field, value in order.items()) / len(order)
