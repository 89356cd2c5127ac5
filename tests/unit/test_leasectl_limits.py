"""`leasectl`'s time limits and bounds, and those of the report that it prints, with no daemon."""

import contextlib
import json
import re
import signal
from types import SimpleNamespace
from unittest.mock import MagicMock, Mock

import grpc
import pytest
from click.testing import CliRunner
from fake_clock import FakeClock, taking

from leased.client.cli import doctor, main, remote, report, report_page, run, sizes, status
from leased.errors import BadInput, Unreachable
from leased.protocol import (
    Done,
    Report,
    ReportAccount,
    ReportBlock,
    ReportCall,
    ReportCardUse,
    ReportGroup,
    ReportGrowth,
    Status,
    StatusCall,
    Welcome,
)
from leased.rpc.methods import pb, to_protobuf
from leased.units import GIB, MIB


class Late(grpc.RpcError):
    def code(self):
        return grpc.StatusCode.DEADLINE_EXCEEDED


@pytest.mark.parametrize(("call", "seconds"), [(StatusCall(), 5), (ReportCall(), 300)])
def test_a_status_may_take_five_seconds_and_other_work_five_minutes(call, seconds):
    def answered_after(seconds):
        stub = taking(seconds, to_protobuf(pb.Reply, Done(count=1)), Late())
        channel = Mock(**{"unary_unary.return_value": stub})
        return remote.Remote(channel, Welcome()).call(call, Done)

    assert answered_after(seconds - 0.1) == Done(count=1)
    with pytest.raises(Unreachable, match="stopped answering"):
        answered_after(seconds + 0.1)


@pytest.mark.parametrize(("seconds", "levels"), [(9, []), (11, ["FAIL"])])
def test_the_doctor_calls_the_driver_hung_after_ten_seconds(monkeypatch, seconds, levels):
    asker = Mock()
    asker.join = lambda timeout=seconds: setattr(asker, "is_alive", lambda: timeout < seconds)
    monkeypatch.setattr(doctor, "threading", Mock(**{"Thread.return_value": asker}))
    assert [finding.level for finding in doctor._driver()] == levels


def test_a_watched_status_is_fetched_every_second(monkeypatch):
    clock, times = FakeClock(monkeypatch, status), []

    def fetch():
        if len(times) == 3:
            raise EOFError
        times.append(clock.now)
        return Status()

    with pytest.raises(EOFError):
        status.show(fetch, as_json=True, watch=True)
    assert times == [0, 1, 2]


def test_a_commands_daemon_is_revived_every_two_seconds(monkeypatch):
    tick = SimpleNamespace(si_signo=signal.SIGALRM, si_code=0x80)
    end = SimpleNamespace(si_signo=signal.SIGCHLD, si_code=1)
    signals = Mock(SIGCHLD=signal.SIGCHLD, SIGALRM=signal.SIGALRM)
    signals.sigwaitinfo.side_effect = [tick, tick, end]
    monkeypatch.setattr(run, "signal", signals)
    monkeypatch.setattr(run, "_start", Mock())
    run._run(["true"], link := Mock())
    assert link.revive_daemon.call_count == 2
    assert [call.args[1:] for call in signals.setitimer.call_args_list] == [(2, 2), (0,)]


@pytest.mark.parametrize(("since", "sent"), [("0s", 0.001), ("2s", 2)])
def test_a_period_of_zero_is_not_sent_as_all_of_the_history(monkeypatch, since, sent):
    monkeypatch.setattr(main, "_call", call := Mock(return_value=Report()))
    CliRunner().invoke(main.main, ["report", "--json", "--since", since])
    assert call.call_args.args[0].since_seconds == sent


def test_an_import_is_sent_in_parts_that_fit_a_message(monkeypatch, tmp_path):
    longest = "\N{GRINNING FACE}" * 1024
    entries = [{"project": longest, "name": longest}] + [{"name": "t"}] * 400
    content = {"format": "leased-sizes", "version": 1, "arguments_hidden": True, "sizes": entries}
    (tmp_path / "f").write_text(json.dumps(content))
    monkeypatch.setattr(sizes, "connect", connect := MagicMock())
    sizes.store(tmp_path / "f", "", replace=False)
    calls = connect().__enter__().call.call_args_list
    assert [len(call.args[0].sizes) for call in calls] == [400, 1, 0]


@pytest.mark.parametrize(("size", "is_refused"), [(512 * MIB, False), (512 * MIB + 1, True)])
def test_an_import_of_over_512_mib_is_refused(size, is_refused):
    source, copy = Mock(read=Mock(side_effect=[b" ", b""])), Mock(tell=lambda: size)
    with pytest.raises(BadInput, match="it is over") if is_refused else contextlib.nullcontext():
        sizes._copy_within_limits(source, copy)


def cells_of(**fields):
    return {cell for part in report.sections(Report(**fields)) for row in part.rows for cell in row}


@pytest.mark.parametrize(("rate", "shown"), [(0.9984, "99.8%"), (0.9999, "99.9%"), (1, "100.0%")])
def test_a_single_failure_is_never_rounded_away(rate, shown):
    assert shown in cells_of(jobs=[ReportGroup(success_rate=rate)])


@pytest.mark.parametrize(("hours", "shown"), [(0.987, "0.987"), (1.234, "1.2")])
def test_less_than_an_hour_has_more_digits(hours, shown):
    assert shown in cells_of(job_accounts=[ReportAccount(gib_hours=hours)])


def test_a_commit_is_shown_by_twelve_digits():
    assert "0123456789ab" in cells_of(grown=[ReportGrowth(commit="0123456789abcdef")])


def page_of(seconds, *starts):
    """Draw leases of 10 s that begin at these times."""
    blocks = [ReportBlock(start=start, seconds=10, memory_bytes=GIB) for start in starts]
    cards = [ReportCardUse(capacity_bytes=4 * GIB, blocks=blocks)]
    return report_page.render(Report(start=0, end=seconds, cards=cards))


@pytest.mark.parametrize(("overlap", "floors"), [(0.0009, 1), (0.0011, 2)])
def test_leases_that_overlap_by_under_1_ms_are_drawn_side_by_side(overlap, floors):
    page = page_of(20, 0, 10 - overlap)
    assert len(set(re.findall(r'<rect [^>]* y="(.*?)"', page))) == floors


@pytest.mark.parametrize(
    ("hours", "label"), [(12, r"\d\d:\d\d:\d\d"), (12.1, r"\S+ \d\d \d\d:\d\d")]
)
def test_a_timeline_of_over_twelve_hours_has_dates(hours, label):
    assert re.search(f">{label}</text>", page_of(hours * 3600))
