"""A compiled model as an entry: what it holds, and whether a stored one is right here."""

import json
from collections.abc import Sequence
from types import CodeType
from typing import Any

from cachekit import Entry, Files, Key, Lookup, Miss, digest
from cachekit_plugins.fingerprints import observation
from cachekit_plugins.fingerprints.inventory import Inventory
from cachekit_plugins.fingerprints.observation import UNACCOUNTED, Conditions
from cachekit_plugins.fingerprints.unaccounted import Unaccounted
from cachekit_plugins.layers.vllm.model_facts import ModelState, Traced

MODEL_FILE, CONDITIONS_FILE, GRAPHS_FILE = "model", "conditions.json", "graphs.txt"


def conditions_of(model: Any, codes: Sequence[CodeType], foreign_code: Conditions) -> bytes:
    """It raises `Unaccounted` if a reader could not check all that the compile depends on."""
    if UNACCOUNTED in foreign_code:
        raise Unaccounted(foreign_code[UNACCOUNTED])
    traced = Traced.of(codes)
    state = ModelState(model, traced).summary()
    return json.dumps({"traced": traced, "state": state, "foreign code": foreign_code}).encode()


def variant(key: Key, conditions: bytes) -> Key:
    """Each edit of the model is a variant, so two releases do not displace each other."""
    return key.for_guards(digest(conditions))


def find(lookup: Lookup, key: Key, model: Any, inventory: Inventory) -> Entry | None:
    changed: list[str] = []

    def accept(entry: Entry) -> bool:
        difference = first_difference(entry.files, model, inventory)
        changed.extend([difference] if difference else [])
        return not difference

    if lookup.find_variant(key, accept) is None and changed:
        lookup.miss(Miss.CHANGED, changed[0])
    return lookup.entry


def first_difference(files: Files, model: Any, inventory: Inventory) -> str | None:
    stored = json.loads(files[CONDITIONS_FILE])
    try:
        difference = ModelState(model, Traced(*stored["traced"])).first_difference(stored["state"])
    except Unaccounted as error:
        return str(error)
    foreign_code = stored["foreign code"]
    if difference or not foreign_code:
        return difference
    return observation.first_changed(foreign_code, inventory)
