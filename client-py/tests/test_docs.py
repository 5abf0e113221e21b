"""Runs the Python blocks of the README and the docs."""

import re

import pytest
from support import ROOT, Server, needs_pyg

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCKS = [
    pytest.param(block, id=f"{page.name}-{index}")
    for page in PAGES
    for index, block in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
]


@needs_pyg
@pytest.mark.parametrize("block", BLOCKS)
def test_a_block_runs(block, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Server("--demo") as server:
        code = re.sub(r"grpc://[\w.]+:8815", server.uri, block).replace('"cuda"', '"cpu"')
        names = {}
        exec(f"import hopfeed\n{code}", names)
        if "loader" in names and names["data"].uri == server.uri:
            assert next(iter(names["loader"])).batch_size == 1024
        assert names.keys() & {"loader", "table"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#]+)[^)]*\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
