"""Hypothesis fails a method that it sees on two instances, unless told to expect that."""

import sys


def allow_another_instance(method: object) -> None:
    settings = getattr(method, "_hypothesis_internal_use_settings", None)
    checks = getattr(sys.modules.get("hypothesis"), "HealthCheck", None)
    if settings and (check := getattr(checks, "differing_executors", None)):
        relaxed = type(settings)(
            settings, suppress_health_check={check, *settings.suppress_health_check}
        )
        vars(method)["_hypothesis_internal_use_settings"] = relaxed
