"""The commands and their options. Each imports its own work, so that the others start fast."""

import sys
from pathlib import Path
from typing import Any, TypeVar

import click

from leased import __version__, protocol
from leased.client import naming
from leased.client.files import replace_file
from leased.errors import BadInput, LeasedError
from leased.terms import PRIORITIES
from leased.text import plural, printable, wire_name
from leased.units import parse_cards, parse_duration

R = TypeVar("R")
_LEAST_SINCE_SECONDS = 1e-3  # to the daemon, 0 would mean all of its history
_FILE = click.Path(dir_okay=False, allow_dash=True, path_type=Path)
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_user = click.option("--user", default="", help="Another user's sizes. For root.")


def _project_named(context: object, option: object, text: str) -> str:
    return naming.project_name(Path.cwd()) if text.strip() == "." else wire_name(text.strip())


_project = click.option(
    "--project",
    default="",
    callback=_project_named,
    help="Only this project. `.` is this folder's.",
)


class _Leasectl(click.Group):
    """Turns each of leased's errors into a message and an exit status."""

    def invoke(self, ctx: click.Context) -> Any:
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
        try:
            return super().invoke(ctx)
        except LeasedError as error:
            click.echo("leasectl: " + "\n".join(map(printable, str(error).split("\n"))), err=True)
            ctx.exit(error.exit_status)
        except KeyboardInterrupt:
            ctx.exit(130)  # as a shell reports Ctrl-C


@click.group(cls=_Leasectl, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="leasectl")
def main() -> None:
    """See and manage this host's GPU leases."""


def _call(call: protocol.Call, answer: type[R], start: bool = False) -> R:
    from leased.client.cli.remote import connect

    with connect(start) as remote:
        return remote.call(call, answer)


def _fetch_status() -> protocol.Status:
    return _call(protocol.StatusCall(), protocol.Status)


@main.command()
@_json
@click.option("--watch", is_flag=True, help="Redraw every second.")
def status(as_json: bool, watch: bool) -> None:
    """Show who holds each card, and who waits for what."""
    from leased.client.cli.status import show

    show(_fetch_status, as_json, watch)


@main.command(context_settings={"allow_interspersed_args": False})
@click.option("--memory", metavar="SIZE", help="The peak on each card. Default: learned.")
@click.option("--count", metavar="N", help="The number of cards.")
@click.option("--exclusive", is_flag=True, help="No other lease on the cards.")
@click.option(
    "--name", default="", help="To learn the size under. Default: the program, and a digest."
)
@click.option("--project", default="", help="The namespace of the name. Default: the repository.")
@click.option("--timeout", default="1h", metavar="DURATION", help="The longest wait. Default: 1h.")
@click.option(
    "--priority", default="normal", type=click.Choice(list(PRIORITIES), case_sensitive=False)
)
@click.option("--announce", is_flag=True, help="Say on standard error when the wait is over.")
@click.argument("command", nargs=-1, required=True)
def run(command: tuple[str, ...], **options: Any) -> None:
    """Run any program under a lease. Its exit status and signals pass through."""
    from leased.client.cli.run import run_under_lease

    run_under_lease(list(command), **options)


@main.command(hidden=True)
@click.option("--project", default="")
@click.option("--timeout", default="1h")
def ctest(project: str, timeout: str) -> None:
    """Lease the tests of the ctest that calls this. examples/leased.cmake does so."""
    from leased.client.ctest.supervisor import start

    start(project.strip(), parse_duration(timeout))


