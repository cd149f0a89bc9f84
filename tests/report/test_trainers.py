"""Made-up figures in each trainer's layout, with the units that its source gives them."""

import json

import pytest

from onward.report.parse.read import read_runs

GIB = 2**30
LOSSES = {10: 3.5, 20: 2.25, 30: 1.75}


def log(line, after=""):
    """`line` makes the text, or the JSON record, of a step and its loss."""
    made = [line(step, loss) for step, loss in LOSSES.items()]
    return "".join(f"{json.dumps(one) if isinstance(one, dict) else one}\n" for one in made) + after


def points(run, key="loss"):
    return dict(zip(run.curve(key).steps.tolist(), run.curve(key).values.tolist(), strict=True))


def litgpt(step, loss):
    return "\n".join(
        f"Epoch 1 | iter {4 * step + ahead} step {step + ahead // 4} | loss train: {loss:.3f}, val: 9.000 | "
        f"iter time: 250.00 ms{'' if ahead else ' (step)'} remaining time: 0:{59 - step}:00"
        for ahead in (0, 1, 2)
    )


def swift(step, loss):
    figures = {"loss": loss, "token_acc": 0.625, "epoch": step / 100, "global_step/max_steps": f"{step}/200"}
    times = {"elapsed_time": f"1h {step}m 5s", "remaining_time": "1d 2h 3m 4s", "percentage": f"{step / 2:.2f}%"}
    return figures | times | {"memory(GiB)": 4.5, "train_speed(s/it)": 6.0}


