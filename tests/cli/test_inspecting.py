import os
import signal
import struct
import subprocess
import threading

import pytest

from support.commands import invoke
from support.mounts import CHUNKFS, eventually, state_of
from support.precomputed import create_precomputed, write_precomputed
from support.servers import faulty_server
from support.terminal import on_terminal
from support.voxels import noise

VOXELS = noise((20, 16, 180), "uint16")


@pytest.fixture
def source(tmp_path):
    return write_precomputed(tmp_path / "em", VOXELS)


def test_ls_lists_chunks_in_numeric_order(source):
    assert invoke("ls", source).out == "attributes.json\ns0\n"
    assert invoke("ls", source, "/s0/1/0/").out.split() == [str(z) for z in range(12)]
    assert invoke("ls", source, "s0/1/0/3").out == "s0/1/0/3\n"


def test_ls_l_gives_exact_sizes_without_decoding(source):
    os.truncate(source / "8_8_8/16-20_0-16_176-180", 1)
    mode, size, _, _, name = invoke("ls", source, "s0/1/0", "-l").out.splitlines()[-1].split()
    assert (mode, int(size), name) == ("-r--r--r--", 16 + 4 * 16 * 4 * 2, "11")
    assert invoke("ls", source, "-l").out.splitlines()[-1].startswith("dr-xr-xr-x")


def test_cat_gives_the_bytes_of_a_chunk(source):
    expected = struct.pack(">HH3I", 0, 3, 4, 16, 16) + VOXELS[16:, :, 32:48].astype(">u2").tobytes("F")
    assert invoke("cat", source, "s0/1/0/2").data == expected


def test_names_are_exact_in_a_pipe_and_harmless_on_a_terminal(tmp_path):
    name = b"caf\xe9\x1b[2J"
    (tmp_path / os.fsdecode(name)).write_bytes(b"\0\xff\r\n")
    assert invoke("ls", tmp_path).data == b"attributes.json\n" + name + b"\n"
    assert invoke("cat", tmp_path, os.fsdecode(name)).data == b"\0\xff\r\n"
    assert on_terminal([CHUNKFS, "ls", tmp_path])[0].split() == ["attributes.json", r"caf\xe9\x1b[2J"]


@pytest.mark.parametrize(
    ("command", "path", "cause"),
    [
        ("ls", "s9", "s9: No such file"),
        ("cat", "s0/0/0/99", "s0/0/0/99: No such file"),
        ("cat", "../em/info", "No such file"),
        ("cat", "s0", "s0: Is a directory"),
        ("cat", "s0/0/0/0", "0-16_0-16_0-16: "),
    ],
)
def test_a_failure_is_one_line_and_no_output(source, command, path, cause):
    os.truncate(source / "8_8_8/0-16_0-16_0-16", 9)
    outcome = invoke(command, source, path, code=1)
    assert (outcome.data, outcome.err.count("\n")) == (b"", 1)
    assert cause in outcome.err


@pytest.mark.parametrize("arguments", [["ls", "s0"], ["cat", "attributes.json"], ["info"], ["verify"]])
def test_a_closed_pipe_ends_a_command_quietly(tmp_path, arguments):
    create_precomputed(tmp_path, (1 << 20, 16, 16), "uint8")[0, 0, 0] = 1
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        done = subprocess.run([CHUNKFS, arguments[0], tmp_path, *arguments[1:]], stdout=pipe, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (128 + signal.SIGPIPE, b"")


@pytest.mark.parametrize("arguments", [["verify"], ["export", "out"], ["preview", "-o", "out.png"]])
def test_ctrl_c_does_not_wait_for_a_stalled_server(source, arguments):
    arrived = threading.Event()
    with faulty_server(source) as server:
        server.fault = lambda each: each.method == "GET" and "_16-32" in each.path and (arrived.set(), server.stall())
        command = [CHUNKFS, arguments[0], server.url, *arguments[1:], "--timeout", "100"]
        with subprocess.Popen(command, cwd=source.parent, stderr=subprocess.PIPE, preexec_fn=heed_ctrl_c) as process:
            try:
                assert arrived.wait(60)
                eventually(lambda: state_of(process.pid) == "S")  # Python misses a signal just before a socket's wait
                process.send_signal(signal.SIGINT)
                assert (process.communicate(timeout=30)[1].strip(), process.returncode) == (b"", 130)
            finally:
                process.kill()


def heed_ctrl_c():
    """Even where the tests themselves run in the background."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def test_closed_standard_streams_are_no_error(source):
    subprocess.run(["sh", "-c", '"$0" export em out <&- >&- 2>&-', CHUNKFS], cwd=source.parent, check=True)
    assert (source.parent / "out/attributes.json").exists()


def test_debug_adds_the_traceback_and_keeps_the_exit_code(source):
    done = subprocess.run([CHUNKFS, "info", source, "--crop", "5:1", "--debug"], capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.startswith("Traceback")
    assert done.stderr.splitlines()[-1].startswith("chunkfs: --crop is empty")
