"""Starting, ending and losing a mount."""

import contextlib
import ctypes
import errno
import json
import os
import re
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorstore as ts
import zarr

import chunkfs
from chunkfs.cli.mounting import split_options
from chunkfs.mount import table
from chunkfs.mount.lifecycle.mountpoint import Underside
from support.commands import invoke
from support.mounts import (
    AS_A_USER,
    CHUNKFS,
    chunkfs_command,
    errno_of_reading,
    eventually,
    has_exited,
    is_mounted,
    status_of,
    unmount,
)
from support.n5 import write_n5
from support.readers import read_n5
from support.voxels import noise

ARRAY = noise((16, 16, 16))
both_libfuses = pytest.mark.parametrize("libfuse", ["2", "3"])
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="sets up a private mount namespace, which takes root")


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return write_n5(tmp_path / "source", ARRAY)


@pytest.fixture
def place(tmp_path):
    yield tmp_path / "mnt"
    unmount(tmp_path / "mnt")


@pytest.fixture
def impatient(monkeypatch):
    """Commands that run in this process wait only briefly for a daemon's status."""
    monkeypatch.setattr(table.status, "__defaults__", (0.2,))


def shell(script, *arguments, unshare=False):
    command = [*(["unshare", "--mount"] if unshare else []), "bash", "-ec", script, CHUNKFS, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def assert_sealed(root):
    """For a user, whose reads fail and do not find absent chunks, while `ls` works."""
    script = 'ls "$1"; exec "$2" -c "$3" "$1/1/1/1"'
    probe = "import os, sys\ntry: os.stat(sys.argv[1])\nexcept PermissionError: print('denied')"
    done = subprocess.run([*AS_A_USER, "sh", "-ec", script, "sh", root, sys.executable, probe], capture_output=True)
    assert (done.stdout, done.stderr, is_mounted(root)) == (b"denied\n", b"", False)


@pytest.mark.parametrize(("libfuse", "number"), [("2", signal.SIGINT), ("3", signal.SIGTERM)])
def test_a_signal_unmounts_and_exits_0_even_while_busy(source, place, libfuse, number):
    with subprocess.Popen([CHUNKFS, "mount", "-f", source, place, "--libfuse", libfuse]) as process:
        try:
            eventually(lambda: is_mounted(place))
            held = os.open(place / "0", os.O_RDONLY)
            process.send_signal(number)
            assert process.wait(20) == 0
            os.close(held)
        finally:
            process.kill()
    assert_sealed(place)


@pytest.mark.parametrize(("libfuse", "how"), [("2", "unmount"), ("3", "fusermount"), ("3", "signal")])
def test_the_daemon_ends_with_its_mount_and_later_reads_fail(source, mount, libfuse, how):
    root = mount(source, "--libfuse", libfuse)
    pid = status_of(root)["pid"]
    if how == "signal":
        os.kill(pid, signal.SIGTERM)
    elif how == "unmount":
        invoke("unmount", root)
    else:
        subprocess.run(["fusermount", "-u", root], timeout=60)
    eventually(lambda: has_exited(pid))
    assert_sealed(root)
    invoke("mount", source, root, "-o", "nonsense", code=2)
    assert_sealed(root)


@pytest.mark.parametrize(("libfuse", "remedy"), [("2", "unmount"), ("3", "mount")])
def test_after_kill_9_readers_get_errors_even_once_the_mount_is_cleared(source, mount, libfuse, remedy):
    root = mount(source, "--libfuse", libfuse)
    os.kill(status_of(root)["pid"], signal.SIGKILL)
    eventually(lambda: status_of(root)["state"] == "dead")
    assert errno_of_reading(root / "1/1/1") == errno.ENOTCONN
    with pytest.raises(OSError, match="not connected"):
        os.listdir(root)
    if remedy == "mount":
        np.testing.assert_array_equal(read_n5(mount(source, at=root)), ARRAY)
    invoke("unmount", root)
    assert_sealed(root)


@pytest.mark.parametrize("is_killed", [False, True])
def test_an_array_that_outlives_a_temporary_mount_fails(source, is_killed):
    with chunkfs.mounted(source, layout="zarr3") as path:
        arrays = zarr.open_array(path, mode="r"), ts.open({"driver": "zarr3", "kvstore": f"file://{path}/"}).result()
        if is_killed:
            os.kill(status_of(path)["pid"], signal.SIGKILL)
    for array in arrays:
        with pytest.raises((OSError, ValueError), match="symbolic links"):
            np.asarray(array[...])


def test_so_it_does_even_for_root_in_a_named_folder_which_can_be_used_again(source, place):
    for _ in range(2):
        with chunkfs.mounted(source, place, layout="zarr3"):
            array = zarr.open_array(place, mode="r")
            np.testing.assert_array_equal(array[...].T, ARRAY)
        with pytest.raises(chunkfs.SourceError), chunkfs.mounted(source / "gone", place):
            pass
        with pytest.raises(OSError, match="symbolic links"):
            array[...]
    chunkfs_command("mount", source, place)
    np.testing.assert_array_equal(read_n5(place), ARRAY)
    invoke("unmount", place)
    assert_sealed(place)


def test_a_temporary_mount_that_fails_leaves_nothing(source, place):
    with pytest.raises(chunkfs.SourceError), chunkfs.mounted(source / "gone", place):
        pass
    assert not os.path.lexists(place)


def test_what_was_put_in_the_folder_after_an_early_unmount_stays(source, place):
    with chunkfs.mounted(source, place):
        pid = status_of(place)["pid"]
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: status_of(place)["state"] == "dead")
        invoke("unmount", place)
        place.chmod(0o755)
        (place / "thesis.txt").touch()
    assert os.listdir(place) == ["thesis.txt"]


