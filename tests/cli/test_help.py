import os
import re
import shlex
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from chunkfs import cli
from chunkfs.cli.help import GroupedCommand, GroupedOption
from support.commands import invoke
from support.mounts import CHUNKFS
from support.precomputed import write_precomputed
from support.voxels import noise


def modules_after(*commands):
    script = f"""
import sys
from chunkfs import cli
for arguments in {commands!r}:
    assert not cli.chunkfs.main(arguments, standalone_mode=False)
print(*sys.modules, file=sys.stderr)
"""
    return set(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stderr.decode().split())


def test_no_command_lets_numpy_start_a_thread_for_each_core():
    """Whatever a command imports, this is set before its arguments are even looked at."""
    script = "import atexit, os, sys; from chunkfs import cli; assert 'numpy' not in sys.modules; "
    script += "atexit.register(lambda: print(os.environ['OPENBLAS_NUM_THREADS'])); cli.main()"
    command, environment = [sys.executable, "-c", script, "--version"], os.environ | {"OPENBLAS_NUM_THREADS": "64"}
    assert subprocess.run(command, capture_output=True, check=True, env=environment).stdout.endswith(b"\n1\n")


@pytest.mark.parametrize("name", cli.chunkfs.commands)
def test_help_has_examples_that_the_command_accepts(name):
    examples = re.findall(rf"^ +chunkfs {name}\b([^|\n]*)", invoke(name, "--help").out, re.MULTILINE)
    assert examples
    for example in examples:
        cli.chunkfs.commands[name].make_context(name, shlex.split(example))


@pytest.mark.parametrize("words", [[], ["cache", "fill"], *([name] for name in cli.chunkfs.commands)], ids=" ".join)
def test_help_is_also_a_command(words):
    assert invoke("help", *words).out == invoke(*words, "--help").out


def test_help_with_no_such_command_is_a_usage_error():
    assert "No such command 'mout'" in invoke("help", "mout", code=2).err
    assert "No such command 'fill'" in invoke("help", "mount", "fill", code=2).err


@pytest.mark.parametrize(
    "command", ["mount", "run", "info", "ls", "cat", "preview", "verify", "export", "serve", "view", "cache fill"]
)
def test_every_command_with_a_source_groups_its_options(command):
    headings = re.findall(r"^(\w+) options:$", invoke(*command.split(), "--help").out, re.MULTILINE)
    shared = ["View", "Cache", "Remote"]
    assert headings == (["Mount", *shared] if command in ("mount", "run") else shared)


def test_options_are_listed_under_their_headings():
    groups = {"--signed": "remote", "--crop": "view", "--origin": "view", "--libfuse": "mount"}
    options = [GroupedOption([name], group=group) for name, group in groups.items()]
    others = [click.Argument(["source"]), click.Option(["--json"]), click.Option(["--secret"], hidden=True)]
    shown = CliRunner().invoke(GroupedCommand("try", params=[*options, *others]), ["--help"]).output
    assert " ".join(re.findall(r"^\w[\w ]*:$|--\w+", shown, re.MULTILINE)) == (
        "Options: --json --help Mount options: --libfuse View options: --crop --origin Remote options: --signed"
    )


def test_version():
    assert invoke("--version").out == f"chunkfs {version('chunkfs')}\n"


def test_help_loads_nothing_heavy():
    loaded = modules_after(["--help"], *([name, "--help"] for name in cli.chunkfs.commands))
    assert not loaded & {"numpy", "rich", "urllib3", "distributed", "chunkfs.view", "chunkfs.mount"}


def test_the_tools_need_nothing_of_fuse(tmp_path):
    source, out = str(write_precomputed(tmp_path / "em", noise((8, 8, 8)))), str(tmp_path / "out")
    commands = [["info"], ["ls"], ["cat", "s0/0/0/0"], ["verify"], ["export", out], ["preview", "-o", f"{out}.png"]]
    loaded = modules_after(*([name, source, *rest] for name, *rest in commands))
    assert "chunkfs.export" in loaded
    assert not loaded & {"chunkfs.mount.fuse", "fuse", "mfusepy"}


@pytest.mark.parametrize(
    ("words", "expected"),
    [("ver", "verify"), ("export a b --sch", "--scheduler"), ("export a b --compression zs", "zstd")],
)
def test_bash_completes_commands_flags_and_values(words, expected):
    script = f"""eval "$(_CHUNKFS_COMPLETE=bash_source chunkfs)"
        COMP_WORDS=(chunkfs {words}) COMP_CWORD={len(words.split())}
        _chunkfs_completion chunkfs; echo "${{COMPREPLY[@]}}" """
    environment = {"PATH": f"{Path(CHUNKFS).parent}:{os.environ['PATH']}"}
    assert subprocess.run(["bash", "-c", script], env=environment, capture_output=True).stdout.decode().split() == [
        expected
    ]
