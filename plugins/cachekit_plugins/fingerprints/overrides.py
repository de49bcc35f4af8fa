"""Rules that users have put in the place of torch's own, which no graph names.

Rules for a custom operator are not here. They count only in the graphs that use it.
"""

import functools
import operator
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

from cachekit.provisional import op_registrations
from cachekit_plugins.fingerprints import custom_ops
from cachekit_plugins.fingerprints.code import fingerprint, fingerprint_if_known
from cachekit_plugins.fingerprints.libraries import has_user_code

LOWERINGS, DECOMPOSITIONS = "torch._inductor.lowering", "torch._inductor.decomposition"
_TABLES = {LOWERINGS: "lowerings", DECOMPOSITIONS: "decompositions"}
_PATTERN_MODULES = ("post_grad", "joint_graph", "pre_grad", "split_cat", "freezing_patterns")
_SHARDING_RULES = ("op_strategy_funcs", "op_single_dim_strategy_funcs", "op_to_rules")

_as_imported: dict[str, dict[Any, Any]] = {}
_torchs_own: dict[int, Any] = {}  # The rules that hold no user's code, kept alive for their ids.


def remember_table(module: ModuleType) -> None:
    """Copy a table right after its import, to notice one of torch's rules in another's place."""
    _as_imported.setdefault(module.__name__, dict(getattr(module, _TABLES[module.__name__])))


def facts(*, before_autograd: bool, sharded: bool) -> dict[str, str]:
    """Return a fact for each overridden rule. An untouched torch has none."""
    found = {name: fingerprint(rule, name) for name, rule in (*_in_tables(), *_patterns())}
    for name, rule in (*_kernels(), *(_sharding_rules() if sharded else ())):
        found[name] = fingerprint(rule, name) if before_autograd else fingerprint_if_known(rule)
    if before_autograd:
        custom_ops.require_overrides_were_seen()
    return found


def of_decompositions(used: Mapping[Any, Any] | None) -> dict[str, str]:
    """Where the table that AOTAutograd was given departs from Inductor's."""
    module = sys.modules.get(DECOMPOSITIONS)
    if module is None or used is module.decompositions:
        return {}
    usual, used = {**module.decompositions, **module.extra_random_decomps}, used or {}
    differing = {
        str(op): used.get(op)
        for op in {*used, *usual}
        if used.get(op) is not usual.get(op) and not custom_ops.is_custom_operator(op)
    }
    if not differing:
        return {}
    # Of torch's own rules the name is enough, and a table may differ in hundreds of them.
    rules = [
        (op, rule if has_user_code(rule) else getattr(rule, "__qualname__", None))
        for op, rule in sorted(differing.items())
    ]
    return {"decompositions given": fingerprint(rules, "a decomposition")}


def _users(table: Mapping[Any, Any]) -> list[Any]:
    """The keys of the rules that hold a user's code. Torch's own are looked into only once."""
    new = [rule for rule in list(table.values()) if id(rule) not in _torchs_own]
    users = {id(rule) for rule in new if has_user_code(rule)} if has_user_code(new) else set()
    _torchs_own.update({id(rule): rule for rule in new if id(rule) not in users})
    return [key for key, rule in list(table.items()) if id(rule) in users] if users else []


def _label(op: Any) -> str:
    return str(op) if custom_ops.is_operator(op) else str(getattr(op, "__name__", type(op)))


def _in_tables() -> Iterator[tuple[str, Any]]:
    for module, name in _TABLES.items():
        table = getattr(sys.modules.get(module), name, {})
        original = _as_imported.get(module, table)
        for op in (*_changed(original, table, module == DECOMPOSITIONS), *_users(table)):
            if not custom_ops.is_custom_operator(op):
                yield f"{name} {_label(op)}", table.get(op)


def _changed(original: dict[Any, Any], table: dict[Any, Any], additions_count: bool) -> list[Any]:
    """torch itself adds lowerings as it meets new operators, but never a decomposition."""
    # An operator is hashed in Python, so the usual case is told without a lookup.
    same_places = map(operator.is_, (*original, *original.values()), _start(table, len(original)))
    if len(table) >= len(original) and all(same_places):
        return list(table)[len(original) :] if additions_count else []
    changed = [op for op, rule in original.items() if table.get(op) is not rule]
    return changed + [op for op in table if additions_count and op not in original]


def _start(table: dict[Any, Any], length: int) -> list[Any]:
    return [*list(table)[:length], *list(table.values())[:length]]


def _patterns() -> Iterator[tuple[str, Any]]:
    matcher = sys.modules.get("torch._inductor.pattern_matcher")
    for short_name in _PATTERN_MODULES:
        module = sys.modules.get(f"torch._inductor.fx_passes.{short_name}")
        is_idle = short_name == "freezing_patterns" and not _is_freezing()
        if matcher is None or module is None or is_idle:
            continue
        entries = {
            (name, number, _label(target), place): entry
            for name, held in vars(module).items()
            if "pattern" in name.lower()
            for number, member in enumerate(_members(held))
            if isinstance(member, matcher.PatternMatcherPass)
            for (_, target), of_target in list(member.patterns.items())
            for place, entry in enumerate(of_target)
        }
        # Their place among torch's own is left out, since most of those are added at the first
        # miss.
        if keys := _users(entries):
            yield f"patterns in {short_name}", [(*key[:3], entries[key]) for key in keys]


def _is_freezing() -> bool:
    return bool(sys.modules["torch._inductor.config"].freezing)


def _members(held: Any) -> list[Any]:
    return held if type(held) is list else list(held.values()) if type(held) is dict else [held]


def _kernels() -> Iterator[tuple[str, Any]]:
    """A device's kernel is left out: it runs in the step, whichever graph calls it."""
    for registration in _overriding_kernels(op_registrations.version()):
        yield f"kernel {registration}", op_registrations.kernel(registration)
    for name in ("decomposition_table", "meta_table"):
        table = getattr(sys.modules.get("torch._decomp"), name, {})
        for op in _users(table):
            if not custom_ops.is_custom_operator(op):
                yield f"{name} {_label(op)}", table[op]


@functools.lru_cache(maxsize=1)
def _overriding_kernels(version: tuple[int, int]) -> list[str]:
    return list(filter(custom_ops.overrides_a_traced_kernel, _users(op_registrations.kernels())))


def _sharding_rules() -> Iterator[tuple[str, Any]]:
    api = sys.modules.get("torch.distributed.tensor._api")
    if api is None:
        return
    dispatcher = api.DTensor._op_dispatcher
    tables = {name: getattr(dispatcher.sharding_propagator, name, {}) for name in _SHARDING_RULES}
    for name, table in {**tables, "op handlers": dispatcher._custom_op_handlers}.items():
        yield from ((f"{name} {_label(op)}", table[op]) for op in _users(table))
