"""The description of a layer, which a plugin returns from `cachekit_layers`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from cachekit.api.cache import Cache
from cachekit.api.kind import Kind
from cachekit.api.patches import F, Patches
from cachekit.patching.seams import Seams

Attach = Callable[[Cache, ModuleType, Seams], None]


@dataclass(frozen=True)
class Layer:
    """A set of patches to torch or Triton that are turned on and off together.

    Each of the `patches` is applied once its module is loaded. For other set-up, `attach` maps a
    module's name to `function(cache, module, seams)`, which is called just before that.

    `needs` names the layers without which this one would be unsafe: when one of them is turned
    off, so is this one. `group` is the heading under which `doctor` lists it.
    """

    name: str
    attach: Mapping[str, Attach] = field(default_factory=dict)
    needs: Sequence[str] = ()
    group: str = "other"
    patches: Patches = field(default_factory=Patches)
    kinds: Sequence[Kind] = ()
    # Only this layer shows its modules' work to the gate, so a gated job needs it to be on.
    enforces_gate: bool = False

    def wrap(self, *targets: str, **fields: Any) -> Callable[[F], F]:
        """Add the function that this decorates to the `patches`, as `Patches.wrap` does."""
        return self.patches.wrap(*targets, **fields)

    @property
    def modules(self) -> list[str]:
        patched = (patch.module for patch in self.patches if patch.function)
        return list(dict.fromkeys([*self.attach, *patched]))
