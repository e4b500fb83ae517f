"""Host copies follow the device within their budgets, harm nothing, and are never handed out stale in silence."""

import contextlib
import os
import subprocess
import sys
import types

import pytest

pytest.importorskip("torch")

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from safe_torch.variables.gpu import fetching, host_copies
from safe_torch.variables.gpu.checksums import CHUNK_BYTES
from safe_torch.variables.gpu.devices import Devices, bytes_of
from safe_torch.variables.gpu.host_copies import HostCopies
from safe_torch.variables.reasons import CannotMove
from variables.stand_in_device import StandIn

MIB = 1 << 20


@pytest.fixture
def devices(tmp_path):
    device = StandIn(tmp_path)
    yield device
    device.close()


@pytest.fixture
def copies(devices):
    return HostCopies(1 << 30, 600, devices)


def refresh(copies, cell=1, **variables):
    copies.refresh(variables, list(variables), cell)


def is_current(copies, tensor):
    storage, as_of = copies.dated_copy_of(tensor.untyped_storage())
    return as_of is None and torch.equal(bytes_of(storage), bytes_of(tensor.untyped_storage()))


def filled(devices, size):
    return devices.put(torch.ones(size, dtype=torch.uint8))


def test_tensors_are_found_in_containers_objects_modules_and_optimizers(copies, devices):
    model = devices.put(torch.nn.BatchNorm1d(2))
    model(devices.put(torch.eye(2))).sum().backward()
    loose = [devices.put(torch.ones(1)) for _ in range(3)]
    hidden = loose[2]
    optimizer = torch.optim.Optimizer.__new__(torch.optim.SGD)
    optimizer.state = {model.weight: {"momentum": loose[0]}}
    tensors = [model.weight, model.weight.grad, model.running_mean, *loose]
    nested = types.SimpleNamespace(items=[{"key": (loose[1],)}])
    refresh(copies, huge=[0] * 1_000_000, model=model, optimizer=optimizer, nested=nested, closure=lambda: hidden)
    assert all(is_current(copies, tensor) for tensor in tensors)


@pytest.mark.parametrize(
    "change",
    [lambda data: data.add_(1), lambda data: data.neg_(), lambda data: data.copy_(data.flip(0))],
    ids=["added", "negated", "reordered"],
)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.int8])
def test_writes_that_bump_no_version_are_seen(copies, devices, change, dtype):
    tensor = devices.put(torch.arange(1, 7).to(dtype))
    refresh(copies, tensor=tensor)
    change(tensor.data)
    refresh(copies, tensor=tensor)
    assert is_current(copies, tensor)


def test_only_changed_chunks_are_copied_again(copies, devices):
    tensor = devices.put(torch.zeros(2 * CHUNK_BYTES + 3, dtype=torch.uint8))
    refresh(copies, tensor=tensor, view=tensor[5:])
    refresh(copies, tensor=tensor)
    assert devices.downloaded == len(tensor)
    tensor[-1] = 1
    refresh(copies, tensor=tensor)
    assert devices.downloaded == len(tensor) + 3
    assert is_current(copies, tensor)


def test_a_full_device_is_copied_without_checksums(copies, devices):
    tensor = devices.put(torch.zeros(8))
    devices.size = 40
    refresh(copies, tensor=tensor)
    tensor += 1
    refresh(copies, tensor=tensor)
    assert is_current(copies, tensor)


