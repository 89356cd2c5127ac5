"""Names for a project, the same in every checkout, and for a CI job."""

import os
import re
from pathlib import Path

from leased.text import wire_name

CONTROLLER = "(xdist controller)"  # the name under which the servers that it starts are learned
# For each CI system, the variables that name a job in the same way from run to run.
_CI_JOB = (
    ("GITHUB_WORKFLOW", "GITHUB_JOB"),
    ("CI_PROJECT_PATH", "CI_JOB_NAME"),
    ("BUILDKITE_PIPELINE_SLUG", "BUILDKITE_LABEL"),
    ("JOB_NAME",),
    ("SLURM_JOB_NAME",),
)


def job_name() -> str:
    """The CI job's name. It is empty outside CI, and the daemon then shows the project."""
    for variables in (("LEASED_JOB_NAME",), *_CI_JOB):
        values = [os.environ.get(variable, "").strip() for variable in variables]
        if values[-1]:
            return wire_name("/".join(filter(None, values)))
    return ""


def project_name(root: Path) -> str:
    """Name a project after its repository, and the place of `root` in it."""
    top = next(
        (folder for folder in (root, *root.parents) if os.path.exists(folder / ".git")), root
    )
    repository = _origin(top) or _package_name(top) or top.name or "default"
    return wire_name("/".join([repository, *root.relative_to(top).parts]))


def _origin(top: Path) -> str:
    """The origin's host and path, from git's own files.

    In a container, git itself is often absent, or distrusts the folder's owner.
    """
    git = top / ".git"
    if pointer := _read(git).removeprefix("gitdir:").strip():  # a worktree or submodule
        git = top / pointer
        git = git / _read(git / "commondir").strip()
    found = re.search(
        r'^\s*\[remote "origin"\][^[]*?^\s*url\s*=\s*(.+)', _read(git / "config"), re.M
    )
    url = found[1].strip().rstrip("/").removesuffix(".git") if found else ""
    if url.startswith(("/", ".", "file:")):
        return ""
    # Without the scheme, the port and above all the credentials.
    return re.sub(r":(\d+/)?", "/", re.sub(r"^(\w+://)?(.*@)?", "", url), count=1).lower()


def _package_name(top: Path) -> str:
    pattern = (
        r"^\[(?:project|tool\.poetry|metadata)\]\s*$(?:\n(?!\[).*)*?\nname\s*=\s*[\"']?([\w.-]+)"
    )
    found = re.search(pattern, _read(top / "pyproject.toml") + _read(top / "setup.cfg"), re.M)
    return found[1] if found else ""


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        return ""
