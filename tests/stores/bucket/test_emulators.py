"""The store contract on emulators of the other two clouds, where those are installed."""

import base64
import os
import shutil
import subprocess
import uuid

import pytest

from cachekit.admin.target import Target
from cachekit.testing import StoreContract
from scripts.redis_server import free_port, is_listening, wait_until
from tests.helpers import FILES, load, load_variant, save, save_variant

AZURE_KEY = base64.b64encode(b"the key of the tests").decode()


def run_emulator(folder, program, *options, **env):
    if not shutil.which(program):
        pytest.skip(f"needs {program}")
    port = free_port()
    command = [program, *(option.format(port=port) for option in options)]
    process = subprocess.Popen(command, cwd=folder, env=os.environ | env, stdout=subprocess.DEVNULL)
    wait_until(lambda: is_listening(port))
    yield port
    process.kill()
    process.wait()


@pytest.fixture(scope="module")
def azurite(tmp_path_factory):
    pytest.importorskip("azure.storage.blob")
    options = ("--blobHost=127.0.0.1", "--blobPort={port}", "--inMemoryPersistence", "--silent")
    options += ("--disableTelemetry", "--skipApiVersionCheck")
    folder, accounts = tmp_path_factory.mktemp("azurite"), f"tests:{AZURE_KEY}"
    yield from run_emulator(folder, "azurite-blob", *options, AZURITE_ACCOUNTS=accounts)


@pytest.fixture(scope="module")
def gcs_emulator(tmp_path_factory):
    pytest.importorskip("google.cloud.storage")
    options = (
        "start",
        "--host=127.0.0.1",
        "--port={port}",
        "--in-memory",
        "--default-bucket=tests",
    )
    yield from run_emulator(tmp_path_factory.mktemp("gcs"), "gcp-storage-emulator", *options)


@pytest.mark.usefixtures("patient_swaps")
class Cloud(StoreContract):
    @pytest.fixture
    def store(self, url):
        return Target.open(url).store

    def test_one_machine_saves_and_another_loads(self, url, new_cache, said):
        assert save(writer := new_cache(url, timeout=30)) and save_variant(writer, "x > 1")
        reader = new_cache(url, timeout=30)
        assert load(reader) == FILES and load_variant(reader, "x > 1") and said() == []

    def test_a_missing_bucket_is_named(self, url, new_cache, said):
        cache = new_cache(f"{url.partition(':')[0]}://absent", timeout=30)
        assert load(cache) is None and not save(cache)
        (warning,) = said()
        assert "the bucket does not exist" in warning


class TestAzure(Cloud):
    @pytest.fixture
    def url(self, azurite, monkeypatch):
        from azure.storage.blob import ContainerClient

        endpoint = f"http://127.0.0.1:{azurite}/tests"
        text = f"AccountName=tests;AccountKey={AZURE_KEY};BlobEndpoint={endpoint}"
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", text)
        ContainerClient.from_connection_string(text, name := uuid.uuid4().hex).create_container()
        return f"az://{name}/a team"


class TestGoogle(Cloud):
    # This emulator ignores `ifGenerationMatch`, so it cannot show who wins a race.
    test_members_added_at_once_all_survive = None
    test_a_lease_has_one_holder_until_it_is_released = None

    @pytest.fixture
    def url(self, gcs_emulator, monkeypatch):
        # With this variable the library uses no credentials, and so looks for none.
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{gcs_emulator}")
        return f"gs://tests/{uuid.uuid4().hex}"
