"""All that the Python layer does otherwise on Windows than on Unix: nameless files, child processes and signals."""

from __future__ import annotations

import errno
import math
import mmap
import os
import selectors
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from multiprocessing import reduction
from typing import IO, Any, cast

# A wait on a socket that reaches its limit raises one of these.
TIMEOUTS = (BlockingIOError, TimeoutError)


def anonymous_file() -> IO[bytes]:
    """A small file that other processes can share, and that nothing outlives. On Linux it needs no writable folder."""
    return open(os.memfd_create("rollstore"), "r+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """Both ends block, whatever default timeout the program has set. On Windows they are TCP on the loopback."""
    ends = socket.socketpair()
    for end in ends:
        end.setblocking(True)
        if sys.platform == "win32":
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return ends


def limit_waits(end: socket.socket, seconds: float | None) -> None:
    """Have a blocking socket give up each read and write after so long."""
    whole = math.ceil(min(seconds or 0, 1e6))
    limit = struct.pack("L", 1000 * whole) if sys.platform == "win32" else struct.pack("ll", whole, 0)
    try:
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
            end.setsockopt(socket.SOL_SOCKET, option, limit)
    except OSError as error:
        # macOS and the BSDs refuse once the other end has closed. Then no read or write waits anyway.
        if error.errno not in (errno.EINVAL, errno.ECONNRESET):
            raise


if sys.platform == "win32":
    import ctypes
    import msvcrt

    Selector = selectors.SelectSelector
    # Only this signal wakes a sleeping main thread. A worker gets none from the console: it has a group of its own.
    END_SIGNAL = signal.SIGINT
    _POSITIONS = threading.Lock()
    _BEYOND_THE_END = 1 << 40

    def register_at_fork(**hooks: Any) -> None:
        pass

    def read_at(descriptor: int, size: int, offset: int) -> bytes:
        """The file's position may move."""
        with _POSITIONS:
            os.lseek(descriptor, offset, os.SEEK_SET)
            return os.read(descriptor, size)

    def write_at(descriptor: int, content: bytes, offset: int) -> int:
        with _POSITIONS:
            os.lseek(descriptor, offset, os.SEEK_SET)
            return os.write(descriptor, content)

    def map_file(descriptor: int, size: int) -> mmap.mmap:
        """A writable map of a file, which grows to this size. Windows lets only a new map extend a mapped file."""
        return mmap.mmap(descriptor, size)

    class AppendFile:
        """A nameless file that this process, and those that it spawns, append to."""

        def __init__(self) -> None:
            with tempfile.TemporaryFile() as file:
                self._owner = os.dup(file.fileno())  # Once this is closed, no one else can open the file.
                self.__setstate__(file.name)

        def __getstate__(self) -> Any:
            return self._name

        def __setstate__(self, name: Any) -> None:
            """Python shares the right to delete only with O_TEMPORARY, whose first close bars all later opens."""
            create = ctypes.WinDLL("kernel32", use_last_error=True).CreateFileW
            create.restype = ctypes.c_ssize_t
            read_and_write, share_all, open_existing = ctypes.c_uint32(0xC000_0000), 7, 3
            if (handle := create(name, read_and_write, share_all, None, open_existing, 0, None)) == -1:
                raise ctypes.WinError(ctypes.get_last_error())
            self._name, self.descriptor = name, msvcrt.open_osfhandle(handle, os.O_APPEND | os.O_NOINHERIT)

        def append(self, content: bytes) -> None:
            """The C library seeks and then writes, so processes take turns."""
            with _POSITIONS:
                while not self._lock(msvcrt.LK_NBLCK):
                    time.sleep(0.001)
                try:
                    os.write(self.descriptor, content)
                finally:
                    self._lock(msvcrt.LK_UNLCK)

        def _lock(self, mode: int) -> bool:
            os.lseek(self.descriptor, _BEYOND_THE_END, os.SEEK_SET)
            try:
                msvcrt.locking(self.descriptor, mode, 1)
            except PermissionError:
                return False
            return True

    def handle_of(descriptor: int) -> int:
        """The number under which a child knows a file."""
        return msvcrt.get_osfhandle(descriptor)

    def start_python(
        arguments: Sequence[str], link: socket.socket, handles: Sequence[int], env: Mapping[str, str]
    ) -> subprocess.Popen[bytes]:
        """A socket cannot be inherited, so it comes through standard input.

        A virtual environment's python.exe only starts the real one, and is left out, as multiprocessing does.
        """
        for handle in handles:
            os.set_handle_inheritable(handle, True)
        try:
            process = subprocess.Popen(
                [getattr(sys, "_base_executable", sys.executable), *arguments],
                stdin=subprocess.PIPE,
                env={**env, "__PYVENV_LAUNCHER__": sys.executable},
                startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": list(handles)}),
                creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,
            )
        finally:
            for handle in handles:
                os.set_handle_inheritable(handle, False)
        with cast(IO[bytes], process.stdin) as pipe:
            pipe.write(link.share(process.pid))
        return process

    def adopt(link: int, handles: Sequence[int]) -> list[int]:
        """In the child: the socket's number and the files' descriptors, which its own children do not inherit."""
        link = socket.fromshare(sys.stdin.buffer.read()).detach()
        for handle in (link, *handles):
            os.set_handle_inheritable(handle, False)
        return [link, *(msvcrt.open_osfhandle(handle, os.O_NOINHERIT) for handle in handles)]

    @contextmanager
    def signals_blocked() -> Iterator[None]:
        yield

    def unblock_signals() -> None:
        pass

    def signal_main_thread() -> None:
        signal.raise_signal(END_SIGNAL)

    def is_parent(pid: int) -> bool:
        """Windows goes on naming a dead parent. Its death shows in the connection, which no one else has."""
        return True

    def how_it_ended(code: int) -> tuple[str, bool]:
        """The words for an exit code, and whether a want of memory is a likely cause."""
        return f"crashed with status 0x{code:X}" if code >> 30 == 3 else f"exited with code {code}", False

else:
    import fcntl

    Selector = selectors.PollSelector
    END_SIGNAL = signal.SIGTERM
    register_at_fork, read_at, write_at = os.register_at_fork, os.pread, os.pwrite

    def map_file(descriptor: int, size: int) -> mmap.mmap:
        if os.fstat(descriptor).st_size < size:
            os.ftruncate(descriptor, size)
        return mmap.mmap(descriptor, size)

    class AppendFile:
        def __init__(self) -> None:
            with anonymous_file() as file:
                fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
                self.descriptor = os.dup(file.fileno())

        def __getstate__(self) -> Any:
            return reduction.DupFd(self.descriptor)

        def __setstate__(self, duplicate: Any) -> None:
            self.descriptor = duplicate.detach()

        def append(self, content: bytes) -> None:
            os.write(self.descriptor, content)

    def handle_of(descriptor: int) -> int:
        return descriptor

    def start_python(
        arguments: Sequence[str], link: socket.socket, handles: Sequence[int], env: Mapping[str, str]
    ) -> subprocess.Popen[bytes]:
        inherited = link.fileno(), *handles
        return subprocess.Popen([sys.executable, *arguments], stdin=subprocess.DEVNULL, pass_fds=inherited, env=env)

    def adopt(link: int, handles: Sequence[int]) -> list[int]:
        for descriptor in (link, *handles):
            os.set_inheritable(descriptor, False)
        return [link, *handles]

    @contextmanager
    def signals_blocked() -> Iterator[None]:
        """Ctrl-C goes to the whole process group. A child that starts here gets no signal until it unblocks them."""
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, END_SIGNAL})
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def unblock_signals() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT, END_SIGNAL})

    def signal_main_thread() -> None:
        signal.pthread_kill(threading.main_thread().ident or 0, END_SIGNAL)

    def is_parent(pid: int) -> bool:
        return os.getppid() == pid

    def how_it_ended(code: int) -> tuple[str, bool]:
        if code >= 0:
            return f"exited with code {code}", False
        name = next((known.name for known in signal.Signals if known == -code), "unnamed")
        return f"was killed by signal {-code} ({name})", code == -signal.SIGKILL
