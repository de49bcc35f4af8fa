import sys

import torch
from probe import report

loaded = {name.partition(".")[0] for name in sys.modules}
ours = sorted(name for name in sys.modules if name.startswith("cachekit"))

import torch._inductor.compile_fx  # noqa: E402

seams = [
    torch.library.Library.impl,
    torch._inductor.compile_fx.compile_fx,
    torch._inductor.codecache.CppCodeCache.load_async,
    torch._inductor.codecache.FxGraphHashDetails.__init__,
    torch._inductor.remote_cache.create_cache,
]
report(
    dependencies=sorted(loaded & {"redis", "msgpack", "pluggy", "platformdirs", "backports"}),
    ours=ours,
    patched=[seam.__name__ for seam in seams if "cachekit" in seam.__code__.co_filename],
    import_hooks=[str(hook) for hook in sys.meta_path if "import_watch" in str(hook)],
)
