import contextlib

import pytest

from tests.conftest import machine_maker
from tests.write_and_read import Players


@pytest.fixture(scope="session")
def players(tmp_path_factory, headers, fork_servers):
    machine = machine_maker(tmp_path_factory.mktemp("players"), headers, fork_servers)
    with contextlib.closing(Players(machine)) as pair:
        yield pair
