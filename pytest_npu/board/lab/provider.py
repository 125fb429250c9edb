"""The lab's boards of one kind: an environment file's targets, and a coordinator's places."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Collection
from dataclasses import dataclass

from labgrid.binding import BindingError
from labgrid.exceptions import InvalidConfigError, NoSupplierFoundError

from pytest_npu.board.control import BoardControl, BoardProvider, Request
from pytest_npu.board.lab.claims import Claim, HostLock, PlaceLease, Reservations
from pytest_npu.board.lab.control import LabControl
from pytest_npu.board.lab.coordinator import Coordinator, Place, coordinator_at
from pytest_npu.board.lab.environment import TargetSpec, read_environment
from pytest_npu.board.lab.failure import equipment, failure, reason
from pytest_npu.board.lab.watchdog import DEFAULT_PORT
from pytest_npu.errors import LabError, UsageError
from pytest_npu.findings import describe
from pytest_npu.text import suggest

_POLL_SECONDS = 0.25
_REMINDER_SECONDS = 30
_WAYS = (
    ("desk", "--npu-host [USER@]HOST[:PORT], for a board that ssh reaches"),
    ("lab", "--lg-env FILE or --lg-coordinator HOST[:PORT], for labgrid"),
    ("none", "a simulated board needs no hardware; pytest-npu boards lists them"),
)


@dataclass(frozen=True)
class _Offer:
    spec: TargetSpec
    place: Place | None = None

    @property
    def name(self) -> str:
        return self.place.name if self.place else self.spec.role

    @property
    def needs_lease(self) -> bool:
        return self.place is not None and not self.place.users_own


class LabProvider(BoardProvider):
    """Offers a lab's boards, and waits in the coordinator's queue for a busy one."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._kind = request.profile.name
        if not request.lg_env and not request.coordinator:
            raise UsageError(describe(f"No {self._kind} is connected. Say where one is:", _WAYS))
        self._tags = request.profile.lab.tags or {"board": self._kind}
        self._specs, address = [TargetSpec()], request.coordinator
        if request.lg_env:
            self._specs, in_file = read_environment(request.lg_env, self._kind)
            # As in labgrid: the option, then the file, then the variable.
            if in_file and address in (None, os.environ.get("LG_COORDINATOR")):
                address = in_file
        self._address = address or f"127.0.0.1:{DEFAULT_PORT}"
        self._next_reminder = 0.0

    @property
    def _coordinator(self) -> Coordinator:
        return coordinator_at(self._address)

    def count(self) -> int:
        return len(self._offers(())[0])

    def take(self, slot: int, wait: float, exclude: Collection[str] = ()) -> BoardControl | None:
        deadline = time.monotonic() + wait
        with Reservations(self._coordinator) as queue:
            while True:
                offers, by_tag = self._offers(exclude)
                first = slot % len(offers)
                for offer in offers[first:] + offers[:first]:
                    if not offer.needs_lease and (claim := self._lock(offer)):
                        return self._control(offer, claim)
                places = {offer.name: offer for offer in offers if offer.needs_lease}
                if lease := queue.poll(places, self._tags if by_tag else None):
                    return self._control(places[lease.place], lease)
                if (left := deadline - time.monotonic()) <= 0:
                    return None
                self._show_wait(offers, queue.refusal)
                time.sleep(min(_POLL_SECONDS, left))

    def _offers(self, exclude: Collection[str]) -> tuple[list[_Offer], bool]:
        """The usable boards, and whether they are exactly the places that have our tags."""
        remote = any(spec.remote for spec in self._specs)
        places = self._coordinator.places() if remote else {}
        tagged = [place for place in places.values() if self._tags.items() <= place.tags.items()]
        name2offer = {
            offer.name: offer
            for spec in sorted(self._specs, key=lambda it: it.place is not None)
            for offer in self._offers_of(spec, places, tagged)
        }
        if not name2offer:
            raise self._no_such_tag(places.values())
        reasons = {
            name: "set aside" if name in exclude else "offline, since its exporter is not there"
            for name, offer in name2offer.items()
            if name in exclude or (offer.place and not offer.place.online)
        }
        offers = [offer for name, offer in name2offer.items() if name not in reasons]
        if not offers:
            cause = "; ".join(f"{name} is {why}" for name, why in reasons.items())
            raise failure(f"No {self._kind} can be had.", "no-board", cause)
        return offers, {offer.name for offer in offers} == {place.name for place in tagged}

    def _offers_of(
        self, spec: TargetSpec, places: dict[str, Place], tagged: list[Place]
    ) -> list[_Offer]:
        if not spec.remote:
            return [_Offer(spec)]
        if pattern := spec.place or os.environ.get("LG_PLACE"):
            place = places[self._coordinator.resolve(pattern)]
            if pattern.startswith("+") and not place.holder:
                raise UsageError(
                    f"{place.name} is reserved for {pattern}, but not acquired; "
                    f"run labgrid-client -p {pattern} acquire, or leave the reserving to pytest"
                )
            # With several kinds of board in a run, LG_PLACE can be only one of them.
            other_kind = tagged and place not in tagged and self._tags.keys() <= place.tags.keys()
            if spec.place or not other_kind:
                return [_Offer(spec, place)]
        return [_Offer(spec, place) for place in tagged]

    def _no_such_tag(self, places: Collection[Place]) -> LabError:
        wanted = " ".join(f"{key}={value}" for key, value in self._tags.items())
        known = sorted({f"{k}={it.tags[k]}" for it in places for k in self._tags if k in it.tags})
        return failure(
            f"No {self._kind} can be had.",
            "no-board",
            f"no place at {self._address} is tagged {wanted}.{suggest(wanted, known)}",
            f"labgrid-client -p PLACE set-tags {wanted}, or set lab.tags in the profile",
            f"tags in use: {', '.join(known) or 'none'}",
        )

    def _lock(self, offer: _Offer) -> Claim | None:
        if not offer.place:
            # Two checkouts of one environment file describe the same board.
            return HostLock.take(f"{offer.name} {offer.spec.resources}")
        lock = HostLock.take(f"place {offer.name}")
        return lock and PlaceLease(self._coordinator, offer.name, offer.place.holder, lock)

    def _control(self, offer: _Offer, claim: Claim) -> BoardControl:
        serving = self._coordinator.serving_places() if offer.place else contextlib.nullcontext()
        try:
            with equipment(f"Setting up {offer.name}"), serving:
                try:
                    target = offer.spec.make(offer.name)
                    return LabControl(self.request, offer.name, target, claim)
                except (InvalidConfigError, BindingError, NoSupplierFoundError) as error:
                    detail = f": {reason(error.__cause__)}" if error.__cause__ else ""
                    raise UsageError(f"target {offer.name}: {reason(error)}{detail}") from None
        except BaseException:
            claim.release()
            raise

    def _show_wait(self, offers: list[_Offer], refusal: str) -> None:
        if time.monotonic() >= self._next_reminder:
            self._next_reminder = time.monotonic() + _REMINDER_SECONDS
            states = [
                f"{it.name} is {it.place.state if it.place and it.needs_lease else 'in use'}"
                for it in offers
            ]
            shown = "; ".join([*states[:8], *filter(None, [refusal])])
            self.request.say(f"waiting for a board ({self._kind}): {shown}")
