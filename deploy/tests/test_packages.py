"""Builds each package, installs it outside the checkout, and trains on the demo graph with it.

Everything is built in the dev profile, against what `make dev` has left in the target folder. So
only the two installs from a git URL compile, and only the workspace's own crates, unoptimised.
Python's dependencies are links to those of the environment that runs the tests, except where a test
asks the index for newer ones.
"""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from email import message_from_bytes
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
VERSION = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["version"]
CARGO_INSTALL = ["cargo", "install", "--locked", "--debug", "--root=."]
BUILD = [sys.executable, "-m", "build", "--no-isolation", "--config-setting=profile=dev"]
LOCKED = Path(sysconfig.get_path("purelib"))
INHERITED = {
    name: value
    for name, value in os.environ.items()
    if not name.startswith(("HOPFEED_", "PYTHONPATH", "GIT_"))
}
TRAINING = ["train_sage.py", "--epochs=1", "--batch-size=512", "--device=cpu"]


def run(*command, cwd, log=False, **variables):
    """Returns the output, and with `log` also the standard error."""
    variables = {name: str(value) for name, value in variables.items()}
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=INHERITED | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr if log else done.stdout


def link_missing(source, link):
    """Distributions may share a folder, of which pip has then made a part."""
    if not os.path.lexists(link):
        link.symlink_to(source)
    elif link.is_dir() and not link.is_symlink():
        for each in source.iterdir():
            link_missing(each, link / each.name)


class Environment:
    """A virtual environment that is never activated. It borrows the packages that match."""

    def __init__(self, folder, *borrowed):
        self.folder, self.python = folder, folder / "venv/bin/python"
        venv.create(folder / "venv", symlinks=True)
        [self._packages] = folder.glob("venv/lib/*/site-packages")
        for pattern in borrowed:
            for each in LOCKED.glob(pattern):
                if "hopfeed" not in each.name:
                    (self._packages / each.name).symlink_to(each)
        shutil.copy(ROOT / "client-py/examples/train_sage.py", folder)

    def _pip_install(self, *arguments, **variables):
        pip = [sys.executable, "-m", "pip", "--python", self.python, "install"]
        return run(*pip, *arguments, cwd=self.folder, log=True, **variables)

    def install(self, *arguments):
        self._pip_install("--no-index", *arguments)

    def install_from_source(self, *arguments, **variables):
        """Returns the log of the build."""
        (self.folder / "venv/bin/maturin").symlink_to(Path(sys.executable).with_name("maturin"))
        flags = ["--verbose", "--no-index", "--no-build-isolation", "--config-settings=profile=dev"]
        return self._pip_install(*flags, *arguments, **variables)

    def install_newest(self, requirement):
        """Leaves the packages that pip would install from the index, and no others.

        They are gigabytes, so those whose newest allowed version is the locked one are linked.
        """
        path_file = self._packages / "locked.pth"
        path_file.write_text(f"{LOCKED}\n")
        log = self._pip_install("--upgrade", "--upgrade-strategy=eager", requirement)
        path_file.unlink()
        own = importlib.metadata.distributions(path=[str(self._packages)])
        installed = {each.name for each in own}
        # pip also says this of a package that it goes on to upgrade.
        for name in set(re.findall(r"already satisfied: ([\w.-]+)", log)):
            locked = importlib.metadata.distribution(name)
            if locked.name not in installed:
                self._link(locked)

    def _link(self, distribution):
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            link_missing(LOCKED / name, self._packages / name)

    def run(self, *arguments, **variables):
        return run(self.python, *arguments, cwd=self.folder, **{"PATH": os.defpath} | variables)

    def check_demo(self, **variables):
        accuracy = float(self.run(*TRAINING, **variables).split("test accuracy:")[1])
        assert accuracy > 0.6


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("packages")


@pytest.fixture(scope="module")
def folders(work):
    """Cargo's programs go to the first, so target/debug/hopfeed stays. Before 1.91, all does."""
    shared = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
    return {"CARGO_TARGET_DIR": work / "target", "CARGO_BUILD_BUILD_DIR": shared}