def test_a_copy_of_a_mount_can_be_deleted_but_the_mount_cannot_be_written(source, mount, tmp_path):
    script = 'cp -r "$0" "$1"; rm -r "$1"; ! test -w "$0/0/0/0"'
    subprocess.run([*AS_A_USER, "sh", "-ec", script, mount(source), tmp_path / "copy"], check=True, timeout=60)


def test_a_busy_unmount_says_so_and_a_lazy_one_lets_readers_finish(source, mount):
    root = mount(source)
    pid = status_of(root)["pid"]
    with (root / "0/0/0").open("rb") as file:
        done = chunkfs_command("unmount", root, check=False)
        assert (done.returncode, "busy" in done.stderr, "--lazy" in done.stderr) == (1, True, True)
        chunkfs_command("unmount", "--lazy", root)
        assert file.read()[16:] == ARRAY[:8, :8, :8].tobytes("F")

        mount(source, at=root)
        os.kill(pid, signal.SIGTERM)  # the old daemon must leave its successor alone
        eventually(lambda: has_exited(pid))
        assert status_of(root)["state"] == "running"


@both_libfuses
def test_a_daemon_that_ends_late_leaves_its_successor_alone(source, mount, libfuse):
    """Once nothing uses the old mount, the kernel gives its device number to the next."""
    root = mount(source, "--libfuse", libfuse)
    pid = status_of(root)["pid"]
    os.kill(pid, signal.SIGSTOP)
    try:
        subprocess.run(["fusermount3", "-uz", root], check=True, timeout=60)
        mount(source, at=root)
    finally:
        os.kill(pid, signal.SIGCONT)
    eventually(lambda: has_exited(pid))
    np.testing.assert_array_equal(read_n5(root), ARRAY)


HOLD = """
import ctypes, mmap, os, sys
how, path = sys.argv[1:]
if how == "folder":
    os.chdir(os.path.dirname(path))
else:
    held = os.open(path, os.O_RDONLY)
if how == "mapping":  # Python's own mmap would keep a descriptor
    ctypes.CDLL(None).mmap(None, ctypes.c_size_t(16), mmap.PROT_READ, mmap.MAP_SHARED, held, ctypes.c_long(0))
    os.close(held)
print(flush=True)
input()
"""


def test_a_busy_unmount_names_the_processes_that_use_it_without_the_daemons_help(source, mount, request):
    root = mount(source)
    pid = status_of(root)["pid"]
    neighbour = write_n5(root.with_name(f"{root.name}2"), ARRAY)
    with contextlib.ExitStack() as stack:
        users = []
        for how, tree in [("file", root), ("folder", root), ("mapping", root), ("file", neighbour)]:
            command = [sys.executable, "-c", HOLD, how, tree / "0/0/0"]
            users.append(stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)))
            stack.callback(users[-1].kill)
            assert users[-1].stdout.readline()
        os.kill(pid, signal.SIGSTOP)
        stack.callback(os.kill, pid, signal.SIGCONT)
        request.getfixturevalue("impatient")
        said = invoke("unmount", root, code=1).err
    named = re.findall(r"(\S+) \(pid (\d+)\)", said)
    assert set(named) == {(Path(sys.executable).name, str(user.pid)) for user in users[:3]}


