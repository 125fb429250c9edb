"""What keeps others off a board: a lease from the coordinator, or a lock on this host."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import subprocess
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from filelock import BaseFileLock, FileLock, Timeout
from labgrid.remote.common import ReservationState

from pytest_npu.board.lab import watchdog
from pytest_npu.board.lab.coordinator import Coordinator, RequestRefused
from pytest_npu.board.lab.failure import failure
from pytest_npu.errors import LabError
from pytest_npu.files import cache_dir

_Filter = frozenset[tuple[str, str]]


@dataclass(frozen=True)
class HostLock:
    """A file lock for a board that has no coordinator. It ends with the process."""

    lock: BaseFileLock

    @classmethod
    def take(cls, key: str) -> HostLock | None:
        lock = _try_lock(cache_dir("locks") / _hashed(key))
        return cls(lock) if lock else None

    def confirm(self) -> None:
        pass

    def release(self) -> None:
        self.lock.release()


@dataclass(frozen=True)
class PlaceLease:
    """A coordinator's place that this process may use.

    If we acquired it, ``guard`` is the watchdog that frees it should this process die. If the user
    acquired it, it stays acquired, and ``lock`` keeps the user's other processes off it.
    """

    coordinator: Coordinator
    place: str
    holder: str | None
    lock: HostLock | None = None
    guard: subprocess.Popen[bytes] | None = None

    def confirm(self) -> None:
        holder = self.coordinator.holder_of(self.place)
        if holder != self.holder:
            raise failure(
                f"The place {self.place} is no longer ours.",
                "lease-lost",
                f"it is {f'acquired by {holder}' if holder else 'free'}: someone released it, "
                "or the coordinator was restarted",
            )

    def release(self) -> None:
        self.coordinator.forget(self.place)
        if self.lock:
            self.lock.release()
        # Should this fail, the watchdog goes on trying once the process has ended.
        elif watchdog.give_back(self.coordinator.address, self.coordinator.holder, self.place):
            assert self.guard
            watchdog.stop(self.guard)


#: What keeps others off a board. ``confirm()`` raises ``LabError`` if it may have been lost, and
#: ``release()`` never raises.
Claim = HostLock | PlaceLease


class Reservations(contextlib.AbstractContextManager["Reservations"]):
    """This process's reservations, which keep its turn while it waits."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._filter2token: dict[_Filter, str] = {}
        self._by_name = False
        self._guard: subprocess.Popen[bytes] | None = None
        #: Why the coordinator last refused a place that it had allocated to us.
        self.refusal = ""

    def poll(self, places: Collection[str], tags: Mapping[str, str] | None) -> PlaceLease | None:
        """Lease one of ``places`` if it is our turn.

        Give ``tags`` if they match exactly those places. Without them each place is reserved by
        its name, since a reservation's filter cannot leave a place out.
        """
        wanted = {frozenset({("name", place)}) for place in places}
        coordinator = self._coordinator
        if wanted:
            _register_holder(coordinator)
            _free_abandoned(coordinator)
            self._guard = self._guard or watchdog.start(coordinator.address, coordinator.holder)
            if tags and not self._by_name:
                wanted = {frozenset(tags.items())}
        self._cancel(self._filter2token.keys() - wanted)
        for tag_filter in sorted(wanted, key=sorted):
            place = self._allocated_place(tag_filter)
            if place and place in places and self._acquire(place):
                # The coordinator offers a freed place only on its next round, which the last
                # cancellation starts. An acquired place needs no reservation.
                self._cancel([*self._filter2token.keys() - {tag_filter}, tag_filter])
                guard, self._guard = self._guard, None
                return PlaceLease(coordinator, place, coordinator.holder, guard=guard)
        return None

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        with contextlib.suppress(LabError):
            self._cancel(list(self._filter2token))
            # After an error, a request may have gone through whose answer we never saw.
            if self._guard and not error:
                watchdog.stop(self._guard)

    def _allocated_place(self, tag_filter: _Filter) -> str | None:
        reservation: Any = None
        if token := self._filter2token.get(tag_filter):
            with contextlib.suppress(RequestRefused):
                reservation = self._coordinator.call("PollReservation", token=token).reservation
        if not reservation or reservation.state >= ReservationState.expired.value:
            filters = {"main": {"filter": dict(tag_filter)}}
            reservation = self._coordinator.call("CreateReservation", filters=filters).reservation
            self._filter2token[tag_filter] = reservation.token
        return reservation.allocations.get("main") or None

    def _acquire(self, place: str) -> bool:
        try:
            self._coordinator.call("AcquirePlace", placename=place)
        except RequestRefused as error:
            # Another place may hold one of its resources; the rest should get their chance.
            self._by_name, self.refusal = True, str(error)
            return False
        # The user's labgrid-client can then reach the board, for a look or from a flash command.
        self._coordinator.call("AllowPlace", placename=place, user=self._coordinator.user)
        return True

    def _cancel(self, filters: Collection[_Filter]) -> None:
        for tag_filter in filters:
            with contextlib.suppress(RequestRefused):
                self._coordinator.call(
                    "CancelReservation", token=self._filter2token.pop(tag_filter)
                )


def _hashed(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()[:24]


def _try_lock(path: Path) -> BaseFileLock | None:
    lock = FileLock(path, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return None
    return lock


def _holders(coordinator: Coordinator) -> Path:
    """The folder in which each of this user's processes keeps a file locked while it lives."""
    return cache_dir(f"holders/{_hashed(f'{coordinator.address} {coordinator.user}')}")


@functools.cache
def _register_holder(coordinator: Coordinator) -> BaseFileLock:
    lock = FileLock(_holders(coordinator) / quote(coordinator.holder, safe=""), thread_local=False)
    lock.acquire()
    return lock


def _free_abandoned(coordinator: Coordinator) -> None:
    """Free what a process of this user left when its watchdog died with it, as in a reboot."""
    for file in _holders(coordinator).iterdir():
        if lock := _try_lock(file):
            if watchdog.give_back(coordinator.address, unquote(file.name)):
                file.unlink(missing_ok=True)
            lock.release()