def test_the_budget_goes_to_whole_variables_and_then_to_what_changes(devices):
    copies = HostCopies(3 * MIB, 600, devices)
    adapter = devices.put(torch.ones(MIB // 8, requires_grad=True))
    small, data = filled(devices, MIB), [filled(devices, MIB) for _ in range(3)]
    refresh(copies, 4, data=data, small=small, model=[filled(devices, 4 * MIB), adapter])
    assert is_current(copies, small) and is_current(copies, adapter) and devices.downloaded == 1.5 * MIB
    assert copies.summary().endswith("as of In[4]; no copy of data, model (over gpu_copy_limit).")


def test_half_of_the_free_host_memory_stays_free(copies, devices):
    variables = {"fits": filled(devices, MIB), "too_large": filled(devices, 2 * MIB)}
    copies.refresh(variables, list(variables), 1, free_bytes=5 * MIB)
    assert devices.downloaded == MIB and copies.left_out == {"too_large": "too little host memory was free"}


def test_odd_storages_cost_only_themselves_and_leave_the_device_alive(copies, devices):
    odd = devices.put(torch.ones(8, dtype=torch.uint8), misaligned=True)
    unmapped, beside_it, raising, good = (filled(devices, 8) for _ in range(4))
    devices.unmap(unmapped)
    devices.raising.add(raising.data_ptr())
    refresh(copies, odd=odd, asleep=[unmapped, beside_it], raising=raising, good=good)
    assert not devices.error and not copies.failure and is_current(copies, odd) and is_current(copies, good)
    assert "not mapped" in copies.left_out["asleep"] and "overwritten" in copies.left_out["raising"]
    assert devices.downloaded == 16


@pytest.mark.parametrize(("limit", "seconds"), [(0, 600), (MIB, 0.01)])
def test_a_device_that_stays_busy_is_not_waited_for(devices, limit, seconds):
    copies, tensor = HostCopies(limit, seconds, devices), filled(devices, 8)
    devices.is_busy = True
    refresh(copies, tensor=tensor)
    assert list(copies.left_out) == ["tensor"] and not copies.failure and copies.is_finished == (limit == 0)


def test_nothing_is_read_while_a_graph_is_being_recorded(copies, devices):
    def traced(tensor):
        refresh(copies, tensor=held)
        return tensor + 1

    held = filled(devices, 8)
    with pytest.warns(DeprecationWarning):
        torch.jit.trace(traced, torch.ones(1), check_trace=False)
    assert not devices.downloaded and not copies.is_finished and not copies.failure


def test_a_copy_that_runs_out_of_time_is_withheld_and_then_resumed(devices, monkeypatch):
    monkeypatch.setattr(host_copies, "time", types.SimpleNamespace(monotonic=lambda: devices.downloaded))
    copies, variables = HostCopies(1 << 30, CHUNK_BYTES, devices), {"tensor": filled(devices, CHUNK_BYTES + 4)}
    copies.refresh(variables, ["tensor"], 1)
    with pytest.raises(CannotMove, match="not finished"):
        copies.dated_copy_of(variables["tensor"].untyped_storage())
    assert not copies.is_finished
    copies.refresh(variables, ["tensor"], 1, resume=True)
    assert copies.is_finished and is_current(copies, variables["tensor"]) and devices.downloaded == CHUNK_BYTES + 4


def test_a_copy_that_was_not_checked_is_withheld_even_after_a_failure(copies, devices):
    tensor = devices.put(torch.ones(2))
    refresh(copies, 1, tensor=tensor)
    copies.budget_seconds = 0
    refresh(copies, 2, tensor=tensor)
    devices.fail()
    refresh(copies, 3, tensor=tensor)
    with pytest.raises(CannotMove):
        copies.dated_copy_of(tensor.untyped_storage())


def test_after_a_failure_copies_show_their_date(copies, devices):
    tensor = devices.put(torch.ones(2))
    refresh(copies, 6, tensor=tensor)
    devices.fail()
    refresh(copies, 7, tensor=tensor)
    assert copies.dated_copy_of(tensor.untyped_storage())[1] == "In[6]"
    assert "device-side assert" in copies.summary()


def test_a_copy_of_the_process_never_touches_the_device(copies, devices, monkeypatch, tmp_path):
    tensor = filled(devices, 8)
    refresh(copies, tensor=tensor)
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: 1)
        refresh(copies, tensor=tensor)
    assert "copy" in copies.failure and not (tmp_path / "touched-from-a-copy").exists()


def test_only_what_is_provably_unchanged_is_fetched(devices, tmp_path):
    copies = HostCopies(1, 600, devices)
    frozen, trained = filled(devices, MIB), filled(devices, MIB) + 2
    refresh(copies, frozen=frozen, trained=trained, deleted=filled(devices, MIB) + 4)
    trained.data[-1] = 2
    with open(tmp_path / "fetched", "w+b") as file:
        assert fetching.fetch_unchanged(copies, file.fileno(), MIB - 1, 1) == []
        (fetched,) = found = fetching.fetch_unchanged(copies, file.fileno(), 9 * MIB, 1)
        assert fetched.key == frozen.untyped_storage()._cdata and file.read() == b"\1" * MIB
    assert list(fetching.proven(found, copies)) == [fetched.key]
    frozen += 1
    refresh(copies, frozen=frozen)
    assert fetching.proven(found, copies) == {}


def test_device_memory_is_not_kept_alive(copies, devices):
    variables = {"tensor": devices.put(torch.ones(2))}
    storage = StorageWeakRef(variables["tensor"].untyped_storage())
    copies.refresh(variables, ["tensor"], 1)
    variables.clear()
    assert storage.expired()
    refresh(copies)
    assert copies.summary() == ""


def test_no_user_code_runs_and_nothing_is_disturbed(copies, devices):
    calls = []

    class Watchful:
        def __getattribute__(self, name):
            calls.append(name)

    class WatchfulTensor(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, *arguments, **options):
            calls.append(function)

    leaf = devices.put(torch.ones(2, requires_grad=True))
    subclassed = torch.Tensor._make_subclass(WatchfulTensor, devices.put(torch.ones(1)))
    square, random_state = (leaf * leaf).sum(), torch.get_rng_state()
    refresh(copies, watchful=Watchful(), subclassed=subclassed, leaf=leaf, square=square)
    assert (calls, devices.downloaded) == ([], 16)
    square.backward()
    assert torch.equal(torch.get_rng_state(), random_state)


def test_without_a_device_nothing_is_imported_or_said():
    script = (
        "import sys; from safe_torch.variables.gpu.host_copies import HostCopies\n"
        "copies = HostCopies(1, 1); copies.refresh({'a': 1}, ['a'], 1)\n"
        "print(repr(copies.summary()), {'torch', 'numpy', 'cloudpickle'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "'' set()\n"


def test_reading_the_state_leaves_the_current_device_alone(monkeypatch):
    """As in torch 2.8 and 2.9, asking for a device's share makes it current."""
    current = [0]

    @contextlib.contextmanager
    def device(index):
        before, current[0] = current[0], index
        yield
        current[0] = before

    backend = types.SimpleNamespace(
        current_device=lambda: current[0],
        device_count=int,
        device=device,
        get_per_process_memory_fraction=lambda index: current.__setitem__(0, index) or 0.5,
    )
    monkeypatch.setattr(Devices, "_initialised_backends", lambda _: {"other": backend})
    monkeypatch.setattr(Devices, "_started", lambda *_: [0, 1])
    assert Devices().read_state()["other"]["shares"] == {0: 0.5, 1: 0.5} and current == [0]


def test_host_tensors_need_no_copies():
    copies = HostCopies(1 << 20, 600)
    refresh(copies, tensor=torch.ones(2))
    assert copies.summary() == ""
