"""What each source of `data` gives to a run, for a person to check before it starts."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.cells import cell_len, set_cell_size

from onward.recipe.inputs import Inputs
from onward.recipe.sampling import times_seen

_HEADINGS = ("Source", "Examples", "Tokens", "Supervised", "Tokens in the run", "Times seen")


def source_shares(inputs: Inputs, steps: int) -> list[dict[str, Any]]:
    """As that many steps draw them. The tokens follow from the mean length of a source's examples."""
    seen = times_seen(inputs, steps)
    examples = [times * len(part.source) for part, times in seen]
    tokens = [times * int(part.source.lengths.sum()) for part, times in seen]
    supervised = [count * part.supervised_share for count, (part, _) in zip(tokens, seen, strict=True)]
    return [
        {
            "name": part.name,
            "examples": len(part.source),
            "weight": part.weight,
            "example_share": examples[place] / sum(examples),
            "token_share": tokens[place] / sum(tokens),
            "supervised_share": supervised[place] / (sum(supervised) or 1),
            "run_tokens": round(tokens[place]),
            "times_seen": times,
        }
        for place, (part, times) in enumerate(seen)
    ]


def shares_table(sources: Sequence[Mapping[str, Any]]) -> list[str]:
    rows: list[Sequence[str]] = [_HEADINGS]
    for one in sources:
        shares = (f"{100 * one[key]:.3g}%" for key in ("example_share", "token_share", "supervised_share"))
        times = f"{one['times_seen']:,.0f}" if one["times_seen"] >= 100 else f"{one['times_seen']:.3g}"
        rows.append([one["name"], *shares, f"{one['run_tokens']:,}", times])
    first, *widths = (max(map(cell_len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([set_cell_size(name, first), *map(str.rjust, cells, widths)]) for name, *cells in rows]