# The log, the last value of each curve, and the figures that are named as unchecked.
CASES = {
    "trainer": (
        log(
            lambda step, loss: str(
                {"step": step, "loss": f"{loss:.4g}", "num_input_tokens_seen": 100 * step, "train_runtime": f"{step}"}
                | {"train_tokens_per_second": "100"}
            ),
            "{'eval_loss': '2.5', 'eval_runtime': '7.5', 'eval_samples_per_second': '13.3'}\n",
        ),
        {"tokens": 3000, "seconds": 30, "tokens_per_second": 100, "eval_loss": 2.5},
        [],
    ),
    "trl": (
        log(
            lambda step, loss: (
                {"step": step, "loss": loss, "num_tokens": 64.0 * step, "mean_token_accuracy": 0.5} | {"entropy": 1.25}
            )
        ),
        {"tokens": 1920, "accuracy": 0.5, "mean_token_accuracy": 0.5, "entropy": 1.25},
        ["entropy"],
    ),
    "axolotl": (
        log(
            lambda step, loss: str(
                {"step": step, "loss": loss, "ppl": 5.5, "memory/max_active (GiB)": 3, "memory/max_allocated (GiB)": 2}
                | {"memory/device_reserved (GiB)": 4, "tokens/train_per_sec_per_gpu": 900.5, "tokens/total": 8 * step}
                | {"tokens/trainable": 3 * step}
            )
        ),
        {"memory": 2 * GIB, "reserved_memory": 4 * GIB, "tokens_per_second_per_device": 900.5, "tokens": 240},
        ["ppl", "tokens/trainable"],
    ),
    "llama-factory": (
        log(
            lambda step, loss: (
                {"current_steps": step, "total_steps": 200, "loss": loss, "percentage": step / 2}
                | {"elapsed_time": f"0:{step}:00", "remaining_time": "1:00:00", "throughput": 512.5}
                | {"total_tokens": 9 * step, "vram_allocated": 2.5, "vram_reserved": 3.0}
            )
        ),
        {"seconds": 1800, "tokens_per_second": 512.5, "tokens": 270, "memory": 2.5 * GIB, "reserved_memory": 3 * GIB},
        [],
    ),
    "megatron": (
        log(
            lambda step, loss: (
                f" [2026-01-02 10:00:{step}.123456] iteration {step:8d}/     200 | consumed samples: "
                f"{8 * step} | elapsed time per iteration (ms): 2000.0 | throughput per GPU (TFLOP/s/GPU): 300.5 | "
                f"lm loss: {loss:.6E} | loss scale: 1.0 | params norm: 700.250 | number of nan iterations:   0 |"
            ),
            "[Rank 0] (after 30 iterations) memory (MB) | allocated: 100.00 | max allocated: 250.00 | "
            "reserved: 260.00 | max reserved: 280.00\n"
            " validation loss at iteration 30 | lm loss value: 2.500000E+00 | lm loss PPL: 1.218249E+01 |\n",
        ),
        {"seconds": 60, "examples": 240, "memory": 250 * 2**20, "reserved_memory": 280 * 2**20, "eval_loss": 2.5},
        ["throughput per GPU (TFLOP/s/GPU)", "params norm", "lm loss PPL"],
    ),
    "torchtitan": (
        log(
            lambda step, loss: (
                f"[titan] 2026-01-02 10:00:{step},000 - root - INFO - step: {step}  loss: {loss:8.5f}  "
                "grad_norm:  0.5000  memory: 12.50GiB(15.80%)  tps: 6,100  tflops: 350.25  mfu: 35.40%"
            ),
            "[titan] 2026-01-02 10:00:30,000 - root - INFO - validate step: 30  loss:  2.5000  "
            "memory: 12.50GiB(15.80%)  tps: 20,000\n",
        ),
        {"reserved_memory": 12.5 * GIB, "tokens_per_second_per_device": 6100, "eval_loss": 2.5, "seconds": 20},
        ["tflops", "mfu", "validate tps"],
    ),
    "torchtitan's tracker": (
        log(
            lambda step, loss: (
                {"step": step, "loss_metrics/global_avg_loss": loss, "loss_metrics/global_max_loss": 9}
                | {"throughput(tps)": 6100, "time_metrics/end_to_end(s)": 1.5, "memory/max_active(GiB)": 10}
                | {"memory/max_reserved(GiB)": 12, "memory/max_reserved(%)": 15, "validation_metrics/loss": 2.5}
            )
        ),
        {"seconds": 45, "memory": 10 * GIB, "reserved_memory": 12 * GIB, "eval_loss": 2.5},
        ["loss_metrics/global_max_loss", "memory/max_reserved(%)"],
    ),
    "nanogpt": (
        log(
            lambda step, loss: f"iter {step}: loss {loss:.4f}, time 500.00ms, mfu 30.25%",
            "step 30: train loss 1.9000, val loss 2.5000\n",
        ),
        {"seconds": 15, "eval_loss": 2.5, "train loss": 1.9},
        ["mfu", "train loss"],
    ),
    "llm.c": (
        log(
            lambda step, loss: (
                f"step {step:4d}/200 | loss {loss:.6f} (+0.50z)| norm 0.5000 (-1.00z)| lr 6.00e-04 | "
                "500.00 ms | 40.5% bf16 MFU | 180000 tok/s"
            ),
            "val loss 2.500000\n",
        ),
        {"seconds": 15, "grad_norm": 0.5, "tokens_per_second": 180000, "eval_loss": 2.5, "MFU": 40.5},
        ["MFU"],
    ),
    "llm.c on a CPU": (
        log(lambda step, loss: f"step {step}: train loss {loss:f} (took 500.000000 ms)"),
        {"seconds": 15},
        [],
    ),
    "llm.c in PyTorch": (
        log(lambda step, loss: f"step {step:4d}/200 | train loss {loss:.6f} | lr 1.00e-04 | (500.00 ms | 900 tok/s)"),
        {"seconds": 15, "tokens_per_second": 900},
        [],
    ),
    "llm.c's file": (
        log(lambda step, loss: f"s:{step} trl:{loss:.4f} lr:0.000600 norm:0.50", "s:30 tel:2.5000\ns:30 eval:0.2750\n"),
        {"eval_loss": 2.5, "eval": 0.275, "grad_norm": 0.5},
        ["eval"],
    ),
    "litgpt": (
        log(litgpt, "iter 120: val loss 2.5000, val time: 9000.00 ms\n| - Memory Used   : 12.50 GB\n"),
        {"seconds": 30, "eval_loss": 2.5, "memory": 12.5e9},
        [],
    ),
    "ms-swift": (
        log(lambda step, loss: str(swift(step, loss))),
        {"seconds": 5405, "accuracy": 0.625, "reserved_memory": 4.5 * GIB},
        [],
    ),
    "ms-swift's file": (
        log(swift, '{"best_metric": null, "global_step": 30, "log_history": [{"loss": 3.5}], "memory": 4.5}\n'),
        {"seconds": 5405, "accuracy": 0.625, "reserved_memory": 4.5 * GIB},
        [],
    ),
    "ms-swift on Megatron": (
        log(lambda step, loss: {"loss": loss, "iteration": f"{step}/200", "elapsed_time": f"{step}s"}),
        {"seconds": 30},
        [],
    ),
    "torchtune": (
        log(
            lambda step, loss: f"1|{step}|Loss: {loss}:  5%|#  | {step % 25}/25 [00:10<01:30,  1.00it/s]",
            "INFO:torchtune.utils._logging:Validation loss: 2.5000\n",
        ),
        {"eval_loss": 2.5, "epoch": 1},
        [],
    ),
    "torchtune's file": (
        log(
            lambda step, loss: (
                f"Step {step} | loss:{loss} lr:2e-05 tokens_per_second_per_gpu:850.5 "
                "peak_memory_active:11.5 peak_memory_alloc:11.0 peak_memory_reserved:12.5 grad_norm:0.5 "
            ),
            "Step 30 | val_loss:2.5 \n",
        ),
        {"memory": 11 * GIB, "reserved_memory": 12.5 * GIB, "tokens_per_second_per_device": 850.5, "eval_loss": 2.5},
        [],
    ),
    "nanochat": (
        log(
            lambda step, loss: (
                f"step {step:05d}/00200 ({step / 2:.2f}%) | loss: {loss:.6f} | lrm: 1.00 | dt: 600.00ms "
                f"| tok/sec: 873,813 | bf16_mfu: 48.25 | epoch: 1 pq: 0 rg: 8 | "
                f"total time: {step / 100:.2f}m | eta: 1.7m"
            ),
            "Step 00030 | Validation bpb: 0.875000\nPeak memory usage: 200.00MiB\n",
        ),
        {"seconds": 18, "tokens_per_second": 873813, "memory": 200 * 2**20, "Validation bpb": 0.875, "bf16_mfu": 48.25},
        ["lrm", "bf16_mfu", "pq", "rg", "Validation bpb"],
    ),
    "nanochat's tuning": (
        log(
            lambda step, loss: f"Step {step:05d}/00200 | Training loss: {loss:.6f}| num_tokens: {9000 - step:,}",
            "Step 00030 | Validation loss: 2.500000\n",
        ),
        {"eval_loss": 2.5, "num_tokens": 8970},
        ["num_tokens"],
    ),
    "lingua": (
        log(
            lambda step, loss: (
                f"0: INFO    26-01-02 10:00:{step}.000000 - 0:01:{step} - step: {step}  acc: 0  "
                f"loss: {loss:>7}  grad: 5.00e-01  flops: 3.10e+14  wps: 9.50e+03  iter:  0.2512  data: 0.004  "
                "lr: 1.00e-04  mem: 41%  pow: 312.5 W"
            )
        ),
        {"seconds": 20, "grad_norm": 0.5, "tokens_per_second_per_device": 9500, "mem (%)": 41},
        ["flops", "iter", "data", "mem (%)", "pow"],
    ),
    "lingua's file": (
        log(
            lambda step, loss: (
                {"global_step": step, "acc_step": 0, "speed/wps": 9500.0, "speed/curr_iter_time": 0.25}
                | {"optim/grad_norm": 0.5, "optim/lr": 1e-4, "optim/total_tokens": 4096 * step, "loss/out": loss}
                | {"memory/max_active_gib": 30.0, "memory/max_active_pct": 41.0, "memory/max_reserved_gib": 32.0}
                | {"created_at": f"2026-01-02T10:00:{step}.000000+00:00"}
            )
        ),
        {"seconds": 20, "tokens": 122880, "memory": 30 * GIB, "tokens_per_second_per_device": 9500, "grad_norm": 0.5},
        ["speed/curr_iter_time", "memory/max_active_pct"],
    ),
    "lightning": (
        log(
            lambda step, loss: f"Epoch 0:  5%|#  | {step}/200 [00:{step}<01:30,  1.00it/s, v_num=3, train_loss={loss}]"
        ),
        {"epoch": 0},
        [],
    ),
    "mmengine": (
        log(
            lambda step, loss: (
                f"01/02 10:00:{step} - mmengine - INFO - Iter(train) [{step:3d}/200]  lr: 1.0000e-04  "
                f"eta: 0:05:00  time: 2.0000  data_time: 0.0100  memory: 9000  loss: {loss:.4f}"
            ),
            "01/02 10:00:40 - mmengine - INFO - Iter(val) [5/5]  loss: 2.5000\n",
        ),
        {"seconds": 60, "memory": 9000 * 2**20, "eval_loss": 2.5},
        ["data_time"],
    ),
}


