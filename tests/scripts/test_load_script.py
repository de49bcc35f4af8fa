import subprocess
import sys

from scripts.machines import PROJECT
from scripts.redis_server import is_installed


def test_every_client_of_the_load_script_hits(need):
    need("redis-server", is_installed())
    small = ["--clients", "4", "--processes", "1", "--models", "1"]
    run = subprocess.run(
        [sys.executable, "-m", "scripts.load", *small], cwd=PROJECT, capture_output=True, text=True
    )
    errors = [row.split("|")[-2].strip() for row in run.stdout.splitlines()[2:]]
    assert errors == ["0"] * 4
