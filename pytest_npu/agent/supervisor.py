"""The agent's main process: it imports the runtime once, and forks a child for each model.

It never calls the runtime and never waits for a child, so it can always send a heartbeat, kill a
child that hangs, and notice that the host is gone.
"""

from __future__ import annotations

import ctypes
import faulthandler
import gc
import importlib
import json
import os
import select
import signal
import sys
import time
from contextlib import suppress
from functools import partial
from typing import Any, Callable, NoReturn

from . import frames
from .backends import import_runtime
from .frames import READ_SIZE, Outbox, Splitter, Transcript, frame, write_all

#: What a child may print between two heartbeats, or two replies, before the middle is left out.
_OUTPUT_BYTES = 128 << 10
_WAKE_SIGNALS = (signal.SIGCHLD, signal.SIGALRM)
_STOP_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
_PR_SET_PDEATHSIG = 1


class ModelProcess:
    """A child that holds one model, with the pipes for its requests, replies and output."""

    def __init__(self, channel: int, pid: int, requests: int, replies: int, output: int) -> None:
        self.channel, self.pid, self.replies, self.output = channel, pid, replies, output
        self.outbox = Outbox(requests)
        self.splitter = Splitter()
        self.unsent = Transcript(_OUTPUT_BYTES)
        self.printed = 0
        os.set_blocking(replies, False)
        os.set_blocking(output, False)

    def kill(self) -> None:
        """Kill the process and any that it has started."""
        with suppress(OSError):
            os.killpg(self.pid, signal.SIGKILL)


class Supervisor:
    """Passes frames between the host and the children, and starts and ends the children."""

    def __init__(self, source: int, sink: int, serve: Callable[..., None]) -> None:
        self._source, self._sink, self._serve = source, sink, serve
        self._splitter = Splitter()
        self._children: dict[int, ModelProcess] = {}
        self._poll = select.poll()
        self._handlers: dict[int, Callable[[], object]] = {}
        self._prctl = getattr(ctypes.CDLL(None), "prctl", None)
        self._wakeup = os.pipe()
        os.set_blocking(self._wakeup[1], False)
        signal.set_wakeup_fd(self._wakeup[1], warn_on_full_buffer=False)
        for number in _WAKE_SIGNALS:
            signal.signal(number, lambda *_: None)
        for number in _STOP_SIGNALS:
            signal.signal(number, lambda *_: sys.exit(1))
        self._watch(self._wakeup[0], self._wake)
        self._watch(source, self._read_host)

    def run(self) -> None:
        """Serve until the host disconnects, then kill every child."""
        poll, handlers = self._poll.poll, self._handlers
        # A timeout on each poll would cost every inference more than this does.
        signal.setitimer(signal.ITIMER_REAL, frames.BEAT_SECONDS, frames.BEAT_SECONDS)
        try:
            while True:
                # A child's output is watched after its replies. Going backwards therefore sends
                # what it printed during a request before the reply to that request.
                for fd, _ in poll()[::-1]:
                    if fd in handlers:
                        handlers[fd]()
        except (EOFError, ConnectionError):
            pass
        finally:
            self._end_children()

    def _end_children(self) -> None:
        for child in self._children.values():
            child.kill()
        # In a container there may be no init to collect them. One stuck in a driver is given up.
        deadline = time.monotonic() + 2
        with suppress(ChildProcessError):
            while time.monotonic() < deadline:
                if not os.waitpid(-1, os.WNOHANG)[0]:
                    time.sleep(0.002)

    def _watch(self, fd: int, handler: Callable[[], object], event: int = select.POLLIN) -> None:
        self._handlers[fd] = handler
        self._poll.register(fd, event)

    def _unwatch(self, fd: int) -> None:
        if self._handlers.pop(fd, None):
            self._poll.unregister(fd)

    def _wake(self) -> None:
        if signal.SIGALRM in os.read(self._wakeup[0], READ_SIZE):
            self._beat()
        self._reap()

    def _beat(self) -> None:
        for child in self._children.values():
            child.printed = 0
            self._send_output(child)
        write_all(self._sink, frame(frames.BEAT, 0))

    def _read_host(self) -> None:
        data = os.read(self._source, READ_SIZE)
        if not data:
            raise EOFError
        for kind, channel, whole in self._splitter.feed(data):
            child = self._children.get(channel)
            if child is None:
                # Anything else is for a child that has died, as the host is about to hear.
                if kind == frames.SPAWN:
                    self._spawn(channel, whole[frames.HEADER.size :])
            elif kind == frames.KILL:
                child.kill()
            elif not child.outbox.send(whole):
                self._watch(child.outbox.fd, partial(self._feed, child), select.POLLOUT)

    def _feed(self, child: ModelProcess) -> None:
        child.outbox.flush()
        if not child.outbox.waiting:
            self._unwatch(child.outbox.fd)

    def _read(self, fd: int) -> bytes:
        try:
            data = os.read(fd, READ_SIZE)
        except BlockingIOError:
            return b""
        if not data:
            self._unwatch(fd)
        return data

    def _read_replies(self, child: ModelProcess) -> bool:
        # Only whole frames are passed on, so a child that dies in mid-reply corrupts no stream.
        data = self._read(child.replies)
        try:
            replies = child.splitter.feed(data)
        except frames.WireError as error:
            child.unsent.add(f"\nThe runtime wrote to the agent's pipe: {error}\n".encode())
            child.kill()
            return False
        # It may have printed since the poll, or more than was sent at once.
        if len(replies) > 1 or (replies and child.printed > _OUTPUT_BYTES):
            self._drain(self._read_output, child)
            self._send_output(child)
        for _, _, whole in replies:
            write_all(self._sink, whole)
        return bool(data)

    def _read_output(self, child: ModelProcess) -> bool:
        data = self._read(child.output)
        child.unsent.add(data)
        child.printed += len(data)
        # Send it at once, unless it is a flood: the kernel may be about to crash.
        if child.printed <= _OUTPUT_BYTES:
            self._send_output(child)
        return bool(data)

    def _send_output(self, child: ModelProcess) -> None:
        if child.unsent:
            write_all(self._sink, frame(frames.OUTPUT, child.channel, child.unsent.take()))

    @staticmethod
    def _drain(read: Callable[[ModelProcess], bool], child: ModelProcess) -> None:
        """Empty a pipe, but do not follow a writer that never stops."""
        for _ in range(16):
            if not read(child):
                break

    def _reap(self) -> None:
        for child in list(self._children.values()):
            pid, status = os.waitpid(child.pid, os.WNOHANG)
            if not pid:
                continue
            child.kill()
            del self._children[child.channel]
            self._drain(self._read_output, child)
            self._drain(self._read_replies, child)
            self._send_output(child)
            for fd in (child.outbox.fd, child.replies, child.output):
                self._unwatch(fd)
                os.close(fd)
            code = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
            write_all(self._sink, frame(frames.EXIT, child.channel, _exit_reason(code).encode()))

    def _spawn(self, channel: int, restart: bytes) -> None:
        fds: list[int] = []
        parent = os.getpid()
        try:
            for _ in range(3):
                fds += os.pipe()
            pid = os.fork()
        except OSError as error:
            for fd in fds:
                os.close(fd)
            write_all(self._sink, frame(frames.EXIT, channel, f"could not start: {error}".encode()))
            return
        its_requests, requests, replies, its_replies, output, its_output = fds
        if pid == 0:
            serve = partial(self._serve, channel, its_requests, its_replies, restart)
            self._run_child(parent, serve, its_output, {*fds} - {its_requests, its_replies})
        with suppress(OSError):  # Both sides do this, since either may run first.
            os.setpgid(pid, pid)
        for fd in (its_requests, its_replies, its_output):
            os.close(fd)
        child = self._children[channel] = ModelProcess(channel, pid, requests, replies, output)
        self._watch(replies, partial(self._read_replies, child))
        self._watch(output, partial(self._read_output, child))

    def _run_child(
        self, parent: int, serve: Callable[[], None], output: int, unused: set[int]
    ) -> NoReturn:
        status = 1
        try:
            os.setpgid(0, 0)
            if self._prctl:  # For when the supervisor is killed outright.
                self._prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
            signal.set_wakeup_fd(-1)
            for number in (*_WAKE_SIGNALS, *_STOP_SIGNALS):
                signal.signal(number, signal.SIG_DFL)
            os.dup2(output, 1)
            os.dup2(output, 2)
            others = [self._source, self._sink, *self._wakeup, *unused]
            for child in self._children.values():
                others += (child.outbox.fd, child.replies, child.output)
            for fd in others:
                os.close(fd)
            if os.getppid() == parent:
                serve()
            status = 0
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(status)


