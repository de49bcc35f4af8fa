"""A compiled graph as lines that hold no path and no name which a process is free to choose."""

import difflib
import itertools
import re
from collections.abc import Sequence
from typing import Any

from cachekit_plugins.fingerprints.instances import tensor_digest

_LINES_SHOWN, _LONGEST_LINE = 3, 160
_COMMENT = re.compile(r"^\s*(#(?!\s*(include|pragma|define|if|el|endif))|//).*|\s+# .*$")
# The code below these is for running the file by hand.
_HARNESS = re.compile(r"^def (get_args|benchmark_compiled_module)\(.*", re.MULTILINE | re.DOTALL)
_OF_THIS_PROCESS = re.compile(
    r"""inductor_meta=.*|filename=os\.path.*| at 0x[0-9a-f]+|["']/[^"']*["']"""
    r"|(kernel_idx|constant_args_idx) = \d+"
)
_NUMBERED_NAME = re.compile(r"\b(s|u|zf|zuf|_tensor_constant|_opaque_obj)\d+\b")
# A graph that has come from another GPU keeps these names.
_NAMED_BY_ITS_GPU = re.compile(r"(\b(?:raw_)?stream|_cuda_?)\d+\b")
_METADATA = (
    *("input_info", "num_intermediate_bases", "keep_input_mutations", "grad_enabled_mutation"),
    *("deterministic", "indices_of_inputs_that_requires_grad_with_mutations_in_bw"),
)


def lines_of(code: str) -> list[str]:
    numbers: dict[str, int] = {}

    def rename(found: re.Match[str]) -> str:
        return f"{found[1]}{numbers.setdefault(found[0], len(numbers))}"

    code = _NAMED_BY_ITS_GPU.sub(r"\1", _HARNESS.sub("", code))
    lines = (_COMMENT.sub("", line) for line in code.splitlines())
    kept = (_OF_THIS_PROCESS.sub("", line).strip() for line in lines)
    return [_NUMBERED_NAME.sub(rename, line) for line in kept if line]


def traced(entry: Any) -> list[str]:
    """What AOTAutograd made, before any pass of Inductor has run."""
    metadata = entry.runtime_metadata
    outputs = [
        (output.output_type, output.base_idx, output.requires_grad)
        for output in metadata.output_info
    ]
    return [
        *lines_of(entry.aot_joint_graph_str or entry.aot_forward_graph_str or ""),
        *(f"{name} {getattr(metadata, name, None)}" for name in _METADATA),
        f"outputs {outputs}",
        f"wrappers {[type(wrapper).__name__ for wrapper in entry.dispatch_wrappers]}",
    ]


def after_passes(graph: Any) -> list[str]:
    return lines_of(graph.inductor_post_grad_graph_str)


def generated(graph: Any) -> list[str]:
    constants = [tensor_digest(tensor) for tensor in (graph.constants or {}).values()]
    return [*lines_of(graph.source_code), *(f"constant {constant}" for constant in constants)]


def first_differences(stored: Sequence[str], fresh: Sequence[str]) -> str | None:
    if stored == fresh:
        return None
    changes = itertools.islice(difflib.unified_diff(stored, fresh, n=0, lineterm=""), 2, None)
    lines = [line[:_LONGEST_LINE] for line in changes]
    old, new = ([line[1:] for line in lines if line[0] == sign][:_LINES_SHOWN] for sign in "-+")
    was, now = (" | ".join(side) or "(nothing)" for side in (old, new))
    return f"stored: {was}; compiled now: {now}"
