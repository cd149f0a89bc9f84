import secrets
from datetime import timedelta

import pytest

from onward.remote import store
from support import object_store, tiny


@pytest.fixture(scope="session")
def server_port(tmp_path_factory):
    if not object_store.find_minio():
        pytest.skip("it needs MinIO, which `make test-remote` installs")
    with object_store.minio(tmp_path_factory.mktemp("minio")) as port:
        yield port


@pytest.fixture(autouse=True)
def gateway(server_port, monkeypatch):
    """Every client of every test, in any process, talks to this with dummy keys."""
    with object_store.Gateway(server_port) as gateway:
        for name in object_store.foreign_variables():
            monkeypatch.delenv(name)
        for name, value in object_store.client_variables(gateway.server_port).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(store, "_FIRST_PAUSE", timedelta(milliseconds=1))
        monkeypatch.setattr(store, "_RETRIES", 1)
        yield gateway
        gateway.shutdown()


@pytest.fixture
def address():
    return f"s3://{object_store.BUCKET}/runs/{secrets.token_hex(4)}"


@pytest.fixture
def train(cli, job, address, tmp_path, no_report):
    """`onward train` on the machine of that name, which has a folder of its own."""

    def run(machine, expect=0, **settings):
        given = job | {"output_dir": tmp_path / machine, "remote_dir": address, "save_steps": 2} | settings
        result = cli("train", *tiny.flags(**{key: value for key, value in given.items() if value is not None}))
        assert result.returncode == expect, result.stderr
        return result.stderr

    return run
