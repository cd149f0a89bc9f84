"""The one table of what trainers call things. To read another spelling, add it here."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

_TOKENS = "(tokens?|toks?)"
_A_SECOND = "(per )?(s|sec|second)"
_DEVICE = "(gpu|device|rank)"
_STEP = "(steps?|iters?|iterations?|it)"
_MEMORY = "(mem|memory|vram)"
_MEAN = "(avg|average|mean|running|smooth|smoothed|reduced)"

# Field -> its spellings, best first. A name is matched in lower case with spaces between its words, after its unit
# and a `train` or `eval` have been taken off.
SPELLINGS: dict[str, tuple[str, ...]] = {
    "step": (
        f"(global|current|optimizer|optim|opt|update) {_STEP}( max steps)?",
        "steps?( num| no| number)?|num updates|updates?",
        f"{_STEP}( num| no| number)?",
        "batch( idx)?|s",
    ),
    "total_steps": (f"(total|max)( optimization| train| training)? {_STEP}",),
    # The reader of printed lines gives these names to a count that has none, such as `[10/200]`.
    "counter": ("unnamed count",),
    "counter_total": ("unnamed total",),
    "epoch": ("epochs?|ep",),
    "loss": (
        "loss step|step loss|batch loss",
        "loss|lm loss|trl|global avg loss|loss out",
        f"total loss|loss total|{_MEAN} (train |lm )?loss|loss {_MEAN}",
        "(ce|nll|xent|cross entropy|mlm|gpt|llm) ?loss|cross entropy|losses",
    ),
    "epoch_loss": (f"loss epoch|epoch( {_MEAN})? loss",),
    "closing_loss": ("train train loss|final (train |training )?loss",),
    "eval_loss": ("tel|vloss|lm loss value",),
    "accuracy": (
        "(acc|accuracy)( step)?",
        "(acc|accuracy) epoch|epoch (acc|accuracy)",
        "rewards accuracies",
        "(mean token|token|(sparse )?categorical|binary|top ?1) (acc|accuracy)|acc ?1|top ?1",
    ),
    "reward": ("reward|reward mean|(mean|average) reward",),
    "learning_rate": (
        "learning rate|lr|(current|last) lr",
        r"(lr|learning rate) (\w*adam\w*|sgd|rmsprop|lion|muon|group ?0|pg ?[01]|0)( pg1)?",
    ),
    "grad_norm": ("(global |total )?grad(ient)? ?norm|gnorm|grad 2 0 norm total", "norm"),
    "loss_scale": ("loss scale",),
    "skipped_steps": (f"(number of )?skipped {_STEP}", f"number of nan {_STEP}"),
    "tokens": (
        f"(total|consumed|cumulative|trained) {_TOKENS}|{_TOKENS} (total|consumed|trained|processed)",
        f"(num |n )?(input )?{_TOKENS} seen|seen {_TOKENS}",
        f"(num |n )?{_TOKENS}",
    ),
    "examples": ("consumed samples|(samples|examples) seen",),
    "tokens_per_second_per_device": (
        f"{_TOKENS} (train )?{_A_SECOND} (per )?{_DEVICE}|{_TOKENS} (per )?{_DEVICE} {_A_SECOND}|tgs",
        "(throughput )?tps|wps",
    ),
    "tokens_per_second": (f"{_TOKENS} {_A_SECOND}",),
    "devices": (f"world size|(num|n|number of) {_DEVICE}s?",),
    "step_flops": ("step flops|flops per step",),
    "seconds": ("elapsed train|wall ?time|runtime|relative time( process| wall)?", "total time|elapsed( time)?|time"),
    "step_seconds": (f"(elapsed )?time per {_STEP}|{_STEP} time|dt|took|(sec|s) (per )?{_STEP}|end to end",),
    "device_seconds": (f"{_DEVICE} ?time",),
    "closing_seconds": ("(train )?train runtime",),
    "timestamp": ("time ?stamp|date ?time|created at",),
    "memory": (
        f"({_MEMORY} )?(max|peak) ({_MEMORY} )?(allocated|alloc)|peak {_MEMORY}|live",
        f"({_MEMORY} )?(max|peak) ({_MEMORY} )?active|(max|{_DEVICE}|cuda) {_MEMORY}|{_MEMORY} (allocated|used|usage)",
        _MEMORY,
    ),
    "reserved_memory": (f"({_MEMORY} )?(max|peak|device) ({_MEMORY} )?reserved|{_MEMORY} reserved",),
    "run": ("method|run|run name|run id|experiment",),
    "split": ("split|mode|phase|stage",),
    # Progress and timings, which follow from other figures or say nothing about the training.
    "routine": (
        "remaining( time)?|time (remaining|left)|eta|percentage|total flos|v num|unnamed 0|best metric",
        "(train|eval|test) (.+ )?(samples|steps) per second|train speed (iter s|s it)",
        "(eval|test) (.+ )?runtime|(eval|val) (model preparation )?time",
    ),
}

TIME_FIELDS = frozenset({"seconds", "step_seconds", "device_seconds", "closing_seconds", "timestamp"})
MEMORY_FIELDS = frozenset({"memory", "reserved_memory"})
WHOLE_FIELDS = frozenset({"step", "total_steps", "tokens", "examples"})
COUNT_FIELDS = WHOLE_FIELDS | {"tokens_per_second", "tokens_per_second_per_device", "step_flops"}
LABEL_FIELDS = frozenset({"run", "split"})
# Where evaluation has a field of its own. A file is a log only if it has one of these on either side.
EVALUATED = {
    "loss": "eval_loss",
    "epoch_loss": "eval_loss",
    "other_loss": "eval_loss",
    "accuracy": "eval_accuracy",
}
MEASURES = frozenset({*EVALUATED, *EVALUATED.values()})
EVALUATION_WORDS = ("eval", "val", "valid", "validation", "validate", "evaluation", "dev", "test")
LINGUA_EVALUATION = "/nll_per_token"  # follows the name of a held-out set

_TRAINING_WORDS = ("train", "training", "trainer")
_TIME_UNITS = {"ms": 1e-3} | {
    word: seconds
    for words, seconds in (("s sec secs seconds", 1), ("m min mins minutes", 60), ("h hr hrs hours", 3600))
    for word in words.split()
}
# Trainers divide by 1024 whether they print MB or MiB.
_MEMORY_UNITS = {"b": 1, "bytes": 1} | {
    prefix + suffix: 1024**power for power, prefix in enumerate("kmgt", 1) for suffix in ("", "b", "ib")
}
_COUNT_UNITS = {"k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}
UNITS = frozenset({*_TIME_UNITS, *_MEMORY_UNITS, *_COUNT_UNITS, "percent"})

_PATTERNS = [
    (field, rank, re.compile(spelling))
    for field, spellings in SPELLINGS.items()
    for rank, spelling in enumerate(spellings)
]
_LONGEST_NAME = 200
_LIKE_A_STEP = re.compile(r"step|iter|itr|update|batch|progress|^i$")
_UNLIKE_A_STEP = re.compile(r"size|time|sec|loss|skip|token|sample|\b(per|max|total)\b")


@dataclass(frozen=True)
class Meaning:
    field: str
    rank: float = 0  # among several names for one field, the lowest is used
    scale: float | None = None  # to seconds, bytes or ones, where the name gives a unit


OTHER = Meaning("other")  # a metric that onward does not know
ROUTINE = Meaning("routine")
UNREADABLE = Meaning("unreadable")  # has an unknown name, and holds more than a number, such as `3 of 4`


@functools.lru_cache(maxsize=8192)
def meaning_of(name: str) -> Meaning | None:
    if len(name) > _LONGEST_NAME:
        return None
    if name.endswith(LINGUA_EVALUATION):
        return Meaning(f"eval_loss/{name.removesuffix(LINGUA_EVALUATION)}")
    words = _words(name)
    # W&B's own `_step` counts calls, so the trainer's step is better.
    penalty = 2.5 if name.startswith("_") else 0
    found = _with_unit(words, penalty)
    if not found and "/" in name:
        group, _, last = name.rpartition("/")
        role = [word for word in _words(group) if word in EVALUATION_WORDS][:1]
        found = _with_unit(role + _words(last), 5)
        if found and found.field == "step":  # as in `ms/step`
            return None
    return found or _other_loss(words)


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", name).replace("%", " percent")
    return re.findall(r"[^\W_]+", spaced.lower())


def _with_unit(words: list[str], penalty: float) -> Meaning | None:
    if found := _with_role(words):
        return Meaning(found[0], found[1] + penalty)
    if len(words) < 2 or words[-1] not in UNITS:
        return None
    if found := _with_role(words[:-1]):
        if found[0] == ROUTINE.field:
            return ROUTINE
        scale = _units_of(found[0]).get(words[-1])
        return Meaning(found[0], found[1] + penalty, scale) if scale else None
    # Nanotron prints `time_ms: 1.2K`.
    inner = _with_unit(words[:-1], penalty) if words[-1] == "k" else None
    return replace(inner, scale=1e3 * inner.scale) if inner and inner.scale else None


def _units_of(field: str) -> Mapping[str, float]:
    if field in TIME_FIELDS:
        return _TIME_UNITS
    if field in MEMORY_FIELDS:
        return _MEMORY_UNITS
    if field in COUNT_FIELDS:
        return _COUNT_UNITS
    return {"percent": 0.01} if field.endswith("accuracy") else {}


def _with_role(words: list[str]) -> tuple[str, float] | None:
    if found := _look_up(words):
        return found
    for place, role in enumerate(words):
        rest = words[:place] + words[place + 1 :]
        if role in _TRAINING_WORDS and (found := _look_up(rest)):
            return found[0], found[1] + 0.5
        if role in EVALUATION_WORDS and (found := _look_up(rest)) and found[0] in MEASURES:
            return EVALUATED.get(found[0], found[0]), found[1] + (10 if role == "test" else 0)
    return None


def _look_up(words: list[str]) -> tuple[str, float] | None:
    text = " ".join(words)
    return next(((field, rank) for field, rank, pattern in _PATTERNS if pattern.fullmatch(text)), None)


def _other_loss(words: list[str]) -> Meaning | None:
    """`eval_<set>_loss`, or a loss of the user's own naming, which serves only where there is no usual one."""
    if len(words) < 2 or words[-1] != "loss" or {"best", "min", "max", "final"} & set(words):
        return None
    if words[0] in EVALUATION_WORDS:
        return Meaning("eval_loss/" + "_".join(words[1:-1]))
    return Meaning("other_loss", 0 if words[0] in _TRAINING_WORDS else 1)


def plain(name: str) -> str:
    """The name as `SPELLINGS` has it."""
    return " ".join(_words(name))


def may_be_a_step(name: str) -> bool:
    """For a name that is not known, such as `n_iter`. Its values have to show that it counts up."""
    return bool(_LIKE_A_STEP.search(plain(name))) and not _UNLIKE_A_STEP.search(plain(name))


def field_of(name: str) -> str | None:
    meaning = meaning_of(name)
    return meaning.field if meaning else None


def is_measure(field: str | None) -> bool:
    return field is not None and field.partition("/")[0] in MEASURES
