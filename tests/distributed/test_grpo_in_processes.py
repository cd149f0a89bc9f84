"""GRPO in real processes: on several ranks, and under SIGKILL."""

import signal

import onward
from support import scenarios, tiny
from support.grpo import LIMIT, assert_follows_the_formula, samples_of, train_until_killed
from support.ranks import on_ranks


def test_sharded_ranks_follow_the_formula_across_a_stop(grpo, tmp_path):
    job = grpo | {"beta": 0.3, "max_steps": 3, "parallel": "fsdp", "output_dir": tmp_path}
    on_ranks(2, scenarios.train, job, stop_at=(1, 1)).expect(75)
    on_ranks(2, scenarios.train, job).expect(0)
    assert_follows_the_formula(job, tmp_path)


def test_a_step_of_two_ranks_with_a_reward_model_is_finished_by_one(grpo, tmp_path):
    rewards = f"{grpo['reward_funcs']},{tiny.write_reward_model(tmp_path / 'judge')}"
    job = grpo | {"reward_funcs": rewards, "beta": 0.3, "max_steps": 3, "output_dir": tmp_path / "run"}
    job |= {"micro_batch_tokens": 75}
    on_ranks(2, scenarios.train, job | {"parallel": "ddp"}, stop_at=(1, 1)).expect(75)
    output = on_ranks(1, scenarios.train, job).expect(0).output
    assert "not bitwise identical" in output and "ranks" in output.partition("not bitwise identical")[2]
    assert_follows_the_formula(job, job["output_dir"])
    assert [sample["step"] for sample in samples_of(job["output_dir"])] == [1] * 12 + [2] * 12 + [3] * 12


def test_qlora_that_is_killed_while_sampling_scoring_and_learning_ends_on_the_same_bits(grpo, tmp_path, ends_the_same):
    model = tiny.write_model(tmp_path / "model", hidden_size=64, intermediate_size=128)
    job = grpo | {"model": model, "load_in_4bit": True, "lora_rank": 2, "beta": 0.1, "num_iterations": 2}
    job |= {"max_steps": 6, "save_steps": 1, "optimizer": "adamw", "learning_rate": 1e-2}
    onward.train(**job, output_dir=tmp_path / "a")
    kl = tiny.losses(tmp_path / "a", "kl")
    assert kl[0] < 1e-8 < kl[-1] and max(tiny.losses(tmp_path / "a", "sampling/sampling_logp_difference/max")) < 1e-3
    job |= {"output_dir": tmp_path / "b"}
    for place, saved, written in [
        (("onward.generation.decoder", "draw", LIMIT + 2), 2, 1),
        (("onward.train.trainer:Trainer", "update", 0), 2, 3),  # its samples are in the file, and in no checkpoint
        (("onward.train.trainer:Trainer", "accumulate", 1), None, None),
        (("onward.generation.scoring", "_checked", 1), 4, 3),
    ]:
        on_ranks(1, train_until_killed, job, *place).expect(-signal.SIGKILL)
        if saved:
            assert tiny.checkpoint_names(tmp_path / "b")[-1] == f"step-{saved:08}"
            assert samples_of(tmp_path / "b")[-1]["step"] == written
    onward.train(**job)
    ends_the_same(tmp_path / "b", tmp_path / "a")
    assert (tmp_path / "b/completions.jsonl").read_bytes() == (tmp_path / "a/completions.jsonl").read_bytes()
