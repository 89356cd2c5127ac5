"""What users say counts in full, and a command that fails changes nothing."""

import contextlib
import http.client
import json

from harness import free_port, needs
from test_faults import CONTAINER


def test_a_size_does_not_undo_a_card_to_itself_that_is_asked_for_elsewhere(host):
    host.write(
        **{"pytest.ini": "[pytest]\nmarkers = serial\nleased_rules = *ruled* card\n"},
        test_it="""
        small = pytest.mark.gpu(memory="2GiB")

        def has_card(): return status()["cards"][0]["holders"][0]["exclusive"]

        @pytest.mark.gpu(alone=True)
        class TestBenchmarks:
            @small
            def test_sized(self): assert has_card()

            @pytest.mark.gpu
            def test_bare(self): assert has_card()

            @pytest.mark.gpu(memory="2GiB", exclusive=False)
            def test_opts_out(self): assert not has_card()

        @pytest.mark.gpu(exclusive=True)
        class TestExclusive:
            @small
            def test_sized(self): assert has_card()

        @small
        @pytest.mark.serial
        def test_serial(): assert has_card()

        @pytest.mark.gpu
        def test_ruled_and_bare(): assert has_card()

        @small
        def test_ruled_and_sized(): assert not has_card()
    """,
    )
    host.pytest().has(passed=7)
    exported = json.loads(host.ctl("sizes", "export", "--project", "."))
    assert "test_it.py::test_serial" in [size["name"] for size in exported["sizes"]]


@needs("unshare")
def test_a_cancel_that_is_refused_leaves_the_command_its_verdict(make_host):
    host = make_host(config="container_operators = true")
    code = "from suitekit import *; say('began'); hear('finish')"
    command = host.start("leasectl", "run", "--memory=1GiB", "python", "-c", code)
    host.hears("began")
    cancel = host.start(*CONTAINER, "leasectl", "cancel", host.holders()[0]["id"])
    assert "run this on the host" in cancel.ends(77).output
    host.say("finish")
    command.ends(0)


def test_a_refused_growth_counts_in_the_metrics(make_host):
    host, address = make_host(daemon=False), f"127.0.0.1:{free_port()}"
    host.start_daemon("--metrics", address)
    host.holding("hog", "20GiB")
    code = "from suitekit import *; use(8)"
    command = host.start("leasectl", "run", "--memory=1GiB", "--name=grower", "python", "-c", code)
    host.ctl("cancel", host.waits("grower")["id"])
    command.ends(None)
    with contextlib.closing(http.client.HTTPConnection(address)) as server:
        server.request("GET", "/metrics")
        assert b'leased_refusals_total{cause="cancelled"} 1.0' in server.getresponse().read()
