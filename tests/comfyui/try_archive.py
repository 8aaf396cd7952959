"""The nodes' archive in a real server. It needs `scripts/release native` first, so pytest runs it only by name."""

import zipfile

from clones import ROOT
from servers import ask, execute, reports_of, serving, stock_prompt

import loadquant


def test_the_archive_converts_with_no_package_installed(tmp_path):
    with zipfile.ZipFile(ROOT / "dist" / f"comfyui-loadquant-{loadquant.__version__}.zip") as archive:
        archive.extractall(tmp_path / "custom_nodes")
    with serving(tmp_path, LOADQUANT_ALL="nvfp4") as server:
        reports = reports_of(execute(server, stock_prompt()))
        assert "flux_schnell" in ask(f"{server}/workflow_templates")["comfyui-loadquant"]
        assert "/extensions/comfyui-loadquant/settings.js" in ask(f"{server}/extensions")
    assert all(reports[id].outcomes[0] == "quantized" for id in ("unet", "clip"))
