"""The scripts, run in a copy of the checkout. Package managers, sudo and uv are stand-ins that record their calls."""

import os
import pty
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from uv import find_uv_bin

import chunkfs
from support.mounts import CHUNKFS, chunkfs_command
from support.readers import read_n5

ROOT = Path(__file__).parent.parent
HARMLESS = "sh env dirname readlink sed grep mkdir mktemp rm rmdir ln ls cksum od chmod fusermount3 fusermount umount"


class Machine:
    """A checkout whose scripts find nothing on PATH but harmless programs and stand-ins."""

    def __init__(self, folder):
        self.root, self.bin, self._calls = folder / "check out", folder / "bin", folder / "calls"
        for name in ("scripts", ".ci", "examples"):
            shutil.copytree(ROOT / name, self.root / name)
        (self.root / "uv.lock").write_text('name = "uv"\nversion = "1.2.3"\n')
        self.bin.mkdir()
        self._calls.touch()
        for program in filter(None, map(shutil.which, HARMLESS.split())):
            (self.bin / Path(program).name).symlink_to(program)
        self.script(self.bin / "python3", f'exec {shlex.quote(sys.executable)} "$@"')
        self.script(self.bin / "python", f'exec {shlex.quote(sys.executable)} "$@"')
        self.script(self.root / ".venv/bin/chunkfs", f'exec {shlex.quote(CHUNKFS)} "$@"')
        self.set_user(1000)

    def script(self, path, text):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{text}\n")
        path.chmod(0o755)

    def stand_in(self, name, then=":"):
        self.script(self.bin / name, f'echo {name} "$@" >>{self._calls}\n{then}')

    def set_user(self, number):
        self.script(self.bin / "id", f"echo {number}")

    @property
    def calls(self):
        return self._calls.read_text().splitlines()

    def run(self, script, *arguments, typed=None):
        """With `typed`, standard input is a terminal on which that has been typed."""
        keyboard, terminal = pty.openpty()
        try:
            os.write(keyboard, (typed or "").encode())
            return subprocess.run(
                [self.root / script, *arguments],
                stdin=subprocess.DEVNULL if typed is None else terminal,
                env={"PATH": str(self.bin), "TMPDIR": str(self.bin.parent), "HOME": str(self.bin.parent)},
                cwd=self.bin.parent,
                capture_output=True,
                text=True,
                timeout=100,
            )
        finally:
            os.close(keyboard)
            os.close(terminal)

    def set_up(self, steps, **keywords):
        self.script(self.root / "scripts/try", f'set -eu\n. "$(dirname "$0")/setup.sh"\n{steps}')
        return self.run("scripts/try", **keywords)

    def need(self, names, **keywords):
        """As if they were missing until a package manager has been asked to install."""
        return self.set_up(f"is_here() {{ grep -q install {self._calls}; }}\nneed {names}", **keywords)


@pytest.fixture
def machine(tmp_path):
    machine = Machine(tmp_path)
    machine.stand_in("uv")
    machine.stand_in("sudo", then='"$@"')
    return machine


def test_nothing_is_installed_or_said_when_all_is_here(machine):
    machine.stand_in("apt-get")
    done = machine.set_up("need libfuse sed; environment")
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert machine.calls[-1].endswith("--check")
    assert all(call.startswith("uv ") for call in machine.calls)


@pytest.mark.parametrize("typed", [None, "\n", "no\n"])
@pytest.mark.parametrize(
    ("manager", "command"),
    [
        ("apt-get", "sudo apt-get install -y --no-install-recommends fuse3"),
        ("dnf", "sudo dnf install -y fuse3 fuse3-libs"),
    ],
)
def test_without_consent_the_command_is_only_printed(machine, manager, command, typed):
    machine.stand_in(manager)
    done = machine.need("libfuse", typed=typed)
    assert (done.returncode, machine.calls) == (1, [])
    assert command in done.stderr


def test_sudo_runs_after_a_yes(machine):
    machine.stand_in("dnf")
    assert machine.need("libfuse", typed="y\n").returncode == 0
    assert machine.calls[0] == "sudo dnf install -y fuse3 fuse3-libs"


