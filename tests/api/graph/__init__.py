import pytest

pytest.register_assert_rewrite("tests.api.graph.both_ways")
