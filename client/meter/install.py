"""Put the meter between the driver and this process, and between the driver and its children.

Each tenant has a copy of the library in a folder of its own, with two paths written into it: the real
driver's, and that of the tenant's page. A child finds it through LD_LIBRARY_PATH.
"""

import contextlib
import ctypes
import os
import shutil
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from leased.client.cuda import LIBRARY, NVML
from leased.errors import Denied
from leased.rpc.paths import own_folder, user_cache_dir

PAGES = Path("/dev/shm")  # on overlayfs, as in Docker's /tmp, a mapping would not keep its lock
PREFIX = "leased-meter-"
MOST_PATH_BYTES = 1000  # the room that native/build.py leaves in the library for a path
ABANDONED_SECONDS = 3600  # a command may outlive its tenant, and start CUDA only later
_OWN_SYMBOL = "leased_meter_use_page"

_loaded: list[ctypes.CDLL] = []  # a process has one at most, for life


class Unmetered(Exception):
    """The meter cannot be used. The message says why."""


class Files(NamedTuple):
    """The paths of a tenant's folder of libraries, and of its page."""

    folder: str
    page: str


def template(kind: str = "meter") -> bytes:
    """A compiled library (meter, alias or view), before a tenant's paths are written into it."""
    machine = os.uname().machine
    try:
        return Path(__file__).with_name(f"{kind}-{machine}.bin").read_bytes()
    except FileNotFoundError:
        raise Unmetered(f"this installation was built without a meter for {machine}") from None


def write(driver: str, nvml: str = "", socket_suffix: str = "") -> Files:
    """Write a tenant's libraries, given the real ones' paths. Without NVML's, there is no view.

    With `socket_suffix`, the meter asks for its page at a socket: the page's path plus that suffix.
    """
    meter, alias, view = template(), template("alias"), template("view")
    try:
        base = _base_folder()
        _remove_abandoned(base)
        folder = Path(tempfile.mkdtemp(prefix=PREFIX, dir=base))
        files = Files(str(folder), str(PAGES / folder.name))
        (folder / LIBRARY).write_bytes(_with_paths(meter, driver, files.page + socket_suffix))
        (folder / "libcuda.so").write_bytes(alias)  # Numba asks for this name first
        if nvml:
            (folder / NVML).write_bytes(_with_paths(view, nvml, files.page))
    except (OSError, Denied) as error:
        raise Unmetered(f"its library cannot be written: {error}") from None
    return files


def _with_paths(library: bytes, real: str, page: str) -> bytes:
    image = bytearray(library)
    paths = {b"DRIVER-NEEDED@": real, b"@DRIVER-PATH@": real, b"@PAGE-PATH@": page}
    for mark, text in paths.items():
        at = image.index(mark)
        path = os.fsencode(text) + b"\0"
        if len(path) > MOST_PATH_BYTES:
            raise Unmetered(f"the driver's path is over {MOST_PATH_BYTES} bytes long")
        image[at : at + len(path)] = path
    return bytes(image)


def _base_folder() -> Path:
    """The folder that holds this user's tenants' folders.

    Nobody else may write there, since a folder's name outlives it in children's variables.
    """
    place = tempfile.gettempdir()
    if not (os.statvfs(place).f_flag & os.ST_NOEXEC or any(mark in place for mark in ":;$")):
        with contextlib.suppress(Denied):  # another user may have the name, as a container's root
            return own_folder(Path(place, f"{PREFIX}{os.getuid()}"))
    return own_folder(user_cache_dir())


def remove(files: Files) -> None:
    shutil.rmtree(files.folder, ignore_errors=True)
    for path in Path(files.page), *PAGES.glob(f"{Path(files.page).name}.*"):  # with any sockets
        with contextlib.suppress(OSError):
            path.unlink()


def _remove_abandoned(base: Path) -> None:
    """Remove what killed tenants have left. A page is locked while any process has it mapped."""
    import fcntl  # not on Windows, where the plugin loads and does nothing

    for page in PAGES.glob(f"{PREFIX}*"):
        with contextlib.suppress(OSError):
            found = page.lstat()
            if found.st_uid == os.getuid() and time.time() - found.st_mtime > ABANDONED_SECONDS:
                with page.open("rb") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    remove(Files(str(base / page.name), str(page)))


def is_loaded() -> bool:
    """Whether this process has a meter. It may be a parent's, which the loader has found by name."""
    return bool(_loaded or _inherited_meter())


def _inherited_meter() -> ctypes.CDLL | None:
    with contextlib.suppress(OSError):
        if hasattr(library := ctypes.CDLL(LIBRARY, os.RTLD_NOLOAD), _OWN_SYMBOL):
            return library
    return None


def load(files: Files) -> ctypes.CDLL:
    """Return this process's meter, which is loaded from `files` unless it has one."""
    if not _loaded:
        _loaded.append(_inherited_meter() or _load_by_path(files))
        _loaded[0].leased_meter_waited_ms.restype = ctypes.c_uint64
    return _loaded[0]


def waited_seconds() -> float:
    """How long all growths have waited so far, of this process's tenant or of the enclosing one."""
    return float(_loaded[0].leased_meter_waited_ms() / 1000) if _loaded else 0.0


def _load_by_path(files: Files) -> ctypes.CDLL:
    """Load the meter under both its names. The loader read LD_LIBRARY_PATH too early to find it."""
    try:
        library = ctypes.CDLL(os.path.join(files.folder, LIBRARY))
        ctypes.CDLL(os.path.join(files.folder, "libcuda.so"))
    except OSError as error:
        raise Unmetered(f"its library does not load: {error}") from None
    driver_came_first = not hasattr(ctypes.CDLL(LIBRARY), _OWN_SYMBOL)
    library.leased_meter_repoint_driver.restype = ctypes.c_bool
    if not library.leased_meter_repoint_driver() and driver_came_first:
        raise Unmetered("the driver was loaded before it, and cannot be redirected")
    return library


def show_view(files: Files) -> None:
    """Have NVML's name stand for the view in this process too, unless NVML was loaded first."""
    with contextlib.suppress(OSError, AttributeError):
        try:
            view = ctypes.CDLL(NVML, os.RTLD_NOLOAD)
        except OSError:
            view = ctypes.CDLL(os.path.join(files.folder, NVML))
        view.leased_view_use_page(os.fsencode(files.page))
