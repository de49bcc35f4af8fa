"""Builds by nvcc, launched on the null GPU."""

from scripts.jits.jit_machines import builds, launches


def test_a_reader_has_the_writers_launches_unless_its_gpu_or_its_variables_differ(jit_machine):
    def start(**options):
        new = jit_machine(**options)
        return builds(new.play("jit_job", "bare_extension")), launches(new)

    built, first = start()
    assert built and [launch["architecture"] for launch in first] == ["90"]
    assert start() == ([], first)
    assert [launch["architecture"] for launch in start(devices="80")[1]] == ["80"]
    assert start(NVCC_APPEND_FLAGS="-G")[1][0]["code"] != first[0]["code"]


def test_the_null_gpu_refuses_a_library_for_another_architecture(jit_machine):
    new = jit_machine(TORCH_CUDA_ARCH_LIST="8.0")
    new.play("jit_job", "bare_extension")
    assert [event["cause"] for event in launches(new)] == ["_Z3addPf has no code for sm_90"]