class _ListsByDefault(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Take `list` where no command is given, and let options come before the command."""
        count = 0
        while args[count:] and args[count].startswith(("--project", "--user")):
            count += 1 if "=" in args[count] else 2
        if not ctx.resilient_parsing:
            args = [*(args[count:] or ["list"]), *args[:count]]
        return super().parse_args(ctx, args)


@main.group(cls=_ListsByDefault)
def sizes() -> None:
    """List, export, import or forget your learned sizes."""


@sizes.command("list")
@_project
@_user
def list_sizes(project: str, user: str) -> None:
    """List them, largest first."""
    from leased.client.cli import sizes

    sizes.show(sizes.fetch(project, user))


@sizes.command("export")
@click.argument("file", type=_FILE, default="-")
@_project
@_user
def export_sizes(file: Path, project: str, user: str) -> None:
    """Write them as JSON, to FILE or standard output."""
    from leased.client.cli import sizes

    _write(file, sizes.as_file(sizes.fetch(project, user)))


@sizes.command("import")
@click.argument("file", type=_FILE)
@click.option("--replace", is_flag=True, help="Even where this host has seen a larger size.")
@_user
def import_sizes(file: Path, replace: bool, user: str) -> None:
    """Merge those of an export with this host's, unless one is malformed."""
    from leased.client.cli import sizes

    click.echo(f"Imported {plural(sizes.store(file, user, replace), 'size')}.")


@sizes.command()
@click.argument("pattern", required=False)
@_project
@_user
def forget(pattern: str | None, project: str, user: str) -> None:
    """Forget those whose name matches PATTERN, in which * and ? are wildcards."""
    if not (pattern or project):
        raise BadInput(
            "say what to forget: a pattern such as 'tests/test_big.py::*', --project, or '*'"
        )
    pattern, user = (wire_name(text.strip()) for text in (pattern or "*", user))
    done = _call(
        protocol.ForgetCall(pattern=pattern, project=project, user=user), protocol.Done, start=True
    )
    click.echo(f"Forgot {plural(done.count, 'size')}.")


@main.command()
@click.option("--since", default="7d", metavar="DURATION", help="How far back. Default: 7d.")
@_json
@click.option("--html", "page", type=_FILE, help="Write one page, with a timeline for each card.")
@click.option("--run", "run_id", metavar="ID", help="Where this CI run's time went.")
@click.option("--what-if", metavar="CARDS", help="Replay the load on other cards, such as 4x80GiB.")
@_project
@click.option("--user", default="", help="Only this user.")
def report(
    since: str,
    as_json: bool,
    page: Path | None,
    run_id: str | None,
    what_if: str | None,
    project: str,
    user: str,
) -> None:
    """Show who used the cards, how long jobs waited, and which tests have grown."""
    from leased.client.cli import report, report_page

    if run_id is not None and not run_id.strip():
        raise BadInput("--run needs a CI run's id: `leasectl report` lists the latest")
    if what_if is not None:
        parse_cards(what_if)
    call = protocol.ReportCall(
        since_seconds=max(parse_duration(since), _LEAST_SINCE_SECONDS),
        timeline=bool(page),
        project=project,
        user=wire_name(user.strip()),
        run_id=wire_name((run_id or "").strip()),
        what_if=" ".join((what_if or "").split()),
    )
    found = _call(call, protocol.Report, start=True)
    if page:
        _write(page, report_page.render(found))
    if as_json:
        click.echo(report.as_json(found))
    elif not page:
        report.show(found)


@main.command()
@click.argument("card")
@click.option("--wait", is_flag=True, help="Return once the jobs on it have finished.")
def drain(card: str, wait: bool) -> None:
    """Take CARD out of service. The jobs that are tied to it finish first."""
    name = printable(card.strip())
    finishing = _call(protocol.DrainCall(card=wire_name(card)), protocol.Done).count
    rest = f", but for {plural(finishing, 'job')} still running" if finishing else ""
    click.echo(f"Card {name} takes no new leases{rest}.")
    if wait:
        from leased.client.cli.drain import await_empty

        await_empty(_fetch_status, card.strip())
        click.echo(f"No job is left on card {name}.")


@main.command()
@click.argument("card")
def resume(card: str) -> None:
    """Put a drained CARD back in service."""
    _call(protocol.DrainCall(card=wire_name(card), resume=True), protocol.Done)
    click.echo(f"Card {printable(card.strip())} is in service.")


@main.command()
@click.argument("number", metavar="ID", type=click.IntRange(0, 2**63))
@click.option("--reason", default="", metavar="TEXT", help="For the job's log.")
def cancel(number: int, reason: str) -> None:
    """Refuse a waiting request, or end a lease's test or what a finished job has left."""
    from leased.client.cli.cancel import cancel_holder

    before = _fetch_status()
    reply = _call(protocol.CancelCall(id=number, reason=wire_name(reason.strip())), object)
    click.echo(
        cancel_holder(reply, before, _fetch_status)
        if isinstance(reply, protocol.Holder)
        else f"Refused request {number}."
    )


@main.command()
def doctor() -> None:
    """Check this host, and say how to mend what is wrong."""
    from leased.client.cli.doctor import examine

    sys.exit(examine())


@main.command()
@click.option("--card", default="", help="By index or UUID. Default: the emptiest of each model.")
@click.option("--timeout", default="5m", metavar="DURATION", help="For each lease. Default: 5m.")
@_json
def selftest(card: str, timeout: str, as_json: bool) -> None:
    """Measure what leased assumes of this host's cards, and run competing jobs."""
    from leased.client.cli.selftest import examine

    sys.exit(examine(card.strip(), parse_duration(timeout), as_json))


@main.command()
@click.option(
    "--root",
    type=click.Path(file_okay=False, path_type=Path),
    default="/",
    help="Write below this folder.",
)
@click.option(
    "--metrics", metavar="HOST:PORT|off", help="Serve Prometheus metrics. Default: as before."
)
def install(root: Path, metrics: str | None) -> None:
    """Write the systemd unit for this installation."""
    from leased.client.cli.install import install_unit

    click.echo(install_unit(root, metrics))


@main.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"], case_sensitive=False))
def completion(shell: str) -> None:
    """Print the script that completes leasectl in SHELL."""
    from click.shell_completion import get_completion_class

    kind: Any = get_completion_class(shell)
    click.echo(kind(main, {}, "leasectl", "_LEASECTL_COMPLETE").source())


def _write(file: Path, text: str) -> None:
    """Write to standard output, to a device or pipe, or else to a file in one step."""
    try:
        if str(file) == "-" or (file.exists() and not file.is_file()):
            with click.open_file(str(file), "w", encoding="utf-8") as output:
                output.write(text)
        else:
            replace_file(file, text.encode())
    except BrokenPipeError:
        raise
    except OSError as error:
        raise BadInput(f"cannot write {file}: {error.strerror}") from None
