"""The null GPU refuses what a driver would. Otherwise the other tests would prove little."""

EXPECTED = {
    "a launch": "accepted",
    "a cubin": "accepted",
    "no cubin": "not a cubin",
    "half a cubin": "cut short",
    "no such kernel": "has no kernel f",
    "a foreign handle": "not of a loaded module",
    "another block": "another block size",
    "much shared memory": "too much shared memory",
    "another device's memory": "memory of device 1",
    "an unimplemented call": "cuMemCreate is not implemented",
    "on another device": "which is not current",
    "another architecture": "is for sm_90, and the device is sm_80",
}


def test_it_checks_as_a_driver_does_and_has_a_name_of_its_own(null_machine):
    machine = null_machine(devices="90,80", CACHEKIT_URL="")
    del machine.env["NULLGPU_LOG"]
    found = machine.play("misuse").report
    assert {
        name: EXPECTED[name] in text for name, text in found["answers"].items()
    } == dict.fromkeys(EXPECTED, True)
    assert found["fork"] == 3  # CUDA_ERROR_NOT_INITIALIZED
    assert found["name"] == "cachekit null GPU sm_90"


def test_a_kernel_may_ask_for_more_than_48_kb_of_shared_memory(null_machine):
    assert null_machine().play("wide_product").report["shared"] > 48 * 1024
