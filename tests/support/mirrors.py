"""Ways to use and look into a mirror without training."""

import json
import os
from pathlib import Path

from onward.distributed.world import World
from onward.engine import directory
from onward.remote.index import read_index
from onward.remote.mirror import mirrored
from onward.remote.store import Store
from onward.settings.load import load_settings
from support import scenarios


def launch(folder, address, **options):
    """All that a launch does with its mirror. Gives the name of the checkpoint that it would resume from."""
    settings = load_settings(None, {"model": "m", "data": "d", "remote_dir": address, **options})
    with directory.open_run_directory(folder, World()) as local, mirrored(local, settings) as opened:
        checkpoint, _ = opened.mirror.restore()
    return checkpoint and checkpoint.name


def index_of(address):
    return read_index(Store(address))[1]


def checkpoint_names(address):
    return [one.name for one in index_of(address).checkpoints]


def objects(address):
    store = Store(address)
    return {key: store.read(key) for key in store.sizes("")}


def status(cli, place):
    result = cli("status", place, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def train_apart(settings, machines, **options):
    """`machines` has a folder for each rank. No rank's output_dir leads anywhere from another machine's folder."""
    machine = Path(machines[scenarios.own_rank()])
    machine.mkdir(exist_ok=True)
    os.chdir(machine)
    directory._SHARING_PATIENCE_SECONDS = 0.1
    scenarios.train(settings | {"output_dir": f"run-of-{machine.name}"}, **options)
