"""What /proc and pidfds say about other processes, any of which may end at any moment."""

import contextlib
import ctypes
import fcntl
import os
import select
import signal
import struct
from functools import cache
from pathlib import Path

import psutil

from profd.daemon.peers import Peer

_libc = ctypes.CDLL(None)
_SYS_PIDFD_OPEN = 434  # not every build of Python has os.pidfd_open
_SYS_PIDFD_GETFD = 438
_PIDFD_GET_INFO = 0xC040FF0B  # an ioctl
_PIDFD_INFO_EXIT = 8  # the bit of its mask that asks for the exit status
_PIDFD_INFO = struct.Struct("Q52xi")  # the mask and the exit status, of struct pidfd_info

# Indices into the result of _stat_fields.
_STATE = 0
_PARENT = 1
_FLAGS = 6
_START_TIME = 19
_PENDING_SIGNALS = 28
_EXIT_STATUS = 49

_PF_EXITING = 0x4  # in a process's flags
_PF_SIGNALED = 0x400


@cache
def boot_id() -> str:
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""


def _stat_fields(pid: int) -> list[bytes]:
    """Returns the fields of /proc/PID/stat after the name, which may itself hold spaces."""
    with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
        return file.readall().rpartition(b")")[2].split()


def start_time(pid: int) -> int | None:
    """Returns clock ticks after boot. Unlike psutil's time, this ignores the wall clock."""
    try:
        return int(_stat_fields(pid)[_START_TIME])
    except (OSError, IndexError):
        return None


def start_time_and_parent(pid: int) -> tuple[int, int] | None:
    """Returns what `start_time` does, and the pid of the parent, which is 0 if there is none."""
    try:
        fields = _stat_fields(pid)
        return int(fields[_START_TIME]), int(fields[_PARENT])
    except (OSError, IndexError):
        return None


def pid_namespace(pid: int | str) -> int | None:
    """Returns the inode of a process's PID namespace, if we may see it."""
    try:
        return os.stat(f"/proc/{pid}/ns/pid").st_ino
    except OSError:
        return None


def pids_in_namespaces(pid: int) -> list[bytes]:
    """Returns a process's pid in each namespace, from ours inward. Any user may read these."""
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_bytes().splitlines():
            if line.startswith(b"NSpid:"):
                return line.split()[1:]
    return []


def _descriptor_from_syscall(number: int, *arguments: int) -> int | None:
    descriptor = _libc.syscall(number, *arguments, 0)
    return descriptor if descriptor >= 0 else None


def open_pidfd(pid: int) -> int | None:
    return _descriptor_from_syscall(_SYS_PIDFD_OPEN, pid)


def copy_descriptor(pid: int, number: int) -> int | None:
    """Duplicates another process's descriptor into ours, if we are allowed to."""
    if (pidfd := open_pidfd(pid)) is None:
        return None
    try:
        return _descriptor_from_syscall(_SYS_PIDFD_GETFD, pidfd, number)
    finally:
        os.close(pidfd)


def has_exited(pidfd: int) -> bool:
    poller = select.poll()
    poller.register(pidfd, select.POLLIN)
    return bool(poller.poll(0))


def wait_status(pidfd: int, peer: Peer) -> int | None:
    """Returns the status of a process that has ended, as waitpid() would.

    Before Linux 6.15 it is known only until the process's parent reaps it.
    """
    with contextlib.suppress(OSError, IndexError):
        fields = _stat_fields(peer.pid)
        if fields[_STATE] == b"Z" and int(fields[_START_TIME]) == peer.started:
            return int(fields[_EXIT_STATUS])
    with contextlib.suppress(OSError):
        request = _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0)
        known, status = _PIDFD_INFO.unpack(fcntl.ioctl(pidfd, _PIDFD_GET_INFO, request))
        return status if known & _PIDFD_INFO_EXIT else None
    return None


def exists(pid: int) -> bool:
    """Unlike the other functions here, this also sees a process that /proc hides from us."""
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


def is_alive(pid: int, started: int | None) -> bool:
    return started is not None and start_time(pid) == started


def is_dying(peer: Peer) -> bool:
    """Whether it has been killed or has begun to exit, if it has not gone altogether."""
    try:
        fields = _stat_fields(peer.pid)
        is_killed = int(fields[_PENDING_SIGNALS]) >> (signal.SIGKILL - 1) & 1
        return bool(is_killed or int(fields[_FLAGS]) & (_PF_EXITING | _PF_SIGNALED))
    except (OSError, IndexError):
        return True


def is_pid_reused(peer: Peer) -> bool:
    """Whether the peer's pid now belongs to a different process."""
    return peer.started is not None and start_time(peer.pid) not in (None, peer.started)


def is_running(peer: Peer) -> bool:
    """The fallback for kernels that have no pidfd. When in doubt, it answers yes."""
    try:
        is_same = not is_pid_reused(peer)
        process = psutil.Process(peer.pid)
        # A main thread that has exited is a zombie while the others go on.
        return is_same and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.NoSuchProcess:
        return False
    except (psutil.Error, OSError):
        return True


def verify_claimed_pid(peer: Peer, pid: int, descriptor: int, memory: os.stat_result) -> Peer:
    """Gives `peer` the pid that it claims, if that process has `memory` open as `descriptor`."""
    started = start_time(pid)
    with contextlib.suppress(OSError):
        if pid != os.getpid() and os.path.samestat(os.stat(f"/proc/{pid}/fd/{descriptor}"), memory):
            return peer._replace(pid=pid, started=started, namespace=pid_namespace(pid))
    return peer


def command_and_environment(pid: int) -> tuple[list[str], dict[str, str]]:
    """Either is empty if it cannot be read. This blocks while the process's memory is locked."""

    def strings(name: str) -> list[str]:
        try:
            block = Path(f"/proc/{pid}/{name}").read_bytes()
        except OSError:
            return []
        return block.rstrip(b"\0\n").decode(errors="replace").split("\0") if block else []

    variables = (variable.partition("=") for variable in strings("environ"))
    return strings("cmdline") or strings("comm"), {name: value for name, _, value in variables}


def still_maps(pid: int, inode: int) -> bool:
    """Whether a process still maps a file, as it does not after exec. This too can block."""
    try:
        maps = Path(f"/proc/{pid}/maps").read_bytes()
    except OSError:
        return True
    # With no maps at all it has not called exec: it is dying, or only its main thread has ended.
    return not maps or b" %d " % inode in maps
