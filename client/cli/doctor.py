"""`leasectl doctor`: each finding comes with its remedy."""

import contextlib
import os
import stat
import textwrap
import threading
from collections.abc import Iterator
from typing import NamedTuple

from leased.client import cards
from leased.client.cli import output
from leased.client.cli.remote import connect
from leased.client.discovery import Daemon
from leased.client.meter import check, install
from leased.driver import bindings
from leased.errors import Denied, LeasedError, NoDriver
from leased.protocol import Status, StatusCall, Welcome
from leased.rpc import paths
from leased.settings import HOST_CONFIG, load_settings
from leased.text import card_label, plural

DRIVER_SECONDS = 10.0  # a driver that takes longer to name its cards is reported as hung
_LABEL_WIDTH, _LEAST_TEXT_WIDTH = 6, 20
_STYLES = {"ok": "green", "warn": "yellow", "FAIL": "bold red"}


class Finding(NamedTuple):
    level: str
    text: str
    remedy: str = ""


def examine() -> int:
    """Print each finding as it is made. Returns the exit status."""
    status = 0
    for look in (_driver, _meter, _config, _socket, _daemon):
        for finding in look():
            _show(finding)
            if finding.level == "FAIL":
                status = 1
    return status


def _show(finding: Finding) -> None:
    console = output.console()
    width = max(console.width - _LABEL_WIDTH, _LEAST_TEXT_WIDTH)
    wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
    for number, text in enumerate(wrapper.wrap(finding.text) + wrapper.wrap(finding.remedy)):
        level = "" if number else finding.level
        label = output.line(level.ljust(_LABEL_WIDTH), _STYLES[finding.level])
        console.print(label.append_text(output.line(text, "default")), soft_wrap=True)


def _driver() -> list[Finding]:
    """Check the driver from a thread, since NVML can hang."""
    found: list[Finding] = []
    asker = threading.Thread(target=lambda: found.extend(_ask_driver()), daemon=True)
    asker.start()
    asker.join(DRIVER_SECONDS)
    if not asker.is_alive():
        return found
    which = " for one of the cards" if found else ""
    remedy = "Look in `dmesg` for Xid errors; a reboot may be needed."
    return [*found, Finding("FAIL", f"The driver does not answer{which}.", remedy)]


def _ask_driver() -> Iterator[Finding]:
    try:
        pynvml = bindings.load()
    except LeasedError as error:
        yield Finding("FAIL", f"NVML cannot be loaded: {error}")
        return
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
        yield Finding(
            "ok", f"Driver {pynvml.nvmlSystemGetDriverVersion()}, with {plural(count, 'card')}."
        )
    except pynvml.NVMLError as error:
        remedy = "Install it, so that `nvidia-smi` works. Start containers with --gpus."
        yield Finding("FAIL", f"The NVIDIA driver is not usable: {error}.", remedy)
        return
    for index in range(count):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            pynvml.nvmlDeviceGetUUID(handle)
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_NOT_SUPPORTED:
                remedy = (  # the driver refuses a reset while any process has the card open
                    "The other cards go on. Reboot, or once no job runs, stop the daemon and "
                    "whatever else has the card open: sudo systemctl stop leased; "
                    f"sudo nvidia-smi -i {index} -r; sudo systemctl start leased"
                )
                yield Finding("FAIL", f"Card {index} does not answer: {error}.", remedy)


def _meter() -> Iterator[Finding]:
    """Check the meter. With no lease, only what needs no card is tried, unless a job has tried more."""
    try:
        check.require_wanted()
        install.template()
        with contextlib.suppress(NoDriver):  # which `_driver` reports
            if driver := cards.probe().driver:
                check.require_working(driver, contextlib.nullcontext(""))
                install.remove(install.write(driver))
                yield Finding("ok", "The meter works with this driver.")
    except install.Unmetered as reason:
        remedy = "They share less, and can hurt each other. `leasectl selftest` checks it afresh."
        yield Finding("warn", f"Jobs here run without the meter: {reason}.", remedy)
    except LeasedError as error:
        yield Finding("FAIL", f"{error}.", "Unset it.")


def _config() -> Iterator[Finding]:
    try:
        if HOST_CONFIG.exists():
            load_settings(HOST_CONFIG)
            yield Finding("ok", f"{HOST_CONFIG} is valid.")
    except LeasedError as error:
        yield Finding("FAIL", f"{error}.", "The daemon will not start until that is mended.")


def _socket() -> Iterator[Finding]:
    socket = paths.configured_socket()
    if socket is None:
        text = (
            "No host daemon is set up, so containers are not coordinated, and users take no turns."
        )
        yield Finding("warn", text, "On a shared runner, run: sudo leasectl install")
    elif os.path.exists(socket):
        sockets = [path for path in (socket, paths.grpc_socket(socket)) if path.exists()]
        closed = [path for path in sockets if not path.stat().st_mode & stat.S_IWOTH]
        closed += [folder for folder in socket.parents if not folder.stat().st_mode & stat.S_IXOTH]
        if closed:
            remedy = f"If they run jobs here: sudo chmod o+{'x' if closed[0].is_dir() else 'rw'} {closed[0]}"
            yield Finding("warn", f"Other users cannot open {closed[0]}.", remedy)
        else:
            yield Finding("ok", f"Every user can open {socket}.")


def _daemon() -> Iterator[Finding]:
    try:
        with connect() as remote:
            welcome, status = remote.welcome, remote.call(StatusCall(), Status)
    except Denied as error:
        remedy = "Ask its owner to open the socket and its folder to you."
        yield Finding("FAIL", str(error).partition(": ")[0], remedy)
        return
    except LeasedError as error:
        if paths.configured_socket() or Daemon().is_running():
            yield Finding("FAIL", str(error), "Its log may say why: journalctl -u leased")
        return
    yield Finding("ok", f"The daemon answers at both sockets, in protocol {welcome.protocol}.")
    yield from _visibility(welcome, status)
    for problem in status.problems:
        yield Finding("FAIL", problem, "See the daemon's log: journalctl -u leased")
    for card in status.cards:
        label = card_label(card.index, card.slice)
        if card.state == "drained":
            remedy = f"Run: sudo leasectl resume {label}"
            yield Finding("warn", f"Card {label} is {card.note}.", remedy)
        elif card.state == "prohibited":
            yield Finding("warn", f"Card {label} is never granted: {card.note}.")
        elif card.state in ("ok", "unmetered") and card.note:
            remedy = "That is safe; expect no sharing there."
            yield Finding("warn", f"Card {label}: {card.note}.", remedy)


def _visibility(welcome: Welcome, status: Status) -> Iterator[Finding]:
    """Check that the daemon can see processes, and that the driver names them."""
    blind = [str(card.index) for card in status.cards if not card.names_processes]
    if not welcome.sees_caller:
        remedy = (
            "Run it in the host's pid namespace (hostPID, --pid=host), with no hidepid on /proc."
        )
        yield Finding(
            "warn", "The daemon cannot see this process, so memory is counted twice.", remedy
        )
    elif blind:
        text = f"The driver does not say who holds the memory on card {', '.join(blind)}."
        remedy = "Declare sizes, and expect less sharing. Run the daemon outside any container."
        yield Finding("warn", text, remedy)
    else:
        yield Finding("ok", "The daemon can see processes, and who holds the memory now in use.")
