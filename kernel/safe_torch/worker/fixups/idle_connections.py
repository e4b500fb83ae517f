"""HTTP clients keep idle connections, and open new ones when those are closed. Such a client has lost nothing."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from safe_torch.worker.fixups.instances import instances_of
from safe_torch.worker.fixups.interface import Fixup, RestoreContext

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
