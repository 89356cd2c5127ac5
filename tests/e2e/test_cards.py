"""MIG slices, sick cards, compute modes and pairs. These have met only the rig."""

import ast
import json

import pytest
from harness import GIB, RIG, needs_pytorch, until

MEETS = "def test_it():\n with raw({gib}): say('on', os.environ['CUDA_VISIBLE_DEVICES']); meet('in', {jobs})"


def labels(host):
    cards = host.status()["cards"]
    return [f"{c['index']}" + (f":{c['slice']}" if c.get("slice") else "") for c in cards]


def state_of(host, number):
    return host.status()["cards"][number]["state"]


def split(make_host, cards, *arguments):
    host = make_host(cards, daemon=False)
    host.rig("split", *arguments)
    host.start_daemon()
    return host


@pytest.mark.parametrize("given", ["any", "by its variable", "as to a container"])
def test_jobs_on_three_slices_run_together(make_host, given):
    host = split(make_host, "80GiB", 0, "3x20GiB")
    host.write(test_it=MEETS.format(gib=15, jobs=3))
    uuids = [card["uuid"] for card in host.status()["cards"]]
    variables = {
        "any": [{}] * 3,
        "by its variable": [{"CUDA_VISIBLE_DEVICES": uuid} for uuid in uuids],
        "as to a container": [{"GPURIG_CARDS": place} for place in "123"],
    }
    for job in [host.pytest(env=own) for own in variables[given]]:
        assert "no meter" not in job.has(passed=1).output
    assert sorted(host.said("on")) == sorted(uuids) and not host.refused()
    assert host.peaks()["test_it"] == pytest.approx(15, abs=0.1)
    assert "card 0:3" in host.ctl("status")


def test_two_compute_instances_share_their_slices_memory(make_host):
    host = split(make_host, "80GiB", 0, "20GiB", "--compute-instances=2")
    [card] = host.status()["cards"]
    host.holding("first", "12GiB", holds=12)
    code = "use(12); say('on', os.environ['CUDA_VISIBLE_DEVICES'])"
    own = {"CUDA_VISIBLE_DEVICES": card["other_uuids"][0]}
    job = host.python(code, "leasectl", "run", "--memory=1GiB", "--", env=own)
    assert host.waits("python")["grows"]
    host.release("first")
    job.ends()
    assert host.said("on") == card["other_uuids"] and not host.refused()


def test_a_host_with_whole_cards_and_slices(make_host):
    host = split(make_host, "3x24GiB", 0, "5GiB,18GiB")
    host.write(
        test_two='@pytest.mark.gpu(memory="1GiB", count=2)\ndef test_it(): keep(1, 0); keep(1, 1)',
        test_one='@pytest.mark.gpu(memory="9GiB")\ndef test_it(gpu_lease): use(9); say("on", gpu_lease.uuids[0])',
    )
    uuids = [card["uuid"] for card in host.status()["cards"]]
    assert labels(host) == ["0:1", "0:2", "1", "2"]
    host.pytest("test_two.py").has(passed=1)
    assert [card["contexts"] for card in host.counters()][3:] == [0, 0]
    for named in ("2", uuids[2], "0"):
        host.pytest("test_one.py", env={"CUDA_VISIBLE_DEVICES": named}).has(passed=1)
    assert host.said("on") == [uuids[3], uuids[2], uuids[1]]
    assert "MIG slice" in host.ctl(
        "run", "--count=2", "true", env={"CUDA_VISIBLE_DEVICES": 0}, status=65
    )


def test_a_repartition_is_picked_up_and_sizes_drains_and_history_survive_it(host):
    def run():
        host.python("use(4)", "leasectl", "run", "--name=x", "--").ends()

    run()
    host.rig("split", 0, "2x10GiB")
    until(lambda: labels(host) == ["0:1", "0:2"])
    host.ctl("drain", "0:1")
    run()
    host.ctl("drain", "0")
    host.rig("split", 0, "20GiB")
    until(lambda: labels(host) == ["0:1"] and state_of(host, 0) == "drained")
    host.ctl("resume", "0")
    run()
    assert len(host.sizes()["x"]["peak_bytes"]) == 3
    cards = json.loads(host.ctl("report", "--json"))["cards"]
    assert [(card["slice"], card["leased_share"] > 0) for card in cards] == [
        (n, True) for n in (None, 1, 2)
    ]
    host.rig("split", 0)
    until(lambda: labels(host) == ["0"] and state_of(host, 0) == "ok")


@needs_pytorch(2, 4)
def test_pytorch_on_a_slice_runs_again_when_the_meter_has_refused_it(make_host):
    host = split(make_host, "80GiB", 0, "24GiB")
    host.write(
        test_it="""
        @pytest.mark.gpu(memory="10GiB")
        def test_it():
            say("ran"); first = tensor(9); hear("other"); second = tensor(9)
    """
    )
    job = host.pytest()
    host.hears("ran")
    code = "keep(9); say('other'); use(9)"
    other = host.python(code, "leasectl", "run", "--memory=10GiB", "--")
    job.has(passed=1), other.ends()
    assert len(host.said("ran")) == 2 and not host.refused()


@pytest.mark.parametrize("back_by", ["itself", "resume"])
def test_a_card_that_the_driver_wants_recovered_is_out_of_service(make_host, back_by):
    host = make_host("2x24GiB")
    host.rig("set", 0, "recovery", 1)
    until(lambda: state_of(host, 0) == "sick")
    host.holding("lease", "1GiB")
    assert host.said("lease") == ["(1,)"]
    for text in (host.ctl("status"), host.daemon.output):
        assert "the driver asks for a reset" in text and "nvidia-smi" in text
    host.ctl("resume", "0") if back_by == "resume" else host.rig("set", 0, "recovery", 0)
    until(lambda: state_of(host, 0) == "ok")


