"""pytest's private parts."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pytest

from leased.client.compat import Feature, probe, works

# The plugins that end a teardown which hangs, or fail one that warns or loses an exception.
_WATCHERS = (
    "pytest_timeout",
    "_pytest.faulthandler",
    "_pytest.warnings",
    "_pytest.threadexception",
    "_pytest.unraisableexception",
)


def probe_all(session: pytest.Session, items: Sequence[pytest.Item]) -> None:
    """Check pytest's private names. Call it after collection, since some exist only on instances."""
    package = sys.modules["_pytest"]
    probe(
        Feature.SKIPS,
        "pytest",
        package,
        "skipping.evaluate_skip_marks",
        "skipping.evaluate_xfail_marks",
    )
    probe(Feature.DISPATCH, "pytest", package, "fixtures.reorder_items")
    probe(
        Feature.FIXTURES,
        "pytest",
        package,
        "fixtures.FixtureDef.finish",
        "capture.CaptureManager.item_capture",
    )
    probe(Feature.FIXTURES, "pytest", session, "_setupstate.stack", "_setupstate.teardown_exact")
    if hasattr(pytest, "Subtests"):
        probe(Feature.SECOND_RUNS, "pytest", package, "subtests.failed_subtests_key")
    if item := next((item for item in items if type(item) is pytest.Function), None):
        probe(
            Feature.FIXTURES,
            "pytest",
            item,
            "_fixtureinfo.name2fixturedefs",
            "_request._pyfuncitem",
        )
        probe(Feature.SECOND_RUNS, "pytest", item, "_report_sections", "_obj")


def is_skipped(item: pytest.Item) -> bool:
    """Whether the test's marks keep it from running. A faulty one does, and pytest reports it."""
    if not works(Feature.SKIPS):
        return False
    skipping: Any = sys.modules["_pytest.skipping"]
    try:
        if skipping.evaluate_skip_marks(item):
            return True
        xfail = skipping.evaluate_xfail_marks(item)
    except (Exception, pytest.fail.Exception):
        return True
    return bool(xfail and not xfail.run and not item.config.option.runxfail)


def is_skip(error: BaseException | None) -> bool:
    """Whether a test that raises this is reported as skipped, or as expected to fail."""
    of_unittest = getattr(sys.modules.get("unittest"), "SkipTest", ())
    return isinstance(error, (pytest.skip.Exception, pytest.xfail.Exception, of_unittest))


def skip_at_the_test(reason: str) -> BaseException:
    """Return an exception that skips a test, and is reported at the test's own line."""
    skipped = pytest.skip.Exception(reason)
    skipped._use_item_location = True  # without it, the report only names another line
    return skipped


def fixture_info(item: pytest.Item) -> object:
    """pytest's record of a test's fixtures, if it has one. A function's parameters all share it."""
    return getattr(item, "_fixtureinfo", None) if works(Feature.FIXTURES) else None


def definitions_in(info: Any) -> list[Any]:
    """The definition of each fixture in a `fixture_info`, less those that are overridden."""
    return [overridden[-1] for overridden in info.name2fixturedefs.values()]


def has_fixture_with_request(item: pytest.Item) -> bool:
    """Whether a fixture that ends with the test, and is not pytest's own, can reach its item."""
    info = fixture_info(item)
    return any(
        found.scope == "function"
        and "request" in found.argnames
        and not str(getattr(found.func, "__module__", "")).startswith("_pytest.")
        for found in (definitions_in(info) if info else ())
    )


def requested_names(item: pytest.Item) -> Iterable[str]:
    """The names of the test's fixtures, with those that it has got by `getfixturevalue`."""
    return getattr(getattr(item, "_request", None), "fixturenames", ())


def requester(request: Any) -> Any:
    """The test for which a fixture is being built."""
    return request._pyfuncitem


def end_fixture(definition: Any, request: object) -> None:
    definition.finish(request)


def open_scopes(item: pytest.Item) -> dict[Any, bool]:
    """Each collector that is set up, and whether its setup failed."""
    return {node: bool(error) for node, (_, error) in item.session._setupstate.stack.items()}


def end_scopes(item: pytest.Item, keep: Any) -> None:
    """Tear down the collectors that the node `keep` is not in."""
    item.session._setupstate.teardown_exact(keep)


def capturing_teardown(item: pytest.Item) -> contextlib.AbstractContextManager[None]:
    capture = item.config.pluginmanager.getplugin("capturemanager")
    return capture.item_capture("teardown", item) if capture else contextlib.nullcontext()


def run_as_teardown(item: pytest.Item, finish: Callable[[], None]) -> pytest.CallInfo[None]:
    """Run `finish` with a test's time limits and filters for warnings, though that test is over.

    Other plugins are left out, since they expect one teardown for each test.
    """
    manager = item.config.pluginmanager
    others = [p for p in manager.get_plugins() if getattr(p, "__name__", "") not in _WATCHERS]

    def teardown() -> None:
        hook = manager.subset_hook_caller("pytest_runtest_teardown", others)
        hook.call_extra([lambda: finish()], {"item": item, "nextitem": None})

    def protocol() -> pytest.CallInfo[None]:
        return pytest.CallInfo.from_call(teardown, "teardown", KeyboardInterrupt)

    hook = manager.subset_hook_caller("pytest_runtest_protocol", others)
    call: pytest.CallInfo[None] = hook.call_extra([protocol], {"item": item, "nextitem": None})
    return call


def forget_run(item: pytest.Item) -> None:
    """Clear a run's captured output, its unreported errors, and its count of failed subtests."""
    item._report_sections.clear()
    vars(item).pop("_excinfo", None)
    if key := getattr(sys.modules.get("_pytest.subtests"), "failed_subtests_key", None):
        failed: dict[object, int] = item.config.stash.get(key, {})
        for name in (item.nodeid, getattr(item, "id", None)):
            failed.pop(name, None)


def function_and_instance(item: pytest.Item) -> dict[str, Any]:
    """The item's fields for its function and its class's instance.

    They go together: a plugin may have wrapped the function, which is bound to the instance.
    """
    return {name: vars(item)[name] for name in ("_obj", "_instance") if name in vars(item)}


def held_error(item: pytest.Item) -> BaseException | None:
    """A unittest case's error, which pytest holds until it makes the report."""
    errors = getattr(item, "_excinfo", None)
    return errors[0].value if errors else None


def printed_by(item: pytest.Item) -> list[str]:
    return [content for _, _, content in getattr(item, "_report_sections", ())]


def grouped_by_fixture(items: list[pytest.Item]) -> list[pytest.Item]:
    return list(sys.modules["_pytest.fixtures"].reorder_items(items))
