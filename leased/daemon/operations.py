"""The calls behind `leasectl`. Each yields its replies."""

import asyncio
import json
import logging
import pwd
import sys
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from leased import protocol, structs
from leased.card_names import find_cards, is_named
from leased.core import events
from leased.daemon import wire
from leased.daemon.host import Host
from leased.daemon.reports import Question
from leased.daemon.status import status_of
from leased.daemon.store import SIZES_AT_ONCE
from leased.daemon.tenants import Tenants
from leased.daemon.users import user_name
from leased.daemon.wire import NamedSize
from leased.driver import USUAL_LISTING_SECONDS
from leased.errors import BadInput, Denied, LeasedError
from leased.processes import shares_our_pids, ticks_ago
from leased.protocol import Done, Sizes
from leased.terms import MAX_TESTS
from leased.text import name_pattern, printable
from leased.units import parse_cards

log = logging.getLogger(__name__)

# `status` must answer promptly, even if the driver hangs.
SAMPLE_WAIT_SECONDS = 0.5  # for a fresh sample; then the card is called silent
LISTING_WAIT_SECONDS = 0.8  # for a fresh list of processes; then an older one is shown
_BECOME_OPERATOR = "use sudo, outside any container"
Replies = AsyncIterator[protocol.Reply]


@dataclass(eq=False)
class Caller:
    """One connection to the plain socket, and the gRPC calls that carry its token."""

    uid: int
    pid: int
    is_operator: bool
    token: str = ""
    tenant: int = 0
    growth: int = 0  # the request that it waits for, if it is a meter's
    importing: list[NamedSize] = field(default_factory=list)


