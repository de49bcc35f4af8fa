"""The test builds by which Inductor learns which vector instructions the compiler can use."""

from types import ModuleType
from typing import Any

from cachekit import Cache, Kind, Layer

PROBE = Kind("isa_probe", ("cpu", "torch"), None, is_explained=False)
LAYER = Layer("isa_probes", kinds=[PROBE])


@LAYER.wrap(
    "torch._inductor.cpu_vec_isa:VecISA.check_build", requires="_get_isa_dry_compile_fingerprint"
)
def _check_build(
    cache: Cache, cpu_vec_isa: ModuleType, original: Any, self: Any, code: str
) -> bool:
    """Serves the answer of a test build that has succeeded elsewhere."""
    # Outside the key's callable: with no compiler, torch's own error is all there is to say.
    compiler = cpu_vec_isa._get_isa_dry_compile_fingerprint(self.build_arch_flags())
    with cache.claim(PROBE, str(self), lambda: (code, compiler, repr(self.build_macro()))) as claim:
        works = claim.hit or bool(original(self, code))
        if works and not claim.hit:  # A failure may be a full disk, and must not spread.
            claim.store(dict)
    return works
