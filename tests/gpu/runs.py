"""Judges the runs of `programs/on_gpu.py`."""

PLACE = ("device", "stream")  # These fields of a launch hold the index of a GPU.


def builds(run):
    return [command for command in run.compiler_runs if command.startswith("ptxas")]


def launches(run, without=()):
    """Empty lists on a real GPU, where the program compares each result with eager instead."""
    return {
        name: [{k: v for k, v in launch.items() if k not in without} for launch in case["launches"]]
        for name, case in run.report["cases"].items()
    }


def counts(run, what):
    """By case, where it is not zero."""
    return {name: case[what] for name, case in run.report["cases"].items() if case.get(what)}


def assert_warm(reader, writer, without=()):
    assert reader.compiler_runs == reader.warnings == [] and counts(reader, "timings") == {}
    assert "Traceback" not in reader.stderr
    assert reader.report["cachekit"]["layers_off"] == writer.report["cachekit"]["layers_off"] == {}
    assert launches(reader, without) == launches(writer, without)
    assert reader.count("best_config", "misses") == 0


def assert_as_stock(run, stock):
    """A cubin holds the path of its source, so only its instructions can be the same."""
    assert launches(run, without=["cubin"]) == launches(stock, without=["cubin"])
