"""Running a model that another process holds: calls, inferences in flight, and their tally."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from pytest_npu.agent.codec import pack, pack_value
from pytest_npu.agent.frames import MAX_BODY
from pytest_npu.errors import UsageError
from pytest_npu.runtime import replies
from pytest_npu.runtime.channel import Channel
from pytest_npu.runtime.executor import Executor, Feed, Partitions
from pytest_npu.runtime.tensors import Tensors
from pytest_npu.runtime.tflite.placement import partitions_of
from pytest_npu.runtime.values import Array, Details, Inference, LoadOptions
from pytest_npu.text import count

if TYPE_CHECKING:
    from pytest_npu.model import Model

T = TypeVar("T")

#: How far ``run_many`` sends ahead of its results.
_SAMPLES_AHEAD = 256
_BYTES_AHEAD = 4 << 20
#: The longest that the board times inferences without reporting back.
_TIMING_SECONDS = 2.0


@dataclass
class _Flight:
    """An inference that was asked for. It has landed once it has outputs or an error."""

    inputs: dict[int, Array]
    outputs: list[Array | None] | None = None
    error: BaseException | None = None


class Runner(Executor):
    """All of ``RemoteInterpreter`` that a local interpreter lacks, and ``set_tensor``."""

    def __init__(
        self,
        channel: Channel,
        model: Model,
        options: LoadOptions,
        nodes: Details | None,
        call_timeout: float,
        first_timeout: float,
    ) -> None:
        self.model, self.options = model, options
        #: The nodes before allocation, when each ``DELEGATE`` is the delegate's and not XNNPACK's.
        self.nodes = nodes
        #: Inferences that succeeded, and errors that ``on_failure`` is for.
        self.invocations = self.failures = 0
        #: The most of the delegate's partitions that TFLite has given back to the CPU since.
        self.partitions_lost = 0
        #: How long the first inference took on the board.
        self.first_ms: float | None = None
        #: Told of each inference but those of ``time_invokes``.
        self.on_inference: Callable[[Inference], None] | None = None
        #: Told of a crash, a timeout, a lost link, or a failure to allocate or invoke. It may
        #: return an error to raise instead.
        self.on_failure: Callable[[BaseException], BaseException | None] | None = None
        self._channel = channel
        self._call_timeout, self._first_timeout = call_timeout, first_timeout
        self._inputs, self._outputs = model.subgraphs[0].inputs, model.subgraphs[0].outputs
        self._tensors = Tensors()
        self._flights: deque[_Flight] = deque()
        self._check_inference = partial(replies.inference, count=len(self._outputs))
        self._fresh = True
        #: What has run since the last allocation, and so will not be compiled again.
        self._warm: set[object] = set()

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        __tracebackhide__ = True
        array, tensors = np.asarray(value), self._tensors
        if tensors.fits(tensor_index, array) and not self._channel.closed:
            tensors.write(int(tensor_index), array)
        else:
            self._forward("set_tensor", tensor_index, array, check=replies.nothing)
            tensors.overwritten(tensor_index, array)

    @property
    def placement(self) -> Partitions | None:
        return None if self.nodes is None else partitions_of(self.model.subgraphs[0], self.nodes)

    def set_feed(self, feed: Feed) -> None:
        __tracebackhide__ = True
        for index, array in feed.items():
            self.set_tensor(index, array)

    def set_inputs(self, *inputs: Any) -> None:
        """Set every input, in the order of their details."""
        __tracebackhide__ = True
        if len(inputs) != len(self._inputs):
            takes = count(len(self._inputs), "input")
            raise UsageError(f"{self.model.name} takes {takes}, but was given {len(inputs)}")
        for index, value in zip(self._inputs, inputs, strict=True):
            self.set_tensor(index, value)

    def inputs_set(self) -> dict[int, Array]:
        """By tensor index, the inputs whose values the host knows."""
        self._tensors.collect_writes()
        known = self._tensors.known
        return {index: known[index] for index in self._inputs if index in known}

    def as_inputs(self, sample: Any) -> tuple[Any, ...]:
        """The inputs in a sample: an array, a tuple or list of them, or a dict by tensor name."""
        if isinstance(sample, Mapping):
            names = [self.model.subgraphs[0].tensors[index].name for index in self._inputs]
            if set(sample) != set(names):
                raise UsageError(f"the model's inputs are {names}, not {list(sample)}")
            return tuple(sample[name] for name in names)
        return tuple(sample) if isinstance(sample, tuple | list) else (sample,)

    def run(self, *inputs: Any) -> list[Array]:
        """Set the inputs, invoke, and return the outputs."""
        __tracebackhide__ = True
        self.set_inputs(*inputs)
        return self._hand_over(self._await(self._take_off()))

    def run_many(self, samples: Iterable[Any]) -> Iterator[list[Array]]:
        """``run`` each sample, sending ahead so that the link and the board work at once."""
        __tracebackhide__ = True
        return self._stream(samples, lambda sample: self.set_inputs(*self.as_inputs(sample)))

    def _stream(self, samples: Iterable[T], put: Callable[[T], None]) -> Iterator[list[Array]]:
        __tracebackhide__ = True
        mine: deque[_Flight] = deque()
        source, room, problem = iter(samples), 1, None
        while True:
            while problem is None and len(mine) < room:
                try:
                    put(next(source))
                    mine.append(self._take_off())
                except Exception as error:  # It waits its turn, behind the results before it.
                    problem = error
                # A source that is slow, such as a camera, must not hold finished results back.
                if len(mine) > 1 and self._channel.has_reply():
                    break
            if not mine:
                break
            flight = mine.popleft()
            outputs = self._hand_over(self._await(flight))
            size = sum(array.nbytes for array in (*flight.inputs.values(), *outputs))
            room = max(2, min(_SAMPLES_AHEAD, _BYTES_AHEAD // (size + 1)))
            yield outputs
        if problem and not isinstance(problem, StopIteration):
            raise problem

    def time_invokes(self, runs: int) -> list[float]:
        """Milliseconds, by the board's clock, of ``runs`` inferences on the present inputs."""
        __tracebackhide__ = True
        times: list[float] = []
        while (left := runs - len(times)) > 0:
            batch = self._call(
                "time",
                left,
                _TIMING_SECONDS,
                doing="invoke()",
                timeout=self._timeout(None) + _TIMING_SECONDS,
                vital=True,
                check=partial(replies.times, most=left),
            )
            self._tensors.forget(keep=self.inputs_set())
            self._tensors.details.pop("outputs", None)
            self._ran(None, batch[0], len(batch))
            times += batch
        return times

    @property
    def output(self) -> str:
        """What the runtime and its drivers have printed. The middle of a flood is left out."""
        return self._channel.mailbox.output.read().decode(errors="replace")

    def take_output(self) -> str:
        """The part of ``output`` that is new since the last call."""
        return self._channel.mailbox.new_output.take().decode(errors="replace")

    @property
    def closed(self) -> bool:
        """Also after a crash, a timeout or the loss of the link."""
        return self._channel.closed

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.model.name}{', closed' if self.closed else ''}>"

    def _call(
        self,
        verb: str,
        *arguments: Any,
        check: Callable[[Any], T],
        doing: str = "a call",
        timeout: float | None = None,
        vital: bool = False,
    ) -> T:
        """One request, after all that was put off. Any error in a ``vital`` one is a failure."""
        __tracebackhide__ = True
        self._land_all()
        timeout = timeout or (self._first_timeout if vital else self._call_timeout)
        channel, tensors = self._channel, self._tensors
        request = pack_value(channel.number, verb, list(arguments))
        told = channel.ended
        try:
            tensors.collect_writes()
            while tensors.unsent:
                write = ("call", "set_tensor", *tensors.unsent.popitem())
                channel.call(*write, doing=doing, timeout=timeout, check=replies.nothing)
            channel.send(request)
            return channel.receive(doing, timeout, check)
        except (ValueError, TypeError, LookupError, AttributeError):
            raise  # Misuse, which says nothing about the board.
        except Exception as error:
            if not told and (vital or channel.closed):
                raise self._failure(error) from None
            raise

    def _forward(self, method: str, *arguments: Any, check: Callable[[Any], T]) -> T:
        __tracebackhide__ = True
        return self._call("call", method, *arguments, doing=f"{method}()", check=check)

    def _failure(self, error: Exception) -> BaseException:
        self.failures += 1
        return (self.on_failure and self.on_failure(error)) or error

    def _learn(self, index: int) -> None:
        """Fetch a tensor, unless the host knows what it holds."""
        __tracebackhide__ = True
        self._land_all()
        if not self._tensors.knows(index):
            self._tensors.known[index] = self._forward("get_tensor", index, check=replies.tensor)

    def _take_off(self) -> _Flight:
        __tracebackhide__ = True
        tensors, channel = self._tensors, self._channel
        if self.on_inference:
            for index in self._inputs:
                if index not in tensors.known:
                    try:
                        self._learn(index)
                    except ValueError:  # It is empty, or invoke() is about to say what is wrong.
                        continue
        flight = _Flight(self.inputs_set())
        unsent = tensors.unsent
        channel.send(pack(channel.number, ("invoke", tuple(unsent)), list(unsent.values())))
        unsent.clear()
        tensors.forget(keep=dict(flight.inputs))
        self._flights.append(flight)
        return flight

    def _await(self, flight: _Flight) -> list[Array | None]:
        __tracebackhide__ = True
        while flight.outputs is None and flight.error is None:
            self._land()
        if flight.error is not None:
            raise flight.error from None
        assert flight.outputs is not None
        return flight.outputs

    def _land_all(self) -> None:
        held = 0
        while self._flights:
            held += sum(output.nbytes for output in self._land() if output is not None)
            if held > 2 * MAX_BODY:
                self._channel.reject("its replies are larger than the model's outputs")

    def _land(self) -> list[Array | None]:
        """Receive the oldest inference. Its error is kept for whoever waits for it."""
        __tracebackhide__ = True
        flight, tensors = self._flights[0], self._tensors
        told = self._channel.ended
        try:
            outputs, elapsed = self._channel.receive(
                "invoke()", self._timeout(None), self._check_inference
            )
        except Exception as error:
            self._flights.popleft()
            tensors.details.pop("outputs", None)
            flight.error = error
            # One crash is one failure, however many calls come after it.
            if not told:
                flight.error = self._failure(error)
            return []
        self._flights.popleft()
        flight.outputs = outputs
        if not self._flights:
            tensors.computed(self._outputs, outputs)
        fresh = self._ran(None, elapsed)
        if self.on_inference:
            empty = np.empty(0)
            given = [flight.inputs.get(index, empty) for index in self._inputs]
            got = [empty if output is None else output for output in outputs]
            self.on_inference(Inference(None, given, got, fresh))
        return outputs

    def _hand_over(self, outputs: list[Array | None]) -> list[Array]:
        """Copies, which the caller may change."""
        __tracebackhide__ = True
        copies = []
        for index, output in zip(self._outputs, outputs, strict=True):
            if output is None:
                tensor = self.model.subgraphs[0].tensors[index]
                raise ValueError(f"the runtime cannot read {tensor.name!r} ({tensor.type_name})")
            copies.append(output.copy())
        return copies

    def _timeout(self, entry: object) -> float:
        return self._call_timeout if entry in self._warm else self._first_timeout

    def _ran(self, entry: object, elapsed: float | None, runs: int = 1) -> bool:
        """Count inferences, and say whether the first of them began from a fresh state."""
        self._warm.add(entry)
        self.invocations += runs
        if self.first_ms is None:
            self.first_ms = elapsed
        fresh, self._fresh = self._fresh, False
        return fresh