def test_a_card_is_out_while_contexts_fail_there_and_open_elsewhere(make_host):
    host = make_host("2x24GiB")
    host.write(test_it="def test_it(): use(1)")
    host.rig("set", 0, "context_error", 214)
    assert "214" in host.pytest().has(failed=1).output
    assert state_of(host, 0) == "ok"  # nothing shows yet that it is the card's fault
    host.pytest().has(passed=1)
    until(lambda: state_of(host, 0) == "sick")
    assert "contexts fail there with CUDA error 214" in host.daemon.output
    host.rig("set", 0, "context_error", 0)
    until(lambda: state_of(host, 0) == "ok")


def test_a_tests_own_fault_takes_no_card_out(make_host):
    host = make_host("2x24GiB")
    host.holding("elsewhere", "1GiB", holds=1)
    host.write(
        test_it="@pytest.mark.gpu(count=2, memory='1GiB')\ndef test_it():\n import rawcuda; rawcuda.poison(); use(1, 1)"
    )
    assert "700" in host.pytest().has(failed=1).output
    assert [state_of(host, number) for number in (0, 1)] == ["ok", "ok"]


def test_a_prohibited_card_is_never_granted_however_late_it_becomes_so(make_host):
    host = make_host("2x24GiB")
    host.rig("set", 0, "mode", 2)
    host.holding("lease", "1GiB", holds=1)
    assert (host.said("lease"), state_of(host, 0)) == (["(1,)"], "prohibited")
    assert "prohibited" in host.ctl("run", "true", env={"CUDA_VISIBLE_DEVICES": 0}, status=75)


def test_a_card_that_takes_one_process_goes_to_each_job_until_it_has_exited(host):
    host.rig("set", 0, "mode", 3)
    host.write(
        conftest="import atexit, time\natexit.register(time.sleep, 0.3)",  # as a real process lingers
        test_it='@pytest.mark.gpu(memory="1GiB")\n@pytest.mark.parametrize("n", range(3))\ndef test_it(n): use(1)',
    )
    for job in [host.pytest(), host.pytest(), host.pytest("-n2")]:
        job.has(passed=3)
    assert "FAIL" not in host.ctl("doctor")


def test_under_mps_the_clients_of_such_a_card_share_it(host):
    host.rig("set", 0, "mode", 3)
    host.start(*RIG, "mps", 0).prints("serving")
    for name in ("one", "two"):
        host.holding(name, "9GiB", holds=9)
    assert [holder["used_bytes"] // GIB for holder in host.holders()] == [9, 9]
    assert "FAIL" not in host.ctl("doctor")


@pytest.mark.parametrize(("busy", "expected"), [([0], {1, 3}), ([0, 1], {2, 3})])
def test_two_cards_are_the_closest_free_pair_and_no_better_one_is_waited_for(
    make_host, busy, expected
):
    host = make_host("4x24GiB", "--switches=0101")
    for number in busy:
        host.holding(f"busy{number}", "20GiB", env={"CUDA_VISIBLE_DEVICES": number})
    host.holding("pair", "20GiB", count=2)
    assert set(ast.literal_eval(host.said("pair")[0])) == expected


@pytest.mark.parametrize("size", ["declared", "learned"])
def test_a_command_takes_a_free_slice_that_holds_it_whatever_its_project_has_had(make_host, size):
    host = split(make_host, "80GiB", 0, "40GiB,10GiB")
    if size == "learned":
        host.python("use(1)", "leasectl", "run", "--").ends()
    host.holding("large", "38GiB", holds=37)
    host.python("use(1)", "leasectl", "run", *["--memory=2GiB"] * (size == "declared"), "--").ends()


def test_a_card_that_takes_one_process_can_be_sick_too(make_host):
    host = make_host("2x24GiB")
    host.holding("works", "1GiB", holds=1, env={"CUDA_VISIBLE_DEVICES": 1})
    host.rig("set", 0, "mode", 3)
    host.rig("set", 0, "context_error", 214)
    until(lambda: "one process" in host.status()["cards"][0]["note"])
    host.python("use(1)", "leasectl", "run", "--", env={"CUDA_VISIBLE_DEVICES": 0}).ends(1)
    until(lambda: state_of(host, 0) == "sick")


def test_two_jobs_that_each_need_both_such_cards_take_turns(make_host):
    host = make_host("2x24GiB")
    for number in (0, 1):
        host.rig("set", number, "mode", 3)
    until(lambda: all("one process" in card["note"] for card in host.status()["cards"]))
    host.write(
        test_it="""
        meet("collecting", 2)

        @pytest.mark.gpu(memory="1GiB")
        def test_one():
            use(1); say("in")
            until(lambda: len(said("in")) == 2 or status()["waiting"])

        @pytest.mark.gpu(memory="1GiB", count=2)
        def test_two(): use(1); use(1, 1)
    """
    )
    for job in [host.pytest(), host.pytest()]:
        job.has(passed=2)


def test_jobs_that_have_their_contexts_go_on_when_the_mode_changes(host):
    host.write(
        test_it="""
        pytestmark = pytest.mark.gpu(memory="1GiB")
        def test_grows(): use(1); say("in"); hear("go"); use(3)
        def test_next(): use(1)
    """
    )
    jobs = [host.pytest(), host.pytest()]
    host.hears("in", 2)
    host.rig("set", 0, "mode", 3)
    until(lambda: "one process" in host.status()["cards"][0]["note"])
    host.say("go")
    for job in jobs:
        job.has(passed=2)
