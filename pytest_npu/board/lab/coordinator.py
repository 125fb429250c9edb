"""This process's session with a labgrid coordinator."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import functools
import getpass
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Coroutine, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import grpc
from labgrid.remote.client import ClientSession, UserError
from labgrid.remote.generated import labgrid_coordinator_pb2 as messages
from labgrid.remote.generated.labgrid_coordinator_pb2_grpc import CoordinatorStub
from labgrid.resource.remote import RemotePlaceManager
from labgrid.util.proxy import proxymanager

from pytest_npu.board.lab.failure import failure, reason
from pytest_npu.board.lab.watchdog import DEFAULT_PORT, OWN_CONNECTION
from pytest_npu.board.labgrid_compat import AnyHolderMixin, QuietStream
from pytest_npu.errors import LabError, UsageError

_T = TypeVar("_T")
#: In a holder's name, this marks a lease of ours, unlike a place that a person acquired.
LEASE_MARK = "+npu-"
_CALL_SECONDS = 30
_CONNECT_SECONDS = 10
#: A session that breaks is tried again for this long, once.
_RETURN_SECONDS = 10
_CHANNEL = (
    OWN_CONNECTION,
    ("grpc.keepalive_time_ms", 7500),
    ("grpc.keepalive_timeout_ms", 10000),
    ("grpc.http2.ping_timeout_ms", 10000),
    ("grpc.http2.max_pings_without_data", 0),
)


class RequestRefused(LabError):
    """The coordinator answered, and said no."""


@dataclass(frozen=True)
class Place:
    """A board as the coordinator lists it. ``holder`` has acquired it."""

    name: str
    tags: Mapping[str, str]
    holder: str | None
    reserved: bool
    #: Every resource that it names is exported. The coordinator hands out the others too.
    online: bool
    #: The user acquired it, or was allowed in, with labgrid-client.
    users_own: bool

    @property
    def state(self) -> str:
        if self.holder:
            return f"acquired by {self.holder}"
        return "offline" if not self.online else "reserved" if self.reserved else "free"


class _Session(AnyHolderMixin, ClientSession):  # type: ignore[misc]
    host: str

    def gethostname(self) -> str:
        return self.host

    async def on_resource_changed(self, exporter: str, group: str, name: str, data: Any) -> None:
        # Labgrid empties the entry of a resource that has gone, and then fails to read it.
        old = self.resources.get(exporter, {}).get(group, {}).get(name)
        data = data or {**(old.data if old else {}), "avail": False, "gone": True}
        await super().on_resource_changed(exporter, group, name, data)


@functools.cache
def coordinator_at(address: str) -> Coordinator:
    """This process's client for that address. It connects when it is first used."""
    return Coordinator(address)


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """The event loop, in a thread that receives the coordinator's updates while tests run."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="labgrid", daemon=True).start()
    return loop


class Coordinator:
    """A blocking client of one coordinator, which connects again after a break."""

    def __init__(self, address: str) -> None:
        self.address = address
        host = os.environ.get("LG_HOSTNAME") or socket.gethostname()
        login = os.environ.get("LG_USERNAME") or getpass.getuser()
        self._host = f"{host}{LEASE_MARK}{secrets.token_hex(4)}"
        #: The user's name in labgrid-client, and the name under which this process leases.
        self.user, self.holder = f"{host}/{login}", f"{self._host}/{login}"
        self._session: Any = None
        self._given_up = False
        atexit.register(self._close)

    def places(self) -> dict[str, Place]:
        def look(session: Any) -> dict[str, Place]:
            exported = [
                (exporter, group, entry.cls, name)
                for exporter, groups in session.resources.items()
                for group, entries in groups.items()
                for name, entry in entries.items()
                if not entry.data.get("gone")
            ]
            return {name: self._view(it, exported) for name, it in sorted(session.places.items())}

        return self._ask(look)

    def holder_of(self, name: str) -> str | None:
        return self._ask(lambda session: getattr(session.places.get(name), "acquired", None))

    def resolve(self, pattern: str) -> str:
        """The place that a name, an alias or a ``+TOKEN`` stands for."""
        try:
            return self._ask(lambda session: str(session.get_place(pattern).name))
        except UserError as error:
            raise LabError(f"coordinator {self.address}: {' '.join(error.args)}") from None

    def call(self, method: str, **fields: object) -> Any:
        """Make a request, and wait until ``places()`` shows its effect."""
        session = self._connected()

        async def request() -> Any:
            message = getattr(messages, f"{method}Request")(**fields)
            answer = await getattr(session.stub, method)(message)
            if not session.stopping.is_set():
                await session.sync_with_coordinator()
            return answer

        try:
            return _run(request(), _CALL_SECONDS)
        except grpc.RpcError as error:
            if error.code() is not grpc.StatusCode.UNAVAILABLE:
                raise RequestRefused(f"coordinator {self.address}: {error.details()}") from None
            raise self._lost("the connection broke") from None
        except TimeoutError:
            raise self._lost(f"no answer in {_CALL_SECONDS} s") from None

    @contextlib.contextmanager
    def serving_places(self) -> Iterator[None]:
        """Have labgrid's RemotePlace resources come from this session."""
        manager = RemotePlaceManager.get()
        other, manager.session = manager.session, self._connected()
        manager.loop = manager.loop or _loop()
        try:
            yield
        finally:
            manager.session = other

    def forget(self, place: str) -> None:
        """Drop a place's resources, which labgrid would otherwise go on polling."""
        manager = RemotePlaceManager.get()
        for resources in (manager.resources, manager.unmanaged_resources):
            resources[:] = [it for it in resources if (it.parent or it).name != place]

    def _view(self, place: Any, exported: list[tuple[str, str, str, str]]) -> Place:
        holder = place.acquired
        return Place(
            place.name,
            dict(place.tags),
            holder,
            bool(place.reservation),
            online=bool(place.matches) and place.unmatched(exported) is None,
            users_own=bool(holder)
            and LEASE_MARK not in holder
            and self.user in (holder, *place.allowed),
        )

    def _ask(self, question: Callable[[Any], _T]) -> _T:
        session = self._connected()

        async def answer() -> _T:
            return question(session)

        return _run(answer(), _CALL_SECONDS)

    def _connected(self) -> Any:
        old = self._session
        if old and not old.stopping.is_set():
            return old
        deadline = time.monotonic() + (_RETURN_SECONDS if old and not self._given_up else 0)
        while True:
            try:
                target = proxymanager.get_grpc_address(self.address, default_port=DEFAULT_PORT)
            except Exception as error:
                raise UsageError(f"coordinator {self.address!r}: {reason(error)}") from None
            try:
                self._session = _run(self._open(target, old), _CONNECT_SECONDS)
            except Exception as error:
                if time.monotonic() > deadline:
                    self._given_up = True
                    silent = isinstance(error, TimeoutError)
                    raise self._lost("no answer" if silent else "no connection") from None
                time.sleep(0.5)
            else:
                self._given_up = False
                return self._session

    async def _open(self, target: str, old: Any) -> Any:
        session = _Session(target, _loop())
        session.host = self._host
        await session.close()
        session.channel = grpc.aio.insecure_channel(target, _CHANNEL)
        session.stub = CoordinatorStub(session.channel)
        open_stream = session.stub.ClientStream
        session.stub.ClientStream = lambda requests: QuietStream(open_stream(requests))
        try:
            await session.start()
        except BaseException:
            await _end(session)
            raise
        if old:
            await _end(old)
            # The resources of targets in use read their state from the old session's entries.
            for exporter, groups in old.resources.items():
                for group, entries in groups.items():
                    fresh = session.resources.get(exporter, {}).get(group, {})
                    for name in entries.keys() & fresh.keys():
                        entries[name].data, fresh[name] = fresh[name].data, entries[name]
        return session

    def _lost(self, how: str) -> LabError:
        verb = "was lost" if self._session else "cannot be reached"
        return failure(
            f"The labgrid coordinator at {self.address} {verb}.",
            "coordinator-lost",
            f"{how}, so no board can be leased or known to be ours",
            "check that labgrid-coordinator runs at that address",
        )

    def _close(self) -> None:
        if self._session:
            with contextlib.suppress(Exception):
                _run(_end(self._session), 5)


async def _end(session: Any) -> None:
    await session.stop()
    await session.close()


def _run(work: Coroutine[Any, Any, _T], seconds: float) -> _T:
    future = asyncio.run_coroutine_threadsafe(work, _loop())
    try:
        return future.result(seconds)
    finally:
        future.cancel()
