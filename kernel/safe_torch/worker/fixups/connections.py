"""Libraries whose pipes and sockets did not come back."""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

from safe_torch.base.objects import instances_of
from safe_torch.worker.descriptors.descriptors import Kind
from safe_torch.worker.fixups.interface import Fixup, RestoreContext

# HTTP clients keep idle connections, and open new ones when those are closed. Such a client has lost nothing.

Sockets = Callable[[Any], Iterable[Any]]


def _of_urllib3(module: Any) -> Iterator[Any]:
    for pool in instances_of(module.HTTPConnectionPool):
        for connection in filter(None, getattr(getattr(pool, "pool", None), "queue", ())):
            yield connection.sock


def _of_httpcore(module: Any) -> Iterator[Any]:
    for connection in instances_of(module.HTTP11Connection) + instances_of(module.AsyncHTTP11Connection):
        if connection.is_idle():
            yield connection._network_stream.get_extra_info("socket")


def _of_aiohttp(module: Any) -> Iterator[Any]:
    for connector in instances_of(module.BaseConnector):
        for protocol, _ in (pair for idle in connector._conns.values() for pair in idle):
            yield protocol.transport and protocol.transport.get_extra_info("socket")


def _fixup(module: str, idle_sockets: Sockets) -> Fixup:
    def excuse(library: Any, _: None, context: RestoreContext) -> None:
        if dead := [entry for entry in context.descriptors if entry.is_dead and entry.socket]:
            idle = {socket.fileno() for socket in idle_sockets(library) if socket}
            for entry in dead:
                entry.is_dispensable |= entry.number in idle

    return Fixup(module, excuse)


URLLIB3 = _fixup("urllib3.connectionpool", _of_urllib3)
HTTPCORE = _fixup("httpcore", _of_httpcore)
HTTPCORE2 = _fixup("httpcore2", _of_httpcore)
AIOHTTP = _fixup("aiohttp.connector", _of_aiohttp)


# Queues and sockets that would accept a message and then wait for ever, because nobody is left to carry it.


def _refuse(*_: object, **__: object) -> NoReturn:
    raise OSError("it was cut off when the kernel was rolled back; make a new one")


def _cut_off_queues(module: Any, _: None, context: RestoreContext) -> None:
    """A put is only buffered, and a get first waits for a lock that a child may hold."""
    dead = {entry.number for entry in context.descriptors if entry.is_still_dead and entry.kind is Kind.PIPE}
    for queue in instances_of(module.Queue) + instances_of(module.SimpleQueue) if dead else ():
        if getattr(vars(queue).get("_reader"), "_handle", None) in dead:
            queue.put = queue.get = _refuse


def _cut_off_zmq(zmq: Any, _: None, context: RestoreContext) -> None:
    """libzmq ignores its own wake-ups in any process but the one that made them."""
    if not any(entry.kind is Kind.EVENT for entry in context.descriptors):  # each socket and context has one
        return
    kernels = sys.modules["IPython"].get_ipython().kernel.parent.context
    for each in instances_of(zmq.Context):
        if each is kernels or each.closed:
            continue
        vars(each)["socket"] = _refuse
        context.objects_broken[id(each)] = "zmq context {}"
        for socket in list(each._sockets):
            if not socket._closed:
                socket._closed = True
                context.objects_broken[id(socket)] = "socket {}"


def _reconnect_proxies(module: Any, _: None, __: RestoreContext) -> None:
    """The manager's process runs on, and a proxy connects again if its thread has no connection."""
    for local, _ids in module.BaseProxy._address_to_local.values():
        if connection := vars(local).pop("connection", None):
            connection.close()


QUEUES = Fixup("multiprocessing.queues", _cut_off_queues)
ZMQ = Fixup("zmq", _cut_off_zmq)
PROXIES = Fixup("multiprocessing.managers", _reconnect_proxies)
