"""Sizes are read, sent from a repository's file or learned, and a job sends its plan."""

from leased.core import events, outputs
from leased.core.events import Learned
from leased.core.figures import Measurement
from leased.core.lease import Lease
from leased.core.plan import Plan
from leased.core.queue import candidates, reuse
from leased.core.records import Facts, Record, record_after
from leased.core.sizing import Project
from leased.core.state import Tenant
from leased.core.transitions.step import Step
from leased.protocol import Done


def sizes_read(step: Step, event: events.SizesRead) -> None:
    if project := step.state.projects.get((event.uid, event.project)):
        project.remember(event.records)
        project.facts = event.facts or project.facts


def file_sizes_sent(step: Step, event: events.FileSizesSent) -> None:
    tenant = step.state.tenants[event.tenant]
    tenant.job.file_sizes.update(event.records)
    step.tell(tenant, Done(count=len(event.records)))


def planned(step: Step, event: events.Planned) -> None:
    """Take one part of a job's plan. Only one tenant sends it, and the others are told to stop."""
    tenant = step.state.tenants[event.tenant]
    job, project = tenant.job, tenant.project
    if event.call.first and not job.uploader and not (job.plan and job.plan.left):
        job.uploader = tenant
    step.tell(tenant, Done(count=int(job.uploader is tenant)))
    if job.uploader is tenant:
        job.draft += [(test, candidates.need_of(tenant, test, False)) for test in event.tests]
        if event.call.last:
            job.plan = Plan(job.draft, event.call, [card.size_bytes for card in tenant.order])
            job.uploader, job.draft, job.saved_needs = None, [], ()
            is_known = project.facts.largest_bytes is not None or not job.plan.has_unknown
            if is_known and not job.file_sizes:  # a file must not change other jobs' leases
                sizes = [need.bytes for need in job.needs_ahead()]
                learn(step, project, project.facts.with_largest(max(sizes, default=0)))


def learn(
    step: Step, project: Project, facts: Facts, name: str = "", record: Record | None = None
) -> None:
    """Give a project these facts and this record, and store them if they are new."""
    if record or facts != project.facts:
        project.facts = facts
        project.remember({name: record} if record else {})
        step.actions.append(Learned(project.uid, project.name, facts, name, record))


def learn_from_run(step: Step, tenant: Tenant, lease: Lease, used: Measurement) -> None:
    """Learn a run's size and its tenant's context, and report the run."""
    project, job = tenant.project, tenant.job
    facts, record = project.facts, None
    if lease.teaches:
        at = step.state.rules.epoch + step.now
        record = record_after(project.records.get(lease.name), lease, used, at)
    if tenant.is_metered:
        uses = [h.use for h in tenant.holdings.values() if h.use.process_bytes]
        job.context_bytes = max([job.context_bytes, *(use.context_bytes for use in uses)])
        facts = facts._replace(context_bytes=max(facts.context_bytes, job.context_bytes))
    if tenant.joined.hello.job_id:
        job.ram_bytes = max(job.ram_bytes, lease.activity.ram_bytes)
        facts = facts._replace(ram_bytes=max(facts.ram_bytes, job.ram_bytes))
    if lease.activity.picks_cards is not None:
        facts = facts._replace(worker_card="nth" if lease.activity.picks_cards else "first")
    has_metered_child = any(h.estimated_bytes or h.child_bytes for h in lease.activity.held)
    has_lost_child = lease.activity.children and not (used.is_counted or has_metered_child)
    if tenant.is_metered and lease.teaches and has_lost_child:
        facts = facts._replace(numbers="host")
    elif lease.activity.goes_by_numbers and facts.numbers == "unknown":
        facts = facts._replace(numbers="own")
    if record and lease.kind.is_work:
        facts = facts.with_largest(record.peak_bytes[-1])
    learn(step, project, facts, lease.name, record)
    is_quick = reuse.was_quick_and_plain(lease, used)
    tenant.reuse.quick_tests = tenant.reuse.quick_tests + 1 if is_quick else 0
    step.actions += outputs.closed(step.state, tenant, lease, used)


def learn_from_exit(step: Step, tenant: Tenant) -> None:
    """Let a project's figures fall as a job ends, since only that shows its processes have shrunk."""
    project, job, facts = tenant.project, tenant.job, tenant.project.facts
    if job.tenants != [tenant]:
        return
    jobs = {other.job for other in step.state.tenants.values() if other.project is project}
    if job.context_bytes:
        facts = facts._replace(context_bytes=max(other.context_bytes for other in jobs))
    if job.ram_bytes:
        facts = facts._replace(ram_bytes=max(other.ram_bytes for other in jobs))
    learn(step, project, facts)
