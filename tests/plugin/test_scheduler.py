"""The scheduler against workers that behave as xdist's do, with no processes."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_npu.plugin.scheduler import BoardScheduling


class Worker:
    def __init__(self):
        self.queue, self.shutting_down = [], False

    def send_runtest_some(self, indices):
        assert not self.shutting_down
        self.queue += indices

    def shutdown(self):
        self.shutting_down = True


class Ledger:
    def __init__(self, kinds):
        self.kinds, self.index2refusal, self.given_up = kinds, {}, set()

    def plan(self):
        return [(kind, None) for kind in self.kinds]

    def refusal(self, index):
        return self.index2refusal.pop(index, None)

    def give_up(self, kind):
        self.given_up.add(kind)


@settings(max_examples=400)
@given(
    st.lists(st.sampled_from(["a", "a", "b", None]), max_size=14),
    st.integers(1, 4),
    st.fixed_dictionaries({"a": st.integers(1, 3), "b": st.integers(1, 2)}),
    st.lists(st.sampled_from(["", "", "", "busy", "gone", "crash"]), max_size=12),
    st.randoms(use_true_random=False),
)
def test_every_test_ends_exactly_once_whatever_goes_wrong(kinds, size, counts, mishaps, chance):
    ledger, ended, workers = Ledger(kinds), Counter(), []
    scheduler = BoardScheduling(size, counts, ledger, on_mismatch=None)
    lost = set()

    def add_worker():
        workers.append(Worker())
        scheduler.add_node(workers[-1])
        scheduler.add_node_collection(workers[-1], [str(n) for n in range(len(kinds))])
        if scheduler.collection_is_completed:
            scheduler.schedule()

    for _ in range(size):
        add_worker()
    for _ in range(500):
        if scheduler.tests_finished:
            break
        able = [w for w in workers if len(w.queue) > 1 - w.shutting_down]
        assert able, "deadlock"
        worker = able[chance.randrange(len(able))]
        index = worker.queue.pop(0)
        kind = kinds[index] if index < len(kinds) else None
        mishap = mishaps.pop() if mishaps else ""
        mishap = "gone" if (worker, kind) in lost else mishap
        if mishap == "crash" and index < len(kinds):
            workers.remove(worker)
            ended[int(scheduler.remove_node(worker))] += 1
            add_worker()
            continue
        if kind and kind not in ledger.given_up and mishap:
            ledger.index2refusal[index] = mishap
            lost |= {(worker, kind)} if mishap == "gone" else set()
        elif index < len(kinds):
            ended[index] += 1
        scheduler.mark_test_complete(worker, index)
    assert scheduler.tests_finished
    assert ended == dict.fromkeys(range(len(kinds)), 1)
    assert ledger.given_up <= {kind for _, kind in lost}


@pytest.mark.parametrize("other", [["y"], []])
def test_workers_that_collected_different_tests_run_none(other):
    seen = []
    scheduler = BoardScheduling(2, {}, Ledger([None]), lambda *both: seen.append(both))
    for collection in (["x"], other):
        scheduler.add_node(worker := Worker())
        scheduler.add_node_collection(worker, collection)
    scheduler.schedule()
    assert (seen, scheduler.tests_finished, worker.queue) == ([(["x"], other)], True, [])
