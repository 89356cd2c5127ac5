"""What the runner's owner does."""

import json
import os
import pty
import signal

import pytest
from harness import GIB, REPOSITORY, until


def test_run_passes_the_exit_status_and_shows_only_the_leased_cards(make_host):
    host = make_host("2x24GiB")
    host.holding("hog", "20GiB")
    script = 'echo "$CUDA_VISIBLE_DEVICES $1"; exit 7'
    assert (
        host.ctl("run", "--memory", "20 gb", "sh", "-c", script, "sh", "--help", status=7)
        == "1 --help\n"
    )
    assert "command not found" in host.ctl("run", "--", "no-such-program", status=127)
    assert "add a unit" in host.ctl("run", "--memory", "20", "--", "true", status=2)
    assert "larger host" in host.ctl("run", "--memory", "80GiB", "--", "true", status=65)
    assert "hog" in host.ctl(
        "run", "--memory", "20GiB", "--count", "2", "--timeout", "0.2s", "--", "true", status=75
    )


def test_run_passes_signals_both_ways(host):
    script = 'trap "exit 5" USR1; echo ready; while :; do sleep 0.02; done'
    for number, status in ((signal.SIGUSR1, 5), (signal.SIGTERM, -signal.SIGTERM)):
        command = host.start("leasectl", "run", "--", "sh", "-c", script)
        command.prints("ready")
        command.signal(number)
        command.ends(status)
    assert host.holders() == []


def test_options_of_sizes_may_come_before_its_command(host):
    size = {"name": "t", "peak_bytes": [GIB], "counts": [1], "seconds": 1}
    with host.connect() as line:
        line.ask(import_sizes={"sizes": [{**size, "project": name} for name in ("list", "other")]})
    listed = host.ctl("sizes", "list", "--project", "list")
    assert "1 GiB" in listed and "other" not in listed
    for words in (["--project", "list"], ["--project", "list", "list"], ["--project=list", "list"]):
        assert host.ctl("sizes", *words) == listed
    assert "Forgot 1 size." in host.ctl("sizes", "--project", "other", "forget")


def test_status_explains_a_wait_in_80_columns_without_colour(host):
    size = {
        "project": "suite",
        "name": "test_big.py::test_70b",
        "peak_bytes": [GIB],
        "counts": [1],
        "seconds": 3000,
    }
    with host.connect() as line:
        line.ask(import_sizes={"sizes": [size]})
    host.holding(
        size["name"], "16GiB", holds=15, env={"GITHUB_WORKFLOW": "gpu", "GITHUB_JOB": "nightly"}
    )
    host.queued("test_train.py::test_ddp[bfloat16]", "12GiB", env={"SLURM_JOB_NAME": "sweep"})
    shown = host.ctl("status")
    assert max(map(len, shown.splitlines())) <= 80
    for text in (
        "leased 16.6 GiB",
        "free 6.8 GiB",
        "15.4 GiB",
        "gpu/nightly",
        "sweep",
        "in 50m",
        "waits for running leases to end",
    ):
        assert text in shown
    assert "\x1b" not in shown
    assert (
        host.ctl("status", env={"PYTHONIOENCODING": "ascii"}).splitlines()[1].startswith("  ####")
    )
    status = json.loads(host.ctl("status", "--json"))
    assert status["cards"][0]["holders"][0]["used_bytes"] == 15 * GIB + 450 * 2**20
    assert status["waiting"][0]["expected_seconds"] == pytest.approx(3000, abs=200)


@pytest.mark.parametrize(
    ("variables", "job"),
    [
        ({"CI_PROJECT_PATH": "team/lib", "CI_JOB_NAME": "gpu"}, "team/lib/gpu"),  # GitLab
        ({"JOB_NAME": "lib/nightly"}, "lib/nightly"),  # Jenkins
    ],
)
def test_the_job_is_named_as_its_ci_system_names_it(host, variables, job):
    host.holding("lease", "1GiB", env=variables)
    assert [holder["job"] for holder in host.holders()] == [job]


def test_watch_is_live_on_a_terminal_and_obeys_no_color(host):
    ours, theirs = pty.openpty()
    command = f"exec leasectl status --watch >{os.ttyname(theirs)}"
    watcher = host.start("sh", "-c", command, env={"TERM": "xterm", "NO_COLOR": "1"})
    screen = b""
    while b"Nobody is waiting" not in screen:
        screen += os.read(ours, 65536)
    host.holding("newcomer", "1GiB")
    while b"newcomer" not in screen:
        screen += os.read(ours, 65536)
    watcher.signal(signal.SIGINT)
    watcher.ends(130)
    os.close(ours)
    os.close(theirs)
    assert b"\x1b[32m" not in screen


