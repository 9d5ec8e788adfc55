"""Changes to other libraries reach every name for a thing, and come off without a trace."""

import importlib
import sys
from collections import deque
from types import ModuleType

import pytest

from aiogpu._patches import IMMUTABLE_TYPE, Patches


def marking(original):
    return lambda *args: ("marked", original(*args))


@pytest.fixture
def patches():
    yield (made := Patches())
    made.undo()


def test_each_kind_of_attribute_keeps_its_kind(patches):
    class Base:
        def inherited(self):
            """Its own words."""
            return 1

    class Thing(Base):
        static = staticmethod(lambda: 2)
        value = property(lambda self: 3)

    before, thing = dict(vars(Thing)), Thing()
    for name in ("inherited", "static", "value"):
        patches.wrap(Thing, name, marking)
    assert [thing.inherited(), thing.static(), thing.value] == [("marked", n) for n in (1, 2, 3)]
    assert Thing.inherited.__doc__ == "Its own words."
    patches.undo()
    assert vars(Thing) == before


def test_an_extension_type_and_its_older_instances(patches):
    older = deque([1])
    patches.wrap(deque, "count", marking)
    assert older.count(1) == ("marked", 1)
    assert deque.__flags__ & IMMUTABLE_TYPE
    patches.undo()
    assert older.count(1) == 1


def test_modules_that_imported_a_function_before_or_after(patches, monkeypatch):
    library, earlier, later = map(ModuleType, ("library", "earlier", "later"))
    for module in (library, earlier, later):
        monkeypatch.setitem(sys.modules, module.__name__, module)
    library.function = earlier.renamed = lambda: 1
    patches.wrap(library, "function", marking)
    patches.follow_imports()
    later.function = library.function
    assert earlier.renamed() == later.function() == ("marked", 1)
    patches.undo()
    assert library.function() == earlier.renamed() == later.function() == 1


def test_a_module_is_patched_as_it_is_imported(patches, monkeypatch, tmp_path):
    (tmp_path / "late_library.py").write_text("def function(): return 1")
    monkeypatch.syspath_prepend(tmp_path)
    finders = list(sys.meta_path)
    patches.when_imported({"late_library"}, lambda it: patches.wrap(it, "function", marking))
    assert "late_library" not in sys.modules
    assert importlib.import_module("late_library").function() == ("marked", 1)
    patches.undo()
    assert sys.modules.pop("late_library").function() == 1
    assert sys.meta_path == finders
