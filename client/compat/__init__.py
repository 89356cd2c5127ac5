"""Every private name of another library that leased uses, in one module for each library.

Each module probes its names at the start. A missing one turns its feature off.
"""

import functools
from enum import Enum


class Feature(Enum):
    """A feature that rests on private names. Its value says what happens without it."""

    SKIPS = "skipped tests wait for a lease too"
    FIXTURES = (
        "shared fixtures are not tracked, no test runs again, and xdist distributes the tests"
    )
    SECOND_RUNS = "no test runs again"
    DISPATCH = "xdist distributes the tests"
    ALLOCATOR = "PyTorch's cache is neither trimmed nor handed back"


missing: dict[Feature, str] = {}  # with the line that says so


def probe(feature: Feature, library: str, owner: object, *paths: str) -> bool:
    """Turn the feature off if `owner` lacks one of these dotted paths. Returns whether it works."""
    for path in paths:
        try:
            functools.reduce(getattr, path.split("."), owner)
        except AttributeError:
            missing.setdefault(feature, f"this {library} has no {path}, so {feature.value}")
    return works(feature)


def works(feature: Feature) -> bool:
    builds_on_fixtures = feature in (Feature.SECOND_RUNS, Feature.DISPATCH)
    return feature not in missing and not (builds_on_fixtures and Feature.FIXTURES in missing)
