import pytest

from leased.client.origin import origin
from leased.daemon.reports.growth import Source, rise_in
from leased.protocol import Origin
from leased.units import GIB

FROM_A_FORK = (
    "GITHUB_RUN_ID=5 GITHUB_SHA=trunk GITHUB_HEAD_REF=main GITHUB_REF=refs/heads/main "
    "GITHUB_EVENT_NAME=pull_request_target"
)


def rise(*runs, start=0):
    """Each run is its GiB, its commit, and perhaps its pull request's number or its branch."""
    sizes, commits, lines = zip(*((*run, "main")[:3] for run in runs), strict=True)
    sources = [
        Source(commit, pull_request=line if line.isdigit() else "", branch=line)
        for commit, line in zip(commits, lines, strict=True)
    ]
    found = rise_in([int(gib * GIB) for gib in sizes], range(len(runs)), sources, start)
    return found and (
        round(found.before_bytes / GIB, 2),
        commits[found.first_run],
        round(found.after_bytes / GIB, 2),
    )


def each_a_commit(*sizes):
    return [(gib, f"c{number}") for number, gib in enumerate(sizes)]


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        (each_a_commit(1, 1, 2, 2), (1, "c2", 2)),
        (each_a_commit(1, 1.04, 1.08, 1.12, 1.16), (1, "c3", 1.16)),
        (each_a_commit(1, 1.02, 0.98, 1.03), None),
        (each_a_commit(1, 1.3, 1.05, 1.25), None),
        (each_a_commit(1, 2, 1), None),
        (each_a_commit(0.01, 0.03), None),
        (each_a_commit(8, 1, 1, 1, 6, 6, 6), (1, "c4", 6)),
        (each_a_commit(8, 1, 1, 1, 6), None),
        ([(1, "a"), (4, "f", "feature")], (1, "f", 4)),
        ([(1, "a"), (4, "f", "feature"), (1, "b"), (4, "c"), (4, "d")], (1, "c", 4)),
        ([(1, "r", "release"), (4, "a"), (4, "b")], None),
        ([(4, "r", "release"), (1, "a"), (4, "s", "release")], None),
        ([(1, "a"), (4, "a"), (1, "b"), (4, "b")], None),
        ([(1, "a"), (4, "a"), (6, "b"), (1, "b")], (4, "b", 6)),
        ([(1, "a"), (2, "p", "7"), (1, "b"), (2, "q", "7")], (1, "p", 2)),
        ([(1, "a"), (2, "p", "7"), (1, "q", "8")], None),
        ([(1, "a"), (2, "p", "7"), (2, "b")], (1, "b", 2)),
    ],
)
def test_only_a_lasting_rise_counts(runs, expected):
    assert rise(*runs) == expected


def test_a_rise_before_the_period_is_no_news():
    assert rise(*each_a_commit(1, 2, 2, 2), start=2) is None


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (
            "GITHUB_RUN_ID=5 GITHUB_SHA=abc GITHUB_HEAD_REF= GITHUB_REF_NAME=main GITHUB_REF=refs/heads/12 "
            "GITHUB_SERVER_URL=https://example.org GITHUB_REPOSITORY=o/r",
            ["5", "abc", "main", "", "https://example.org/o/r/actions/runs/5"],
        ),
        (
            "GITHUB_RUN_ID=5 GITHUB_HEAD_REF=fix GITHUB_REF=refs/pull/12/merge",
            ["5", "", "fix", "12", ""],
        ),
        ("CI_PIPELINE_ID=6 CI_COMMIT_SHA=abc CI_MERGE_REQUEST_IID=3", ["6", "abc", "", "3", ""]),
        ("BUILDKITE_BUILD_ID=u BUILDKITE_PULL_REQUEST=false SLURM_JOB_ID=1", ["u", "", "", "", ""]),
        (
            "BUILD_TAG=j-1 GIT_BRANCH=origin/main BUILD_URL={x}",
            ["j-1", "", "origin/main", "", "{x}"],
        ),
        ("BUILDKITE_BUILD_ID=u BUILDKITE_COMMIT=HEAD", ["u", "", "", "", ""]),
        (f"{FROM_A_FORK} GITHUB_EVENT_PATH=event.json", ["5", "fork", "main", "12", ""]),
        (FROM_A_FORK, ["5", "", "main", "?", ""]),
        (FROM_A_FORK.partition(" GITHUB_EVENT")[0], ["5", "", "main", "?", ""]),
        ("GITHUB_SHA=abc LEASED_RUN_ID=own", ["own", "abc", "", "", ""]),
    ],
)
def test_each_ci_system_tells_its_run(monkeypatch, tmp_path, variables, expected):
    (tmp_path / "event.json").write_text(
        '{"pull_request": {"number": 12, "head": {"sha": "fork"}}}'
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.environ", dict(pair.split("=") for pair in variables.split()))
    fields = "run_id", "commit", "branch", "pull_request", "link"
    assert origin() == Origin(**dict(zip(fields, expected, strict=True)))
