"""Every command with fsspec URLs, against an S3 server on this machine."""

import os
import socket
import uuid

import fsspec
import pytest
import torch
from safetensors.torch import save_file

from support.commands import convert, diff, inspect, verify
from support.frozen_samples import DATA

STOCK = DATA / "stock-2.21/delayed"


@pytest.fixture(scope="module")
def endpoint():
    pytest.importorskip("s3fs")
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def bucket(endpoint, monkeypatch):
    """The URL of a new bucket. No setting is left that could send a client anywhere else."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    settings = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_MAX_ATTEMPTS": "1",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
    name = uuid.uuid4().hex
    s3().mkdir(name)
    return f"s3://{name}"


def s3():
    return fsspec.filesystem("s3", skip_instance_cache=True)


def test_reading_from_s3(bucket):
    s3().put(str(STOCK), f"{bucket}/run", recursive=True)
    for name in ("dcp", "dcp/", "full.pt"):
        url = f"{bucket}/run/{name}"
        assert inspect(url) == inspect(STOCK / name)
        assert verify(url, "--json") | {"path": ""} == verify(STOCK / name, "--json") | {"path": ""}
        diff(url, STOCK / name)
    assert inspect(bucket, status=2).endswith(f"try {bucket}/run/dcp.\n")
    assert f"{bucket}/none does not exist" in verify(f"{bucket}/none", status=2)

    file = f"{bucket}/run/dcp/__1_0.distcp"
    data = bytearray(s3().cat_file(file))
    data[data.index(torch.load(STOCK / "full.pt")["2.0.weight"][-1].numpy().tobytes())] ^= 1
    s3().pipe_file(file, bytes(data))
    assert f"model.2.0.weight: {file} is damaged" in verify(f"{bucket}/run/dcp", status=1)
    s3().rm_file(file)
    assert "__1_0.distcp is missing" in verify(f"{bucket}/run/dcp", status=1)


def test_converting_to_and_within_s3(bucket):
    convert(STOCK / "dcp", f"{bucket}/dcp")
    convert(f"{bucket}/dcp", f"{bucket}/all.pt")
    diff(f"{bucket}/all.pt", STOCK / "dcp")
    s3().pipe_file(f"{bucket}/dcp/config.json", b"{}")
    convert(f"{bucket}/dcp", f"{bucket}/model", "--only", "model", "--format", "pretrained")
    assert [path.rpartition("/")[2] for path in s3().ls(f"{bucket}/model")] == [
        "config.json",
        "model.safetensors",
    ]
    diff(f"{bucket}/model", STOCK / "full.pt")
    before = s3().find(bucket)
    assert "exists already" in convert(STOCK / "dcp", f"{bucket}/model", status=2)
    assert "inside the source" in convert(f"{bucket}/dcp", f"{bucket}/dcp/new.pt", status=2)
    assert "cannot be accessed" in convert(STOCK / "dcp", f"{bucket}-absent/new", status=2)
    assert s3().find(bucket) == before and not s3().exists(f"{bucket}-absent")


def test_tensors_of_several_requests(bucket, tmp_path):
    state = {"weight": torch.randn(5, 2**19)}
    state["weight"][-1, -1] = torch.nan
    save_file(state, tmp_path / "a.safetensors")
    convert(tmp_path / "a.safetensors", f"{bucket}/a.pt")
    assert "weight: 1 of" in verify(f"{bucket}/a.pt", status=1)
    diff(f"{bucket}/a.pt", tmp_path / "a.safetensors")


def test_storage_that_does_not_answer_is_no_damage(bucket, monkeypatch):
    # The port is this test's own, and nothing listens on it.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        settings = {"endpoint_url": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        monkeypatch.setitem(fsspec.config.conf, "s3", settings)
        monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
        (message,) = verify(f"{bucket}/step", status=2).splitlines()
    assert "cannot be accessed" in message


def test_a_failed_upload_leaves_nothing(monkeypatch):
    memory = fsspec.filesystem("memory")
    put_file = type(memory).put_file

    def fail_last(self, file, path):
        if path.endswith(".metadata"):
            assert memory.find("/failed")
            raise TimeoutError("too slow")
        put_file(self, file, path)

    monkeypatch.setattr(type(memory), "put_file", fail_last)
    assert "too slow" in convert(STOCK / "dcp", "memory://failed", status=2)
    assert memory.find("/failed") == []


def test_other_protocols():
    assert inspect(f"file://{STOCK}/dcp") == inspect(STOCK / "dcp")
    (message,) = inspect("nothing://user:secret@127.0.0.1/step", status=2).splitlines()
    assert "cannot be opened" in message and "secret" not in message
