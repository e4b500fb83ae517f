"""Jobs in throwaway copies of a snapshot. Whatever a job does, and however it ends, it costs only its answer."""

import contextlib
import ctypes
import os
import resource
import signal
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any, Concatenate, NamedTuple, NoReturn, ParamSpec, Self

from safe_torch.base import linux, parking
from safe_torch.base.errors import log_error
from safe_torch.base.incident import Incident
from safe_torch.protocol import messages
from safe_torch.protocol.link import LinkToSupervisor, descriptor_pair
from safe_torch.variables.gpu.host_copies import HostCopies
from safe_torch.worker.supervisor_link import SupervisorLink

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

P = ParamSpec("P")


class NoCopy(Exception):
    """Its text says why, and can follow a colon."""

    def __init__(self, reason: str, incident: Incident | None = None) -> None:
        super().__init__(reason)
        self.incident = incident  # of a failure that has no copy


class Scene(NamedTuple):
    """What a job sees of its snapshot."""

    shell: Any
    frames: list[FrameType]  # innermost first: of the failing thread, or of a checkpoint's cell
    incident: Incident | None
    gpu_copies: HostCopies


class ThrowawayCopy:
    """Closing it ends the copy."""

    def __init__(self, link: LinkToSupervisor, connection: "Connection", granted: messages.CopyGranted) -> None:
        self._link, self.connection = link, connection
        self.pid, self.as_of, self.warnings, self.incident = (
            granted.pid,
            granted.as_of,
            granted.warnings,
            granted.incident,
        )

    def close(self) -> None:
        self.connection.close()
        self._link.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Copies:
    def __init__(self, supervisor_link: SupervisorLink) -> None:
        self._supervisor_link = supervisor_link

    def start(
        self,
        source: messages.Source,
        job: "Callable[Concatenate[Scene, Connection, P], object]",
        /,
        *arguments: P.args,
        **keywords: P.kwargs,
    ) -> ThrowawayCopy:
        """The job is pickled by its name. Reading the connection raises EOFError once the copy has ended."""
        from multiprocessing.connection import Connection

        if os.getpid() != self._supervisor_link.writer.owner:
            raise NoCopy("this is a child process of the kernel")
        (our_link, their_link), (our_end, their_end) = descriptor_pair(), descriptor_pair()
        with contextlib.ExitStack() as on_failure:
            link = on_failure.enter_context(contextlib.closing(LinkToSupervisor(our_link)))
            connection = on_failure.enter_context(Connection(our_end))
            os.set_blocking(our_end, True)  # user code may have set a default timeout for sockets
            try:
                self._supervisor_link.link.send(messages.CopyWanted(source), [their_link, their_end])
            finally:
                os.close(their_link)
                os.close(their_end)
            try:
                answer = link.receive().message
                if isinstance(answer, messages.CopyRefused):
                    raise NoCopy(answer.reason, answer.incident)
                assert isinstance(answer, messages.CopyGranted)
                connection.send((job, answer.incident, arguments, keywords))
            except (EOFError, ConnectionError):
                raise NoCopy("its copy ended at once") from None
            on_failure.pop_all()
        return ThrowawayCopy(link, connection, answer)


def do_job(descriptor: int, shell: Any, frames: list[FrameType], gpu_copies: HostCopies) -> NoReturn:
    """In the copy."""
    from multiprocessing.connection import Connection

    try:
        resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
        for signum in parking.FATAL:  # it is to die, and not to wait for the supervisor
            linux.libc.signal(signum, ctypes.c_void_p(signal.SIG_DFL))
        os.set_blocking(descriptor, True)
        connection = Connection(descriptor)
        job, incident, arguments, keywords = connection.recv()
        job(Scene(shell, frames, incident, gpu_copies), connection, *arguments, **keywords)
    except (EOFError, ConnectionError):  # the worker has stopped listening
        pass
    except Exception as error:
        log_error("working in a copy of a snapshot", error)
    finally:
        os._exit(0)
