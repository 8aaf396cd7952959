"""However a conversion ends early, the input and the earlier output are intact."""

import contextlib
import errno
import fcntl
import os
import signal
import subprocess
import sys
import time

import pytest
from checkpoints import FP8, answer, command_line, run, save_zeros, snapshot
from refusals import assert_mentions, refused

import loadquant
from loadquant import ErrorCode

pytestmark = pytest.mark.usefixtures("command")

SHAPES = {f"blocks.{block}.mlp.weight": [512, 512] for block in range(20)}  # 10 MB, and half that as FP8


@pytest.fixture
def source(tmp_path):
    return save_zeros(tmp_path / "in.safetensors", SHAPES)


@pytest.fixture
def out(tmp_path):
    path = tmp_path / "out.safetensors"
    path.write_bytes(b"an earlier output")
    return path


@contextlib.contextmanager
def paused_convert(source, out, *options, launcher=("env", "--default-signal=HUP")):
    """A conversion that waits at a tenth of its work, because its first line of progress meets a full pipe.

    It goes on when the block ends, and then has `returncode` and `log`.
    """
    reader, writer = os.pipe()
    os.write(writer, b" " * fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ))
    arguments = [*launcher, *command_line("convert", source, out, *FP8, *options)]
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=writer) as process, open(reader) as log:
        os.close(writer)
        deadline = time.monotonic() + 60
        while not any(out.parent.glob(".loadquant-*/partial")):
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.01)
        yield process
        process.log = log.read().strip()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda stop: stop.name)
def test_ctrl_c_leaves_nothing_behind(source, out, tmp_path, stop):
    before = snapshot(tmp_path)
    with paused_convert(source, out, "--overwrite") as process:
        process.send_signal(stop)
        time.sleep(0.3)  # the handler runs on a thread of its own
    assert process.returncode == 1 and "100%" not in process.log
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGHUP], ids=lambda stop: stop.name)
@pytest.mark.parametrize("handler", ["signal.SIG_DFL", "lambda *_: sys.exit(7)", "lambda *_: None", "signal.SIG_IGN"])
def test_python_cleans_up_after_a_signal_and_respects_handlers(source, out, tmp_path, stop, handler):
    before = snapshot(tmp_path)
    code = f"""
import signal, sys, loadquant
signal.signal({stop:d}, handler := {handler})
progress = lambda done, *_: done and signal.raise_signal({stop:d})
loadquant.convert(*sys.argv[1:], True, progress, format="fp8", recipe="all-linear", target="none")
assert signal.getsignal({stop:d}) is handler
"""
    status = subprocess.run([sys.executable, "-c", code, source, out], check=False).returncode
    assert status == {"signal.SIG_DFL": -stop, "lambda *_: sys.exit(7)": 7}.get(handler, 0)
    assert sorted(tmp_path.iterdir()) == [source, out] and (snapshot(tmp_path) == before) == (status != 0)


def test_python_keeps_a_handler_that_native_code_installed(source, out):
    code = """
import faulthandler, signal, sys, loadquant
faulthandler.register(signal.SIGTERM)
loadquant.convert(*sys.argv[1:], True, format="fp8", recipe="all-linear", target="none")
signal.raise_signal(signal.SIGTERM)
"""
    assert subprocess.run([sys.executable, "-c", code, source, out], check=False, capture_output=True).returncode == 0


def test_nohup_outlasts_the_terminal(source, out):
    with paused_convert(source, out, "--overwrite", launcher=["nohup"]) as process:
        process.send_signal(signal.SIGHUP)
    assert process.returncode == 0
    assert answer("inspect", out)["formats"] == {"fp8": 20}


def test_a_kill_leaves_only_temporary_files_which_the_next_run_removes(source, out, tmp_path):
    before = snapshot(tmp_path)
    with paused_convert(source, out, "--overwrite") as process:
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert {path: path.read_bytes() for path in tmp_path.glob("*.safetensors")} == before
    run("convert", source, out, *FP8, "--overwrite")
    assert sorted(tmp_path.iterdir()) == [source, out]


def test_an_output_that_appears_meanwhile_is_kept(source, tmp_path):
    out = tmp_path / "out.safetensors"
    with paused_convert(source, out) as process:
        out.write_bytes(b"another program's output")
    assert process.returncode == 1 and "--overwrite" in process.log
    assert out.read_bytes() == b"another program's output"


def test_a_second_process_fails_and_leaves_the_first_alone(source, out):
    with paused_convert(source, out, "--overwrite") as process:
        assert_mentions(run("convert", source, out, "--format", "int8", "--overwrite", status=1).stderr, out)
    assert process.returncode == 0
    assert answer("inspect", out)["formats"] == {"fp8": 20}


def test_an_input_that_shrinks(source, out, tmp_path):
    with paused_convert(source, out, "--overwrite") as process:
        os.truncate(source, source.stat().st_size // 2)
    assert process.returncode == 1
    assert_mentions(process.log, source)
    assert sorted(tmp_path.iterdir()) == [source, out]
    assert out.read_bytes() == b"an earlier output"


def test_a_write_that_fails_midway(source, out, tmp_path):
    before = snapshot(tmp_path)
    arguments = ["prlimit", "--fsize=2500000", *command_line("convert", source, out, *FP8, "--overwrite")]
    done = subprocess.run(arguments, capture_output=True, text=True)
    assert done.returncode == 1
    assert_mentions(done.stderr, out, os.strerror(errno.EFBIG))
    assert snapshot(tmp_path) == before


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk], capture_output=True, text=True)
    if mount.returncode:
        pytest.skip(f"a small disk cannot be mounted: {mount.stderr.strip()}")
    yield disk
    subprocess.run(["umount", disk], check=True)


def test_a_full_disk_is_refused_before_any_work(source, small_disk):
    (small_disk / "out.safetensors").write_bytes(b"an earlier output")
    before = snapshot(small_disk)
    progress = []
    for output in [small_disk / "out.safetensors", small_disk / "new/out.safetensors"]:
        with refused(ErrorCode.IO, output, "5.2 MB", "1.0 MB"):
            loadquant.convert(source, output, format="fp8", overwrite=True, progress=lambda *at: progress.append(at))
    assert progress == []
    assert snapshot(small_disk) == before
