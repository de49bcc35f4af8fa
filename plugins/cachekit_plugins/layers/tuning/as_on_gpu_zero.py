"""Generated code as it would be for device 0, so that the like GPUs of a machine share timings."""

import re

_IN_METADATA = re.compile(r"(DeviceProperties\(type='\w+', index=)\d+")
_IN_A_HARNESS = re.compile(
    r"""(['"](?:cuda|xpu):|(?:_DeviceGuard|set_device|get_raw_stream)\(|\b(?:raw_)?stream)\d+"""
)


def kernel(source: str) -> str:
    return _IN_METADATA.sub(r"\g<1>0", source)


def benchmark_module(source: str) -> str:
    return _IN_A_HARNESS.sub(r"\g<1>0", kernel(source))