@pytest.mark.parametrize("trainer", CASES)
def test_each_figure_is_read_in_its_unit(read, trainer):
    text, last, unchecked = CASES[trainer]
    run = read(text)
    assert (run.step_unit, points(run), run.step, run.restarts, run.warnings) == ("step", LOSSES, 30, (), ())
    assert {key: points(run, key).get(30) for key in last} == pytest.approx(last)
    assert sorted(run.unchecked) == sorted(unchecked)
    # No figure passes for one of these unless it is one.
    for key in ("eval_loss", "accuracy", "memory", "seconds", "tokens"):
        assert (key in run.curves) == (key in last or (key == "memory" and "reserved_memory" in last)), key


@pytest.mark.parametrize("trainer", ["ms-swift", "ms-swift's file", "ms-swift on Megatron", "nanochat", "mmengine"])
def test_the_total_that_stands_beside_the_step(write, report, trainer):
    (run,) = report(write(CASES[trainer][0]))
    assert (run["last_step"], run["total_steps"]) == (30, 200)
    assert "incomplete" in [found["kind"] for found in run["findings"]]


def test_litgpt_s_training_lines_alone_give_its_evaluations(read):
    held_out = {10: "n/a", 20: "3.100", 30: "3.100"}
    line = "Epoch 1 | iter {} step {} | loss train: {:.3f}, val: {} | iter time: 250.00 ms (step)"
    run = read(log(lambda step, loss: line.format(4 * step, step, loss, held_out[step])))
    assert (points(run), points(run, "eval_loss")) == (LOSSES, {20: 3.1})


