"""What `leasectl install` keeps of the unit that is there."""

import pytest

from leased.client.cli import install


@pytest.mark.parametrize("address", ["127.0.0.1:9835", "[fe80::1%eth0]:9835"])
def test_an_upgrade_keeps_the_metrics_until_they_are_turned_off(tmp_path, monkeypatch, address):
    monkeypatch.setattr(install, "unreadable", lambda: "")
    unit = tmp_path / install.UNIT
    install.install_unit(tmp_path, address)
    first = unit.read_text()
    assert " --metrics " in first
    install.install_unit(tmp_path, None)
    assert unit.read_text() == first
    install.install_unit(tmp_path, "off")
    assert "--metrics" not in unit.read_text()
