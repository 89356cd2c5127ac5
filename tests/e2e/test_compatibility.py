"""The files in tests/formats never change. A new format or release adds its own."""

import dataclasses
import inspect
import json
import os
import re
import sqlite3
from contextlib import closing
from urllib.request import ProxyHandler, build_opener

import click
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from harness import GIB, TESTS, free_port

import leased.client
from leased.client.cli.main import main as leasectl
from leased.client.plugin import sizes_file
from leased.daemon.main import main as daemon
from leased.daemon.tenants import boot_id
from leased.processes import read_process
from leased.protocol import Demand
from leased.rpc import leased_pb2
from leased.settings import load_settings

FORMATS = TESTS / "formats"


def with_database(make_host, version):
    """A host with no daemon yet."""
    host = make_host(daemon=False)
    host.state.mkdir()
    with closing(sqlite3.connect(host.state / "leased.db")) as connection:
        connection.executescript((FORMATS / f"state-{version}.sql").read_text())
    return host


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


def test_a_lease_of_format_1_survives_the_upgrade(make_host):
    stored = with_database(make_host, 1)
    row, process = json.loads((FORMATS / "tenant-1.json").read_text()), read_process(os.getpid())
    row["identity"].update(boot=boot_id(), pid=process.pid, start_ticks=process.start_ticks)
    with closing(sqlite3.connect(stored.state / "leased.db")) as database, database:
        columns = [json.dumps(row["identity"]), json.dumps(row["memento"])]
        database.execute("INSERT INTO tenants VALUES (1, ?, ?)", columns)
    stored.start_daemon()
    [holder] = stored.holders()
    assert (holder["name"], holder["memory_bytes"]) == ("test_it.py::test_runs", 9 * GIB)


def messages(prefix, types):
    for message in types:
        for field in message.field:
            kind = field.type_name.removeprefix(".leased.v1.") or field.Type.Name(field.type)[5:]
            label = "optional " * field.proto3_optional + "repeated " * (field.label == 3)
            yield f"proto {prefix}{message.name}.{field.name} = {field.number}: {label}{kind}"
        yield from messages(f"{prefix}{message.name}.", message.nested_type)


def commands(name, command):
    yield name
    for parameter in command.params:
        if isinstance(parameter, click.Option) and not parameter.hidden:
            yield from (f"{name} {spelling}" for spelling in parameter.opts)
    for word, inner in getattr(command, "commands", {}).items():
        yield from commands(f"{name} {word}", inner)


def interface(host):
    schema = FileDescriptorProto.FromString(leased_pb2.DESCRIPTOR.serialized_pb)
    yield from messages("", schema.message_type)
    for method in schema.service[0].method:
        yield f"rpc {method.name}({method.input_type[1:]}){' stream' * method.server_streaming}"
    yield from commands("leased", daemon)
    yield from commands("leasectl", leasectl)
    yield from (f"python {name}" for name in leased.client.__all__)
    yield from (f"python Lease.{field.name}" for field in dataclasses.fields(leased.client.Lease))
    for parameter in inspect.signature(leased.client.lease).parameters.values():
        yield f"python lease({parameter.name}={parameter.default!r}) {parameter.kind.name}"
    options = host.pytest("--help").ends().output
    yield from (
        f"pytest {word}" for word in re.findall(r"^  (--leased-[\w-]+|leased_\w+)", options, re.M)
    )
    markers = host.pytest("--markers").ends().output
    yield from re.findall(r"^@pytest\.mark\.\w*gpu\b", markers, re.M)
    address = f"127.0.0.1:{free_port()}"
    host.start_daemon("--metrics", address)
    with build_opener(ProxyHandler({})).open(f"http://{address}/metrics") as page:
        metrics = re.findall(r"^# TYPE (leased_\w+ \w+)", page.read().decode(), re.M)
    yield from (f"metric {metric}" for metric in metrics if "_created " not in metric)


def test_all_that_a_release_offered_is_still_there(make_host):
    offered = set(interface(make_host(daemon=False)))
    released = [path.read_text().splitlines() for path in FORMATS.glob("interface-*.txt")]
    assert released
    assert {line for lines in released for line in lines} - offered == set()


def test_the_limits_and_the_repositorys_sizes_of_each_format_still_read():
    limits = load_settings(FORMATS / "config-2.toml").limits
    assert limits[:3] == (7200, 8, Demand(memory_bytes=4 * GIB))
    assert limits.of(5, "nightly") == (0, 0.5, 40 * GIB)
    gpu, cpu = sizes_file.read(FORMATS / "sizes-1.txt", may_be_missing=False).sizes.values()
    assert (gpu.peak_bytes, gpu.counts, gpu.seconds, gpu.needs) == ((5.5 * GIB,), (2,), 20, "card")
    kept = gpu.fixture_bytes, gpu.pooled_bytes, gpu.served_bytes, gpu.total_bytes, gpu.leaves_bytes
    assert [size / GIB for size in kept] == [2, 6, 7, 8, 1 / 16]
    assert gpu.allocator_only and cpu.counts == (0,)