def test_a_drained_card_takes_no_lease_and_skips_no_test(host):
    assert "takes no new leases" in host.ctl("drain", "0")
    host.write(test_it="def test_it(): pass")
    job = host.pytest()
    assert "drained" in host.waits("test_it")["reason"]
    assert "DRAINED: drained by" in host.ctl("status")
    assert "does not name one card" in host.ctl("resume", "3", status=2)
    host.ctl("resume", host.status()["cards"][0]["uuid"].upper())
    job.has(passed=1)


def test_cancel_refuses_a_waiter_and_ends_a_holder_with_its_children(host):
    holder = host.start(
        "leasectl",
        "run",
        "--memory=20GiB",
        "python",
        "-c",
        "from suitekit import *\nwith raw(19): say('in'); hear('never')",
    )
    host.hears("in")
    waiter = host.queued("waiter", "20GiB")
    assert "Refused request" in host.ctl("cancel", host.waits("waiter")["id"])
    assert "cancelled by" in waiter.ends(1).output
    assert f"Ended pid {holder.pid}" in host.ctl("cancel", host.holders()[0]["id"])
    until(lambda: not host.holders())
    assert "no lease or request has the id" in host.ctl("cancel", "999999", status=2)


def test_the_log_has_a_line_for_each_wait_and_refusal(host):
    host.holding("hog", "20GiB")
    command = host.start("leasectl", "run", "--memory=9GiB", "--name=late", "--", "true")
    host.daemon.prints("waiting:")
    late = host.waits("late")
    until(lambda: host.waits("late")["waited_seconds"] > late["waited_seconds"] + 0.5)  # some ticks
    with host.connect() as line:
        line.ask(cancel={"id": late["id"]})
    command.ends(75)
    lines = [line for line in host.daemon.output.splitlines() if " late " in line]
    assert [line.split()[2] for line in lines] == ["waiting:", "refused"]


def test_doctor_gives_a_remedy_for_each_finding(make_host):
    def findings(host, status):
        return " ".join(host.ctl("doctor", status=status).split())

    healthy = make_host()
    assert "FAIL" not in findings(healthy, 0)
    healthy.socket.chmod(0o600)
    assert f"sudo chmod o+rw {healthy.socket}" in findings(healthy, 0)
    healthy.kill_daemon()
    assert "systemctl start leased" in findings(healthy, 1)

    assert "MIG is on, with no slice in sight" in findings(make_host("24GiB", "--mig"), 0)
    blind = make_host("2x24GiB", "--pids", "hidden")
    blind.holding("lease", "1GiB", holds=1)
    blind.rig("lose", "1")
    found = findings(blind, 1)
    for text in (
        "does not say who holds the memory on card 0",
        "systemctl stop leased; sudo nvidia-smi -i 1 -r",
    ):
        assert text in found


def test_bash_completes_commands(host):
    script = """
        eval "$(leasectl completion bash)"
        COMP_WORDS=(leasectl dr) COMP_CWORD=1
        _leasectl_completion leasectl
        echo "${COMPREPLY[@]}"
    """
    assert host.start("bash", "-c", script).ends().output.split() == ["drain"]


def test_the_slurm_recipe_runs_as_written(make_host):
    host = make_host("4x24GiB", daemon=False)
    recipe = (REPOSITORY / "docs" / "recipes.md").read_text().split("```sh\n")[1].split("```")[0]
    host.write(
        test_it="def test_it(gpu_lease): use(2); say('got', (gpu_lease.cards, gpu_lease.memory_bytes >> 30))"
    )
    slurm = {
        "CUDA_VISIBLE_DEVICES": "2",
        "SLURM_JOB_NAME": "tests",
        "PYTEST_PLUGINS": "xdist.plugin",
    }
    for _ in range(2):
        host.start("sh", "-c", recipe.replace("-n 8", "-n 2"), env=slurm).ends()
    assert host.said("got") == ["((2,), 1)", "((2,), 2)"]


def test_a_command_starts_as_it_would_under_env(host):
    script = host.suite / "no-first-line"
    script.write_text('echo "$1, ${LC_CTYPE-unset}"')
    script.chmod(0o755)
    no_locale = dict.fromkeys(["LANG", "LC_ALL", "LC_CTYPE"])
    assert host.ctl("run", script, "word", env=no_locale) == "word, unset\n"
    assert host.ctl("run", script, "word", env={**no_locale, "LC_CTYPE": "C"}) == "word, C\n"


def test_a_run_that_is_stopped_for_a_while_goes_on_and_its_command_gets_no_signal(host):
    job = host.python("say('in'); hear('go')", "leasectl", "run", "--")
    host.hears("in")
    job.signal(signal.SIGSTOP)
    until(lambda: host.holders()[0]["held_seconds"] > 3)  # beyond its next look at the daemon
    job.signal(signal.SIGCONT)
    host.say("go")
    job.ends()
