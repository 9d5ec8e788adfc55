import pytest

from aiogpu._compiler import planning


@pytest.fixture
def compilations(monkeypatch):
    """Gets the name of each kernel that is compiled."""
    names, lower = [], planning.Lowered

    def noting(function, *args):
        names.append(function.__name__)
        return lower(function, *args)

    monkeypatch.setattr(planning, "Lowered", noting)
    return names
