"""A device that is really the host, and as hostile as CUDA, so that the logic for GPUs is tested anywhere.

- A copy of the process cannot read it: its memory is blank there, and every use is an error that is logged.
- After a failed index, a misaligned word or a read of unmapped memory, every later use fails.
- Its size is limited, and a process's share is held for as long as any process has that one's device file open,
  or maps it.
- Its pinned memory is shared with copies of the process, and its managed memory is left out of them.
- A use of it by any other thread ruins a graph's capture.

`install` puts it in the place of torch's devices. An operation's results lie on it if any of its inputs do.
"""

import bisect
import contextlib
import ctypes
import fcntl
import itertools
import mmap
import os
import sys
import threading
import traceback
import weakref
from pathlib import Path

from safe_torch.variables.gpu import devices

NAME = "stand-in:0"
_DONT_FORK, _WIPE_ON_FORK = 10, 18
_map = ctypes.CFUNCTYPE(*[ctypes.c_long] * 7)(("mmap", ctypes.CDLL(None)))


class Stream:
    is_capturing = False


class StandIn(devices.Devices):
    def __init__(self, folder=None, size=1 << 30):
        self.folder = Path(folder or os.environ["STAND_IN_FOLDER"])
        self.files = (str(self.folder / "context"),)
        self.managed_files = (str(self.folder / "context-managed"),)
        self.size = int(os.environ.get("STAND_IN_SIZE", size))
        self.error = ""
        self.is_busy = False
        self.downloaded = self.uploads = self.seed = 0
        self.raising, self._unmapped = set(), set()
        self._owner = self._capturer = None
        self._numbers = itertools.count()
        self._starts, self._sizes = [], {}

    # What a notebook does with it.

    def put(self, value, misaligned=False):
        """As `.cuda()`."""
        torch = sys.modules["torch"]
        if isinstance(value, torch.nn.Module):
            return value._apply(self.put)
        self._start()
        with torch._C._DisableTorchDispatch():
            return self._placed(value.detach(), misaligned).requires_grad_(value.requires_grad)

    def holds(self, tensor):
        return self._lies_here(tensor.untyped_storage())

    def get(self, tensor):
        """As `.tolist()`."""
        self._use()
        return tensor.tolist()

    def pinned(self, tensor):
        self._start()
        return sys.modules["torch"].frombuffer(mmap.mmap(-1, tensor.nbytes), dtype=tensor.dtype).copy_(tensor)

    def managed(self, tensor):
        return sys.modules["torch"].frombuffer(self._allocate_managed(tensor.nbytes), dtype=tensor.dtype).copy_(tensor)

    def is_managed(self, tensor):
        self.note_mappings()
        return self.device_of(tensor.untyped_storage()) == devices.MANAGED

    @contextlib.contextmanager
    def capturing(self):
        stream = Stream()
        stream.is_capturing, self._capturer = True, threading.current_thread()
        yield
        was_ruined, stream.is_capturing, self._capturer = self._capturer is None, False, None
        assert not was_ruined, "operation failed due to a previous error during capture"

    def capacity(self):
        return self.size

    def unmap(self, tensor):
        self._unmapped.add(tensor.untyped_storage().data_ptr())

    def fail(self, error="device-side assert triggered"):
        self.error = self.error or f"CUDA error: {error}"

    # What a move asks of it.

    def in_use(self):
        return self._owner is not None

    def device_of(self, storage):
        return NAME if self._lies_here(storage) else super().device_of(storage)

    def _stream_classes(self):
        return [Stream]

    def _is_capturing(self, stream):
        return stream.is_capturing

    def _allocate_managed(self, size):
        self._start()
        with open(f"{self.managed_files[0]}-{os.getpid()}-{next(self._numbers)}", "w+b") as file:
            file.truncate(size)
            address = _map(0, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, file.fileno(), 0)
        ctypes.CDLL(None).madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), _DONT_FORK)
        return (ctypes.c_char * size).from_address(address)

    def _lies_here(self, storage):
        if storage.device.type != "cpu" or not self._starts:
            return False
        start = self._starts[bisect.bisect_right(self._starts, storage.data_ptr()) - 1]
        return start <= storage.data_ptr() < start + self._sizes[start]

    def is_idle(self, streams=()):
        self._use()
        return not self.is_busy

    def is_mapped(self, storage, offset):
        self._use()
        return storage.data_ptr() not in self._unmapped

    def unobserved(self):
        return sys.modules["torch"]._C.DisableTorchFunction()

    def download(self, source, target):
        self._read(source)
        self.downloaded += len(source)
        with sys.modules["torch"]._C._DisableTorchDispatch():
            target.copy_(source)

    def upload(self, storage, device):
        self.uploads += 1
        if device == devices.MANAGED:
            return super().upload(storage, device)
        return self.put(devices.bytes_of(storage)).untyped_storage()

    def read_state(self):
        self._use()
        return {"seed": self.seed}

    def restore_state(self, state):
        self._start()
        self.seed = state["seed"]

    # The device itself.

    def _start(self):
        if self._owner is None:
            self._owner, self._context = os.getpid(), self.folder / f"context-{os.getpid()}"
            os.mkfifo(self._context)
            self._descriptor = os.open(self._context, os.O_RDWR)
            with open(f"{self._context}-map", "w+b") as file:  # The lock lasts until the last map of it is gone.
                fcntl.flock(file, fcntl.LOCK_EX)
                _map(0, mmap.PAGESIZE, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
            self._watch_operations()
        self._use()

    def _use(self):
        if self._owner not in (None, os.getpid()):
            with open(self.folder / "touched-from-a-copy", "a") as log:
                traceback.print_stack(limit=8, file=log)
            raise RuntimeError("CUDA error: initialization error")
        if self._capturer not in (None, threading.current_thread()):
            self._capturer = None
        if self.error:
            raise RuntimeError(self.error)

    def _read(self, tensor):
        assert not self.is_busy, "this would wait for ever"
        storage = tensor.untyped_storage()
        if storage.data_ptr() in self._unmapped:
            self.fail("an illegal memory access was encountered")
        if tensor.data_ptr() % tensor.element_size():
            self.fail("misaligned address")
        self._use()
        if storage.data_ptr() in self.raising:
            raise RuntimeError("this output of a graph has been overwritten")

    def _used_by_others(self):
        shares = set(self.folder.glob("used-*")) - {self.folder / f"used-{self._context.name}"}
        contexts = {share: self.folder / share.name.removeprefix("used-") for share in shares}
        held = (share for share, context in contexts.items() if _is_open(context) or _is_mapped(f"{context}-map"))
        return sum(int(share.read_text() or 0) for share in held)

    def _placed(self, tensor, misaligned=False):
        torch = sys.modules["torch"]
        size = tensor.untyped_storage().nbytes()
        if not size:
            return tensor
        used = sum(self._sizes.values()) + size
        if used + self._used_by_others() > self.size:
            raise torch.OutOfMemoryError("CUDA out of memory")
        (self.folder / f"used-{self._context.name}").write_text(str(used))
        memory = mmap.mmap(-1, size + 1, flags=mmap.MAP_PRIVATE)
        memory.madvise(_WIPE_ON_FORK)
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        bisect.insort(self._starts, start)
        self._sizes[start] = size + 1
        weakref.finalize(memory, self._free, start).atexit = False
        data = torch.frombuffer(memory, dtype=torch.uint8, count=size, offset=int(misaligned))
        data.copy_(devices.bytes_of(tensor.untyped_storage()))
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return torch.empty(0, dtype=tensor.dtype).set_(data.untyped_storage(), *layout)

    def _free(self, start):
        self._starts.remove(start)
        del self._sizes[start]
        self._unmapped -= {start}
        self.raising -= {start}

    def _watch_operations(self):
        torch, device = sys.modules["torch"], self
        trees = torch.utils._pytree

        class Operations(torch.utils._python_dispatch.TorchDispatchMode):
            _should_skip_dynamo = classmethod(lambda cls: False)

            def __torch_dispatch__(self, operation, types, arguments=(), options=None):
                tensors = [leaf for leaf in trees.tree_leaves((arguments, options)) if isinstance(leaf, torch.Tensor)]
                inputs = list(filter(device.holds, tensors))
                if not inputs or operation.is_view:
                    return operation(*arguments, **(options or {}))
                for tensor in inputs:
                    device._read(tensor)
                try:
                    results = operation(*arguments, **(options or {}))
                except IndexError:
                    device.fail()
                    raise RuntimeError(device.error) from None
                return trees.tree_map_only(torch.Tensor, lambda result: place(result, tensors), results)

        def place(result, inputs):
            is_new = not device.holds(result) and not any(result is tensor for tensor in inputs)
            return device._placed(result) if is_new else result

        self.mode = Operations()
        torch._C._push_on_torch_dispatch_stack(self.mode)

    def close(self):
        if self._owner is not None:
            sys.modules["torch"]._C._pop_torch_dispatch_stack(None)
            os.close(self._descriptor)


def _is_open(fifo):
    try:
        os.close(os.open(fifo, os.O_WRONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def _is_mapped(path):
    with open(path) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def install():
    """In each of a kernel's processes, as it starts."""
    devices.DEVICES = StandIn()


class InstalledDevice:
    """A notebook's name for it. It has no state, which a move would carry along."""

    def __getattr__(self, name):
        return object.__getattribute__(self if name.startswith("__") else devices.DEVICES, name)


class RealDevice:
    """What a notebook does with the stand-in, on CUDA."""

    def put(self, value):
        return value.cuda()

    def holds(self, tensor):
        return tensor.is_cuda

    def get(self, tensor):
        return tensor.tolist()

    def pinned(self, tensor):
        return tensor.pin_memory()

    def managed(self, tensor):
        memory = devices.DEVICES._allocate_managed(tensor.nbytes)
        return sys.modules["torch"].frombuffer(memory, dtype=tensor.dtype).copy_(tensor)

    def is_managed(self, tensor):
        devices.DEVICES.note_mappings()
        return devices.DEVICES.device_of(tensor.untyped_storage()) == devices.MANAGED

    @contextlib.contextmanager
    def capturing(self):
        torch = sys.modules["torch"]
        number = torch.ones(1, device="cuda")
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            number += 1
            yield

    def capacity(self):
        return sys.modules["torch"].cuda.mem_get_info()[0]

    def fail(self):
        torch = sys.modules["torch"]
        torch.ones(1, device="cuda")[torch.tensor([9], device="cuda")]
