"""The CI run that this process is part of, as its system's variables tell it."""

import contextlib
import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from leased.protocol import Origin
from leased.text import wire_name


class _System(NamedTuple):
    """Patterns for a CI system's variables. Of `a|b`, the first whose variables are all set counts."""

    run_id: str
    commit: str = ""
    branch: str = ""
    pull_request: str = ""
    link: str = ""


_SYSTEMS = (
    _System(
        run_id="{GITHUB_RUN_ID}",
        commit="{GITHUB_SHA}",
        branch="{GITHUB_HEAD_REF}|{GITHUB_REF_NAME}",
        pull_request="{GITHUB_REF}",
        link="{GITHUB_SERVER_URL}/{GITHUB_REPOSITORY}/actions/runs/{GITHUB_RUN_ID}",
    ),
    _System(
        run_id="{CI_PIPELINE_ID}",
        commit="{CI_COMMIT_SHA}",
        branch="{CI_COMMIT_REF_NAME}",
        pull_request="{CI_MERGE_REQUEST_IID}",
        link="{CI_PIPELINE_URL}",
    ),
    _System(
        run_id="{BUILDKITE_BUILD_ID}",
        commit="{BUILDKITE_COMMIT}",
        branch="{BUILDKITE_BRANCH}",
        pull_request="{BUILDKITE_PULL_REQUEST}",
        link="{BUILDKITE_BUILD_URL}",
    ),
    _System(
        run_id="{BUILD_TAG}",
        commit="{GIT_COMMIT}",
        branch="{CHANGE_BRANCH}|{BRANCH_NAME}|{GIT_BRANCH}",
        pull_request="{CHANGE_ID}",
        link="{BUILD_URL}",
    ),
    _System(run_id="{SLURM_JOB_ID}"),
)
_OVERRIDES = _System(
    run_id="{LEASED_RUN_ID}",
    commit="{LEASED_COMMIT}",
    branch="{LEASED_BRANCH}",
    pull_request="{LEASED_PULL_REQUEST}",
    link="{LEASED_RUN_URL}",
)
_UNNUMBERED = "?"  # stands for a pull request whose number is unknown


def origin() -> Origin | None:
    known = {name: value.strip() for name, value in os.environ.items() if value.strip()}
    if known.get("BUILDKITE_COMMIT", "").upper() == "HEAD":  # of a build that was started by hand
        del known["BUILDKITE_COMMIT"]
    # A container may lack the event's name. Only a pull request has a head.
    is_on_base = "GITHUB_HEAD_REF" in known and known.get("GITHUB_REF", "").startswith(
        "refs/heads/"
    )
    if known.get("GITHUB_EVENT_NAME") == "pull_request_target" or is_on_base:
        known = _as_pull_request(known)

    def filled(patterns: str) -> str:
        for pattern in patterns.split("|"):
            if all(name in known for name in re.findall(r"{(\w+)}", pattern)):
                return pattern.format_map(known)
        return ""

    systems = [system for system in _SYSTEMS if filled(system.run_id)]
    # A container may have been given the commit alone.
    systems += [system for system in _SYSTEMS if filled(system.commit)]
    patterns = zip(_OVERRIDES, systems[0] if systems else _OVERRIDES, strict=True)
    run_id, commit, branch, pull, link = (wire_name(filled(f"{a}|{b}")) for a, b in patterns)
    number = re.fullmatch(r"(?:refs/pull/|[#!])?(\d+)(?:/\w+)?", pull)  # Buildkite says "false"
    if not (run_id or commit):
        return None
    if pull != _UNNUMBERED:
        pull = number[1] if number else ""
    return Origin(run_id=run_id, commit=commit, branch=branch, pull_request=pull, link=link)


def _as_pull_request(known: dict[str, str]) -> dict[str, str]:
    """Correct the variables of GitHub's pull_request_target, from the event's file.

    Under that event they describe the trunk, though the job may test a fork's code.
    """
    corrected = {"GITHUB_REF": _UNNUMBERED, "GITHUB_SHA": ""}
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        pull = json.loads(Path(known["GITHUB_EVENT_PATH"]).read_bytes())["pull_request"]
        corrected["GITHUB_REF"] = str(pull["number"])
        corrected["GITHUB_SHA"] = str(pull["head"]["sha"])
    return {name: value for name, value in (known | corrected).items() if value}
