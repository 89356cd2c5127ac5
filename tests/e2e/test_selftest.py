"""`leasectl selftest` on each of the rig's odd modes. It must fail where it should, and only there."""

import json

import pytest

NO_PYTORCH = {"site/torch.py": "raise ImportError"}  # it takes most of the time
CHECKS = ("meter", "total", "processes", "listing", "context", "linger", "spike", "cap", "jobs")


def selftest(host, *options, status=0, pytorch=False, env=None):
    """Each check that is not ok, as `verdict: found advice`."""
    if not pytorch:
        host.write(**NO_PYTORCH)
    env = {"PYTHONPATH": f"{host.env['PYTHONPATH']}:{host.suite / 'site'}", **(env or {})}
    report = json.loads(host.ctl("selftest", "--json", *options, status=status, env=env))
    [card] = report["cards"]
    assert report["safe"] == (not status)
    assert tuple(check["check"] for check in card["checks"]) == CHECKS
    # On a loaded machine, the daemon's polling can be too late for the spike.
    return {
        check["check"]: "{verdict}: {found} {advice}".format(**check)
        for check in card["checks"]
        if check["verdict"] != "ok" and (pytorch or check["check"] != "cap")
        if (check["check"], check["verdict"]) != ("spike", "differs")
    }


def patch_cuda(host, call, replacement):
    host.write(
        **{
            "site/sitecustomize.py": f"""
            import ctypes
            lookup = ctypes.CDLL.__getattr__
            def patched(library, name):
                real = lookup(library, name)
                if name in {call!r}:
                    setattr(library, name, lambda *arguments: {replacement})
                return getattr(library, name)
            ctypes.CDLL.__getattr__ = patched
            """
        }
    )


def test_it_passes_beside_a_neighbour_and_leaves_nothing_behind(card):
    size = round(card.gib * 0.5, 1)
    card.holding("neighbour", f"{size}GiB", holds=size)
    shown = card.ctl("selftest")
    print(shown)
    assert "holds (PyTorch" in shown and "with PyTorch" in shown
    assert "Nothing was found that could oversubscribe a card" in shown
    assert not card.refused()
    assert card.sizes() == {}
    report = json.loads(card.ctl("report", "--json"))
    assert report["requests"] == 1 and "selftest" not in str([report["projects"], report["jobs"]])


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--pids", "threads"], {}),
        (["--pids", "hidden"], {"processes": "differs: not named", "spike": "skipped"}),
        (["--pids", "unsized"], {"processes": "differs: without sizes", "spike": "skipped"}),
        (["--linger-ms", "5500"], {"linger": "differs"}),
        (["--list-ms", "60"], {"listing": "listing_share = "}),
        (["--mig"], dict.fromkeys(CHECKS[:7], "skipped")),
        (["--no-memory-info"], dict.fromkeys(CHECKS[:7], "skipped")),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_what_is_odd_but_safe_is_named_and_passes(make_host, options, expected):
    host = make_host("24GiB", *options)
    found = selftest(host)
    assert found.keys() == expected.keys()
    assert all(expected[check] in found[check] for check in expected), found
    assert host.refused() == 0


@pytest.mark.thorough
def test_a_large_context_fails_until_the_setting_that_it_names_is_made(make_host):
    host = make_host("24GiB", "--context-mib", "1230")
    assert 'context = "1250MiB"' in selftest(host, status=1)["context"]
    (host.root / "config.toml").write_text('context = "1250MiB"')
    host.kill_daemon()
    host.start_daemon("--config", host.root / "config.toml")
    assert "context" not in selftest(host)
    host.holding("new project", "1GiB")
    assert host.holders()[0]["charged_bytes"] >> 20 == 1024 + 1250


@pytest.mark.thorough
def test_pytorchs_context_counts_where_processes_have_no_name(make_host):
    host = make_host("24GiB", "--pids", "hidden", "--library-mib", "600")
    assert "1 GiB with PyTorch" in selftest(host, status=1, pytorch=True)["context"]


def test_a_cap_that_does_not_hold_fails(host):
    found = selftest(host, status=1, pytorch=True, env={"PYTORCH_NO_CUDA_MEMORY_CACHING": 1})
    assert list(found) == ["cap"] and "FAIL: does not hold" in found["cap"]


def test_memory_that_the_driver_does_not_count_fails(host):
    patch_cuda(host, ["cuMemAlloc_v2"], "real(arguments[0], ctypes.c_size_t(2**21))")
    assert "FAIL: 512 MiB showed as 2 MiB" in selftest(host, status=1)["total"]


def test_a_competing_job_that_is_refused_memory_fails(host):
    patch_cuda(host, ["cuMemAlloc_v2"], "2 if arguments[1].value > 2**32 else real(*arguments)")
    assert "FAIL: refused" in selftest(host, status=1)["jobs"]


@pytest.mark.thorough
def test_it_takes_the_card_that_is_named_and_says_why_it_cannot_run(make_host):
    host = make_host("2x24GiB", stall_seconds=0)
    host.rig("stall", 1000, "--card", 0)
    selftest(host, "--card", " 1 ")
    host.rig("heal", 0)
    assert [bool(card["contexts"]) for card in host.counters()] == [False, True]
    assert "does not name one card" in host.ctl("selftest", "--card=7", status=2)
    assert "unset LEASED_MODE" in host.ctl("selftest", env={"LEASED_MODE": "Off"}, status=2)
    assert "outside any lease" in host.ctl("run", "leasectl", "selftest", status=2)
    host.holding("all", None, exclusive=True, count=2)
    assert "held for" in host.ctl("selftest", "--timeout=100ms", status=75)
    host.ctl("drain", "0")
    assert "no card in service" in host.ctl("selftest", "--card=0", status=72)
