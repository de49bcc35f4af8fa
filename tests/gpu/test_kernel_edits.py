"""What Triton's and torch's keys leave out of a kernel, a tuning or a GPU graph."""

import subprocess

from tests.gpu.runs import builds
from tests.helpers import TORCH

ALLOCATOR = """
#include <stddef.h>
int cudaMalloc(void**, size_t);
void* take(size_t size, int device, void* stream) { void* p; cudaMalloc(&p, size); return p; }
void give(void* p, size_t size, int device, void* stream) {}
"""


def test_a_reader_does_what_stock_does_on_an_empty_disk(null_machine):
    def run(edited, **env):
        return null_machine(CACHEKIT_TRACES=1, NULLGPU_SEED="same", **env).play(
            "kernel_edits", edited
        )

    writer, same, edited, stock = run(0), run(0), run(1), run(1, CACHEKIT_DISABLE=1)
    written, expected = writer.report["cases"], stock.report["cases"]
    assert edited.report["cases"] == expected and same.report["cases"] == written
    assert builds(same) == same.warnings == [] and same.count("triton_autotune", "hits") == 2
    if TORCH < (2, 14):
        # Stock torch may ignore these two edits there.
        del expected["pinned_constant"], expected["side_stream"]
    for name, result in expected.items():
        assert result is True if name.startswith("zeroed") else result != written[name], name


def test_graphs_hit_with_a_pluggable_allocator(null_machine, tmp_path):
    library = tmp_path / "allocator.so"
    build = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
    subprocess.run(build, input=ALLOCATOR, text=True, check=True)
    program = (
        "import probe, torch\n"
        f"allocator = torch.cuda.memory.CUDAPluggableAllocator({str(library)!r}, 'take', 'give')\n"
        "torch.cuda.memory.change_current_allocator(allocator)\n"
        "torch.compile(lambda x: x.sin())(torch.empty(8, device='cuda'))\n"
        "probe.report()"
    )
    _, reader = (null_machine().run(["-c", program]) for _ in range(2))
    assert reader.count("aot", "hits") == 1 and builds(reader) == reader.warnings == []
