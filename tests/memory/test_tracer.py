import copy
import csv
import weakref

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from onward.errors import InputError
from onward.memory.tracer import MemoryTracer
from onward.report.parse.read import read_runs

MIB = 2**20
WEIGHT_BYTES = 4 * (2 * 128 * 512 + 512 + 128)


def mebibytes(count):
    return torch.empty(count * MIB, dtype=torch.uint8)


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(128, 512), nn.GELU(), nn.Dropout(0.1), nn.Linear(512, 128))
    return model, torch.optim.AdamW(model.parameters())


def train(model, optimizer, rows=256):
    for _ in range(2):
        model(torch.randn(rows, 128)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def rows_of(folder):
    with (folder / "memory_trace.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_the_peak_counts_earlier_tensors_and_each_storage_once_for_as_long_as_it_lives():
    earlier, freed = mebibytes(3), mebibytes(2)
    with MemoryTracer() as tracer:
        del freed
        view = mebibytes(4)[:1]
        mebibytes(1).add_(1)
        del view
        mebibytes(4)
    mebibytes(9)
    assert tracer.peak_bytes == earlier.nbytes + 5 * MIB


def test_the_tracer_keeps_no_tensor_alive():
    with MemoryTracer(rows=True):
        storage = weakref.ref(mebibytes(1).untyped_storage())
        assert storage() is None


def test_a_storage_that_is_resized_counts_at_its_size_of_the_moment():
    with MemoryTracer() as tracer:
        gathered = mebibytes(4)
        gathered.untyped_storage().resize_(0)
        other = mebibytes(3)
        gathered.untyped_storage().resize_(2 * MIB)
        gathered.untyped_storage().resize_(0)
    assert tracer.peak_bytes == sum(tracer.peak_by_kind.values()) == other.nbytes + 2 * MIB


def test_tangents_count():
    primal, tangent = torch.ones(MIB // 4), torch.ones(MIB // 4)
    with MemoryTracer() as tracer, forward_ad.dual_level():
        forward_ad.make_dual(primal, tangent).neg()
    assert tracer.peak_bytes == 4 * MIB


@pytest.mark.parametrize("rows", [8, 1024])
def test_the_peak_is_that_which_torchs_profiler_finds_without_the_tracer(rows, profiled_growth):
    expected = profiled_growth(lambda: train(*network(), rows))
    model, optimizer = network()
    with MemoryTracer(model, optimizer) as tracer:
        train(model, optimizer, rows)
    assert tracer.peak_bytes == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    "kernel",
    [
        lambda square: square.add_(square.bfloat16()),
        lambda square: square * square.bfloat16(),
        pytest.param(
            lambda square: torch.ops.mkldnn._linear_pointwise(square.T, square, None, "none", [], ""),
            marks=pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN"),
        ),
    ],
)
def test_the_copy_that_a_kernel_makes_of_its_argument_counts(kernel, profiled_growth):
    expected = profiled_growth(lambda: kernel(torch.ones(1024, 1024)))
    with MemoryTracer() as tracer:
        kernel(torch.ones(1024, 1024))
    # Only roughly, since oneDNN takes scratch space too, by processor. Without the copy a quarter would be missing.
    assert tracer.peak_bytes == pytest.approx(expected, rel=0.15)


def test_fake_tensors_give_the_peak_of_real_ones_and_real_ones_do_not_count_among_them():
    model, optimizer = network()
    with MemoryTracer(model, optimizer) as real:
        train(model, optimizer)
    with FakeTensorMode():
        fakes = network()
        with MemoryTracer(*fakes) as fake:
            train(*fakes)
    assert fake.peak_by_kind == pytest.approx(real.peak_by_kind, abs=64)


def test_meta_tensors_count_if_they_are_named_or_made_within_the_block():
    named, _unnamed = (torch.empty(2**40, dtype=torch.uint8, device="meta") for _ in range(2))
    with MemoryTracer(kinds={"masters": iter([named])}) as tracer:
        named.clone()
    assert {kind: size for kind, size in tracer.peak_by_kind.items() if size} == {
        "masters": 2**40,
        "activations": 2**40,
    }


def test_tracing_changes_no_weight_and_leaves_no_hook():
    plain = network()
    train(*plain)
    model, optimizer = network()
    with MemoryTracer(model, optimizer):
        train(model, optimizer)
    assert all(map(torch.equal, model.parameters(), plain[0].parameters()))
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in copy.deepcopy(model).modules())


def test_the_rows_give_step_phase_module_and_kind(tmp_path):
    model, optimizer = network()
    with MemoryTracer(model=model, optimizer=optimizer) as tracer:
        train(model, optimizer)
    tracer.write(tmp_path)
    rows = rows_of(tmp_path)
    header = "step,phase,module,operation,live_bytes,weights,masters,gradients,optimizer,activations,other"
    assert ",".join(rows[0]) == header
    assert all(int(row["live_bytes"]) == sum(map(int, list(row.values())[5:])) for row in rows)
    assert max(int(row["live_bytes"]) for row in rows) == tracer.peak_bytes
    places = [tuple(row.values())[:4] for row in rows]
    assert {("2", "forward", "1", "gelu"), ("2", "backward", "1", "gelu_backward")} <= set(places)
    assert [module for step, phase, module, name in places if (step, name) == ("1", "mm")] == ["3", "3", "0"]
    last = next(row for row in reversed(rows) if row["phase"] == "optimizer")
    assert (int(last["weights"]), int(last["gradients"])) == (WEIGHT_BYTES, WEIGHT_BYTES)
    assert int(last["optimizer"]) == 2 * WEIGHT_BYTES + 4 * 4
    assert int(last["activations"]) == 0


def test_the_samples_are_mebibytes_at_each_layer_and_the_reader_takes_both_tables(tmp_path):
    model = nn.Sequential(nn.Tanh(), nn.Tanh())
    rows = torch.ones(MIB // 4, requires_grad=True)
    with MemoryTracer(model) as tracer:
        model(rows)
    tracer.write(tmp_path)
    assert (tmp_path / "memory_utilization.csv").read_text().split() == ["1.0", "1.0", "2.0", "2.0", "3.0", "3.0"]
    for name in ("memory_utilization.csv", "memory_trace.csv"):
        [run] = read_runs(tmp_path / name)
        assert run.curve("memory").values.max() == 3 * MIB


def test_recomputation_is_a_phase_of_its_own(tmp_path):
    model, _ = network()
    with MemoryTracer(model) as tracer:
        checkpoint(model, torch.ones(4, 128), use_reentrant=False).sum().backward()
    tracer.write(tmp_path)
    phases = [row["phase"] for row in rows_of(tmp_path) if row["operation"].startswith("gelu")]
    assert phases == ["forward", "recompute", "backward"]


def test_a_users_names_stay_text(tmp_path):
    model = nn.ModuleDict({"<script>": nn.Linear(2, 2)})
    with MemoryTracer(model) as tracer, tracer.phase("=1+1"):
        model["<script>"](torch.ones(2))
    tracer.write(tmp_path)
    assert rows_of(tmp_path)[-1]["phase"] == "'=1+1"
    page = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;.weight" in page
    assert "<script>" not in page


def test_bad_use_is_explained(tmp_path):
    with pytest.raises(InputError, match="'weight' is not a kind"):
        MemoryTracer(kinds={"weight": []})
    with pytest.raises(InputError, match="rows=True"):
        MemoryTracer().write(tmp_path)
    with MemoryTracer(rows=True) as tracer:
        mebibytes(1)
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot be written"):
        tracer.write(tmp_path / "file")
