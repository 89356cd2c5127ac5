"""The files in tests/formats never change. A new format or release adds its own."""

import json
import os
import socket
import sqlite3
from contextlib import closing

import pytest
from harness import GIB, PATIENCE_SECONDS, TESTS

from leased.client.plugin.declare import sizes_file
from leased.daemon.tenants import boot_id
from leased.processes import digest, read_process
from leased.protocol import Demand
from leased.settings import load_settings

FORMATS = TESTS / "formats"


def with_database(make_host, version, kind="state"):
    """A host with no daemon yet."""
    host = make_host(daemon=False)
    host.state.mkdir()
    with closing(sqlite3.connect(host.state / "leased.db")) as connection:
        connection.executescript((FORMATS / f"{kind}-{version}.sql").read_text())
    return host


@pytest.mark.variants
@pytest.mark.parametrize("version", [1, 2, 3])
def test_what_each_format_stored_still_opens(make_host, version):
    stored = with_database(make_host, version)
    stored.start_daemon("--config", FORMATS / "config-1.toml")
    exported = json.loads((FORMATS / "sizes-1.json").read_text())["sizes"]
    for source in ("database", "export"):
        if source == "export":
            stored.ctl("sizes", "forget", "*", "--user=0")
            stored.ctl("sizes", "import", FORMATS / "sizes-1.json", "--user=0")
        found = json.loads(stored.ctl("sizes", "export", "--user=0"))["sizes"]
        assert [{key: size[key] for key in exported[0]} for size in found] == exported
    assert json.loads(stored.ctl("report", "--json", "--since=3000d"))["requests"] == 2
    report = json.loads(stored.ctl("report", "--json", "--since=3000d", "--what-if=2x24GiB"))
    assert [account["name"] for account in report["project_accounts"]] == ["lib"]
    assert [run["origin"]["run_id"] for run in report["runs"]] == ["42"] * (version > 2)
    assert report["what_if"]["left_out"] == 2 * (version < 3)


@pytest.mark.parametrize("version", [3, 4])
def test_what_a_release_learned_of_a_project_is_still_used(make_host, version):
    stored = with_database(make_host, version, "learned")
    with closing(sqlite3.connect(stored.state / "leased.db")) as database, database:
        for table in ("sizes", "projects"):
            database.execute(f"UPDATE {table} SET uid = ?", [os.getuid()])
    stored.start_daemon()
    assert stored.sizes()["test_it.py::test_later"]["total_bytes"] == 5 * GIB
    with stored.connect() as line:
        line.ask(hello={"project": "lib"})
        grant = line.ask(acquire={"name": "test_it.py::test_later"})["grant"]
        [holder] = stored.holders()
    assert holder["charged_bytes"] - grant["memory_bytes"] == 570 << 20  # its context
    assert grant["source"] == "learned" and not stored.status()["problems"]


@pytest.mark.parametrize(("version", "size"), [(1, 9 * GIB), (3, 9760313180)])
def test_a_running_test_stays_charged_when_an_upgrade_refuses_its_client(make_host, version, size):
    stored, key = with_database(make_host, version), "its key"
    row = json.loads((FORMATS / f"tenant-{version}.json").read_text())
    process = read_process(os.getpid())
    row["identity"].update(
        boot=boot_id(),
        uid=os.getuid(),
        pid=process.pid,
        start_ticks=process.start_ticks,
        key=digest(key),
    )
    with closing(sqlite3.connect(stored.state / "leased.db")) as database, database:
        columns = [json.dumps(row["identity"]), json.dumps(row["memento"])]
        database.execute("INSERT INTO tenants VALUES (1, ?, ?)", columns)
    stored.start_daemon()
    with stored.connect() as line:
        refusal = line.ask(hello={"key": key})["error"]["message"]
    assert "speaks protocol 0" in refusal and "Upgrade leased where this job runs" in refusal
    [holder] = stored.holders()
    assert (holder["name"], holder["memory_bytes"]) == (row["memento"]["lease"]["name"], size)
    assert holder["charged_bytes"] > size


def test_a_client_that_is_newer_than_its_daemon_is_refused_with_the_upgrade_step(host):
    host.write(
        test_it="def test_it(): pass",
        **{"site/sitecustomize.py": "import leased.terms; leased.terms.PROTOCOL += 1"},
    )
    env = {"PYTHONPATH": f"{host.suite / 'site'}:{host.env['PYTHONPATH']}"}
    with host.connect() as line:
        unknown = line.ask(hello={"protocol": 2, "from_the_future": 1})["error"]["message"]
    for text in (
        unknown,
        host.pytest(env=env).ends(4).output,
        host.ctl("run", "true", env=env, status=69),
        host.ctl("status", env=env, status=69),
        host.ctl("doctor", env=env, status=1),
    ):
        assert "protocol 2, and the daemon 1. Upgrade the daemon's leased" in " ".join(text.split())


def test_a_daemon_that_gives_no_protocol_is_refused_with_the_upgrade_step(make_host):
    host = make_host(daemon=False)
    host.socket.parent.mkdir()
    with socket.create_server(str(host.socket), family=socket.AF_UNIX) as server:
        server.settimeout(PATIENCE_SECONDS)
        command = host.start("leasectl", "run", "true")
        with server.accept()[0] as line:
            line.recv(65536)
            line.sendall(b'{"welcome": {"version": "0.1.0"}}\n')
            assert "and the daemon 0. Upgrade the daemon's leased" in command.ends(69).output


def test_the_limits_and_the_repositorys_sizes_of_each_format_still_read():
    limits = load_settings(FORMATS / "config-2.toml").limits
    assert limits[:3] == (7200, 8, Demand(memory_bytes=4 * GIB))
    assert limits.of(5, "nightly") == (0, 0.5, 40 * GIB)
    gpu, cpu = sizes_file.read(FORMATS / "sizes-1.txt", may_be_missing=False).sizes.values()
    assert (gpu.peak_bytes, gpu.counts, gpu.seconds, gpu.needs) == ((5.5 * GIB,), (2,), 20, "card")
    kept = gpu.fixture_bytes, gpu.pooled_bytes, gpu.served_bytes, gpu.total_bytes, gpu.leaves_bytes
    assert [size / GIB for size in kept] == [2, 6, 7, 8, 1 / 16]
    assert gpu.allocator_only and cpu.counts == (0,)
