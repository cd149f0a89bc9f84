"""A loss and a callback for `onward train`. docs/own-code.md explains them."""


def focal(logprobs, row):
    """Tokens that the model already predicts well count less, and a row may say how much it matters."""
    return -row.get("importance", 1.0) * ((1 - logprobs.exp()) ** 2 * logprobs).sum()


class SmoothedLoss:
    """Logs a moving average of the loss, and finishes the run once that is low enough."""

    def __init__(self):
        self.mean = None

    def on_step_end(self, view):
        loss = view.metrics["loss"]
        self.mean = loss if self.mean is None else 0.9 * self.mean + 0.1 * loss
        view.log(smoothed_loss=self.mean)
        if self.mean < 0.05:
            view.finish()

    def state_dict(self):
        return {"mean": self.mean}

    def load_state_dict(self, state):
        self.mean = state["mean"]
