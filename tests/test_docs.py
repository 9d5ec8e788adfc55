"""Every Python snippet in the manual runs."""

import re
import runpy

import pytest

from tests.helpers import ROOT

SNIPPETS = {
    f"{page.name}:{number}": code
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("name", SNIPPETS)
def test_snippet(name, backend, tmp_path):
    if "import torch" in SNIPPETS[name]:
        pytest.importorskip("torch")
    (tmp_path / "snippet.py").write_text(SNIPPETS[name])
    assert "aiogpu" in runpy.run_path(str(tmp_path / "snippet.py"))
