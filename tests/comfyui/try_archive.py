"""The nodes' archive in a real server. It needs `scripts/release native` first, so pytest runs it only by name."""

import zipfile

from clones import ROOT
from node_phrases import converted_to, first_line
from servers import ask, execute, serving, stock_prompt, verdicts

import loadquant


def test_the_archive_converts_with_no_package_installed(tmp_path):
    with zipfile.ZipFile(ROOT / "dist" / f"comfyui-loadquant-{loadquant.__version__}.zip") as archive:
        archive.extractall(tmp_path / "custom_nodes")
    with serving(tmp_path, LOADQUANT_ALL="nvfp4") as server:
        reports = verdicts(execute(server, stock_prompt()))
        assert "flux_schnell" in ask(f"{server}/workflow_templates")["comfyui-loadquant"]
        assert "/extensions/comfyui-loadquant/switch.js" in ask(f"{server}/extensions")
    assert all(converted_to("nvfp4") in first_line(reports[id]) for id in ("unet", "clip"))
