"""The fault campaign's short run, and proof that it can fail."""

from pathlib import Path

import pytest

from tests.chaos import campaign

pytestmark = pytest.mark.timeout(900)
# Python runs it in each process that the campaign starts. It takes away the lease's compare-and-set.
BROKEN = """
from strata_aggregator.gate import lease
sound = lease.advance
lease.advance = lambda old, event: event.lease if isinstance(event, lease.Grant) else sound(old, event)
"""


def test_competing_gates_launch_once_under_every_fault(cluster):
    counts = campaign.run(cluster, shared=True, decks=1, calm_rounds=1, seed=2, crowd=100)
    assert len(counts) == 32 and counts.total() == 61


def test_on_sqlite_a_full_or_hung_disk_is_outlasted(cluster):
    assert len(campaign.run(cluster, shared=False, decks=1, calm_rounds=1, seed=2, only="disk")) == 4


def test_the_campaign_catches_a_broken_gate(cluster):
    Path(cluster.folder, "sitecustomize.py").write_text(BROKEN)
    cluster.environment["PYTHONPATH"] = str(cluster.folder)
    with pytest.raises(AssertionError, match=r"two copies|second launch"):
        campaign.run(cluster, shared=False, decks=1, calm_rounds=50, seed=2, only="NVML")
