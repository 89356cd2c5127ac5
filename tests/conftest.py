import contextlib

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("harness")

from harness import GIB, Host, real_card_bytes  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def make_host():
    with contextlib.ExitStack() as hosts:
        yield lambda *arguments, **options: hosts.enter_context(Host(*arguments, **options))


@pytest.fixture
def host(make_host):
    """One emulated 24 GiB card, and a daemon."""
    return make_host()


@pytest.fixture(params=["rig", pytest.param("real", marks=pytest.mark.real_card)])
def card(request, make_host):
    """A host with one card, whose size in GiB is `card.gib`."""
    if request.param == "rig":
        host = make_host("24GiB", "--capability", "9.0")
        host.gib = 23.6
    elif size := real_card_bytes():
        host = make_host(None, config="cards = [0]")
        host.env["CUDA_VISIBLE_DEVICES"] = "0"
        host.gib = size / GIB
    else:
        pytest.skip("this machine has no GPU")
    return host