def test_root_is_not_asked_and_nginx_is_left_stopped(machine):
    machine.set_user(0)
    for name in ("apt-get", "service", "update-rc.d"):
        machine.stand_in(name)
    assert machine.need("nginx lz4-java").returncode == 0
    assert machine.calls == [
        "apt-get update",
        "apt-get install -y --no-install-recommends nginx liblz4-java",
        "service nginx stop",
        "update-rc.d nginx disable",
    ]


@pytest.mark.parametrize(("manager", "message"), [("dnf", "Still missing: bindfs"), ("other", "Neither apt-get nor")])
def test_what_cannot_be_installed_is_named(machine, manager, message):
    machine.set_user(0)
    machine.stand_in(manager, then="exit 1")
    done = machine.set_up("need sed bindfs")
    assert done.returncode == 1
    assert message in done.stderr


def test_an_old_python_is_refused(machine):
    machine.script(machine.bin / "python3", "exit 1")
    done = machine.run("scripts/demo")
    assert done.returncode == 1
    assert "Python 3.11" in done.stderr


def test_a_missing_uv_comes_from_pip_at_the_locked_version(machine):
    (machine.bin / "uv").rename(machine.bin / "fetched")
    install = f'mkdir "{machine.root}/.uv/bin"; ln -s {machine.bin}/fetched "{machine.root}/.uv/bin/uv"'
    machine.stand_in("python3", then=f'case "$*" in -c*) echo python3 ;; *install*) {install} ;; esac')
    assert machine.set_up("environment").returncode == 0
    assert any(call.startswith("python3 -m pip install") and call.endswith("uv==1.2.3") for call in machine.calls)
    assert machine.calls[-1].startswith("uv sync")


def test_the_demo_installs_only_the_core_and_shows_one_chunk_in_every_format(machine, tmp_path):
    machine.stand_in("uv", then='case "$*" in *--check) exit 1 ;; esac')
    done = machine.run("scripts/demo")
    assert done.returncode == 0, done.stderr
    assert {"--frozen", "--inexact", "--no-default-groups", "--compile-bytecode"} <= set(machine.calls[-1].split())
    sums = re.findall(r"^([0-9]+) 32784 mnt/", done.stdout, re.MULTILINE)
    assert sums == sums[:1] * 5
    assert bytes(tmp_path) not in Path("/proc/mounts").read_bytes()
    assert not list(tmp_path.glob("tmp.*"))


def test_a_demo_that_cannot_mount_passes_on_the_exit_code_and_leaves_nothing(machine, tmp_path):
    machine.script(machine.root / ".venv/bin/chunkfs", "exit 3")
    done = machine.run("scripts/demo")
    assert (done.returncode, done.stderr) == (3, "")
    assert not list(tmp_path.glob("tmp.*"))


def test_the_demo_leaves_own_data_mounted_and_says_how_to_unmount(machine, tmp_path):
    mountpoint = tmp_path / "my mount"
    try:
        done = machine.run("scripts/demo", "check out/examples/tissue.b2nd", "my mount", "--crop", "0:9,0:8,0:7")
        assert done.returncode == 0, done.stderr
        expected = read_n5(ROOT / "examples/tissue.n5/image")[:9, :8, :7]
        np.testing.assert_array_equal(read_n5(mountpoint / "s0"), expected)
        subprocess.run(done.stdout.splitlines()[-1], shell=True, check=True, timeout=60)
        assert not mountpoint.is_mount()
    finally:
        chunkfs_command("unmount", "--lazy", mountpoint, check=False)


@pytest.mark.parametrize(("arguments", "code"), [(["only"], 2), (["-f", "a", "b"], 2), (["missing", "mnt"], 1)])
def test_the_demo_fails_on_bad_arguments(machine, arguments, code):
    done = machine.run("scripts/demo", *arguments)
    assert (done.returncode, done.stdout) == (code, "")


@pytest.mark.parametrize("failing", [None, "ruff", "mypy", "lint-imports", "pytest"])
def test_every_check_runs_and_any_can_fail_the_whole(machine, failing):
    with open(machine.root / "scripts/setup.sh", "a") as setup:
        setup.write("is_here() { :; }\n")
    (machine.root / "scripts/plain").write_text("#!/usr/bin/env python3\n")
    for name in ("ruff", "mypy", "lint-imports", "pytest"):
        machine.stand_in(name, then=f"exit {int(name == failing)}")
    assert machine.run("scripts/test", "-k", "word").returncode == (failing is not None)
    lint, layout, *others = machine.calls[-5:]
    assert re.match(r"ruff check \. .*scripts/plain", lint)
    assert re.match(r"ruff format --check \. .*scripts/plain", layout)
    assert others == ["mypy", "lint-imports --no-logo", "pytest -n 3 --dist loadfile -k word"]