@pytest.fixture(scope="module")
def git_url():
    """Of the files as they are now. Under a new URL each run would leave cargo another build."""
    repository = ROOT / ".cache/packages.git"
    shutil.rmtree(repository, ignore_errors=True)
    run("git", "init", "--bare", repository, cwd=ROOT)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    git = ["git", f"--git-dir={repository}", "--work-tree=.", *author]
    run(*git, "add", "--all", cwd=ROOT)
    run(*git, "commit", "--no-gpg-sign", "--no-verify", "--message=Snapshot", cwd=ROOT)
    # pip 23 refuses a requirement whose URL has no host.
    return repository.as_uri().replace("file://", "file://localhost")


@pytest.fixture(scope="module")
def unoptimised(tmp_path_factory):
    """A cargo configuration, which also gives the workspace's crates other file names than `make
    dev` does. Only the core keeps its name, so the next `make dev` compiles that one again.
    """
    metadata = json.loads(run("cargo", "metadata", "--no-deps", "--format-version=1", cwd=ROOT))
    path = tmp_path_factory.mktemp("unoptimised") / ".cargo/config.toml"
    path.parent.mkdir()
    setting = "profile.dev.package.{name} = {{ opt-level = 0, incremental = false }}\n"
    path.write_text("".join(map(setting.format_map, metadata["packages"])))
    return path


@pytest.fixture(scope="module")
def wheel(work, folders):
    run(*BUILD, "--wheel", "--outdir=dist", ROOT / "client-py", cwd=work, **folders)
    [built] = work.glob("dist/*")
    return built


def test_the_wheel_runs_the_demo_without_rust(tmp_path, wheel):
    environment = Environment(tmp_path, "*")
    environment.install(f"{wheel}[pyg]")
    # Another version on PATH must not take the wheel's place.
    (tmp_path / "hopfeed").symlink_to(shutil.which("false"))
    environment.check_demo(PATH=f"{tmp_path}:{os.defpath}")
    assert run("venv/bin/hopfeed", "--version", cwd=tmp_path) == f"hopfeed {VERSION}\n"


def test_the_wheel_needs_only_numpy_and_pyarrow(tmp_path, wheel):
    environment = Environment(tmp_path, "numpy*", "pyarrow*")
    environment.install(wheel)
    code = """if True:
        import hopfeed, numpy as np
        hopfeed.build({"edge_index": np.array([[1, 2], [0, 1]]), "x": np.eye(3)}, "graph")
        with hopfeed.serve("graph") as data:
            [batch] = hopfeed.NeighborLoader(data, [1], [1])
        print(batch.x.tolist(), hopfeed.__file__)
    """
    expected = f"[[0.0, 1.0, 0.0], [0.0, 0.0, 1.0]] {tmp_path}/venv/"
    assert environment.run("-c", code).startswith(expected)


def test_pip_builds_from_a_git_url_what_runs_the_demo(tmp_path, git_url, folders, unoptimised):
    environment = Environment(tmp_path, "*")
    requirement = f"hopfeed[pyg] @ git+{git_url}#subdirectory=client-py"
    # pip clones into TMPDIR, and cargo looks for a configuration in the folders above the clone.
    log = environment.install_from_source(requirement, TMPDIR=unoptimised.parents[1], **folders)
    assert log.count("Compiling hopfeed-engine ") == 1
    environment.check_demo()


@pytest.mark.parametrize("source", ["--path", "--git"])
def test_cargo_installs_a_program_that_runs_the_demo(
    tmp_path, wheel, source, git_url, folders, unoptimised
):
    place = [ROOT] if source == "--path" else [git_url, "--config", unoptimised]
    run(*CARGO_INSTALL, source, *place, cwd=tmp_path, **folders)
    environment = Environment(tmp_path, "*")
    environment.install(wheel)
    (tmp_path / "venv/bin/hopfeed").unlink()
    environment.check_demo(PATH=f"{tmp_path}/bin:{os.defpath}")


