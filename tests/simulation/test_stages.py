import operator

import pytest

from simcal.simulation.executor import Executor, showing_stages


@pytest.mark.parametrize("executor", [Executor(), Executor(map)])
def test_a_named_stage_reports_each_task_to_whoever_shows_stages(executor):
    told = []
    with showing_stages(lambda stage: lambda done, total: told.append((stage, done, total))):
        assert list(executor.map(operator.add, 10, [1, 2], "Adding")) == [11, 12]
        assert list(executor.map(operator.add, 10, [3])) == [13]
        assert list(executor.map(operator.add, 10, [], "Nothing")) == []
    assert list(executor.map(operator.add, 10, [4], "Unseen")) == [14]
    assert told == [("Adding", 0, 2), ("Adding", 1, 2), ("Adding", 2, 2)]
