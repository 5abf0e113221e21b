"""Stand-ins for the public base images, made from the host so that no registry is needed.

Each is tagged with a hash of what went into it, and is kept for the next run.
"""

import hashlib
import os
import re
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest
from programs import BINARY, DEPLOY, ROOT, attempt, run, tool

SITE_PACKAGES = Path(sysconfig.get_path("purelib"))
PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"


def docker(*arguments, **options):
    return run("docker", *arguments, **options)


def cached(name, inputs, make):
    repository = f"hopfeed-test-{name}"
    tag = f"{repository}:{hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]}"
    known = docker("images", "--format={{.Repository}}:{{.Tag}}", repository).split()
    if tag not in known:
        for stale in known:
            attempt("docker", "rmi", stale)
        with tempfile.TemporaryDirectory() as folder:
            make(Path(folder), tag)
    return tag


def built(name, dockerfile, inputs, fill=None):
    def make(folder, tag):
        if fill:
            fill(folder)
        (folder / "Dockerfile").write_text(dockerfile)
        docker("build", "--force-rm", "--tag", tag, folder, timeout=1200)

    return cached(name, (dockerfile, inputs), make)


def debian():
    """The host's release of Debian, from the host's mirror, with a C compiler and Python."""
    fields = "--format=$(CODENAME) $(REPO_URI)"
    sources = run(tool("apt-get"), "indextargets", fields, "Label: Debian").splitlines()
    releases = [line.split() for line in sources if "-" not in line.split()[0]]
    if not releases:
        pytest.skip("apt knows no mirror of Debian to make base images from")
    release, mirror = releases[0]
    options = ("--variant=minbase", "--include=gcc,libc6-dev,python3", release)

    def make(folder, tag):
        if os.geteuid() != 0:
            pytest.skip("debootstrap needs root to make the base images")
        run(tool("debootstrap"), *options, folder / "root", mirror, timeout=1200)
        unused = ("--exclude=./var/cache/apt", "--exclude=./var/lib/apt", "--exclude=./usr/share")
        run("tar", "--create", "--file=root.tar", "--directory=root", *unused, ".", cwd=folder)
        docker("import", folder / "root.tar", tag)

    return cached("debian", options, make)


def runtime():
    """Like the default, it has glibc and libgcc but no shell."""
    dockerfile = f"""
FROM {debian()} AS debian
RUN mkdir -p /bare/tmp && chmod 1777 /bare/tmp && cp --parents --dereference \
    /lib*/ld-linux* /lib/*/libc.so.6 /lib/*/libm.so.6 /lib/*/libgcc_s.so.1 /bare
FROM scratch
COPY --from=debian /bare /
"""
    return built("runtime", dockerfile, None)


def light():
    """The last stage of deploy/Dockerfile around the host's program, which takes seconds."""
    libraries = re.findall(r"/\S+", run(tool("ldd"), BINARY))

    def fill(folder):
        for name in ("runtime/tmp", "usr/local/bin", "stores"):
            (folder / name).mkdir(parents=True)
        (folder / "runtime/tmp").chmod(0o1777)
        run("cp", "--parents", "--dereference", *libraries, folder / "runtime")
        shutil.copy(BINARY, folder / "usr/local/bin/hopfeed")
        shutil.copy(ROOT / "LICENSE", folder)

    _, last_stage = (DEPLOY / "Dockerfile").read_text().split("FROM ${RUNTIME_IMAGE}\n")
    dockerfile = f"""
FROM scratch
COPY runtime /
ENV PATH=/usr/local/bin
{last_stage.replace("--from=build ", "")}"""
    return built("light", dockerfile, BINARY.stat().st_mtime_ns, fill)


def rust():
    """The host's toolchain and the locked crates. It does not optimise, which saves minutes."""

    def fill(folder):
        sysroot = Path(run("rustc", "--print=sysroot", cwd=ROOT))
        unused = shutil.ignore_patterns("src", "librustc-*_rt.*")
        shutil.copytree(sysroot / "lib", folder / "local/lib", symlinks=True, ignore=unused)
        (folder / "local/bin").mkdir()
        for program in ("cargo", "rustc"):
            shutil.copy(sysroot / "bin" / program, folder / "local/bin")
        crates = folder / "local/crates"
        sources = run("cargo", "vendor", "--locked", "--respect-source-config", crates, cwd=ROOT)
        (folder / "local/config.toml").write_text(sources.replace(str(folder), "/usr"))

    dockerfile = f"""
FROM {debian()}
COPY local /usr/local
ENV CARGO_HOME=/usr/local CARGO_NET_OFFLINE=true CARGO_PROFILE_RELEASE_OPT_LEVEL=0
ENV CARGO_PROFILE_RELEASE_LTO=off CARGO_PROFILE_RELEASE_CODEGEN_UNITS=16
"""
    inputs = run(tool("rustc"), "--version", cwd=ROOT), (ROOT / "Cargo.lock").read_text()
    return built("rust", dockerfile, inputs, fill)


def python():
    """Its pip has nothing to install. The host's packages, which are gigabytes, are known to it by
    their metadata, and have to be mounted at /host-packages to be imported.
    """
    if attempt("docker", "run", "--rm", debian(), PYTHON, "--version").returncode != 0:
        pytest.skip(f"the host's packages are for {PYTHON}, which this Debian lacks")
    patterns = ("pip", "*.dist-info")
    found = (path for pattern in patterns for path in SITE_PACKAGES.glob(pattern))
    paths = sorted(path for path in found if not path.name.startswith("hopfeed"))

    def fill(folder):
        for path in paths:
            shutil.copytree(path, folder / "packages" / path.name)

    dockerfile = f"""
FROM {debian()}
COPY packages /usr/local/lib/{PYTHON}/dist-packages
ENV PIP_NO_INDEX=1 PIP_BREAK_SYSTEM_PACKAGES=1 PYTHONPATH=/host-packages
"""
    return built("python", dockerfile, [path.name for path in paths], fill)


def prometheus():
    """It starts as the public image does."""
    program = Path(tool("prometheus"))
    dockerfile = f"""
FROM {debian()}
COPY prometheus /bin/
USER nobody
ENTRYPOINT ["prometheus"]
CMD ["--config.file=/etc/prometheus/prometheus.yml", "--storage.tsdb.path=/tmp/prometheus"]
"""
    inputs = program.stat().st_size
    return built("prometheus", dockerfile, inputs, lambda folder: shutil.copy(program, folder))
