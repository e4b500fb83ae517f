"""Queues and sockets that would accept a message and then wait for ever, because nobody is left to carry it."""

import sys
from typing import Any, NoReturn

from safe_torch.worker.descriptors.descriptors import Kind
from safe_torch.worker.fixups.instances import instances_of
from safe_torch.worker.fixups.interface import Fixup, RestoreContext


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
    for context in instances_of(zmq.Context):
        if context is kernels or context.closed:
            continue
        vars(context)["socket"] = _refuse
        context.objects_broken[id(context)] = "zmq context {}"
        for socket in list(context._sockets):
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
