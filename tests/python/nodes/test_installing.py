"""Each way of installing the nodes finds a library, or says what to get."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from clones import clone_into
from node_package import FOLDER

import loadquant

pytestmark = pytest.mark.integration

PACKAGE = Path(loadquant.__file__).parent
ARCHIVE = f"comfyui-loadquant-{loadquant.__version__}.zip"
FIND = "from {}.library import loadquant, PROBLEM; print(PROBLEM or loadquant._ffi.library()._name)"


def python(*arguments, folder, **environment):
    """With nothing installed, and no variable of ours."""
    command = [sys.executable, "-S", *map(str, arguments)]
    return subprocess.run(command, cwd=folder, env={"HOME": folder, **environment}, capture_output=True, text=True)


def found(folder, nodes="clone.bindings.comfyui", **environment):
    result = python("-c", FIND.format(nodes), folder=folder, **environment)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def package_with(library, folder):
    shutil.copytree(PACKAGE, folder / "loadquant", ignore=shutil.ignore_patterns("_native*"))
    return str(shutil.copy(library, folder / "loadquant" / "_native.so"))


@pytest.fixture
def clone(tmp_path):
    return clone_into(tmp_path / "clone")


def mock_cargo(home, script):
    """Where rustup puts it, and not on the PATH. .ci/full has install.py call the real one."""
    (home / ".cargo/bin").mkdir(parents=True)
    (home / ".cargo/bin/cargo").write_text(f"#!/bin/sh\nPATH={os.defpath}\n{script}")
    (home / ".cargo/bin/cargo").chmod(0o755)


def test_the_managers_script_builds_the_library_where_the_nodes_look(clone, library, tmp_path):
    mock_cargo(tmp_path, f"[ -f Cargo.toml ] && install -D -t target/release '{library}'")
    result = python(clone / "install.py", folder=tmp_path, PATH="")
    assert result.returncode == 0 and ".zip" not in result.stdout
    assert found(tmp_path) == str(clone / "target/release/libloadquant.so")
    assert not (clone / "requirements.txt").exists()


def test_a_build_that_fails_points_to_the_archive(clone, tmp_path):
    mock_cargo(tmp_path, "exit 101")
    result = python(clone / "install.py", folder=tmp_path, PATH="")
    assert result.returncode == 101 and ".zip" in result.stdout


def test_without_rust_the_script_and_the_nodes_say_what_to_get(clone, tmp_path):
    result = python(clone / "install.py", folder=tmp_path, PATH="")
    assert result.returncode == 0 and ".zip" in result.stdout
    message = found(tmp_path)
    assert ARCHIVE in message and str(clone / "install.py") in message


def test_a_clone_that_is_not_built_uses_the_installed_package(clone, library, tmp_path):
    installed = package_with(library, tmp_path / "site")
    assert found(tmp_path, PYTHONPATH=tmp_path / "site") == installed


def test_an_installed_package_that_is_too_old_is_not_used(tmp_path):
    shutil.copytree(FOLDER, tmp_path / "nodes")
    (tmp_path / "loadquant.py").write_text("def plan(state, target): pass")
    assert ARCHIVE in found(tmp_path, "nodes")


@pytest.mark.parametrize("is_bundled", [True, False])
def test_the_nodes_folder_alone_needs_the_package_in_it(tmp_path, library, is_bundled):
    shutil.copytree(FOLDER, tmp_path / "nodes")
    expected = package_with(library, tmp_path / "nodes") if is_bundled else ARCHIVE
    assert expected in found(tmp_path, "nodes")


@pytest.mark.parametrize("is_installed", [True, False])
def test_a_clone_called_loadquant_does_not_hide_the_package(tmp_path, library, is_installed):
    clone = clone_into(tmp_path / "loadquant")
    package_with(library, tmp_path / "site")
    code = "from loadquant import plan; import loadquant; print(loadquant.__file__)"
    result = python("-c", code, folder=tmp_path, PYTHONPATH=tmp_path / "site" if is_installed else "")
    expected = tmp_path / "site" if is_installed else clone / "bindings/python"
    assert result.stdout.strip() == str(expected / "loadquant/__init__.py"), result.stderr
