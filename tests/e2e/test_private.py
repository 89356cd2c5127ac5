"""What one user, project or container can learn of another's jobs."""

import json
import os
import shlex
import sqlite3
import time
from contextlib import closing

import pytest
from harness import GIB, add_history
from test_compatibility import with_database
from test_faults import CONTAINER

from leased import commands

COMMAND = ["sh", "-c", "true", "it's", "--token=hunter2"]


def test_a_commands_arguments_are_stored_logged_and_shown_nowhere(host):
    code = "keep(14); say('in'); hear('go')"
    holder = host.start(
        "leasectl", "run", "python", "-c", f"from suitekit import *; {code}", "hunter2"
    )
    host.hears("in")
    seen = [host.ctl("run", "--timeout=1s", *COMMAND, status=75), host.ctl("status", "--json")]
    host.say("go")
    holder.ends()
    seen += [host.ctl("report", "--json"), host.ctl("sizes", "export"), host.daemon.output]
    seen += [path.read_text(errors="replace") for path in host.state.iterdir()]
    assert not any("hunter2" in text for text in seen)
    assert "python ..." in seen[0] and " #" not in seen[0] + seen[1]


@pytest.mark.parametrize("source", ["database", "export"])
def test_an_upgrade_hides_stored_arguments_and_keeps_the_sizes(make_host, source):
    host = with_database(make_host, 3, "learned")
    kept = "test_it.py::test[a b]", "two words"
    names = shlex.join(COMMAND), *kept
    with closing(sqlite3.connect(host.state / "leased.db")) as database, database:
        for name in names * (source == "database"):
            row = os.getuid(), "p", name, str(9 * GIB), "1", 1, 0, 0, time.time(), ""
            database.execute(f"INSERT INTO sizes VALUES (?{', ?' * 9})", row)
            database.execute("UPDATE history SET name = ?", [names[0]])
    host.start_daemon()
    if source == "export":
        size = {"project": "p", "peak_bytes": [9 * GIB], "counts": [1], "seconds": 1}
        export = {
            "format": "leased-sizes",
            "version": 1,
            "sizes": [{**size, "name": n} for n in names],
        }
        host.write(**{"old.json": json.dumps(export)})
        host.ctl("sizes", "import", "old.json")
    assert not any(b"hunter2" in path.read_bytes() for path in host.state.iterdir())
    assert kept[0] in host.sizes()
    for name in (commands.name_of(COMMAND), *kept):
        with host.connect() as line:
            line.ask(hello={"project": "p"})
            assert line.ask(acquire={"name": name})["grant"]["memory_bytes"] // GIB == 9
            line.ask(release={"outcome": "unused"})


@pytest.mark.parametrize("command", [COMMAND, ["my tool", ""], ["x", "é\n" * 2000], ["./x"]])
def test_a_stored_command_line_gets_the_name_that_the_command_now_has(command):
    name = commands.name_of(command)
    assert commands.without_arguments(commands.wire_name(shlex.join(command))) == name
    assert commands.without_arguments(name) == name


@pytest.fixture
def teams(host):
    """Two users with a project each, and a third project. All else has the same names."""
    with closing(sqlite3.connect(host.state / "leased.db")) as database, database:
        for number, name in enumerate(["ours", "theirs", "third"], 1):
            database.execute(
                "INSERT INTO origins VALUES (?, ?, '7', '', ?, '', '')", [number, time.time(), name]
            )
    owners = [(60001, "ours", 1, 1), (60002, "ours", 2, 5), (60002, "secret", 3, 9)]
    add_history(host, [
        {"uid": uid, "project": project, "origin": origin, "job_number": origin, "peak_bytes": gib * GIB,
         "name": "test_secret" if project == "secret" else "t", "waited": 1}
        for uid, project, origin, gib in owners
    ])  # fmt: skip
    return host


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")
def test_a_user_sees_other_users_only_as_totals(teams):
    os.seteuid(60001)
    try:
        line = teams.connect()
    finally:
        os.seteuid(0)
    with line:
        report = line.ask(report={"timeline": True, "run_id": "7", "what_if": "24GiB"})["report"]
        assert not line.ask(report={"project": "secret"})["report"]["user_accounts"]
    assert not any(word in json.dumps(report) for word in ("secret", "theirs", "third"))
    assert [account["name"] for account in report["user_accounts"]] == ["uid 60002", "uid 60001"]
    assert [(job["name"], job["user"]) for job in report["jobs"]] == [("pr", "uid 60001")]
    assert len(report["cards"][0]["blocks"]) == report["what_if"]["leases"] == 3


def test_users_and_projects_are_never_merged_and_can_be_picked(teams):
    report = json.loads(teams.ctl("report", "--json"))
    assert [
        len(report[key]) for key in ("jobs", "projects", "job_accounts", "runs", "largest")
    ] == [3] * 5
    assert report["grown"] == []
    assert "pr (ours, uid 60002)" in teams.ctl("report", env={"COLUMNS": 200})
    assert "add --project or --user" in teams.ctl("report", "--run=7", status=2)
    [run] = json.loads(teams.ctl("report", "--json", "--run=7", "--user=60001"))["runs"]
    assert run["origin"]["branch"] == "ours"
    page = teams.ctl("report", "--project= Ours ", "--html=-")
    assert "secret" not in page and "third" not in page and page.count('<li><i class="job') == 3


def test_status_tells_equal_workflows_apart(host):
    with host.connect() as one, host.connect() as other:
        for line, project in ((one, "ours"), (other, "theirs")):
            line.ask(hello={"project": project, "job_name": "ci/test"})
        for line in (one, other):
            line.ask(acquire={"demand": {"memory_bytes": GIB}})
        shown = host.ctl("status")
    assert "ci/test (ours)" in shown and "ci/test (theirs)" in shown


@pytest.mark.parametrize("config", [None, "container_operators = true"])
def test_root_in_a_container_is_no_operator_unless_the_config_says_so(make_host, config):
    host = make_host(config=config)
    for words in (["drain", "0"], ["sizes", "--user=60001"]):
        host.start(*CONTAINER, "leasectl", *words).ends(0 if config else 77)
