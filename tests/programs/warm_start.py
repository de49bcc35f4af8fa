"""What a start does besides loading, and what the shortcuts of a warm start must leave the same."""

import gc
import sys

import round_trips
import torch
from probe import report

started, our_calls = [], []


def note_process(event, arguments):
    if event in ("subprocess.Popen", "os.fork", "os.system"):
        started.append(str(arguments[:2]))


def note_call(frame, event, _):
    if event == "call" and frame.f_globals.get("__name__", "").startswith("cachekit"):
        our_calls.append(frame.f_code.co_name)


def function(x):
    return (x @ x).sin()


def with_breaks(x):
    with torch.no_grad():
        torch._dynamo.graph_break()
        try:
            x = x + 1
        finally:
            x = x * 2
        torch._dynamo.graph_break()
    torch._dynamo.graph_break()
    return x - 1


def resume_functions():
    torch.testing.assert_close(torch.compile(with_breaks, backend="eager")(x), with_breaks(x))
    made = torch._dynamo.resume_execution.ContinueExecutionCache.cache[with_breaks.__code__]
    return [[code.co_code.hex(), list(code.co_lines())] for code in made.values()]


def lines_of_a_key():
    codecache = inductor.codecache
    graph = torch.fx.symbolic_trace(function)
    return len(codecache.compiled_fx_graph_hash(graph, [x], {}, [])[1])


def note_threshold(code, transformed):
    thresholds.append(gc.get_threshold()[0])


# `sitecustomize` has set a threshold so high that cachekit would leave it alone.
gc.set_threshold(5000)
collector, thresholds = (gc.isenabled(), gc.get_threshold()), []
sys.addaudithook(note_process)
with round_trips.of_readers() as trips:
    compiled, x = torch.compile(function), torch.eye(4)
    hook = torch._dynamo.convert_frame.register_bytecode_hook(note_threshold)
    inductor = torch._inductor
    inductor.async_compile.maybe_warm_pool()  # As torch does for a graph on a GPU.
    torch.testing.assert_close(compiled(x), function(x))
hook.remove()
sys.setprofile(note_call)
compiled(x)
sys.setprofile(None)

report(
    started=list(started),
    round_trips=len(trips),
    our_calls_in_the_next_step=our_calls,
    threshold_is_raised=thresholds > [5000],
    collector_is_as_it_was=collector == (gc.isenabled(), gc.get_threshold()),
    torch_key=inductor.codecache.torch_key().hex(),
    resume_functions=resume_functions(),
    lines_of_a_key=lines_of_a_key(),
)
