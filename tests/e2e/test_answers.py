"""Who used the cards, where a run's time went, what has grown, and what other cards would do."""

import json
import time

import pytest
from harness import GIB, add_history, until


def ci(run, commit="c0ffee", job="tests"):
    return {
        "GITHUB_RUN_ID": run, "GITHUB_SHA": commit, "GITHUB_JOB": job, "GITHUB_REF_NAME": "main",
        "GITHUB_SERVER_URL": "https://example.org", "GITHUB_REPOSITORY": "o/r",
    }  # fmt: skip


def report(host, *options):
    return json.loads(host.ctl("report", "--json", *options))


def test_fixtures_outsiders_and_running_leases_all_count(host):
    host.write(
        test_it="""
        @pytest.fixture(scope="module")
        def model():
            with raw(11): yield

        @pytest.mark.gpu(memory="11GiB")
        def test_builds(model): pass

        @pytest.mark.no_gpu
        def test_idles(): say("idle"); hear("end")
    """
    )
    host.pytest(env=ci(1, job="keeper"))
    host.hears("idle")
    host.python("with raw(4.5): say('outside'); hear('end')")
    host.hears("outside")
    host.holding("runner", "2GiB", holds=2, env=ci(2, job="runner"))
    until(lambda: max(h["held_seconds"] for h in host.holders() if h["name"] == "runner") > 4)
    found = report(host, "--since=2s")
    [card] = found["cards"]
    shares = [card[f"{kind}_share"] * 23.6 for kind in ("leased", "used", "resident", "outside")]
    assert shares == pytest.approx([2, 2, 12, 4.94], abs=0.5)
    hours = {account["name"]: account["gib_hours"] * 1800 for account in found["job_accounts"]}
    assert hours == pytest.approx({"keeper": 11.44, "runner": 2.5}, abs=0.5)
    for accounts in (found["user_accounts"], found["project_accounts"]):
        assert [a["gib_hours"] * 1800 for a in accounts] == pytest.approx([sum(hours.values())])
    host.ctl("report", "--html", "page.html")
    page = (host.suite / "page.html").read_text()
    assert '<rect class="resident"' in page and '<rect class="outside"' in page


def test_a_run_is_told_who_held_what_it_waited_for(host):
    host.write(test_it='@pytest.mark.gpu(memory="15GiB")\ndef test_it(): pass')
    host.holding("hog", "18GiB", env=ci(41, job="nightly"))
    host.holding("mouse", "1GiB", env=ci(40, job="lint"))
    job = host.pytest(env=ci(42))
    until(lambda: host.waits("test_it")["waited_seconds"] > 2)
    host.release("hog")
    job.has(passed=1)
    found = report(host, "--run", " 42 ")
    [run], [own], first = found["runs"], found["run"]["jobs"], found["run"]["holders"][0]
    assert run["origin"] == {
        "run_id": "42", "commit": "c0ffee", "branch": "main", "pull_request": "",
        "link": "https://example.org/o/r/actions/runs/42",
    }  # fmt: skip
    assert own["name"] == "tests" and 2 < own["waited_seconds"] <= own["seconds"]
    assert [first[key] for key in ("run_id", "job", "name")] == ["41", "nightly", "hog"]
    assert 0.8 < first["waited_seconds"] / own["waited_seconds"] < 0.96
    assert "nightly" in host.ctl("report", "--run=42")
    assert {run["origin"]["run_id"] for run in report(host)["runs"]} == {"40", "41", "42"}
    assert "no lease of run '43'" in host.ctl("report", "--run=43", status=2)


def test_a_grown_test_is_listed_with_its_first_commit_and_a_steady_one_is_not(host):
    host.write(
        test_it="""
        pytestmark = pytest.mark.gpu(memory="8GiB")
        def test_steady(): use(2)

        @pytest.mark.parametrize("gib", [int(os.environ["GIB"])], ids=["<b>|`x`"])
        def test_grows(gib): use(gib)
    """
    )
    summary = host.root / "summary.md"
    for number, gib in enumerate([1, 1, 3, 3]):
        env = ci(number, f"commit{number}") | {"GIB": gib, "GITHUB_STEP_SUMMARY": summary}
        job = host.pytest(*["--leased-grown", "-n1"] * (number == 3), env=env).has(passed=2)
    [grown] = report(host)["grown"]
    assert [grown[key] for key in ("before_bytes", "after_bytes", "commit")] == [
        GIB,
        3 * GIB,
        "commit2",
    ]
    assert "1 GiB -> 3 GiB     commit2      test_it.py::test_grows[<b>|`x`]" in job.output
    assert summary.read_text().count("<code>test_it.py::test_grows[&lt;b&gt;|`x`]</code>") == 1
    other = host.pytest("--leased-grown", "test_it.py::test_steady", env=env).has(passed=1)
    assert "grown in 0 tests" in other.output


def test_what_if_replays_the_load_on_other_cards(host):
    start = time.time() - 1000
    add_history(host, [
        {"job_number": 1 + n % 4, "tenant": 1 + n % 4, "ended": start + 10 * (n + 1),
         "waited": 10 * min(n, 3), "memory_bytes": 15 * GIB, "declared": 1}
        for n in range(40)
    ] + [{}, {"cards": "", "outcome": "timeout", "job_number": 1}])  # fmt: skip

    def forecast(cards):
        found = report(host, "--what-if", cards)["what_if"]
        assert (found["leases"], found["left_out"]) == (40, 2)
        assert found["overall"]["recorded"]["refused"] == 1
        assert found["overall"]["recorded"]["job_seconds"] == pytest.approx(385)
        assert found["overall"]["replayed"]["job_seconds"] == pytest.approx(385, rel=0.02)
        timing = found["overall"]["forecast"]
        return timing["job_seconds"], timing["wait_p95_seconds"], timing["refused"]

    assert forecast("2 X 24 gb") == pytest.approx((195, 10, 0), rel=0.03)
    assert forecast("80GiB") == pytest.approx((100, 0, 0), abs=0.1)
    assert forecast("8x12GiB") == (None, 0, 40)
    assert "those would not run" in host.ctl("report", "--what-if=8x12GiB")
    assert "replay: 4x80GiB" in host.ctl("report", "--what-if=4x80GiB")
    assert "not a size" in host.ctl("report", "--what-if=4x80", status=2)


def test_the_idle_start_of_a_period_counts(host):
    add_history(
        host, [{"ended": time.time() - 3 * 86400}, {"seconds": 600, "memory_bytes": 24 * GIB}]
    )
    [card] = report(host, "--since=10h")["cards"]
    assert card["leased_share"] == pytest.approx(1 / 60, rel=0.05)


def test_the_legs_of_a_build_that_names_no_commit_are_no_growth(host):
    host.write(test_it="def test_it(): use(int(os.environ['GIB']))")
    for gib in (1, 5):
        host.pytest(env={"GIB": gib, "BUILDKITE_BUILD_ID": "b", "BUILDKITE_COMMIT": "HEAD"}).ends()
    assert report(host)["grown"] == []


def test_what_if_gives_no_time_though_the_present_cards_would_refuse_the_test_too(host):
    host.python("use(14)", "leasectl", "run", "--memory=14GiB", "--").ends()
    host.rig("split", 0, "2x10GiB")
    until(lambda: len(host.status()["cards"]) == 2)
    assert report(host, "--what-if=8GiB")["what_if"]["overall"]["forecast"]["job_seconds"] is None
