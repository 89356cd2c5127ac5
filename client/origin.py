"""The CI run that this process is part of, as its system's variables tell it."""

import contextlib
import json
import os
import re
from pathlib import Path

from leased.protocol import Origin
from leased.text import wire_name

# For each system: the run's id, its commit, its branch, its pull request, and a link.
# The first pattern whose variables are all set counts.
_SYSTEMS = (
    ("{GITHUB_RUN_ID}", "{GITHUB_SHA}", "{GITHUB_HEAD_REF}|{GITHUB_REF_NAME}", "{GITHUB_REF}",
     "{GITHUB_SERVER_URL}/{GITHUB_REPOSITORY}/actions/runs/{GITHUB_RUN_ID}"),
    ("{CI_PIPELINE_ID}", "{CI_COMMIT_SHA}", "{CI_COMMIT_REF_NAME}", "{CI_MERGE_REQUEST_IID}",
     "{CI_PIPELINE_URL}"),
    ("{BUILDKITE_BUILD_ID}", "{BUILDKITE_COMMIT}", "{BUILDKITE_BRANCH}", "{BUILDKITE_PULL_REQUEST}",
     "{BUILDKITE_BUILD_URL}"),
    ("{BUILD_TAG}", "{GIT_COMMIT}", "{CHANGE_BRANCH}|{BRANCH_NAME}|{GIT_BRANCH}", "{CHANGE_ID}",
     "{BUILD_URL}"),
    ("{SLURM_JOB_ID}", "", "", "", ""),
)  # fmt: skip
_UNNUMBERED = "?"
_OWN = (
    "{LEASED_RUN_ID}",
    "{LEASED_COMMIT}",
    "{LEASED_BRANCH}",
    "{LEASED_PULL_REQUEST}",
    "{LEASED_RUN_URL}",
)


def origin() -> Origin | None:
    known = {name: value.strip() for name, value in os.environ.items() if value.strip()}

    if known.get("BUILDKITE_COMMIT", "").upper() == "HEAD":  # of a build that was started by hand
        del known["BUILDKITE_COMMIT"]
    if known.get("GITHUB_EVENT_NAME") == "pull_request_target":
        known = _as_pull_request(known)

    def filled(patterns: str) -> str:
        for pattern in patterns.split("|"):
            if all(name in known for name in re.findall(r"{(\w+)}", pattern)):
                return pattern.format_map(known)
        return ""

    # A container may have been given the commit alone.
    systems = (s for field in (0, 1) for s in _SYSTEMS if filled(s[field]))
    patterns = zip(_OWN, next(systems, _OWN), strict=True)
    run_id, commit, branch, pull, link = (wire_name(filled(f"{a}|{b}")) for a, b in patterns)
    number = re.fullmatch(r"(?:refs/pull/|[#!])?(\d+)(?:/\w+)?", pull)  # Buildkite says "false"
    if not (run_id or commit):
        return None
    return Origin(
        run_id=run_id,
        commit=commit,
        branch=branch,
        pull_request=number[1] if number else pull if pull == _UNNUMBERED else "",
        link=link,
    )


def _as_pull_request(known: dict[str, str]) -> dict[str, str]:
    """Under this event the variables describe the trunk, though the job may test a fork's code."""
    told = {"GITHUB_REF": _UNNUMBERED, "GITHUB_SHA": ""}
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        pull = json.loads(Path(known["GITHUB_EVENT_PATH"]).read_bytes())["pull_request"]
        told["GITHUB_REF"] = str(pull["number"])
        told["GITHUB_SHA"] = str(pull["head"]["sha"])
    return {name: value for name, value in (known | told).items() if value}
