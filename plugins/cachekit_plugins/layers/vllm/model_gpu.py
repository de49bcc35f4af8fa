"""Whether a compiled model is right for each GPU of a machine, and its move to another."""

import functools
import pickle
import re
import sys
import types
from collections.abc import Mapping, Sequence, Set
from pathlib import Path
from typing import Any

from cachekit_plugins.common import pickle_steps
from cachekit_plugins.fingerprints import device_use, gpu, graph_facts, untraced_calls
from cachekit_plugins.layers.graphs import any_gpu, graph_pickles
from cachekit_plugins.layers.graphs.relocation import Relocation

# These folders hold the code of vLLM's that runs inside the compiler.
_IN_THE_COMPILER = ("compilation", "ir", "kernels")
_READS_AN_INDEX = re.compile(r"device\.index|device_index|current_device|local_rank|\.get_device\(")
_OF_A_PIECE = "torch._functorch._aot_autograd.aot_autograd_result"


def index() -> int | None:
    """The current GPU, if a model could move from it to any other of this machine."""
    torch = sys.modules["torch"]
    is_movable = torch.cuda.is_available() and not torch.version.hip and gpu.are_alike()
    # Without this setting, vLLM's file holds no compiled code, and loading it compiles again.
    if is_movable and sys.modules["vllm.envs"].VLLM_USE_MEGA_AOT_ARTIFACT:
        return int(torch.cuda.current_device())
    return None


def why_tied(
    traced_graph: Any,
    codes: Sequence[types.CodeType],
    lines: Mapping[str, Set[int]],
    compiled: Sequence[Any],
) -> str | None:
    """What keeps a model on the current GPU. `lines` are those that were traced, by their file."""
    for code in codes:
        if device_use.may_ask_when_traced(code, lines.get(code.co_filename, set())):
            return f"{code.co_name} in {Path(code.co_filename).name} may read the index"
    subject = graph_facts.GraphSubject(traced_graph.graph_module, traced_graph.example_inputs)
    if graph_facts.only_gpu(subject)[0] != index():
        return "its graph names an index, or uses another GPU"
    if untraced_calls.of(list(graph_facts.nodes_of(subject.graph_module))):
        return "its graph calls code that was not traced"
    if not (compiled and any_gpu.can_be_moved(compiled)):
        return "its generated code cannot be moved"
    return "vLLM's passes may read the index" if _passes_read_an_index() else None


@functools.cache
def _passes_read_an_index() -> bool:
    package = Path(sys.modules["vllm"].__path__[0])
    files = (file for folder in _IN_THE_COMPILER for file in (package / folder).rglob("*.py"))
    return any(_READS_AN_INDEX.search(file.read_text(encoding="utf-8")) for file in files)


def moved(file: bytes, old: int, new: int) -> bytes:
    """vLLM's file is a pickle of pickles, whose innermost are the compiled pieces."""
    relocation, marks = Relocation(old, new), []

    def of_part(pickled: bytes) -> bytes:
        if not any(step.value == _OF_A_PIECE for step in pickle_steps.of(pickled)):
            return relocation.of_pickle(pickled, of_part)
        marks.append(pickled.count(_OF_A_PIECE.encode()))
        return pickle.dumps(graph_pickles.loads(pickled, relocation))

    # The outermost holds the text of each traced file, which vLLM compares with the file here.
    result = relocation.of_pickle(file, of_part, with_texts=False)
    if not marks or sum(marks) != file.count(_OF_A_PIECE.encode()):
        raise ValueError("not all of its compiled pieces were found, so it cannot be moved")
    return result