@pytest.mark.parametrize("first", ["missing", "empty"])
@pytest.mark.parametrize(("second", "code"), [("source", 1), ("source/0/0/0", 1), ("http://127.0.0.1:1/em", 2)])
def test_swapped_arguments_are_called_so(source, tmp_path, monkeypatch, first, second, code):
    monkeypatch.chdir(tmp_path)
    os.mkdir("empty")
    assert "swapped" in invoke("mount", first, second, code=code).err
    assert set(os.listdir()) <= {"empty", "source", "state"}


def test_a_good_source_is_not_called_swapped(source, tmp_path):
    said = invoke("mount", source, write_n5(tmp_path / "full", ARRAY), code=1).err
    assert ("not empty" in said, "swapped" in said) == (True, False)


def test_a_tilde_that_no_shell_expanded_is_the_home_folder(source, place, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(source)
    chunkfs_command("mount", source, "~/mnt", "--log-file=~/log")
    assert is_mounted(place)
    assert status_of("~/mnt")["log_file"] == str(tmp_path / "log")
    chunkfs_command("umount", "~/mnt")
    with chunkfs.mounted(source, "~/mnt") as path:
        assert path == place
    assert (place.exists(), is_mounted(place)) == (True, False)  # a folder that was there before stays


def test_a_frozen_daemon_hangs_neither_status_nor_a_lazy_unmount(source, mount, request):
    root = mount(source)
    pid = status_of(root)["pid"]
    os.kill(pid, signal.SIGSTOP)
    request.getfixturevalue("impatient")
    try:
        assert status_of(root)["state"] == "unresponsive"
        invoke("unmount", "--lazy", root)
    finally:
        os.kill(pid, signal.SIGCONT)
    eventually(lambda: has_exited(pid))


def test_unsuitable_mount_points_are_refused(source, mount, tmp_path):
    (tmp_path / "full").mkdir()
    (tmp_path / "full/thesis.txt").touch()
    (tmp_path / "alias").symlink_to(source)
    for place, reason in [
        (tmp_path / "full", "not empty"),
        (tmp_path / "full/thesis.txt", "not a folder"),
        (mount(source, at=tmp_path / "new/deep/mnt"), "already mounted"),
        (source / "view", "through itself"),
        (tmp_path / "alias/view", "through itself"),
    ]:
        said = invoke("mount", source, place, code=1).err
        assert (said.count("\n"), reason in said) == (1, True)
    assert not (source / "view").exists()
    assert "nothing is mounted" in invoke("unmount", tmp_path / "full", code=1).err
    assert "not of chunkfs" in invoke("status", "/proc", code=1).err


def test_of_two_mounts_at_once_one_wins(source, place):
    racers = [subprocess.Popen([CHUNKFS, "mount", source, place], stderr=subprocess.DEVNULL) for _ in range(2)]
    assert sorted(racer.wait(60) for racer in racers) == [0, 1]


@pytest.mark.parametrize(
    ("name", "cause", "flags"), [("gone", "No such file", []), ("", "line 1", ["-f"]), ("0/0/0", "not a folder", [])]
)
def test_a_bad_source_gives_one_message_and_leaves_nothing(source, place, name, cause, flags):
    (source / "attributes.json").write_text("{,}")
    done = chunkfs_command("mount", source / name, place, *flags, check=False)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert str(source / name) in done.stderr
    assert cause in done.stderr
    assert not place.exists()


def test_mount_returns_although_its_output_is_captured(source, place):
    done = shell('cd "$1"; said=$("$0" mount . ../mnt 2>&1); echo "[$said]"; ls ../mnt', source)
    assert done.stdout.split() == ["[]", "0", "1", "attributes.json"]


def test_status_reports_the_daemon(source, place, monkeypatch):
    chunkfs_command("mount", source, place, "--cache-size", "64M", "--no-prefetch")
    (source / "0/0/0").write_bytes(b"")
    (place / "1/1/1").read_bytes()
    errno_of_reading(place / "0/0/0")
    # Asking the mounts of other tests would keep them busy, perhaps just as they are unmounted.
    visible = [each for each in table.mounts() if not each.is_ours or each.source == str(source)]
    with monkeypatch.context() as patch:
        patch.setattr(table, "mounts", lambda: visible)
        (status,) = json.loads(invoke("status", "--json").out)
    assert (status["cache_size"], status["chunks_decoded"]) == (64 << 20, 1)
    assert status["errors"] > 0 < status["cache_used"]
    assert "chunkfs.mount.lifecycle.daemon" in Path(f"/proc/{status['pid']}/cmdline").read_text()
    assert "0/0/0" in Path(status["log_file"]).read_text()
    assert status["log_file"] in chunkfs_command("status", place).stdout


@both_libfuses
@pytest.mark.parametrize(("option", "reason"), [("foreground", "unknown option"), ("kernel_cache", "wrong voxels")])
def test_bad_fuse_options_are_refused(source, place, option, reason, libfuse):
    done = chunkfs_command("mount", source, place, "-o", option, "--libfuse", libfuse, check=False)
    assert (done.returncode, reason in done.stderr, place.exists()) == (2, True, False)


def test_an_option_list_is_sorted_into_ours_and_those_for_fuse():
    given = ["rw,relatime,nofail,block-size=64,64,32,x-systemd.automount,allow_other", "crop=-5:5,:9,-1:,signed,dev"]
    assert split_options(given) == ({"block_size": "64,64,32", "crop": "-5:5,:9,-1:", "signed": True}, ["allow_other"])


@as_root
def test_it_mounts_from_fstab(source, place, tmp_path):
    place.mkdir()
    (tmp_path / "fstab").write_text(f"{source} {place} fuse.chunkfs noauto,block_size=16,16,4,log_file=/dev/null 0 0\n")
    script = """
        mount -t tmpfs none /usr/local/sbin; ln -s "$0" /usr/local/sbin/chunkfs
        mount --fstab "$1" "$2"; trap 'umount "$2"' EXIT; ls "$2/0/0"
    """
    assert shell(script, tmp_path / "fstab", place, unshare=True).stdout.split() == ["0", "1", "2", "3"]


@as_root
@both_libfuses
def test_it_works_for_an_ordinary_user(source, libfuse):
    """In a namespace of its own, where the device has the mode that distributions give it."""
    script = """
        mount -t tmpfs none /mnt; mknod -m 666 /mnt/fuse c 10 229; mount --bind /mnt/fuse /dev/fuse
        cp -r "$1" /mnt/source; mkdir /mnt/home; chown 65534 /mnt/home; cd /mnt/home; umask 022
        # The one capability lets the user run an interpreter from root's home. It gives no right to mount.
        exec setpriv --reuid 65534 --regid 65534 --clear-groups --{inh,ambient}-caps=+dac_read_search \
            env -u XDG_STATE_HOME TMPDIR=/mnt/home HOME=/mnt/home bash -ec '
                "$0" mount ../source em --libfuse "$1"; "$0" unmount em; stat -c %a em
                "$0" mount ../source em --libfuse "$1"; trap "$0 unmount em; ls em" EXIT
                stat -c %u em/0/0/0; wc -c < em/0/0/0; "$0" run ../source -- ls {}/0
            ' "$0" "$2"
    """
    done = shell(script, source, libfuse, unshare=True)
    assert (done.stdout.split(), done.stderr) == (["644", "65534", "528", "0", "1"], "")


@as_root
def test_a_user_is_refused_a_folder_that_they_could_not_seal(source):
    script = """
        mount -t tmpfs none /mnt; mknod -m 666 /mnt/fuse c 10 229; mount --bind /mnt/fuse /dev/fuse
        mkdir -m 777 /mnt/shared; mkdir -m 755 /mnt/closed
        exec setpriv --reuid 65534 --regid 65534 --clear-groups --{inh,ambient}-caps=+dac_read_search bash -c '
            for name in shared closed; do "$0" mount "$1" /mnt/$name --log-file /dev/null; echo $?; done
        ' "$0" "$1"
    """
    done = shell(script, source, unshare=True)
    shared, closed = done.stderr.splitlines()
    assert (done.stdout.split(), "/mnt/shared/mine" in shared, "may not write" in closed) == (["1", "1"], True, True)


@as_root
def test_root_mounts_again_without_unsealing(source, mount):
    root = mount(source)
    invoke("unmount", root)
    underside = Underside(str(root))
    assert_sealed(root)
    underside.restore()


@as_root
def test_root_reads_where_sys_is_read_only(source, place):
    script = """
        mount -o remount,bind,ro /sys
        "$0" mount "$1" "$2" --log-file "$2.log"; trap '"$0" unmount "$2"' EXIT; wc -c < "$2/0/0/0"
    """
    done = shell(script, source, place, unshare=True)
    assert (done.stdout, done.stderr, "ERROR" in Path(f"{place}.log").read_text()) == ("528\n", "", False)


@as_root
def test_without_the_device_it_exits_3_with_the_remedy(source, place):
    done = shell('mount -t tmpfs none /dev; "$0" mount "$1" "$2"', source, place, unshare=True)
    assert (done.returncode, "modprobe fuse" in done.stderr, place.exists()) == (3, True, False)


@pytest.mark.parametrize(
    ("library", "cause"),
    [
        ("/nowhere/libfuse.so", "/nowhere/libfuse.so: cannot open shared object file: No such file"),
        (__file__, "invalid ELF header"),
        ("libm.so.6", "libm.so.6, which is not libfuse"),
        ("libfuse.so.2", "is libfuse 2 and not 3"),
    ],
    ids=["missing", "no library", "another library", "another version"],
)
def test_an_unusable_library_path_exits_3_with_its_cause_and_the_remedy(source, place, monkeypatch, library, cause):
    monkeypatch.setenv("FUSE_LIBRARY_PATH", library)
    said = invoke("mount", source, place, "--libfuse", "3", code=3).err
    assert ("FUSE_LIBRARY_PATH" in said, cause in said, "install fuse3" in said) == (True, True, True)
    assert ("not installed" in said, place.exists()) == (False, False)


def test_a_library_path_also_chooses_the_version(source, mount, monkeypatch):
    monkeypatch.setenv("FUSE_LIBRARY_PATH", "libfuse.so.2")
    assert status_of(mount(source))["libfuse"] == 2


def test_a_broken_libfuse_is_named(source, place, tmp_path):
    (tmp_path / "libfuse.so.2").write_bytes(b"half a copy")
    environment = {**os.environ, "LD_LIBRARY_PATH": str(tmp_path)}
    done = chunkfs_command("mount", source, place, "--libfuse", "2", check=False, env=environment)
    assert (done.returncode, f"{tmp_path}/libfuse.so.2: file too short" in done.stderr) == (3, True)


def test_without_libfuse_it_exits_3_with_the_remedy(source, place, monkeypatch):
    def load(name, real=ctypes.CDLL):
        if name is not None:  # which is the program itself
            raise OSError(f"{name}: cannot open shared object file: No such file or directory")
        return real(name)

    monkeypatch.setattr(ctypes, "CDLL", load)
    said = invoke("mount", source, place, code=3).err
    assert ("libfuse 3 is not installed" in said, "install fuse3" in said, place.exists()) == (True, True, False)


def test_a_thousand_files_are_read_with_256_descriptors(tmp_path, place):
    array = noise((25, 40), "uint16") | 1
    source = write_n5(tmp_path / "many", array, chunk=1, compression="raw")
    limit = lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))  # noqa: E731
    chunkfs_command("mount", source, place, "--log-file", tmp_path / "log", preexec_fn=limit)
    np.testing.assert_array_equal(read_n5(place), array)


