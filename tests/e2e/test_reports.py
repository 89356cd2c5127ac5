"""`leasectl report`, its page in Chromium, and the metrics in Prometheus."""

import json
import re
import shutil
import time
import urllib.request

import pytest
from harness import GIB, PATIENCE_SECONDS, REPOSITORY, add_history, free_port, needs, until
from playwright.sync_api import sync_playwright

NASTY = '</rect></svg><script>document.title="owned"</script><b x="\'&amp;'


def test_real_runs_reach_the_report(make_host):
    host = make_host("2x24GiB")
    host.write(
        test_it="""
        @pytest.mark.gpu(memory="20GiB")
        def test_generous(): use(2)

        @pytest.mark.gpu(memory="1GiB")
        def test_greedy(): use(3); assert False

        @pytest.mark.gpu(memory="1GiB", count=2)
        def test_two(): use(1)
    """
    )
    host.pytest(env={"BUILDKITE_PIPELINE_SLUG": "lib", "BUILDKITE_LABEL": "nightly"}).has(
        passed=2, failed=1
    )
    report = json.loads(host.ctl("report", "--json"))
    assert [(g["name"], g["multi_gpu"], g["success_rate"]) for g in report["jobs"]] == [
        ("lib/nightly", False, 0.5),
        ("lib/nightly", True, 1.0),
    ]
    named = {
        key: [t["name"].split("_")[-1] for t in report[key]]
        for key in ("largest", "oversized", "overruns")
    }
    assert named == {
        "largest": ["greedy", "generous", "two"],
        "oversized": ["generous"],
        "overruns": ["greedy"],
    }
    assert max(map(len, host.ctl("report").splitlines())) <= 80


def test_the_figures_are_right(host):
    now, capacity = time.time(), host.status()["cards"][0]["capacity_bytes"]
    add_history(host, [
        {"ended": now - 20 * 86400, "waited": 999},
        {"ended": now - 5000, "seconds": 20_000,
         "memory_bytes": capacity, "peak_bytes": capacity // 2, "project": "long"},
        *({"waited": n, "seconds": 0, "outcome": "passed" if n > 10 else "timeout"} for n in range(1, 101)),
    ])  # fmt: skip
    report = json.loads(host.ctl("report", "--json", "--since", "10000s"))
    [group] = (group for group in report["projects"] if group["name"] == "lib")
    assert (group["wait_median_seconds"], group["wait_p95_seconds"], group["success_rate"]) == (
        50,
        95,
        0.9,
    )
    [card] = report["cards"]
    assert (card["leased_share"], card["used_share"]) == pytest.approx((0.5, 0.25), abs=0.02)


@needs("chromium")
def test_the_page_stands_alone_shows_each_test_on_hover_and_keeps_names_as_text(host):
    now = time.time()
    add_history(host, [
        {"name": NASTY, "job": NASTY, "project": NASTY, "seconds": 500, "memory_bytes": 12 * GIB},
        *({"ended": now - n / 100, "seconds": 0.01, "name": f"t{n}"} for n in range(30_000)),
    ])  # fmt: skip
    for number, link in enumerate(
        ["javascript:document.title='owned'", f"https://example.org/{NASTY.replace(' ', '')}"]
    ):
        env = {"LEASED_RUN_ID": f"run{number}", "LEASED_RUN_URL": link, "LEASED_BRANCH": NASTY}
        host.ctl("run", "--memory=1GiB", "true", env=env)
    host.ctl("report", "--html", "page.html")
    assert (host.suite / "page.html").stat().st_size < 3 * 2**20
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update"]
        page = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=quiet
        ).new_page()
        page.set_default_timeout(PATIENCE_SECONDS * 1000)
        fetched, errors = [], []
        page.on("request", lambda request: fetched.append(request.url))
        page.on("pageerror", errors.append)
        page.goto((host.suite / "page.html").as_uri())
        page.get_by_label("12 GiB for 8m").hover()
        assert page.inner_text("#tip").splitlines()[:2] == [NASTY, "12 GiB for 8m, passed"]
        assert (page.title(), len(fetched), errors) == ("GPU leases", 1, [])
        assert page.get_by_role("cell", name=NASTY, exact=True).count() == 6
        assert [(a.inner_text(), a.get_attribute("href")) for a in page.locator("a").all()] == [
            ("run1", link)
        ]
        tips = page.eval_on_selector_all(
            "rect:not(.resident, .outside)", "all => all.map(r => r.getAttribute('aria-label'))"
        )
    assert sum(int(tip.split()[0]) if "short lease" in tip else 1 for tip in tips) == 30_003


def fetch(url):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as answer:
            return answer.read().decode()
    except OSError:
        return ""


@needs("prometheus", "promtool")
def test_prometheus_scrapes_the_daemon_and_the_rules_fire(make_host):
    host = make_host("2x24GiB", daemon=False)
    daemon, web = (f"127.0.0.1:{free_port()}" for _ in range(2))
    example = (REPOSITORY / "examples" / "config.toml").read_text()
    host.write(**{"config.toml": re.sub(r"(?m)^# (?=\w+ = |\[)", "", example)})  # with every key
    host.start_daemon("--metrics", daemon, "--config", "config.toml")
    host.holding("a secret name", "4GiB", holds=4)
    host.rig("lose", "1")
    assert [card["state"] for card in host.status()["cards"]] == ["ok", "lost"]  # and so sampled
    rules = REPOSITORY / "examples" / "alerts.yml"
    config = {
        "global": {"scrape_interval": "200ms", "evaluation_interval": "200ms"},
        "rule_files": [str(rules)],
        "scrape_configs": [{"job_name": "leased", "static_configs": [{"targets": [daemon]}]}],
    }
    host.write(
        **{"prometheus.yml": json.dumps(config), "metrics.txt": fetch(f"http://{daemon}/metrics")}
    )
    host.start(
        "prometheus",
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        f"--web.listen-address={web}",
    )
    until(lambda: "LeasedCardLost" in fetch(f"http://{web}/api/v1/alerts"))
    query = f"http://{web}/api/v1/query?query=max(leased_card_used_bytes)"
    # A scrape may take no longer than its interval, and after one that has, there is no value.
    [used] = until(lambda: json.loads(fetch(query))["data"]["result"], "a scrape in time")
    assert int(used["value"][1]) == 4 * GIB + 450 * 2**20
    assert "7 rules found" in host.start("promtool", "check", "rules", rules).ends().output
    host.start("sh", "-c", "promtool check metrics < metrics.txt").ends()
    exposed = (host.suite / "metrics.txt").read_text()
    assert "secret" not in exposed and "_created" not in exposed
    words = rules.read_text().replace("{", " ").split()
    assert all(f"\n{word}" in exposed for word in words if word.startswith("leased_"))
