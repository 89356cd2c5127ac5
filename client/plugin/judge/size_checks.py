"""The failures that a suite asks for, with `--leased-strict` and `--leased-limit`."""

from leased.client.meter.page import Refuser
from leased.client.plugin.report.summary import exact_size, marker_for
from leased.client.plugin.run.single_run import Run
from leased.units import Size


def check(run: Run, limit: Size | None) -> str:
    """Measure a run that has passed, and return why its size must fail it, or else ""."""
    limit = None if run.declares_size else limit
    if not (limit or run.is_strict):
        return ""
    usage = run.measure()
    peak, marker = run.reported_peak(usage), marker_for(usage)
    run.is_unchecked = peak is None and not run.tenant.leasing.has_ranks
    if run.is_strict and usage.overrun:
        return f"leased: the test {usage.overrun} (--leased-strict). Declare {marker}"
    if limit and run.exceeds(peak, limit):
        return (
            f"leased: the test peaked at {exact_size(peak or 0)}, over --leased-limit {limit}, "
            f"and declares no size. Add {marker}"
        )
    return ""


def cap_note(run: Run) -> str:
    """What to say of a run that has met its cap, or else ""."""
    if not run.is_capped:
        return ""
    if not run.tenant.page:
        has_met = run.footprint.has_pytorch_run_out()
        return f"PyTorch was capped at this test's lease: {run.size_text()}." if has_met else ""
    for uuid, refuser in run.refusers().items():
        if refuser is Refuser.CAP and uuid in run.grant.cards:
            return f"the test met the cap of its lease, {run.size_text()}, under --leased-strict."
        if refuser is Refuser.CAP:
            card = f"card {run.tenant.card(uuid).index}"
            return f"the test was kept off {card}, which it had not leased (--leased-strict)."
    return ""