def test_run_mounts_for_the_command_and_passes_on_its_exit_code(source):
    script = 'test "$1" = "$CHUNKFS_MOUNT/0"; echo $CHUNKFS_MOUNT; ls "$1"; exit 7'
    done = chunkfs_command("run", source, "--block-size", 16, "--", "sh", "-ec", script, "sh", "{}/0", check=False)
    path, *names = done.stdout.split()
    assert (done.returncode, names, os.path.exists(path)) == (7, ["0"], False)
    assert chunkfs_command("run", source, "--", "no-such-program", check=False).returncode == 127
    assert chunkfs_command("run", source, "--", "sh", "-c", "kill -9 $$", check=False).returncode == 137


READ_ON_SIGNAL = """
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print(sys.argv[1], os.getpid(), flush=True)
signal.sigwait([signal.SIGTERM])
print(len(open(sys.argv[1] + "/1/1/1", "rb").read()))
sys.exit(5)
"""


@pytest.mark.parametrize("fate", ["signalled", "signalled with its daemon", "killed"])
def test_the_mount_of_run_outlasts_the_command_and_is_then_cleaned_up(source, fate):
    command = [CHUNKFS, "run", source, "--", sys.executable, "-c", READ_ON_SIGNAL, "{}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as runner:
        path, pid = runner.stdout.readline().split()
        if fate == "killed":
            runner.kill()
            runner.wait()
            os.kill(int(pid), signal.SIGTERM)
        else:
            if fate == "signalled with its daemon":  # as Slurm does
                daemon = status_of(path)["pid"]
                os.kill(daemon, signal.SIGUSR1)
                os.kill(daemon, signal.SIGTERM)
            runner.terminate()
        assert runner.stdout.read() == "528\n"
        assert runner.wait(20) == (-9 if fate == "killed" else 5)
    eventually(lambda: not os.path.exists(path))


def test_mounted_cleans_up_after_an_exception(source):
    with pytest.raises(KeyError), chunkfs.mounted(source, crop="0:4,0:5,0:6") as path:  # noqa: PT012
        np.testing.assert_array_equal(read_n5(path), ARRAY[:4, :5, :6])
        raise KeyError
    assert not path.exists()
    with pytest.raises(chunkfs.SourceError, match="No such file"), chunkfs.mounted(source / "gone"):
        pass
