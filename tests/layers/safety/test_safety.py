"""The safety layers, each on the real objects that it guards."""

from pathlib import Path

import pytest

import cachekit
from cachekit import runtime
from cachekit_plugins.common import folders

pytestmark = pytest.mark.compiles
SECRET = "the fleet's own secret"


@pytest.mark.parametrize("fails", ["bundles", "triton_files", "kernels"])
def test_a_signed_job_distrusts_fetched_folders_whichever_layer_fails(triton, tmp_path, fails):
    import torch._inductor.triton_bundler  # noqa: F401 - its layer attaches first
    from triton.runtime.cache import FileCacheManager

    folder = Path(FileCacheManager("KEY").cache_dir)
    folders.write_kernel_files(str(folder), "", {"kernel.cubin": b"fetched without the secret"})
    cachekit.enable(tmp_path / "store", secret=SECRET)
    runtime._process.layers._fail(fails, "its seam has moved")

    assert FileCacheManager("KEY").get_file("kernel.cubin") is None


def test_torchs_redis_client_stays_blocked_after_the_cache_was_off(machine):
    program = (
        "import cachekit, os, probe\n"
        "import torch._inductor.remote_cache as remote_cache, types, sys\n"
        "user = sys.modules['torch._inductor.user'] = types.ModuleType('user')\n"
        "exec('from torch._inductor.remote_cache import create_cache', vars(user))\n"
        "make = lambda: user.create_cache('a', False, '', 'RemoteFxGraphCache')\n"
        "made = [bool(make())]\n"
        "cachekit.disable()\n"
        "made.append(bool(make()))\n"
        "cachekit.enable(os.environ['CACHEKIT_URL'])\n"
        "probe.report(made=[*made, bool(make())])"
    )
    # torch's client connects only when it is used, which it is not here.
    assert machine().run(["-c", program]).report["made"] == [False, True, False]
