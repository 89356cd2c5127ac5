"""Whether the meter works with this driver, and with the suite's own CUDA runtimes.

A driver that it does not understand must not cost a job its CUDA. So `probe.py` tries it in children
first, and the verdict is remembered for each driver and build.
"""

import contextlib
import glob
import hashlib
import os
import subprocess
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from leased.client.cards import PROBE_SECONDS, VISIBLE
from leased.client.meter import install
from leased.client.meter.install import Unmetered
from leased.errors import BadInput, Denied
from leased.rpc.paths import own_folder, user_cache_dir

INCONCLUSIVE = 75  # the probe's exit status where the card itself refuses
_RUNTIMES = ("nvidia/*/lib/libcudart.so.*", "torch/lib/libcudart*.so*", "../../libcudart.so.??")


def require_wanted() -> None:
    """Raise `Unmetered` if the user has turned the meter off."""
    choice = os.environ.get("LEASED_METER", "").strip().lower() or "on"
    if choice not in ("on", "off"):
        raise BadInput(f"LEASED_METER: {choice!r} is not one of on, off")
    if choice == "off":
        raise Unmetered("LEASED_METER is off")


def require_working(
    driver: str, borrowed: AbstractContextManager[str], afresh: bool = False
) -> None:
    """Raise `Unmetered` unless the meter works with this driver.

    `borrowed` gives a card with room for a context. With "", only what needs no card is checked.
    """
    runtimes = _runtimes()
    path = _verdict_path(driver, runtimes)
    try:
        problem = None if afresh else path.read_text(errors="replace")
    except OSError:
        problem = None
    if problem is None:
        with borrowed as card:
            problem, is_final = _run_probes(driver, card, runtimes)
        with contextlib.suppress(OSError, Denied):
            if is_final:
                draft = own_folder(path.parent) / f"{path.name}.{os.getpid()}"
                draft.write_text(problem)
                draft.replace(path)
    if problem:
        raise Unmetered(f"it fails its check with this driver: {problem}")


def _runtimes() -> list[str]:
    """The CUDA runtimes that this Python's packages bring, from PyPI or from conda."""
    patterns = (os.path.join(glob.escape(p), name) for p in sys.path if p for name in _RUNTIMES)
    return sorted({os.path.realpath(path) for pattern in patterns for path in glob.glob(pattern)})


def _verdict_path(driver: str, runtimes: list[str]) -> Path:
    digest = hashlib.sha256(install.template())
    for path in (os.path.realpath(driver), *runtimes):
        found = os.stat(path)
        digest.update(os.fsencode(f"{path} {found.st_size} {found.st_mtime_ns}\n"))
    return user_cache_dir() / f"meter-check-{digest.hexdigest()[:32]}"


def _run_probes(driver: str, card: str, runtimes: list[str]) -> tuple[str, bool]:
    """Return what is wrong, or "", and whether a card was tried, which makes that verdict final."""
    environment = {**os.environ, VISIBLE: card} if card else dict(os.environ)
    try:
        # What fails without the meter is not the meter's fault.
        plain = _probe(environment, "plain", driver, "card" if card else "", *runtimes)
        has_card = bool(card) and plain.returncode == 0
        working_runtimes = plain.stdout.splitlines()
        for way in ("first", "late"):
            done = _probe(environment, way, driver, "card" if has_card else "", *working_runtimes)
            if done.returncode == INCONCLUSIVE:
                has_card = False
            elif done.returncode:
                last_line = done.stderr.strip().rpartition("\n")[2]
                return last_line or f"the check ended with status {done.returncode}", has_card
    except subprocess.TimeoutExpired:
        return "the check hangs", False
    return "", has_card


def _probe(environment: Mapping[str, str], *arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [sys.executable, "-m", "leased.client.meter.probe", *arguments],
        env=environment,
        cwd="/",
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="surrogateescape",
        timeout=PROBE_SECONDS,
    )
