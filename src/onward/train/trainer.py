"""The training loop."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from onward import console
from onward.data.blocks import DataFault
from onward.engine.dataloader import MicroBatch
from onward.engine.loop import Loop
from onward.engine.metrics import Mean, Metric
from onward.engine.metrics_logger import SPARED
from onward.engine.protocols import Method, Optimizer, SupportsBatch
from onward.models.sharing.batch import spared_tokens
from onward.schedules import Schedule
from onward.stages import stage
from onward.tasks import Task
from onward.train import health
from onward.train.best_model import EarlyStopping
from onward.train.callbacks import Callbacks
from onward.train.evaluation import Evaluation
from onward.train.grad_scaler import FAULTS_IN_A_ROW, LossScaler
from onward.train.steps import MicroBatchWork
from onward.usercode import UserCodeError

# What is still to be done for a step that has updated. A checkpoint holds these words.
_CALLBACKS, _EVALUATION = "callbacks", "evaluation"


@dataclass
class Trainer:
    loop: Loop
    method: Method
    optimizer: Optimizer
    schedule: Schedule
    scaler: LossScaler
    max_grad_norm: float
    task: Task
    evaluation: Evaluation
    callbacks: Callbacks
    early_stopping: EarlyStopping
    device: torch.device
    probe: Callable[[], SupportsBatch | None]  # to try the weights of the last update
    earlier_total_steps: int | None  # of the launch that saved the checkpoint
    check_start: Callable[[Mapping[str, Metric]], None] | None = None  # for each micro-batch of the first step
    has_updated: bool = False  # whether a step of this launch has changed the weights

    def train(self) -> None:
        try:
            self.catch_up()
            for micro in self.loop.micro_batches(self.check_health, self.forget_step):
                self.accumulate(micro)
                if micro.last:
                    self.update(micro.step)
                    self.end_step()
        except (UserCodeError, DataFault) as error:
            if not self.scaler.faults:  # or the save might rotate the last good checkpoint away
                self.loop.save_after(error)
            raise

    def catch_up(self) -> None:
        """Evaluates before the first step, and does what a stop or an error left undone at the end of a later one."""
        loop, logger = self.loop, self.loop.metrics_logger
        was_last_step = loop.clock.step == self.earlier_total_steps
        if logger.open_at:
            if logger.step_values().get("skipped_steps"):
                loop.skip_step()
            self.end_step(was_last_step=was_last_step)
            if not logger.open_at:
                loop.close_step()
                loop.save()  # the checkpoint is there already, but may now be the best
        elif not loop.clock.passes:
            self.evaluate_if_due(was_last_step=was_last_step)
            loop.publish_evaluation()

    def end_step(self, *, was_last_step: bool = False) -> None:
        """The step stays open in the log for as long as anything may still add to it, or make it the last."""
        logger = self.loop.metrics_logger
        if logger.open_at != _EVALUATION:
            logger.open_at = _CALLBACKS
            self.callbacks.on_step_end()
            self.early_stopping.check()
        logger.open_at = _EVALUATION
        is_done = self.evaluate_if_due(was_last_step=was_last_step)
        if is_done or not (self.callbacks.are_given or self.early_stopping.is_on):
            logger.open_at = ""

    def raise_deferred_failure(self) -> None:
        if self.task.defers_failures:
            self.loop.world.on_all(self.task.raise_failure)

    def accumulate(self, micro: MicroBatch) -> None:
        work: MicroBatchWork = micro.batch
        metrics: dict[str, Metric] = {"loss": Mean(0.0, work.weight)}
        if micro.last:
            self.method.expect_reduce()
        if work.batch is not None:
            scale = 0.0 if work.is_idle else self.scaler.scale / work.divisor
            loss = self.method.accumulate(work.batch.to(self.device), scale, micro.step)
            self.raise_deferred_failure()
            if self.check_start and micro.step == 1:
                self.check_start(loss.metrics)
            if not work.is_idle:
                self.scaler.see(loss.summed)
                metrics = {"loss": Mean(loss.summed, work.weight), **loss.metrics}
                self.loop.log({"tokens": work.batch.tokens, "supervised_tokens": work.batch.target_count})
                self.loop.log({SPARED: spared_tokens(work.batch)})
        self.loop.log_metrics({**metrics, **work.metrics})

    def update(self, step: int) -> None:
        scale, learning_rate = self.scaler.scale, self.schedule.learning_rate(step - 1)
        norm = self.method.reduce(step) / scale
        loss_is_finite = all(self.loop.world.gather(self.scaler.loss_is_finite))
        verdict = self.scaler.judge(loss_is_finite, norm)
        self.loop.log({"learning_rate": learning_rate, "grad_norm": norm})
        if self.scaler.enabled:
            self.loop.log({"loss_scale": scale})
        if verdict == "good":
            if not self.has_updated and (learning_rate != 0 or self.schedule.peak == 0):
                self.has_updated = norm != 0 or not all(self.loop.world.gather(self.method.gradient_is_zero(step)))
            clip = min(1.0, self.max_grad_norm / (norm + 1e-6)) if self.max_grad_norm else 1.0
            self.method.apply(self.optimizer, learning_rate, clip / scale, step)
        elif verdict == "back off":
            console.note(f"Step {step} is skipped: fp16 overflowed at a loss scale of {scale:g}, which is now halved.")
            self.loop.log({"loss_scale_backoffs": 1, "grad_norm": None})
        else:
            console.warn(f"Step {step} is skipped: its {'gradient' if loss_is_finite else 'loss'} is not finite.")
            self.loop.log({"skipped_steps": 1})
            self.loop.skip_step()
        self.forget_step()

    def forget_step(self) -> None:
        self.method.clear()
        self.scaler.forget_step()

    def check_health(self) -> None:
        """Ends a run that gives no working model, before a save can rotate its good checkpoints away."""
        boundary, entries, faults = self.loop.boundary(), self.loop.metrics_logger.entries, self.scaler.faults
        step, folder = boundary.step, self.loop.directory.path
        has_ended = step >= boundary.total_steps or self.loop.clock.finished
        # A single fault at the very end may lie in that step's examples, which the probe below tells.
        if faults >= FAULTS_IN_A_ROW or (has_ended and faults > 1):
            cause = f"The loss or its gradient was not finite in {faults} steps in a row, up to step {step}."
            raise health.broken_model(cause, folder, step - faults)
        if not has_ended:
            return
        health.check_samples(entries, step, masks_truncated=self.task.settings.mask_truncated_completions)
        if not (self.has_updated or health.made_an_update(entries, at_any_learning_rate=self.schedule.peak == 0)):
            raise health.no_update(step)
        if not self.gives_a_gradient(step + 1) or not math.isfinite(entries[-1].values.get("eval_loss") or 0):
            cause = f"At the end of the run, step {step}, the loss or its gradient is not finite."
            raise health.broken_model(cause, folder, step - faults)

    def gives_a_gradient(self, step: int) -> bool:
        """The loss alone would not do: a norm turns activations that overflow into zeros, and the loss stays finite."""
        with self.loop.observing():
            batch = self.probe()
            if batch is None:
                return True
            loss = self.method.accumulate(batch.to(self.device), 1 / batch.tokens, step).summed
            norm = self.method.reduce(step)
        self.method.clear()
        self.raise_deferred_failure()
        return all(self.loop.world.gather(math.isfinite(float(loss) + norm)))

    def evaluate_if_due(self, *, was_last_step: bool = False) -> bool:
        """False if a stop cut the evaluation short."""
        boundary, entries = self.loop.boundary(), self.loop.metrics_logger.entries
        due = boundary.step in (0, boundary.total_steps) or boundary.is_due(self.loop.options.eval_steps)
        done = bool(entries) and entries[-1].is_evaluation and entries[-1].step == boundary.step
        if done or not (self.evaluation.sets and (due or was_last_step or self.loop.clock.finished)):
            return True
        with self.loop.observing(), stage("Evaluating"):
            figures = self.evaluation.run(self.loop.should_stop)
        self.raise_deferred_failure()
        if figures is None:
            return False
        self.loop.metrics_logger.add_evaluation(self.callbacks.on_evaluate(figures, self.early_stopping.check_logged))
        self.early_stopping.check()
        return True
