"""`aiogpu.Array`, and the stubs that editors read."""

import ast

import numpy as np
import pytest

import aiogpu
from tests.helpers import ROOT, python


def declared(body, shared_only=False):
    for node in body:
        if shared_only and isinstance(node, ast.Assign) and ast.unparse(node.value) == "_any":
            continue
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            yield from (target.id for target in getattr(node, "targets", None) or [node.target])


def test_isinstance(xp):
    assert isinstance(xp.ones(4)[1:], aiogpu.Array | None) and issubclass(xp.ndarray, aiogpu.Array)
    assert not any(isinstance(value, aiogpu.Array) for value in (np.ones(4), [1.0], None))
    with pytest.raises(TypeError, match=r"xp\.empty"):
        aiogpu.Array(4)
    with pytest.raises(TypeError, match=r"xp\.empty"):
        aiogpu.Array()


def test_asking_does_not_start_the_backend():
    program = "import aiogpu; print(isinstance(1, aiogpu.Array))"
    assert python(program, AIOGPU_BACKEND="none").stdout == "False\n"


def test_the_stubs_name_what_exists(xp):
    owners = {"fft": xp.fft, "linalg": xp.linalg, "random": xp.random, "Array": xp.ones((2, 2))}
    array, module = (
        ast.parse((ROOT / "aiogpu/_api" / name).read_text()).body
        for name in ("array.pyi", "xp.pyi")
    )
    bodies = [(owners[n.name], n.body) for n in array + module if getattr(n, "name", 0) in owners]
    missing = [
        name
        for owner, body in [(xp, module), *bodies]
        for name in declared(body, shared_only=True)
        if (name[0] != "_" or name[-1] == "_")
        if not hasattr(owner, name)
    ]
    assert len(bodies) == 4 and missing == []
    for owner, body in [(xp, module), *bodies[1:]]:
        public = {name for name in dir(owner) if name[0] != "_" and hasattr(owner, name)}
        assert public - set(declared(body)) <= {"annotations"}


def test_an_editor_completes_xp_and_an_arrays_methods():
    jedi = pytest.importorskip("jedi")
    for code, name in {"xp.linsp": "linspace", "xp.ones(4).resh": "reshape"}.items():
        script = jedi.Script(f"from aiogpu import xp\n{code}", project=jedi.Project(ROOT))
        assert [completion.name for completion in script.complete()] == [name]
