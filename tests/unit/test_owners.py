"""Whose a listed process is, and how much of /proc it takes to tell."""

import os
import subprocess

import pytest

from leased import processes
from leased.daemon import owners
from leased.daemon.owners import Owners

OWN = os.getpid()


@pytest.mark.parametrize("tenants_pid", [OWN, os.getppid()], ids=["itself", "its parent"])
def test_a_process_whose_tenant_is_known_takes_one_read(monkeypatch, tenants_pid):
    known, opened = Owners(), []
    known.tenant_of_pid[tenants_pid] = 7
    [first] = known.identify("card", {OWN: 1})
    assert (first.pid, first.tenant, first.is_tenant) == (OWN, 7, tenants_pid == OWN)

    def noted(path, *arguments, **options):
        opened.append(path)
        return open(path, *arguments, **options)

    monkeypatch.setattr(processes, "open", noted, raising=False)
    monkeypatch.setattr(processes, "Path", opened.append)
    assert known.identify("card", {OWN: 2}) == [first._replace(used_bytes=2)]
    assert opened == [f"/proc/{OWN}/stat"]


def test_a_pid_that_is_used_again_is_no_longer_its_old_tenants(monkeypatch):
    known = Owners()
    known.tenant_of_pid[OWN] = 7
    [old] = known.identify("card", {OWN: 1})
    known.tenant_of_pid.clear()
    assert known.identify("card", {OWN: 1}) == [old]
    later = processes.read_process(OWN)._replace(start_ticks=old.start_ticks + 1)
    monkeypatch.setattr(owners, "read_process", lambda pid: later)
    [new] = known.identify("card", {OWN: 1})
    assert (new.tenant, new.is_tenant) == (0, False)


@pytest.mark.parametrize(
    ("named", "is_same_user", "tenant"),
    [("7", True, 7), ("7", False, 0), ("8", True, 0), ("seven", True, 0), ("7" * 5000, True, 0)],
    ids=["named", "another user's", "unknown", "no number", "too long"],
)
def test_a_detached_server_belongs_to_the_tenant_that_it_names(named, is_same_user, tenant):
    known = Owners()
    known.uid_of_tenant[7] = os.getuid() if is_same_user else os.getuid() + 1
    pipe, environment = subprocess.PIPE, {"LEASED_TENANT": named}
    with subprocess.Popen(["/bin/cat"], env=environment, stdin=pipe, stdout=pipe) as server:
        os.write(server.stdin.fileno(), b".")
        server.stdout.read(1)  # now it runs with its own environment
        assert [p.tenant for p in known.identify("card", {server.pid: 1})] == [tenant]
