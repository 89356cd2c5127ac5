"""The variables that a tenant sets for its tests."""

import os
from unittest import mock

from leased.client.visible import Visible

PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


@mock.patch.dict(os.environ, {PREALLOCATE: "true"})
def test_jax_is_told_not_to_preallocate_once_a_test_has_removed_the_users_own_setting():
    visible = Visible()
    visible.show(1, ["GPU-0"])
    assert os.environ.pop(PREALLOCATE) == "true"
    visible.show(1, ["GPU-0"])
    assert os.environ[PREALLOCATE] == "false"