def test_litgpt_s_table_counts_micro_batches_and_the_report_says_so(read):
    header = "iter,step,loss,iter_time,time,tokens,total_tokens,device/items_per_sec,items_per_sec\n"
    run = read(header + log(lambda step, loss: f"{step + 1},{step},{loss},0.25,{step / 4},{step},{2 * step},4,8"))
    assert points(run) == LOSSES
    last = {"seconds": 7.5, "tokens": 60, "tokens_per_second": 8, "tokens_per_second_per_device": 4}
    assert {key: points(run, key)[30] for key in last} == last
    assert ["micro-batch" in assumption for assumption in run.assumptions] == [True]


def test_lingua_s_held_out_loss_has_its_sign_turned(read):
    run = read(log(lambda step, loss: {"global_step": step, "wiki": {"nll": -99.0, "nll_per_token": -loss}}))
    assert (points(run, "eval_loss/wiki"), run.unchecked) == (LOSSES, ("wiki/nll",))


@pytest.fixture
def events(tmp_path):
    pytest.importorskip("tensorboard")
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    def run_of(scalars):
        with (tmp_path / "events").open("wb") as file:
            RecordWriter(file).write(Event(wall_time=1.7e9, file_version="brain.Event:2").SerializeToString())
            for place, (step, tag, value) in enumerate(scalars):
                event = Event(wall_time=1.7e9 + place, step=step)
                event.summary.value.add(tag=tag, simple_value=value)
                RecordWriter(file).write(event.SerializeToString())
        (run,) = read_runs(tmp_path)
        return run

    return run_of


def test_litgpt_s_events_are_in_optimizer_steps(events):
    run = events(
        (4 * step - 1, tag, value)
        for step, loss in LOSSES.items()
        for tag, value in {
            "loss": loss,
            "iter": 4 * step,
            "step": step,
            "iter_time": 0.25,
            "total_tokens": step,
        }.items()
    )
    assert (points(run), run.step, points(run, "seconds")[30]) == (LOSSES, 30, 30)


def test_megatron_s_samples_are_not_steps(events):
    run = events(
        scalar
        for step, loss in LOSSES.items()
        for scalar in ((step, "lm loss", loss), (512 * step, "lm loss vs samples", loss), (step, "iteration-time", 2))
    )
    assert (points(run), run.step, points(run, "seconds")[30]) == (LOSSES, 30, 60)


def test_keras_names_the_epoch_above_its_line(read):
    line = "Epoch {}/3\n469/469 - 5s - 10ms/step - accuracy: 0.9000 - loss: {} - val_loss: 2.5000\n"
    run = read("".join(line.format(step // 10, loss) for step, loss in LOSSES.items()))
    assert (run.step_unit, points(run), points(run, "eval_loss")[3]) == ("epoch", {1: 3.5, 2: 2.25, 3: 1.75}, 2.5)
