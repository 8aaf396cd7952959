"""scripts/publish, with mocks of the three tools that record how they are called."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import tomllib

import loadquant

VERSION = loadquant.__version__
WHEEL, SOURCE = f"loadquant-{VERSION}-py3-none-win_amd64.whl", f"loadquant-{VERSION}.tar.gz"
C_ARCHIVE, NODES = f"loadquant-{VERSION}-linux-x86_64.tar.gz", f"comfyui-loadquant-{VERSION}.zip"
TOOL = """#!/bin/sh
echo "$(basename "$0") $* $TWINE_PASSWORD" >>"$HOME/calls"
[ ! -f pyproject.toml ] || cp pyproject.toml "$HOME/published.toml"
[ "$2" != view ]
"""


@pytest.fixture
def publish(root, tmp_path):
    for folder in ("scripts", "dist", "bin"):
        (tmp_path / folder).mkdir()
    shutil.copy(root / "scripts/publish", tmp_path / "scripts")
    for name in (WHEEL, SOURCE, C_ARCHIVE, "loadquant-0.0.1.tar.gz"):
        (tmp_path / "dist" / name).touch()
    with zipfile.ZipFile(tmp_path / "dist" / NODES, "w") as archive:
        archive.write(root / "bindings/comfyui/pyproject.toml", "comfyui-loadquant/pyproject.toml")
    for tool in ("gh", "twine", "comfy"):
        (tmp_path / "bin" / tool).write_text(TOOL)
        (tmp_path / "bin" / tool).chmod(0o755)

    def publish(destination, tag=f"v{VERSION}", **variables):
        """The words of each call, or the error."""
        environment = {"HOME": tmp_path, "PATH": f"{tmp_path}/bin:{Path(sys.executable).parent}:/usr/bin:/bin"}
        command = [tmp_path / "scripts/publish", destination, tag]
        result = subprocess.run(command, env=environment | variables, capture_output=True, text=True)
        return (
            result.stderr if result.returncode else list(map(str.split, (tmp_path / "calls").read_text().splitlines()))
        )

    return publish


def files(words):
    return {word.removeprefix("dist/") for word in words if word.startswith("dist/")}


def test_the_release_gets_every_package_of_its_version(publish):
    _, create, upload = publish("github")
    assert create[:3] == ["gh", "release", "create"] and files(upload) == {WHEEL, SOURCE, C_ARCHIVE, NODES}


def test_pypi_gets_the_wheels_and_the_source_but_no_c_archive(publish):
    (upload,) = publish("pypi", PYPI_TOKEN="made-up")
    assert files(upload) == {WHEEL, SOURCE} and upload[-1] == "made-up"


def test_the_registry_gets_the_archive_with_the_publishers_id_and_the_repository(publish, tmp_path):
    assert "COMFY_PUBLISHER_ID" in publish("registry", COMFY_REGISTRY_TOKEN="made-up")
    account = {"COMFY_REGISTRY_TOKEN": "made-up", "COMFY_PUBLISHER_ID": "someone"}
    assert "GITHUB_REPOSITORY" in publish("registry", **account) and not (tmp_path / "calls").exists()
    publish("registry", **account, GITHUB_REPOSITORY="someone/loadquant")
    published = tomllib.loads((tmp_path / "published.toml").read_text())
    assert (published["tool"]["comfy"]["PublisherId"], published["project"]["version"]) == ("someone", VERSION)
    assert published["project"]["dependencies"] == []
    assert published["project"]["urls"] == {"Repository": "https://github.com/someone/loadquant"}


def test_a_tag_that_is_not_the_version_publishes_nothing(publish, tmp_path):
    assert "99.0.0" in publish("github", "v99.0.0") and not (tmp_path / "calls").exists()
