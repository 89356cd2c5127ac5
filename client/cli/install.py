"""`leasectl install`: the systemd unit, pointed at this installation."""

import contextlib
import re
import site
import stat
import sys
from importlib.resources import files
from pathlib import Path

import leased
from leased.errors import BadInput, Denied
from leased.settings import parse_address

UNIT = "etc/systemd/system/leased.service"
USERS = "etc/sysusers.d/leased.conf"
_REMEDY = (
    "Install leased where every user can read it:\n"
    "  sudo /usr/bin/python3 -m venv /opt/leased\n"
    "  sudo /opt/leased/bin/pip install PATH_OR_GIT_URL\n"
    "  sudo /opt/leased/bin/leasectl install"
)


def install_unit(root: Path, metrics: str | None) -> str:
    """Write the service's unit and user below `root`. Returns what to do next."""
    if obstacle := unreadable():
        raise BadInput(f"the service's user could not run this installation: {obstacle}. {_REMEDY}")
    command = f"ExecStart={_quoted(sys.executable)} -m leased.daemon"
    unit = files("leased.systemd").joinpath("leased.service").read_text()
    unit = unit.replace("ExecStart=/usr/local/bin/leased", command)
    if metrics is None:  # as for an upgrade, which must not turn them off
        metrics = _metrics_in(root / UNIT)
    if metrics.strip().lower() not in ("", "off"):
        parse_address(metrics)
        unit = unit.replace(command, f"{command} --metrics {_quoted(metrics.strip())}")
    texts = {UNIT: unit, USERS: 'u leased - "GPU lease daemon"\n'}
    was_there = (root / UNIT).exists()
    with contextlib.suppress(OSError):
        if all((root / name).read_bytes() == text.encode() for name, text in texts.items()):
            return (
                f"{root / UNIT} is unchanged, so it needs no daemon-reload. Next:\n"
                "  sudo systemctl restart leased"
            )
    for name, text in texts.items():
        try:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
        except OSError as error:
            raise Denied(
                f"cannot write {root / name} ({error.strerror}): run this with sudo"
            ) from None
    start = "restart" if was_there else "enable --now"
    return (
        f"Wrote {root / UNIT} and {root / USERS}. Next:\n"
        f"  sudo systemd-sysusers && sudo systemctl daemon-reload && sudo systemctl {start} leased\n"
        "Before NVIDIA's container toolkit 1.18, daemon-reload can cut running containers off their "
        "cards. So wait until none runs."
    )


def _metrics_in(unit: Path) -> str:
    """The address at which an installed unit serves metrics. Empty if there is none."""
    with contextlib.suppress(OSError):
        if found := re.search(r'^ExecStart=.* --metrics[ =]"?([^\s"]+)', unit.read_text(), re.M):
            return found[1].replace("%%", "%")
    return ""


def unreadable() -> str:
    """What would stop an unprivileged user from running this Python and importing leased."""
    package = Path(leased.__file__)
    if site.ENABLE_USER_SITE and package.is_relative_to(site.getusersitepackages()):
        return "it is in your own site-packages"
    for path in (Path(sys.executable), Path(stat.__file__), package):
        for form in (path, path.resolve()):
            if form.is_relative_to("/tmp") or form.is_relative_to("/var/tmp"):
                return f"{form} is in a temporary folder, which the service cannot see"
            for folder in reversed(form.parents):
                if not folder.stat().st_mode & stat.S_IXOTH:
                    return f"other users cannot enter {folder}"
        if not path.stat().st_mode & stat.S_IROTH:
            return f"other users cannot read {path}"
    return ""


def _quoted(argument: str) -> str:
    """Quote one argument of a command line for systemd."""
    if re.fullmatch(r"[\w./:\[\]-]+", argument):
        return argument
    escaped = argument.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    return '"' + escaped.replace("%", "%%") + '"'