def test_the_core_adds_no_feature_to_the_programs_dependencies():
    """Otherwise maturin, which builds the program alone, would compile the engine again."""

    def crates(*flags):
        tree = ["cargo", "tree", "--locked", "--prefix=none", "--format={p} {f}", *flags]
        return set(run(*tree, cwd=ROOT).replace(" (*)", "").splitlines())

    assert crates("--edges=no-dev") - crates("--workspace") == set()


@pytest.mark.parametrize(
    ("extras", "modules"), [("pyg", ["nn"]), ("pygod,lightning,ray", ["pygod", "lightning", "ray"])]
)
def test_the_newest_versions_that_the_extras_allow_make_a_batch(tmp_path, wheel, extras, modules):
    environment = Environment(tmp_path)
    environment.install_newest(f"{wheel}[{extras}]")
    code = f"""if True:
        import hopfeed, {", ".join(f"hopfeed.{name}" for name in modules)}
        from torch_geometric.data import Data
        from torch_geometric.nn import SAGEConv
        with hopfeed.serve(demo=True) as data:
            [batch] = hopfeed.NeighborLoader(data, [2], [7])
        out = SAGEConv(data.num_features, 3)(batch.x, batch.edge_index)
        print(isinstance(batch, Data), batch.n_id[0].item(), out.shape[1])
    """
    assert environment.run("-c", code) == "True 7 3\n"


def test_a_client_without_the_program_says_how_to_get_it(tmp_path, wheel):
    environment = Environment(tmp_path, "numpy*", "pyarrow*")
    environment.install(wheel)
    (tmp_path / "venv/bin/hopfeed").unlink()
    with pytest.raises(AssertionError, match=r"ServerError: .*install hopfeed's wheel"):
        environment.run("-c", "import hopfeed; hopfeed.serve(demo=True)")


def test_a_build_without_rust_says_what_it_needs(tmp_path):
    with pytest.raises(AssertionError, match="building hopfeed needs Rust"):
        run(*BUILD, "--wheel", "--outdir=.", ROOT / "client-py", cwd=tmp_path, PATH=tmp_path)


def test_no_sdist_is_offered(tmp_path):
    with pytest.raises(AssertionError, match="hopfeed has no sdist"):
        run(*BUILD, "--sdist", "--outdir=.", ROOT / "client-py", cwd=tmp_path)


def test_the_wheels_files(wheel):
    sources = ROOT / "client-py/src"
    modules = {str(each.relative_to(sources)) for each in sources.glob("hopfeed/**/*.py")}
    others = {f"hopfeed/{name}" for name in ("py.typed", "_core.pyi", "_core.abi3.so")}
    with zipfile.ZipFile(wheel) as opened:
        files = {name for name in opened.namelist() if ".dist-info/" not in name}
    assert files == modules | others | {f"hopfeed-{VERSION}.data/scripts/hopfeed"}


def test_the_wheel_has_its_tags_the_licence_a_readme_and_the_programs_version(wheel):
    info = zipfile.Path(wheel, f"hopfeed-{VERSION}.dist-info/")
    tag = wheel.stem.removeprefix(f"hopfeed-{VERSION}-")
    assert tag.startswith("cp311-abi3-")
    platforms = tag.removeprefix("cp311-abi3-").split(".")
    tags = message_from_bytes((info / "WHEEL").read_bytes()).get_all("Tag")
    assert tags == [f"cp311-abi3-{each}" for each in platforms]
    assert (info / "licenses/LICENSE").read_bytes() == (ROOT / "LICENSE").read_bytes()
    metadata = message_from_bytes((info / "METADATA").read_bytes())
    assert (metadata["Version"], metadata["License-Expression"]) == (VERSION, "Apache-2.0")
    assert metadata.get_payload().startswith("# hopfeed\n")
