import importlib
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import cachekit


def round_trip(obj):
    return cachekit.loads(cachekit.dumps(obj))


def geometry(tensor):
    return tensor.layout, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


@pytest.mark.parametrize(
    "make",
    [
        lambda base: base,
        lambda base: base[1:, ::2].t(),
        lambda base: base[2, 3],
        lambda base: base[1].expand(3, -1),
        lambda base: base[:0],
        lambda base: base.bfloat16()[1:],
        lambda base: base.to(torch.float8_e4m3fn)[1:],
        lambda base: torch.nn.Parameter(base),
    ],
)
def test_a_strided_tensor_keeps_its_geometry(make):
    tensor = make(torch.randn(4, 6))
    copy = round_trip({"constant": tensor})["constant"]
    assert geometry(copy) == geometry(tensor) and type(copy) is type(tensor)
    assert copy.requires_grad == tensor.requires_grad
    assert torch.equal(copy.float(), tensor.float())


def test_views_of_one_buffer_still_share_it():
    base = torch.zeros(4)
    whole, part = round_trip([base, base[2:]])
    part += 1
    assert whole.tolist() == [0, 0, 1, 1] and base.tolist() == [0, 0, 0, 0]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    "view", [lambda t: t, lambda t: t.transpose(1, 2), lambda t: t.chunk(2, -1)[1]]
)
def test_a_strided_nested_tensor(view):
    tensor = view(torch.nested.nested_tensor([torch.randn(2, 4), torch.randn(3, 4)]))
    copy = round_trip(tensor)
    for part in ("size", "strides", "storage_offsets"):
        assert torch.equal(*(getattr(t, f"_nested_tensor_{part}")() for t in (copy, tensor)))
    torch.testing.assert_close(copy.unbind(), tensor.unbind(), atol=0, rtol=0)


def jagged(**options):
    pieces = [torch.randn(2, 4), torch.randn(3, 4)]
    return torch.nested.nested_tensor(pieces, layout=torch.jagged, **options)


@pytest.mark.parametrize(
    "make",
    [
        jagged,
        lambda: jagged(requires_grad=True),
        lambda: jagged().transpose(1, 2),
        lambda: torch.nested.narrow(
            torch.randn(2, 5, 4), 1, torch.tensor([0, 1]), torch.tensor([2, 3]), layout=torch.jagged
        ),
    ],
)
def test_a_jagged_tensor(make):
    tensor = make()
    copy, sibling = round_trip([tensor, tensor.detach() * 2])
    assert (copy.layout, copy._ragged_idx) == (torch.jagged, tensor._ragged_idx)
    assert (copy.requires_grad, copy.is_contiguous()) == (
        tensor.requires_grad,
        tensor.is_contiguous(),
    )
    assert geometry(copy.values()) == geometry(tensor.values())
    assert torch.equal(copy.offsets(), tensor.offsets())
    torch.testing.assert_close(copy.unbind(), tensor.unbind(), atol=0, rtol=0)
    assert copy.shape == sibling.shape  # The same ragged size, so the two can be added.


@pytest.fixture
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_torchs_process_bound_objects_are_refused(process_group):
    bound = {
        "a process group": process_group,
        "pending work": dist.all_reduce(torch.ones(1), async_op=True),
        "a stream": torch.Stream(device="cpu"),
        "an event": torch.cpu.Event(),
    }
    for what, obj in bound.items():
        with pytest.raises(cachekit.Refused, match=rf"^dict\['field'\]\[0\]: {what} "):
            cachekit.dumps({"field": [obj]})


@pytest.mark.compiles
def test_of_a_pybind11_object_only_the_data_members_travel(tmp_path, monkeypatch):
    source = """
    #include <pybind11/pybind11.h>
    namespace py = pybind11;
    struct Uuid { int bytes = 7; };
    struct Properties { std::string name = "H100"; Uuid uuid; py::object hook = py::none(); };
    struct Opaque {};
    PYBIND11_MODULE(device, m) {
      py::class_<Uuid>(m, "Uuid").def_readonly("bytes", &Uuid::bytes);
      py::class_<Opaque>(m, "Opaque").def(py::init<>());
      py::class_<Properties>(m, "Properties").def(py::init<>())
          .def_readonly("name", &Properties::name).def_readonly("uuid", &Properties::uuid)
          .def_readwrite("hook", &Properties::hook).def("added_later", [](Properties&) {});
    }
    """
    includes = [
        f"-I{Path(torch.__file__).parent / 'include'}",
        f"-I{sysconfig.get_path('include')}",
    ]
    build = ["g++", "-std=c++17", "-shared", "-fPIC", *includes, "-xc++", "-", "-o", "device.so"]
    subprocess.run(build, input=source.encode(), cwd=tmp_path, check=True)
    monkeypatch.syspath_prepend(tmp_path)
    device = importlib.import_module("device")

    properties = device.Properties()
    properties.hook = len
    assert hasattr(properties, "_pybind11_conduit_v1_")
    copy = round_trip(properties)
    assert sorted(vars(copy)) == ["hook", "name", "uuid"]
    assert (copy.name, copy.uuid.bytes, copy.hook) == ("H100", 7, len)
    with pytest.raises(cachekit.Refused, match="no data members"):
        cachekit.dumps(device.Opaque())
