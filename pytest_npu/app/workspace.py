"""A program's temporary folder on the board, and the files that go to it and come back."""

from __future__ import annotations

import contextlib
import posixpath
import re
import secrets
import shlex
import tarfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from shlex import quote
from typing import IO

from pytest_npu.board.link import Link
from pytest_npu.board.shell_framing import end_process
from pytest_npu.errors import BoardError
from pytest_npu.model.model import MAX_MODEL_BYTES
from pytest_npu.tap import Record, read_record
from pytest_npu.tap.reader import MAX_GRAPH_BYTES, MAX_SAMPLE_BYTES

_RECORD_FILE = re.compile(r"run|graph-\d{1,3}|sample-\d{1,3}-\d{1,2}")
#: Seconds for one copy from the board.
_COPY_SECONDS = 600
#: By an ELF header's class and machine, as ``od -b`` prints them.
_MACHINES = {("002", "267"): "aarch64", ("002", "076"): "x86_64", ("001", "050"): "32-bit Arm"}


def machine_of(link: Link) -> str:
    """The processor that the board's programs are built for. The kernel's may be a wider one."""
    dump = link.run("dd if=/proc/self/exe bs=20 count=1 | od -b").stdout
    header = re.findall(r"\b[0-7]{3}\b", dump)
    known = _MACHINES.get((header[4], header[18])) if len(header) == 20 else None
    return known or link.run("uname -m").stdout.strip()


class Workspace:
    """``link`` reaches the board's own OS, whose ``/tmp`` a container shares."""

    def __init__(self, link: Link, *, for_container: bool) -> None:
        self._link = link
        parent = "/tmp" if for_container else link.run('echo "${TMPDIR:-/tmp}"').stdout.strip()
        #: Tells this run's processes and events from any other's.
        self.mark = secrets.token_hex(8)
        self.root = posixpath.join(parent, f"pytest-npu-app-{self.mark}")
        # The program may run as any user, so all may write here who know the unlisted name.
        self._inner = f"{self.root}/{secrets.token_hex(8)}"
        self.work, self.record = f"{self._inner}/work", f"{self._inner}/record"
        self.tap = f"{self._inner}/tap.so"

    def fill(self, files: Mapping[str, Path], tap: Path | None) -> None:
        """Make the folder. ``files`` are by their paths in the working folder."""
        folders = {posixpath.dirname(f"{self.work}/{name}") for name in files}
        paths = shlex.join([self.work, self.record, *sorted(folders)])
        self._run(f"mkdir -m 711 {quote(self.root)} && umask 0 && mkdir -p {paths}")
        for name, path in files.items():
            self._link.put(path, f"{self.work}/{name}")
        if tap:
            self._link.put(tap, self.tap)
        self._run(f"chmod -R a+rX,u+w {quote(self._inner)}")

    def _run(self, command: str) -> None:
        if not (result := self._link.run(command)).ok:
            raise BoardError(f"cannot make a working folder on the board: {result.stderr.strip()}")

    def fetch_record(self, folder: Path) -> Record:
        """Copy the tap's files into a folder of the host, and read them."""
        room = MAX_GRAPH_BYTES + MAX_SAMPLE_BYTES
        try:
            with (
                _output_of(self._link, f"cd {quote(self.record)} && tar cf - .") as pipe,
                tarfile.open(fileobj=pipe, mode="r|") as archive,
            ):
                for entry in archive:
                    if (room := room - entry.size - tarfile.BLOCKSIZE) < 0:
                        return Record(("the tap's record is too large",))
                    name = entry.name.removeprefix("./")
                    wanted = entry.isfile() and _RECORD_FILE.fullmatch(name)
                    if wanted and (content := archive.extractfile(entry)):
                        (folder / name).write_bytes(content.read())
        except tarfile.TarError as error:
            return Record((f"the tap's record could not be copied with tar: {error}",))
        return read_record(folder)

    def remove(self) -> None:
        with contextlib.suppress(BoardError):
            self._link.run(f"rm -rf {quote(self.root)}")


def fetch_file(link: Link, path: str) -> bytes:
    """A regular file of the board that is no larger than a model, or else nothing."""
    data = bytearray()
    with _output_of(link, f"test -f {quote(path)} && exec cat < {quote(path)}") as pipe:
        while chunk := pipe.read(1 << 20):
            data += chunk
            if len(data) > MAX_MODEL_BYTES:
                return b""
    return bytes(data)


@contextlib.contextmanager
def _output_of(link: Link, command: str) -> Iterator[IO[bytes]]:
    """A command's output as it arrives. It ends early if the board stops sending."""
    mark = secrets.token_hex(8)
    process = link.spawn(f"exec 2>/dev/null; echo; echo {mark}; {command}")
    watchdog = threading.Timer(_COPY_SECONDS, process.kill)
    watchdog.start()
    try:
        assert process.stdout
        # A login may print a banner first.
        while process.stdout.readline(4096) not in (f"{mark}\n".encode(), b""):
            pass
        yield process.stdout
    finally:
        watchdog.cancel()
        end_process(process)
