"""A fault at every request of a launch, in each direction."""

import itertools
import os
import shutil

import pytest

import onward
from onward.errors import TemporaryError
from onward.remote import store, transfer
from onward.remote.reading import reading
from support import mirrors, object_store, tiny


@pytest.fixture(scope="module")
def finished(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    data = tiny.write_rows(folder / "sums.jsonl", tiny.sum_rows(8))
    onward.train(model=tiny_model, data=data, batch_size=2, max_steps=2, precision="fp32", output_dir=folder / "run")
    (folder / "run/report.html").write_text("smaller than the real one")
    return folder / "run"


@pytest.fixture(autouse=True)
def no_retries(gateway, monkeypatch):
    """Or the library would hide each single fault."""
    monkeypatch.setattr(store, "_RETRIES", 0)


def at_request(nth, fate, methods=("GET", "HEAD", "PUT", "POST", "DELETE")):
    """Gives the gateway's `fault`, and a list that gets the request which met it."""
    count, met = itertools.count(1), []

    def fault(method, path):
        if method in methods and next(count) == nth:
            met.append(f"{method} {path}")
            return fate
        return None

    return fault, met


def faults_of(address):
    def check(run):
        return run.file_faults() + [fault for one in run.index.checkpoints for fault in run.checkpoint_faults(one)]

    return reading(address, check)


def content_of(run):
    files = {str(path.relative_to(run)): path.read_bytes() for path in run.rglob("[!.]*") if path.is_file()}
    return files | {"run.json": tiny.record(run)}


def launch_until_done(folder, address):
    """As a scheduler does after exit 75."""
    try:
        return mirrors.launch(folder, address)
    except TemporaryError:
        return mirrors.launch(folder, address)


@pytest.mark.parametrize(("fates", "methods"), [(["cut", 503], ("GET", "PUT", "POST")), (["lost"], ("PUT", "POST"))])
def test_a_fault_at_every_request_of_an_upload(finished, gateway, address, tmp_path, fates, methods):
    for nth in itertools.count(1):
        folder, place = shutil.copytree(finished, tmp_path / str(nth)), f"{address}/{nth}"
        gateway.fault, met = at_request(nth, fates[nth % len(fates)], methods)
        launch_until_done(folder, place)
        gateway.fault = lambda *_: None
        assert faults_of(place) == [], met
        index = mirrors.index_of(place)
        assert [one.step for one in index.checkpoints] == [2] and index.final and index.is_released, met
        if not met:
            break
    assert nth > 20


@pytest.mark.parametrize("fates", [["cut", 500, "half"], [404], ["flip"]], ids=str)
def test_a_fault_at_every_request_of_a_fetch_is_never_damage(finished, gateway, address, tmp_path, capsys, fates):
    mirrors.launch(shutil.copytree(finished, tmp_path / "first"), address)
    for nth in itertools.count(1):
        gateway.fault, met = at_request(nth, fates[nth % len(fates)], ("GET",))
        assert launch_until_done(tmp_path / str(nth), address) == "step-00000002", met
        assert "damaged" not in capsys.readouterr().err, met
        assert content_of(tmp_path / str(nth)) == content_of(finished), met
        if not met:
            break
    assert nth > 15


def test_a_machine_lost_at_any_request_leaves_a_whole_mirror(train, gateway, server_port, address, monkeypatch):
    """Before each write, the mirror is what a new machine would find if the writer were lost at that instant."""
    job = {"save_total_limit": 1, "save_steps": 1, "max_steps": 4}
    train("a", 75, stop_at_step=1, **job)
    with monkeypatch.context() as patch:
        for name, value in object_store.client_variables(server_port).items():
            patch.setenv(name, value)
        direct = store.Store(address)
    monkeypatch.setattr("onward.remote.reading.Store", lambda address: direct)
    seen = []

    def look(run):
        newest = run.index.checkpoints[-1]
        assert run.record.last_checkpoint == newest.name
        seen.append((newest.step, run.file_faults() + run.checkpoint_faults(newest)))

    def before_each_write(method, path):
        if method != "GET":
            seen.append(None)
            reading(address, look)

    gateway.fault = before_each_write
    train("b", **job)
    found = list(filter(None, seen))
    assert len(found) == seen.count(None) > 20
    assert [faults for _, faults in found if faults] == []
    steps = [step for step, _ in found]
    assert steps == sorted(steps) and (steps[0], steps[-1]) == (1, 4)


def test_a_large_file_goes_in_parts_and_appears_whole_or_not_at_all(gateway, address, tmp_path):
    path, remote = tmp_path / "large", store.Store(address)
    path.write_bytes(os.urandom(store.PART_BYTES + 1000))
    entry = onward.atomic_io.describe_file(path)
    with pytest.raises(transfer.Damaged):
        transfer.upload(remote, path, "f/large", entry | {"xxh3_128": "0"}, lambda: None)
    for nth in range(1, 5):  # the beginning, two parts and the end
        gateway.fault, _ = at_request(nth, "cut")
        with pytest.raises(TemporaryError):
            transfer.upload(remote, path, "f/large", entry, lambda: None)
        gateway.fault = lambda *_: None
        assert remote.sizes("f") == {}
    transfer.upload(remote, path, "f/large", entry, lambda: None, lambda: remote.sizes("f"))
    transfer.download(remote, "f/large", entry, tmp_path, "copy", lambda: None)
    assert (tmp_path / "copy").read_bytes() == path.read_bytes()
    remote.write("f/large", b"short")
    with pytest.raises(transfer.Damaged, match="truncated"):
        transfer.download(remote, "f/large", entry, tmp_path, "other", lambda: None)
