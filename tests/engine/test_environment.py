"""What onward reads of its machine, and what it leaves as it was there."""

import multiprocessing
import resource
import sys
from multiprocessing import forkserver

import pytest
import torch

import onward
from onward.engine import environment
from onward.memory import limits
from onward.memory.watchdog import guarding
from support import tiny
from support.processes import SERVER


def test_arm_processors_are_told_apart(tmp_path):
    names = []
    for part in ("0xd0c", "0xd40"):
        (tmp_path / part).write_text(f"processor\t: 0\nCPU implementer\t: 0x41\nCPU part\t: {part}\n\n" * 2)
        names.append(environment.processor_name(tmp_path / part))
    assert names[0].endswith("(implementer 0x41, part 0xd0c)") and names[1].endswith("part 0xd40)")


@pytest.mark.skipif(sys.platform != "linux", reason="getrusage counts KiB on Linux")
def test_the_peak_is_known_without_vmhwm(tmp_path):
    (tmp_path / "status").write_text("Name:\tpython\nVmRSS:\t1 kB\n")
    expected = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    assert environment.peak_resident_bytes(tmp_path / "status") == pytest.approx(expected, rel=0.01)


def test_the_tokenizers_version_is_recorded():
    import tokenizers

    assert environment.describe_environment(torch.device("cpu"), 1)["tokenizers"] == tokenizers.__version__


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"self": "0::/pod/box", "pod/cpu.max": "250000 100000", "pod/box/cpu.max": "max 100000"}, 3),
        ({"self": "0::/", "cpu.max": "50000 100000"}, 1),
        ({"self": "0::/", "cpu.max": "max 100000"}, None),
        ({"self": "3:cpu,cpuacct:/box", "cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "50000"}, 8),
        ({"self": "3:cpu,cpuacct:/", "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_the_cpu_quota(tmp_path, files, cores):
    for name, text in files.items():
        path = tmp_path / ("proc/self/cgroup" if name == "self" else f"sys/fs/cgroup/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    assert limits.cpu_quota(tmp_path) == cores


def test_a_job_keeps_to_the_quota_and_puts_the_threads_back(job, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(limits, "cpu_quota", lambda: 1)
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        onward.train(**job | {"max_steps": 1}, device="cpu", output_dir=tmp_path / "run")
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)
    assert tiny.record(tmp_path / "run")["starts"][0]["environment"]["threads"] == 1


def test_a_scripts_cuda_memory_fraction_is_put_back(tmp_path, monkeypatch):
    fractions = [0.7]
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (0, 100))
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda: fractions[-1])
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", fractions.append)
    with guarding("cuda", 10, 50, tmp_path):
        pass
    assert fractions == [0.7, 0.5, 0.7]


def test_a_lambda_counts_targets_where_workers_are_not_forked(tmp_path):
    forkserver.ensure_running()  # the server is shared, and must not begin under the mask that workers start with
    before = multiprocessing.get_start_method()
    multiprocessing.set_start_method(SERVER.get_start_method(), force=True)
    try:
        with onward.Run(tmp_path) as run:
            options = {"batch_size": 2, "micro_batch_size": 1, "shuffle": False, "num_workers": 1}
            weights = [micro.weight for micro in run.batches([1, 3, 4, 1], count=lambda size: size, **options)]
    finally:
        multiprocessing.set_start_method(before, force=True)
    assert weights == [0.25, 0.75, 0.8, 0.2]


@pytest.mark.parametrize("wrap", [lambda table: table, lambda table: torch.utils.data.Subset(table, range(4))])
def test_a_table_of_datasets_is_known_by_its_rows(tmp_path, wrap):
    datasets = pytest.importorskip("datasets")

    def launch(table):
        with onward.Run(tmp_path) as run:
            list(run.batches(wrap(table), batch_size=2))

    launch(datasets.Dataset.from_dict({"x": [0, 2, 4, 6]}))
    launch(datasets.Dataset.from_dict({"x": [3, 2, 1, 0]}).sort("x").map(lambda row: {"x": 2 * row["x"]}))
    with pytest.raises(onward.InputError, match="data"):
        launch(datasets.Dataset.from_dict({"x": [0, 2, 4, 7]}))
