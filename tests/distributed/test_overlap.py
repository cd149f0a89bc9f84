from support import overlap, tiny
from support.ranks import on_ranks


def test_ddp_sums_within_the_last_backward_pass_with_the_bits_of_summing_after_it(short_job, tmp_path):
    job = short_job | {"parallel": "ddp", "precision": "bf16", "activation_checkpointing": 0.5}
    job |= {"max_steps": 2, "warmup_steps": 0}
    on_ranks(2, overlap.train, job | {"output_dir": tmp_path / "after"}, overlaps=False).expect(0)
    said = on_ranks(2, overlap.train, job | {"output_dir": tmp_path / "within"}, overlaps=True).expect(0).outputs[0]
    assert said.count("<within>") > 20 and "<after>" not in said
    assert tiny.last_state(tmp_path / "within") == tiny.last_state(tmp_path / "after")
