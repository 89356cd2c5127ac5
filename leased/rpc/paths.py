"""Where the daemon's socket and state are."""

import os
import stat
from pathlib import Path

from leased.errors import BadInput, Denied

HOST_SOCKET = Path("/run/leased/leased.sock")
_MAX_SOCKET_BYTES = 107  # the kernel's limit for a socket's path
_GRPC_SUFFIX = ".grpc"


def configured_socket() -> Path | None:
    """Return the socket of a daemon that somebody set up, whether or not it answers now."""
    named = os.environ.get("LEASED_SOCKET", "").strip()
    if named:
        return checked_socket(named)
    return HOST_SOCKET if HOST_SOCKET.parent.is_dir() else None


def checked_socket(name: str | Path) -> Path:
    """Make a socket's path absolute, and refuse one that is too long to bind."""
    path = Path(os.path.abspath(os.path.expanduser(name)))
    limit = _MAX_SOCKET_BYTES - len(_GRPC_SUFFIX)
    if len(os.fsencode(path)) > limit:
        raise BadInput(f"the socket path {path} is over {limit} bytes: choose a shorter one")
    return path


def grpc_socket(socket: Path) -> Path:
    return socket.with_name(socket.name + _GRPC_SUFFIX)


def log_socket(socket: Path) -> Path:
    return socket.with_name(socket.name + ".log")


def user_socket(name: str = "") -> Path:
    """Return the socket of this user's own daemon, in a folder that nobody else can enter."""
    runtime = Path(os.environ.get("XDG_RUNTIME_DIR", ""))
    # After `su`, the variable can still name the other user's folder.
    if runtime.is_absolute() and runtime.is_dir() and runtime.stat().st_uid == os.getuid():
        folder = runtime / "leased"
    else:  # not TMPDIR, which CI systems set for each job
        folder = Path(f"/tmp/leased-{os.getuid()}")
    return checked_socket(own_folder(folder, "set XDG_RUNTIME_DIR") / f"{name or 'leased'}.sock")


def own_folder(folder: Path, remedy: str = "set TMPDIR") -> Path:
    """Make the folder if need be, and check that it is not another user's."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode):
        raise Denied(f"{folder} is not your own folder: remove it, or {remedy}")
    return folder


def _user_base(variable: str, default: str) -> Path:
    base = Path(os.environ.get(variable, ""))
    return (base if base.is_absolute() else Path(os.path.expanduser(default))) / "leased"


def user_cache_dir() -> Path:
    return _user_base("XDG_CACHE_HOME", "~/.cache")


def user_state_dir() -> Path:
    """Return the state folder of this user's daemon. It has the host's name, as hosts may share a home."""
    return _user_base("XDG_STATE_HOME", "~/.local/state") / os.uname().nodename


def state_lock(state_dir: Path) -> Path:
    """Return the file that the folder's daemon locks, and in which it writes its socket's path."""
    return state_dir / "daemon.lock"
