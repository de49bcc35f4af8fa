"""The test builds by which Inductor learns which vector instructions the compiler can use."""

import time
from types import ModuleType
from typing import Any

from cachekit import Cache, Layer, Seams, provisional
from cachekit_plugins.common import switches


def _attach(cache: Cache, cpu_vec_isa: ModuleType, seams: Seams) -> None:
    seams.require(cpu_vec_isa, "_get_isa_dry_compile_fingerprint")

    def check_build(original: Any, self: Any, code: str) -> bool:
        if switches.caches_disabled():
            return bool(original(self, code))
        # Only a miss gets here, so there is a compiler, and the answer is about that compiler.
        # Outside the key's callable: with no compiler, torch's own error is all there is to say.
        compiler = cpu_vec_isa._get_isa_dry_compile_fingerprint(self.build_arch_flags())
        key = cache.key("isa_probe", str(self), lambda: (code, compiler, repr(self.build_macro())))
        if key is None:
            return bool(original(self, code))
        with cache.lookup("isa_probe") as lookup:
            if lookup.find(key):
                return True
            count_miss = provisional.defer_miss(lookup)
        started = time.monotonic()
        works = bool(original(self, code))
        if works:  # A failure may be a full disk or a timeout, and must not spread.
            count_miss()
            cache.save(key, dict, time.monotonic() - started)
        return works

    seams.wrap(cpu_vec_isa.VecISA, "check_build", check_build)


LAYER = Layer("isa_probes", {"torch._inductor.cpu_vec_isa": _attach})