def _exit_reason(code: int) -> str:
    """In words, since the host may number its signals differently. Empty for a clean exit."""
    if code >= 0:
        return f"exited with status {code}" if code else ""
    try:
        return f"was killed by {signal.Signals(-code).name}"
    except ValueError:
        return f"was killed by signal {-code}"


def _serve(runtime: Any, channel: int, requests: int, replies: int, restart: bytes) -> None:
    """Serve one model. ``restart`` first starts a new Python, for variables like LD_PRELOAD."""
    if restart:
        wanted = json.loads(restart)
        os.dup2(requests, 0)
        os.set_inheritable(replies, True)
        command = [sys.executable, "-u", "-c", wanted["boot"]]
        command += [runtime.__name__, str(channel), str(replies)]
        os.execve(sys.executable, command, {**os.environ, **wanted["env"]})
    from .worker import serve

    serve(runtime, channel, requests, replies)


def resume() -> None:
    """Continue in the new Python that ``_serve`` started, and tell the host when it is ready."""
    from .codec import pack_value

    name, channel, replies = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    requests = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.set_inheritable(replies, False)
    runtime = importlib.import_module(name)
    write_all(replies, pack_value(channel, "value", None))
    _serve(runtime, channel, requests, replies, b"")
    os._exit(0)


def main(greeting: bytes, patience: int) -> None:
    # The wire moves off the standard streams before any library can print to them.
    source, sink = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    os.set_blocking(sink, True)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # A mask is inherited.
    # Threads do not survive a fork, and nothing here multiplies matrices with numpy.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    signal.alarm(patience)  # An import that hangs must not outlast the host's wait for it.
    faulthandler.enable()
    runtime, about = import_runtime()
    faulthandler.disable()
    signal.alarm(0)
    hello = {"python": sys.version.split()[0], "runtime" if runtime else "missing": about}
    write_all(sink, greeting + json.dumps(hello).encode() + b"\n")
    if runtime:
        importlib.import_module(".worker", __package__)  # Once, rather than in each child.
        # Otherwise a child's first collection would touch, and so copy, every page it inherited.
        gc.freeze()
        Supervisor(source, sink, partial(_serve, runtime)).run()
    os._exit(0)