@pytest.mark.parametrize(("tests", "corpus", "code"), [(0, None, 0), (1, None, 1), (0, 0, 0), (0, 1, 1), (1, 0, 1)])
def test_ci_checks_a_corpus_where_there_is_one(machine, tmp_path, tests, corpus, code):
    machine.script(machine.root / "scripts/test", f"[ ! -t 0 ] && exit {tests}")
    machine.script(machine.root / "scripts/check-installs", ":")
    machine.script(machine.root / ".venv/bin/python", 'exec "$@"')
    if corpus is not None:
        machine.script(tmp_path / "shared/tools/check_corpus.py", f"exit {corpus}")
    assert machine.run(".ci/run", typed="").returncode == code


@pytest.mark.parametrize("failing", ["check-installs", "--set manifest", "--set reports", "--set lab"])
def test_ci_fails_with_an_install_or_any_set_of_the_corpus(machine, tmp_path, failing):
    machine.script(machine.root / "scripts/test", ":")
    machine.script(machine.root / ".venv/bin/python", 'exec "$@"')
    for script in (machine.root / "scripts/check-installs", tmp_path / "shared/tools/check_corpus.py"):
        machine.script(script, f'case "$0 $*" in *"{failing}"*) exit 1 ;; esac')
    assert machine.run(".ci/run").returncode == 1


def test_the_tests_install_their_programs(machine):
    machine.set_user(0)
    with open(machine.root / "scripts/setup.sh", "a") as setup:
        setup.write(f'is_here() {{ grep -q "apt-get install" {machine.bin.parent}/calls; }}\n')
    for name in ("apt-get", "service", "update-rc.d", "ruff", "mypy", "lint-imports", "pytest"):
        machine.stand_in(name)
    assert machine.run("scripts/test", "-x").returncode == 0
    assert {"chromium", "chromium-driver", "libij-java", "fuse-overlayfs", "util-linux"} < set(machine.calls[1].split())
    assert machine.calls[-1] == "pytest -n 3 --dist loadfile -x"


@pytest.mark.parametrize(("micromamba", "code"), [(None, 0), ("exit 1", 1)])
def test_a_missing_micromamba_is_said_and_a_failing_one_fails(machine, micromamba, code):
    with open(machine.root / "scripts/setup.sh", "a") as setup:
        setup.write("is_here() { :; }\n")
    machine.stand_in("uname", then="echo x86_64")
    machine.stand_in("uv", then='[ "$1" != python ]')
    if micromamba:
        machine.stand_in("micromamba", then=micromamba)
    done = machine.run("scripts/check-installs", "newest")
    assert done.returncode == code
    assert ("Failed: newest" if micromamba else "micromamba is missing") in done.stderr


def test_the_committed_samples_are_what_their_script_writes(tmp_path):
    command = [sys.executable, ROOT / "scripts/make_samples.py", tmp_path]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT / "tests")}, check=True, timeout=100)
    arrays = ["precomputed/s1", "webknossos/cells/s0", "tissue.b2nd/s0", "tissue.n5/image", "tissue.ome.zarr/s1"]
    with chunkfs.open(tmp_path) as written, chunkfs.open(ROOT / "examples") as committed:
        for path in arrays:
            np.testing.assert_array_equal(written.array(path)[...], committed.array(path)[...])


def test_the_lock_file_is_current_and_names_only_the_public_index():
    hosts = set(re.findall(r'(?:registry|url) = "((?:\w+://)?/?[^/"]*)', (ROOT / "uv.lock").read_text()))
    assert hosts == {"https://pypi.org", "https://files.pythonhosted.org"}
    environment = {name: value for name, value in os.environ.items() if not name.startswith("UV_")}
    command = [find_uv_bin(), "lock", "--check", "--offline", "--no-config", "--python", sys.executable]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, f"run `uv lock`:\n{done.stderr}"
