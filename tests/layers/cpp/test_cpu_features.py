"""C++ is served only to a CPU, and a compiler, that it is right for."""

from tests.helpers import by_kind, graph_counts

PROBING = {"TORCHINDUCTOR_VEC_ISA_OK": ""}
# A precompiled header for another instruction set would be used only once.
NO_HEADER = {"TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": "0"}


def test_an_entry_never_crosses_cpu_capabilities(machine):
    """Each is written while the other is in the store; the last has it on its own disk too."""
    vectorised, scalar = machine(), machine(ATEN_CPU_CAPABILITY="default", **NO_HEADER)
    assert by_kind(vectorised.play("pointwise"), "uploads") == [1, 1, 1]
    run = scalar.play("pointwise")
    assert by_kind(run, "hits") == [0, 0, 0] and run.compiler_runs

    run = scalar.play("pointwise", ATEN_CPU_CAPABILITY="avx2")
    assert graph_counts(run) == (0, 0, 2) and by_kind(run, "hits") == [0, 0, 0]
    assert any(" -o " in command for command in run.compiler_runs)


def test_cpp_for_one_vector_width_is_never_built_for_another(machine, tmp_path):
    """With equal CPUs, an older compiler can still fail a probe that the producer's passed."""
    machine(**PROBING).play("pointwise")
    for entry in (tmp_path / "store").glob("*/*"):
        if "+default+cpp+" in entry.name or "+default+isa_probe+" in entry.name:
            entry.unlink()
    fails_probes = (
        "import subprocess, sys\n"
        "def refuse(event, arguments):\n"
        "    if event == 'subprocess.Popen' and 'LoadLibrary' in str(arguments[1]):\n"
        "        raise subprocess.CalledProcessError(1, 'the probe')\n"
        "sys.addaudithook(refuse)\n"
        "import pointwise"
    )
    run = machine(**PROBING).run(["-c", fails_probes])
    assert run.count("fx", "miss_reasons")["unloadable"] > 0
    assert run.count("fx", "hits") == 0
