"""Where the daemon's socket and state are."""

import os
import stat
from pathlib import Path

from leased.errors import BadInput, Denied

HOST_SOCKET = Path("/run/leased/leased.sock")
_MAX_SOCKET_BYTES = 107
_GRPC_SUFFIX = ".grpc"


def configured_socket() -> Path | None:
    """The socket of a daemon that somebody set up, whether or not it answers now."""
    named = os.environ.get("LEASED_SOCKET", "").strip()
    if named:
        return checked_socket(named)
    return HOST_SOCKET if HOST_SOCKET.parent.is_dir() else None


def checked_socket(name: str | Path) -> Path:
    path = Path(os.path.abspath(os.path.expanduser(name)))
    limit = _MAX_SOCKET_BYTES - len(_GRPC_SUFFIX)
    if len(os.fsencode(path)) > limit:
        raise BadInput(f"the socket path {path} is over {limit} bytes: choose a shorter one")
    return path


def grpc_socket(socket: Path) -> Path:
    return socket.with_name(socket.name + _GRPC_SUFFIX)


def log_socket(socket: Path) -> Path:
    return socket.with_name(socket.name + ".log")


def user_socket() -> Path:
    """The socket of this user's own daemon, in a folder that nobody else can enter."""
    runtime = Path(os.environ.get("XDG_RUNTIME_DIR", ""))
    # After `su`, the variable can still name the other user's folder.
    if runtime.is_absolute() and runtime.is_dir() and runtime.stat().st_uid == os.getuid():
        folder = runtime / "leased"
    else:  # not TMPDIR, which CI systems set for each job
        folder = Path(f"/tmp/leased-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode):
        raise Denied(f"{folder} is not your own folder: remove it, or set XDG_RUNTIME_DIR")
    return checked_socket(folder / "leased.sock")


def user_state_dir() -> Path:
    """Named for the host, since hosts may share a home folder."""
    base = Path(os.environ.get("XDG_STATE_HOME", ""))
    if not base.is_absolute():
        base = Path(os.path.expanduser("~/.local/state"))
    return base / "leased" / os.uname().nodename


def state_lock(state_dir: Path) -> Path:
    """Locked by the daemon that uses the folder, and holds the path of its socket."""
    return state_dir / "daemon.lock"