class Operations:
    """Has one method for each call, named as its field of `Call`."""

    def __init__(self, host: Host, tenants: Tenants) -> None:
        self._host, self._tenants, self._store = host, tenants, host.store
        # One report runs at a time. A replay for `--what-if` is slow, so those queue apart.
        self._reporting, self._replaying = asyncio.Lock(), asyncio.Lock()

    async def status(self, caller: Caller, call: protocol.StatusCall) -> Replies:
        host, asked_at = self._host, time.monotonic()
        host.samplers.request(host.cards)
        deadline = asked_at + SAMPLE_WAIT_SECONDS
        while self._awaits_sample(asked_at) and time.monotonic() < deadline:
            await asyncio.sleep(USUAL_LISTING_SECONDS)
        host.samplers.request(host.view.outdated_lists(asked_at), listed=True)
        deadline = asked_at + LISTING_WAIT_SECONDS
        while host.view.outdated_lists(asked_at) and time.monotonic() < deadline:
            await asyncio.sleep(USUAL_LISTING_SECONDS)
        yield status_of(host, fresh_after=asked_at)

    def _awaits_sample(self, since: float) -> bool:
        answers = self._host.answered_at.items()
        return any(at < since and uuid not in self._host.failures for uuid, at in answers)

    async def drain(self, caller: Caller, call: protocol.DrainCall) -> Replies:
        if not caller.is_operator:
            raise Denied(f"only an operator can drain or resume a card: {_BECOME_OPERATOR}")
        cards = find_cards(self._host.cards.values(), call.card)
        user = user_name(caller.uid)
        as_whole = cards[0]._replace(
            uuid=cards[0].parent or cards[0].uuid, slice=None, other_uuids=()
        )
        is_whole = is_named(as_whole, call.card)
        self._host.drain(cards, is_whole, "" if call.resume else user)
        label = as_whole.label if is_whole else cards[0].label
        log.info("card %s %s by %s", label, "resumed" if call.resume else "drained", user)
        uuids = {card.uuid for card in cards}
        shown = status_of(self._host, fresh_after=0).cards
        yield Done(count=sum(card.finishing for card in shown if card.uuid in uuids))

    async def cancel(self, caller: Caller, call: protocol.CancelCall) -> Replies:
        tenant = self._host.view.tenant_with(call.id)
        if tenant is None:
            raise BadInput(f"no lease or request has the id {call.id}: see `leasectl status`")
        owner = self._host.view.joined(tenant)
        user = user_name(owner.uid)
        if owner.uid != caller.uid and not caller.is_operator:
            raise Denied(f"{call.id} belongs to {user}: only they or root can cancel it")
        by, reason = user_name(caller.uid), call.reason.strip()
        if any(waiter.id == call.id for waiter in self._host.view.waiters()):
            self._host.feed(events.Cancelled(call.id, by, reason))
            yield Done(count=1)
        elif not (self._tenants.processes(tenant) and shares_our_pids(caller.pid)):
            raise Denied(f"the holder of {call.id} cannot be seen from here: run this on the host")
        else:
            yield await self._cut_short(tenant, call.id, f"cancelled by {by}", reason)

    async def _cut_short(self, tenant: int, id_: int, how: str, reason: str) -> protocol.Holder:
        """Mark a lease or a leftover as cancelled. Return its processes, for the caller to signal."""
        host, owner = self._host, self._host.view.joined(tenant)
        is_leftover = id_ == tenant
        held_seconds = host.view.held_seconds(id_, time.monotonic())
        if held_seconds is None and not is_leftover:
            raise BadInput(f"lease {id_} has just ended: see `leasectl status`")
        text = (
            f"what the job had left was {how}"
            if is_leftover
            else f"{host.view.lease_name(id_)} was {how} as it ran"
        )
        text += f": {reason}" if reason else "."
        log.info("lease %d of %s: %s", id_, owner.user, text)
        holder = protocol.Holder(
            id=id_,
            state="survivor" if is_leftover else "running",
            pid=owner.pid,
            user=owner.user,
            began_ticks=ticks_ago(held_seconds or 0.0),
            interrupt_signal=self._tenants.interrupt_signal(tenant),
            processes=[
                protocol.Process(pid=p.pid, command=printable(p.command), start_ticks=p.start_ticks)
                for p in self._tenants.processes(tenant)
            ],
        )
        if not is_leftover:
            host.feed(events.CutShort(id_, text))
        await host.logs.write(tenant, text)
        return holder

    async def sizes(self, caller: Caller, call: protocol.SizesCall) -> Replies:
        for page in self._store.sizes(_owner(caller, call.user), call.project):
            sizes = [record.as_message(project, name) for project, name, record in page if name]
            yield Sizes(sizes=sizes, more=True)
            await asyncio.sleep(0)
        yield Sizes()

    async def import_sizes(self, caller: Caller, call: protocol.ImportCall) -> Replies:
        sizes, caller.importing = caller.importing, []  # an error drops what was sent before
        uid = _owner(caller, call.user)
        wire.within("the number of sizes", len(sizes) + len(call.sizes), MAX_TESTS)
        for size in call.sizes:
            try:
                sizes.append(wire.learned_size(size))
            except BadInput as error:
                raise BadInput(f"entry {len(sizes) + 1}: {error}") from None
        if call.more:
            caller.importing = sizes
        else:  # shielded, so that Ctrl-C does not leave half of them
            await asyncio.shield(self._import(uid, sizes, call.replace))
        yield Done(count=len(sizes))

    async def _import(self, uid: int, sizes: list[NamedSize], replace: bool) -> None:
        for start in range(0, len(sizes), SIZES_AT_ONCE):
            page = sizes[start : start + SIZES_AT_ONCE]
            to_store = page if replace else self._store.merged(uid, page)
            if not self._store.import_sizes(uid, to_store):
                raise LeasedError(f"only {start} sizes were stored. {self._store.database.failure}")
            await self._announce_sizes(uid, page)

    async def forget(self, caller: Caller, call: protocol.ForgetCall) -> Replies:
        uid = _owner(caller, call.user)
        pattern = name_pattern(call.pattern)
        count = 0
        stored = call.pattern != "*" or self._store.forget_projects(uid, call.project)
        for page in self._store.sizes(uid, call.project):
            page = [size for size in page if pattern.match(size.name)]
            if not (stored and self._store.forget_sizes(uid, page)):
                raise LeasedError(
                    f"only {count} sizes were forgotten. {self._store.database.failure}"
                )
            count += sum(bool(size.name) for size in page)
            await self._announce_sizes(uid, page)
        yield Done(count=count)

    async def _announce_sizes(self, uid: int, page: list[NamedSize]) -> None:
        """Give running jobs these changed sizes. Then yield, so that no grant waits for all pages."""
        tenants = map(self._host.view.joined, self._host.connections)
        in_use = {joined.hello.project for joined in tenants if joined.uid == uid}
        for project in in_use & {size.project for size in page}:
            names = [size.name for size in page if size.project == project]
            records = self._store.sizes_named(uid, project, names)
            facts = self._store.facts(uid, project)
            self._host.feed(events.SizesRead(uid, project, records, facts))
        await asyncio.sleep(0)

    async def report(self, caller: Caller, call: protocol.ReportCall) -> Replies:
        """Make a report in another process, so that no grant waits while the history is read."""
        host = self._host
        joined = host.view.joined(caller.tenant) if caller.tenant in host.connections else None
        if call.own_growth and not joined:
            raise Denied("only a tenant has growth of its own: say hello first")
        if call.what_if:
            parse_cards(call.what_if)
        async with self._replaying if call.what_if else self._reporting:
            running = host.bring_history_up_to_date()
            question = Question(
                path=str(self._store.database.path),
                call=call,
                cards=list(host.cards.values()),
                rules=host.rules,
                asked_at=time.time(),
                running=running,
                job_number=joined.job_number if joined else 0,
                gone=[card for card in host.ever_had.values() if card.uuid not in host.cards],
                viewer=None if caller.is_operator else caller.uid,
                uid=_uid_of(call.user) if call.user.strip() else None,
            )
            report = await _run_report(question)
        yield report


async def _run_report(question: Question) -> protocol.Report:
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "leased.daemon.reports", stdin=pipe, stdout=pipe, stderr=pipe
    )
    try:
        answer, errors = await process.communicate(structs.to_json(question).encode())
    finally:
        if process.returncode is None:
            process.kill()
    complaint = errors.decode(errors="replace").strip()
    if process.returncode == BadInput.exit_status:
        raise BadInput(complaint)
    if process.returncode:
        cause = complaint.rpartition("\n")[2]
        raise LeasedError(f"the history cannot be read ({cause}): see `leasectl status`")
    return structs.read(protocol.Report, json.loads(answer))


def _owner(caller: Caller, user: str) -> int:
    """Return the uid whose sizes a call is about, if the caller may reach them."""
    uid = _uid_of(user) if user.strip() else caller.uid
    if uid != caller.uid and not caller.is_operator:
        raise Denied(f"only an operator can reach another user's sizes: {_BECOME_OPERATOR}")
    return uid


def _uid_of(user: str) -> int:
    name = user.strip()
    try:
        uid = int(name) if name.isdecimal() else pwd.getpwnam(name).pw_uid
    except KeyError:
        raise BadInput(f"this host has no user {name!r}: give a name or a number") from None
    return int(wire.within("a uid", uid, 2**32))
