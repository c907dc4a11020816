"""A filter that ends in ct is in the NIC, and is blamed only when its packets are not."""

import pytest

from tests.unit.test_causes import ids, leaking, offloaded


@pytest.mark.parametrize("actions", ["ct(commit,zone=6)", "ct(commit),ct_clear"])
def test_it_is_blamed_by_its_counters_alone(actions):
    assert ids(leaking(actions)) == ["nic-action"]
    assert ids(offloaded(actions)) == [None]
