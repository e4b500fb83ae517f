"""debugpy has lost its threads and its adapter, and believes that it still listens. Let it start again."""

import ctypes
import os
import socket
import struct
import sys
import threading
from typing import Any

from safe_torch.base.linux import libc_holding_gil
from safe_torch.base.procfs import own_descriptors
from safe_torch.worker.fixups.interface import Fixup, RestoreContext


def _kernels_connections(pydevd: Any) -> set[int]:
    """ipykernel reaches the adapter through zmq, which does not tell which descriptor it uses."""
    if pydevd.get_global_debugger() is None:
        return set()
    debugger = getattr(sys.modules["IPython"].get_ipython().kernel, "debugger", None)
    if debugger is None or not debugger.debugpy_initialized:
        return set()
    host, port = debugger.debugpy_client.get_host_port()
    adapter = struct.pack("H", socket.AF_INET) + struct.pack("!H", int(port)) + socket.inet_aton(host)
    return {number for number in own_descriptors() if _peer_of(number).startswith(adapter)}


def _peer_of(number: int) -> bytes:
    """Not through socket.socket(fileno=...), which can make the user's socket non-blocking."""
    address = ctypes.create_string_buffer(16)
    libc_holding_gil.getpeername(number, address, ctypes.byref(ctypes.c_uint(len(address))))
    return address.raw


def _reset(pydevd: Any, connections: set[int], context: RestoreContext) -> None:
    debugger = pydevd.get_global_debugger()
    if debugger is None:
        return
    debugger.pydb_disposed = True
    _close_connections(connections | ({debugger.writer.sock.detach()} if debugger.writer else set()), context)
    pydevd.settrace_forked(setup_tracing=False)
    pydevd.SetupHolder.setup = None
    pydevd.custom_frames_container_init()
    sys.settrace(None)
    threading.settrace(None)
    if pydevd.PYDEVD_USE_SYS_MONITORING:
        pydevd.pydevd_sys_monitoring.stop_monitoring(all_threads=True)
        pydevd.pydevd_sys_monitoring.reset_thread_local_info()
    # debugpy patches these to pull children into a session that no longer exists.
    for module in filter(None, map(sys.modules.get, ("os", "_posixsubprocess", "subprocess"))):
        for name in [name for name in vars(module) if name.startswith("original_")]:
            setattr(module, name.removeprefix("original_"), vars(module).pop(name))
    sys.modules["debugpy.server.api"].listen.called = False


def _close_connections(numbers: set[int], context: RestoreContext) -> None:
    """They will be made again, so the report must not count them among the user's losses."""
    for entry in [entry for entry in context.descriptors if entry.number in numbers]:
        context.descriptors.remove(entry)
        os.close(entry.number)


DEBUGPY = Fixup("pydevd", _reset, remember=_kernels_connections, before_a_move=True)
