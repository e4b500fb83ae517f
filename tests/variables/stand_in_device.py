"""A device that is really the host, and as hostile as CUDA, so that the logic for GPUs is tested anywhere.

- A copy of the process cannot read it: its memory is blank there, and every use is an error that is logged.
- After a failed index, a misaligned word or a read of unmapped memory, every later use fails.
- Its size is limited, and a process's share is held for as long as any process has that one's device file open.

`install` puts it in the place of torch's devices. An operation's results lie on it if any of its inputs do.
"""

import bisect
import contextlib
import ctypes
import mmap
import os
import sys
import weakref
from pathlib import Path

from safe_torch.variables.gpu import devices

NAME = "stand-in:0"
_WIPE_ON_FORK = 18


class StandIn(devices.Devices):
    def __init__(self, folder=None, size=1 << 30):
        self.folder = Path(folder or os.environ["STAND_IN_FOLDER"])
        self.files = (str(self.folder / "context"),)
        self.size = int(os.environ.get("STAND_IN_SIZE", size))
        self.error = ""
        self.is_busy = False
        self.downloaded = self.uploads = self.seed = 0
        self.raising, self._unmapped = set(), set()
        self._owner = None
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
        return self.device_of(tensor.untyped_storage()) is not None

    def get(self, tensor):
        """As `.tolist()`."""
        self._use()
        return tensor.tolist()

    def unmap(self, tensor):
        self._unmapped.add(tensor.untyped_storage().data_ptr())

    def fail(self, error="device-side assert triggered"):
        self.error = self.error or f"CUDA error: {error}"

    # What a move asks of it.

    def in_use(self):
        return self._owner is not None

    def device_of(self, storage):
        if storage.device.type != "cpu" or not self._starts:
            return None
        start = self._starts[bisect.bisect_right(self._starts, storage.data_ptr()) - 1]
        return NAME if start <= storage.data_ptr() < start + self._sizes[start] else None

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
            self._watch_operations()
        self._use()

    def _use(self):
        if self._owner not in (None, os.getpid()):
            with open(self.folder / "touched-from-a-copy", "a") as log:
                print(os.getpid(), file=log)
            raise RuntimeError("CUDA error: initialization error")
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
        used = 0
        for context in set(self.folder.glob("context-*")) - {self._context}:
            with contextlib.suppress(OSError):  # Nobody has it open any more.
                os.close(os.open(context, os.O_WRONLY | os.O_NONBLOCK))
                used += int((self.folder / f"used-{context.name}").read_text() or 0)
        return used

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


def install():
    """In a kernel, as it starts."""
    devices.DEVICES = StandIn()
    return devices.DEVICES


class RealDevice:
    """What a notebook does with the stand-in, on CUDA."""

    def put(self, value):
        return value.cuda()

    def holds(self, tensor):
        return tensor.is_cuda

    def get(self, tensor):
        return tensor.tolist()

    def fail(self):
        torch = sys.modules["torch"]
        torch.ones(1, device="cuda")[torch.tensor([9], device="cuda")]
