"""The interval of work that goes by the clock."""

import pytest

from wlab.engine.training import budget


@pytest.mark.parametrize(("cost", "interval"), [(0.0001, 0.5), (0.002, 1.0), (1.0, 1.5)])
def test_the_interval_follows_the_cost_within_its_bounds(monkeypatch, cost, interval):
    clock = [0.0]
    monkeypatch.setattr(budget, "time", type("Clock", (), {"perf_counter": lambda: clock[0]}))
    spaced = budget.Budget(0.002, shortest=0.5, longest=1.5)
    for _ in range(40):
        with spaced.spending():
            clock[0] += cost
    assert spaced.interval == pytest.approx(interval, rel=1e-3)
