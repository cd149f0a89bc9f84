"""What a user might write. FAULT, as `place:step`, makes it raise there, or with `stop` ask for a stop."""

import json
import os
import random
import signal

import torch

SCORES = {0: 9.0, 1: 1.0, 2: 3.0, 3: 3.0, 4: 2.0, 5: 4.0, 6: 0.0, 7: 0.0, 8: 0.0}
PROMPTS = ["1+2=", "13+4=", "7+7="]
progress = {"step": 0}


def _may_fail(place, step):
    is_last_rank = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
    if is_last_rank and os.environ.get("FAULT") == f"{place}:{step}":
        raise RuntimeError(f"a fault in {place}")


def focal(logprobs, row):
    progress["calls"] = progress.get("calls", 0) + 1
    if progress["calls"] > 3:  # after a whole micro-batch of the step
        _may_fail("loss", progress["step"] + 1)
    return -row.get("weight", 1.0) * ((1 - logprobs.exp()) * logprobs).sum()


class Watcher:
    def __init__(self):
        self.calls = []

    def on_step_end(self, view):
        self.calls.append(("step", view.step))
        progress.update(step=view.step, calls=0)
        view.log(twice=2 * view.metrics["loss"], calls=len(self.calls), noise=random.random() + torch.rand(()))
        _may_fail("step", view.step)
        if os.environ.get("FAULT") == f"stop:{view.step}":
            os.kill(os.getpid(), signal.SIGTERM)

    def on_evaluate(self, view):
        self.calls.append(("evaluate", view.step))
        view.log(eval_score=SCORES[view.step], eval_calls=len(self.calls))
        _may_fail("evaluate", view.step)

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class Asker:
    """Keeps what it is told in the run's folder. With ASKING set, only that rank asks."""

    def on_step_end(self, view):
        if int(os.environ.get("ASKING", view.rank)) == view.rank:
            replies = view.generate(PROMPTS, max_completion_length=4)
            drawn = view.generate(PROMPTS[0], max_completion_length=4, temperature=1.0)
            (view.output_dir / f"said-{view.step}-{view.rank}.json").write_text(json.dumps([replies, drawn]))
