"""Why two runs differ, as far as their traces tell."""

from collections.abc import Collection

from onward.audit.traces import AuditTrace, TraceLine, differing, first_batch_matches
from onward.audit.untracked import GENERATOR, KINDS, OPTIMIZER, VALUE

_MOST_NAMED = 4


def why_not_repeated(first: AuditTrace, second: AuditTrace) -> str:
    if differing(first.start, second.start, "weights"):
        return (
            "the weights differ before the first step. Build the model inside the Run block, which seeds it, "
            "or call torch.manual_seed before you build it."
        )
    if not first_batch_matches(first, second):
        return "the data differs from run to run. Seed what makes it, and use the global generators in dataset[i]."
    changed = _changed(first.start, second.start)
    if generators := [name for name in changed if first.start["untracked"][name][0] == GENERATOR]:
        return f"the random generator {_listed(generators)} has no fixed seed. Seed it, and track it."
    if any(name.startswith("completions") for name in differing(first.last, second.last, "state")):
        return (
            "the samples or their rewards differ. A reward may give two values for the same reply, "
            "or a GPU kernel may not be deterministic."
        )
    return (
        "something in the step is not deterministic: a generator with no seed, the time of day, the order of a set, "
        "or a GPU kernel (see torch.use_deterministic_algorithms)."
    )


def why_not_resumed(expected: AuditTrace, stopped: AuditTrace, resumed: AuditTrace, unsteady: Collection[str]) -> str:
    """What the stopped process had and the next one did not start with is what the checkpoint lacks."""
    before, after = stopped.last, resumed.start
    seen = before["untracked"]
    # An optimizer that no variable names is known only once it steps.
    lost = [*_changed(before, after), *(n for n in seen if seen[n][0] == OPTIMIZER and n not in after["untracked"])]
    lost = sorted((name for name in lost if name not in unsteady), key=lambda name: KINDS.index(seen[name][0]))
    if state := [name for name in _of_one_rank(lost) if seen[name][0] != VALUE]:
        named = [f"the {seen[name][0]} `{name}` ({seen[name][1]})" for name in state[:_MOST_NAMED]]
        verb, it = ("was", "it") if len(state) == 1 else ("were", "them")
        return f"{' and '.join(named)} {verb} never tracked, so a resume starts afresh there. Add {it} to run.track."
    weights = [name for name in differing(before, after, "weights") if name in after["weights"]]
    if unrestored := [name for name in (*weights, *differing(before, after, "state")) if name not in unsteady]:
        return (
            f"{_listed(unrestored)} did not come back as saved. Its owner is not tracked, its load_state_dict "
            "is incomplete, or the script changes it after run.track."
        )
    suspects = f" These were reset: {_listed(lost)}." if lost else ""
    if not first_batch_matches(expected, resumed):
        return (
            "the dataset or collate_fn has state of its own, such as a generator or a counter. "
            f"Use the global generators there, which onward seeds for each example.{suspects}"
        )
    carried = "from one micro-batch to the next within a step" if before["passes"] else "from step to step"
    return (
        f"a value that the script carries {carried} is not tracked, or is missing from a state_dict.{suspects} "
        "Keep it in a tracked dict, or derive it from micro.step."
    )


def _changed(first: TraceLine, second: TraceLine) -> list[str]:
    both = set(first["untracked"]) & set(second["untracked"])
    return [name for name in differing(first, second, "untracked") if name in both]


def _of_one_rank(names: list[str]) -> list[str]:
    """Every rank runs the same script, so one mention is enough."""
    first_of = {name.partition(" (rank")[0]: name for name in reversed(names)}
    return [name for name in names if name in first_of.values()]


def _listed(names: list[str]) -> str:
    names = _of_one_rank(names)
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(f"`{name}`" for name in names[:_MOST_NAMED]) + more
