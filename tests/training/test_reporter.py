from types import SimpleNamespace
from unittest import mock

import pytest

from partrain.training.observer import Observer
from partrain.training.reporter import Reporter
from tests.views.statuses import create_status


@pytest.mark.parametrize(("publish_seconds", "expected_count"), [(0.001, 20), (0.5, 2)])
def test_publishing_takes_at_most_a_tenth_of_the_time(monkeypatch, publish_seconds, expected_count):
    reporter = Reporter(Observer())
    reporter.run_directory = run_directory = mock.Mock()
    clock = SimpleNamespace(thread_time=lambda: publish_seconds * run_directory.write_status.call_count)
    monkeypatch.setattr("partrain.training.reporter.time", clock)
    for index in range(40):
        clock.monotonic = mock.Mock(return_value=index / 4)
        reporter.on_status(create_status())
    assert run_directory.write_status.call_count == expected_count
