"""Sending each test to an xdist worker that holds its kind of board.

An xdist worker starts a test only once it has the next one, or is told to stop. Ours may hand a
test back when it cannot get a board, so it must not be stopped while it still has one. It is sent a
filler instead: an index one past the last test, for which it runs nothing.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pytest_npu.plugin.compat import XdistNode as Node
from pytest_npu.plugin.ledger import KindName, Ledger, Refusal


class BoardScheduling:
    """An xdist scheduler: its public members are those of ``xdist.scheduler.Scheduling``."""

    #: Other plugins look for pytest's config here, as on xdist's own schedulers.
    config: Any = None

    def __init__(
        self,
        workers: int,
        kind2count: Mapping[str, int | None],
        ledger: Ledger,
        on_mismatch: Callable[[Sequence[str], Sequence[str]], None],
    ) -> None:
        self._workers, self._kind2count, self._ledger = workers, kind2count, ledger
        self._on_mismatch = on_mismatch
        self.collection: list[str] | None = None
        self._node2collection: dict[Node, list[str]] = {}
        #: The tests sent to each worker. It starts the first as soon as there is a second.
        self._node2queue: dict[Node, list[int]] = {}
        #: A worker keeps its kind until that has no tests left, or it finds no board.
        self._node2kind: dict[Node, str] = {}
        self._node2refusals: dict[Node, dict[str, Refusal]] = defaultdict(dict)
        self._kinds: list[KindName] = []
        self._kind2pending: dict[KindName, deque[list[int]]] = defaultdict(deque)
        self._given_up: set[str] = set()
        self._collected = 0

    @property
    def nodes(self) -> list[Node]:
        return list(self._node2queue)

    @property
    def collection_is_completed(self) -> bool:
        return self._collected >= self._workers

    @property
    def has_pending(self) -> bool:
        return any(self._kind2pending.values()) or any(map(self._tests_of, self._node2queue))

    @property
    def tests_finished(self) -> bool:
        return self.collection is not None and not self.has_pending

    def add_node(self, node: Node) -> None:
        self._node2queue[node] = []

    def add_node_collection(self, node: Node, collection: Sequence[str], *_: Any) -> None:
        self._node2collection[node] = list(collection)
        self._collected += 1

    def mark_test_complete(self, node: Node, item_index: int, duration: float = 0) -> None:
        self._node2queue[node].remove(item_index)
        kind = self._kinds[item_index] if item_index < len(self._kinds) else None
        if kind and (refusal := self._ledger.refusal(item_index)):
            self._kind2pending[kind].appendleft([item_index])
            self._node2refusals[node][kind] = refusal
        elif kind and kind not in self._given_up:
            self._node2refusals[node].pop(kind, None)
        self.schedule()

    def mark_test_pending(self, item: str) -> None:
        assert self.collection is not None
        index = self.collection.index(item)
        self._kind2pending[self._kinds[index]].appendleft([index])
        self.schedule()

    def remove_pending_tests_from_node(self, node: Node, indices: Sequence[int]) -> None:
        raise NotImplementedError("this scheduler never asks a worker to give tests up")

    def remove_node(self, node: Node) -> str | None:
        """Returns the test that the worker died in."""
        tests = self._tests_of(node)
        crashed = tests.pop(0) if tests and tests[0] == self._node2queue[node][0] else None
        del self._node2queue[node]
        self._node2kind.pop(node, None)
        self._node2collection.pop(node, None)
        for index in reversed(tests):
            self._kind2pending[self._kinds[index]].appendleft([index])
        if self.collection is None:
            return None
        self.schedule()
        return None if crashed is None else self.collection[crashed]

    def schedule(self) -> None:
        if self.collection is None:
            self._start()
        ready = [node for node in self._node2collection if not node.shutting_down]
        # One test each first, so that a short run still reaches every board.
        for depth in (1, 2):
            for node in ready:
                if len(self._tests_of(node)) < depth and (group := self._next_for(node)):
                    self._send(node, group)
        for node in ready:
            if len(self._tests_of(node)) == len(self._node2queue[node]) == 1:
                self._send(node, [len(self._kinds)])
            elif not self._tests_of(node) and not self._may_get_more(node):
                # Stop it now, since another run may be waiting for its board.
                self._node2kind.pop(node, None)
                node.shutdown()

    def _start(self) -> None:
        first, *others = self._node2collection.values()
        different = [other for other in others if other != first]
        if different:
            self._on_mismatch(first, different[0])
        self.collection = [] if different else first
        name2group: dict[tuple[KindName, str | int], list[int]] = {}
        for index, (kind, name) in enumerate(self._ledger.plan() if self.collection else ()):
            self._kinds.append(kind)
            name2group.setdefault((kind, name or index), []).append(index)
        for (kind, _), group in name2group.items():
            self._kind2pending[kind].append(group)

    def _tests_of(self, node: Node) -> list[int]:
        return [index for index in self._node2queue[node] if index < len(self._kinds)]

    def _send(self, node: Node, indices: list[int]) -> None:
        self._node2queue[node] += indices
        node.send_runtest_some(indices)

    def _holders(self, kind: str) -> list[Node]:
        """The workers that have a board of this kind, or may yet get one."""
        return [
            node
            for node, held in self._node2kind.items()
            if held == kind and self._node2refusals[node].get(kind) != "gone"
        ]

    def _next_for(self, node: Node) -> list[int] | None:
        pending, own = self._kind2pending, self._node2kind.get(node)
        # Prefer the worker's own kind, then the one with the fewest workers and the most tests.
        kinds = sorted(
            (kind for kind in self._kind2count if pending[kind]),
            key=lambda kind: (kind != own, len(self._holders(kind)), -len(pending[kind])),
        )
        for kind in kinds:
            # A worker changes kind only between tests, so that it never holds two boards.
            changes = own not in (None, kind) and any(self._kinds[i] for i in self._tests_of(node))
            if not changes and self._may_take(node, kind):
                self._node2kind[node] = kind
                return pending[kind].popleft()
        return pending[None].popleft() if pending[None] else None

    def _may_take(self, node: Node, kind: str) -> bool:
        refusal = self._node2refusals[node].get(kind)
        others = [other for other in self._holders(kind) if other is not node]
        if refusal == "gone" and not others and kind not in self._given_up:
            self._given_up.add(kind)
            self._ledger.give_up(kind)
        if kind in self._given_up or not others:
            return True
        if refusal == "busy":
            # Leave the last few tests to the workers that already have a board.
            working = sum(kind not in self._node2refusals[other] for other in others)
            return len(self._kind2pending[kind]) > 2 * working
        count = self._kind2count[kind]
        return refusal is None and (count is None or len(others) < count)

    def _may_get_more(self, node: Node) -> bool:
        """Whether a test of its kind is still waiting, or could be handed back to it."""
        kind = self._node2kind.get(node)
        running = (index for other in self._node2queue for index in self._tests_of(other))
        return node in self._holders(kind or "") and (
            bool(self._kind2pending[kind]) or any(self._kinds[index] == kind for index in running)
        )
