from unittest.mock import Mock, call

import pytest

from warpsmith._capture import capturing

BEGIN = call.capture_begin("pool", capture_error_mode="thread_local")


def test_the_work_lies_within_the_capture():
    graph = Mock()
    with capturing(graph, "pool"):
        graph.work()
    assert graph.mock_calls == [BEGIN, call.work(), call.capture_end()]


def test_a_failure_ends_the_capture_and_keeps_its_own_error():
    graph = Mock(**{"capture_end.side_effect": RuntimeError("invalidated")})
    with pytest.raises(KeyError), capturing(graph, "pool"):
        raise KeyError
    assert graph.mock_calls == [BEGIN, call.capture_end()]
