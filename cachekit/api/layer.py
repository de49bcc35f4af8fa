"""The description of a layer, which a plugin returns from `cachekit_layers`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType

from cachekit.api.cache import Cache
from cachekit.patching.seams import Seams

Attach = Callable[[Cache, ModuleType, Seams], None]


@dataclass(frozen=True)
class Layer:
    """A set of patches to torch or Triton that are turned on and off together.

    `attach` maps a module's name to `function(cache, module, seams)`, which is called once that
    module is loaded. `needs` names the layers without which this one would be unsafe: when one of
    them is turned off, so is this one. `group` is the heading under which `doctor` lists it.
    """

    name: str
    attach: Mapping[str, Attach]
    needs: Sequence[str] = ()
    group: str = "other"
