"""Runs the code of the README and the docs, and checks the names and links in them."""

import functools
import json
import re
import tomllib
from types import SimpleNamespace

import pyarrow.flight as flight
import pytest
from block_support import needs_dgl
from support import ROOT, Server, cli, needs_pyg

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
FLAG = r"(?<![\w-])--[a-z][a-z0-9-]*"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def commands(page):
    """The lines of shell blocks without their comments, and the code within sentences."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    inline = [" ".join(code.split()) for code in re.findall(r"`([^`]+)`", prose(page))]
    return [line.partition(" #")[0] for line in lines] + inline


@functools.cache
def flags_of(subcommand):
    done = cli(subcommand, "--help")
    assert done.returncode == 0, done.stderr
    return set(re.findall(rf"^ +(?:-\w, )?({FLAG})", done.stdout, re.M))


@pytest.fixture(scope="module")
def demo():
    with Server("--demo") as server:
        yield server


def run(code, server, **names):
    code = re.sub(r"grpc://[\w.]+:8815", server.uri, code).replace('"cuda"', '"cpu"')
    exec(f"import hopfeed\n{code}", names)
    return names


@needs_pyg
@pytest.mark.parametrize(
    "block",
    [
        pytest.param(block, id=f"{page.name}-{index}")
        for page in [*PAGES, ROOT / "client-py/README.md"]
        for index, block in enumerate(blocks(page, "python"))
    ],
)
def test_a_block_runs(block, demo, tmp_path, monkeypatch):
    if "torch_frame" in block:
        pytest.importorskip("torch_frame")
    monkeypatch.chdir(tmp_path)
    names = run(block, demo)
    if "loader" in names and names["data"].uri == demo.uri:
        batch = next(iter(names["loader"]))
        # A subgraph loader's batch has no seeds.
        assert batch.batch_size == 1024 if "batch_size" in batch else batch.num_edges > 0
    assert names.keys() & {"loader", "table"}


def migrated(index, page="migrating.md"):
    """The new side of a diff."""
    lines = blocks(DOCS / page, "diff")[index].splitlines()
    return "\n".join(line[1:] for line in lines if not line.startswith("-"))


@needs_pyg
def test_the_migrated_pyg_lines_run(demo):
    names = run(migrated(0), demo)
    assert next(iter(names["loader"])).batch_size == 1024
    assert next(iter(names["link_loader"])).edge_label.sum() == 256


def test_the_migrated_relbench_lines_run(demo, tmp_path, monkeypatch):
    import relational_support as shop
    from relbench.base import Table
    from relbench.modeling.graph import get_node_train_table_input

    monkeypatch.chdir(tmp_path)
    tables, labels = shop.shop()
    rows = shop.pd.DataFrame({"id": range(len(labels)), "at": shop.CUT.as_unit("ns"), "y": labels})
    task = SimpleNamespace(entity_table="customer", entity_col="id", target_col="y", task_type=None)
    names = run(
        migrated(0, "frames.md"),
        demo,
        db=shop.database(tables),
        col_to_stype_dict=shop.stype_dict(),
        text_embedder_cfg=shop.embedder_config(),
        table_input=get_node_train_table_input(Table(rows, {}, None, "at"), task),
    )
    [batch] = names["loader"]
    assert batch["customer"].y.tolist() == labels.tolist()
    assert batch["txn"].time.max() <= shop.CUT.timestamp()
    assert batch.tf_dict.keys() == names["col_stats_dict"].keys() == tables.keys()


@needs_pyg
def test_the_migrated_transform_lines_run(demo):
    names = run(migrated(1), demo)
    assert names["train_data"].num_edges < names["test_data"].num_edges < names["dataset"].num_edges


@needs_dgl
def test_the_migrated_dgl_lines_run(demo):
    from dgl.dataloading.negative_sampler import Uniform

    names = run(migrated(2), demo, Uniform=Uniform, edge_ids=range(600))
    *_, [_, last] = next(iter(names["loader"]))
    assert last.is_block
    assert len(last.dstdata["label"]) == 1024
    _, positives, negatives, _ = next(iter(names["link_loader"]))
    assert positives.num_edges() == negatives.num_edges() == 512


@needs_pyg
def test_the_lightning_block_makes_its_loaders(demo):
    """Its last line would start two processes, as `test_lightning` does."""
    pytest.importorskip("pytorch_lightning")
    [block] = blocks(DOCS / "distributed.md", "py")
    module = run(block[: block.index("Trainer(")], demo)["module"]
    assert next(iter(module.train_dataloader())).batch_size == 1024


def test_the_flight_block_gets_the_batch_of_sample(demo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [setup], [_, exchange] = blocks(DOCS / "online.md", "python"), blocks(DOCS / "online.md", "py")
    names = run(setup, demo)
    with names["data"], Server(tmp_path / "payments") as server:
        names = run(exchange, server, **names)
        names["client"].close()
    batch = names["batch"]
    assert names["x"].tolist() == batch["txn"].x.tolist()
    assert names["edge_index"].tolist() == batch["txn", "f2p_card", "card"].edge_index.tolist()
    assert names["edge_index"].shape == (2, 3)


def test_the_tickets_are_answered(demo):
    shown = blocks(DOCS / "protocol.md", "json")
    tickets = [ticket for block in shown for ticket in re.split(r"\n(?=\{)", block)]
    assert len(tickets) > 1
    with flight.connect(demo.uri) as client:
        for ticket in tickets:
            *_, last = client.do_get(flight.Ticket(ticket))
            assert "footer" in json.loads(last.app_metadata.to_pybytes())


@each_page
def test_commands_use_flags_that_exist(page):
    for command in commands(page):
        if found := re.search(r"(?:^|  )hopfeed ([a-z]+)(.*)", command):
            assert set(re.findall(FLAG, found[2])) <= flags_of(found[1]), command
        if found := re.search(r"(client-py/examples/\S+\.py)(.*)", command):
            source = (ROOT / found[1]).read_text()
            assert all(f'"{flag}"' in source for flag in re.findall(FLAG, found[2])), command


@pytest.mark.parametrize(
    ("page", "subcommand"),
    [("building", "build"), ("server", "serve"), ("shards", "serve"), ("sizing", "bench")],
)
def test_tables_list_flags_that_exist(page, subcommand):
    cells = re.findall(r"^\| (`--.*?) \|", (DOCS / f"{page}.md").read_text(), re.M)
    assert cells
    assert set(re.findall(FLAG, " ".join(cells))) <= flags_of(subcommand)


def test_every_extra_is_listed():
    project = tomllib.loads((ROOT / "client-py/pyproject.toml").read_text())["project"]
    table = (DOCS / "installing.md").read_text().partition("## Extras")[2]
    assert set(re.findall(r"^\| `(\w+)`", table, re.M)) == project["optional-dependencies"].keys()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
