"""The released Windows build, under wine. Run `scripts/release windows-x86_64`, then `pytest tests/windows`."""

import os
import shutil
import subprocess

import pytest

import loadquant

HERE = os.path.dirname(__file__)


@pytest.fixture(scope="session")
def package(root, tmp_path_factory):
    """The unpacked C archive, which also has the command."""
    name, folder = f"loadquant-{loadquant.__version__}-windows-x86_64", tmp_path_factory.mktemp("package")
    if not (root / "dist" / f"{name}.zip").exists():
        pytest.fail(f"dist/{name}.zip is missing: run `scripts/release windows-x86_64`")
    shutil.unpack_archive(root / "dist" / f"{name}.zip", folder)
    return folder / name


@pytest.fixture(scope="session")
def mingw(package):
    def compile_c(source, output, *flags):
        compiler = ["x86_64-w64-mingw32-gcc", "-std=c11", "-Wall", "-Wextra", "-Werror", "-I", package / "include"]
        subprocess.run([*compiler, source, "-o", output, *flags], check=True)
        return output

    return compile_c


@pytest.fixture(scope="session")
def wine(mingw, package, tmp_path_factory):
    """Runs a Windows program, with the package's bin folder on its PATH."""
    prefix = tmp_path_factory.mktemp("wine")
    environment = os.environ | {
        "WINEPREFIX": str(prefix),
        "WINEPATH": str(package / "bin"),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "mscoree,mshtml=",  # Do not offer to download .NET and a browser.
        "LC_ALL": "C.UTF-8",  # How wine reads file names and arguments.
        "DISPLAY": "",
    }

    def run(*command, status=0, cwd=None, **variables):
        options = {"cwd": cwd, "env": environment | variables, "encoding": "utf-8", "timeout": 120}
        done = subprocess.run(["wine", *command], capture_output=True, check=False, **options)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    # A server that stays saves seconds on each program. Wine's services must not inherit a pipe, or it never closes.
    quiet = {"env": environment, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "timeout": 300}
    subprocess.run(["wineserver", "--persistent"], check=True, **quiet)
    try:
        subprocess.run(["wine", "wineboot", "--init"], check=True, **quiet)
        mingw(f"{HERE}/bcryptprimitives.c", prefix / "drive_c/windows/system32/bcryptprimitives.dll", "-shared")
        yield run
    finally:
        subprocess.run(["wineserver", "--kill"], check=False, **quiet)
        subprocess.run(["wineserver", "--wait"], check=False, **quiet)
        shutil.rmtree(prefix)  # 700 MB, which pytest would keep.
