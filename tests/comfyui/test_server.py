"""The server, on loopback, with the nodes installed and small models under the example workflow's file names."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest
import startup
from cpp.toolchain import require
from playwright.sync_api import sync_playwright
from safetensors.torch import save_file
from small_models import clip_l, flux, t5, vae

WORKFLOW = json.loads((startup.NODES / "example_workflows" / "flux_schnell.json").read_text())
MODELS = {
    "diffusion_models/flux1-schnell": flux,
    "text_encoders/t5xxl_fp16": t5,
    "text_encoders/clip_l": clip_l,
    "vae/ae": vae,
}
SHRINKING_NODE = """
import pytest, small_models
small_models.shrink_text_encoders(pytest.MonkeyPatch())
NODE_CLASS_MAPPINGS = {}
"""
SET_WIDGET = """([type, name, value]) => {
    app.graph.findNodesByType(type)[0].widgets.find(widget => widget.name === name).value = value
}"""
CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the server took too long"
        time.sleep(0.2)
    return result


def ask(url, body=None):
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(url, body and json.dumps(body).encode()) as response:
        return json.load(response)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    base = tmp_path_factory.mktemp("server")
    arguments = startup.install(base)
    (base / "custom_nodes" / "small_text_encoders.py").write_text(SHRINKING_NODE)
    for name, build in MODELS.items():
        path = base / "models" / f"{name}.safetensors"
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(build(), path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments += ["--listen", "127.0.0.1", "--port", str(port), "--database-url", "sqlite:///:memory:"]
    environment = os.environ | {"PYTHONPATH": f"{os.environ['PYTHONPATH']}{os.pathsep}{Path(__file__).parent}"}
    process = subprocess.Popen([sys.executable, Path(startup.CHECKOUT, "main.py"), *arguments], env=environment)

    def listening():
        assert process.poll() is None, "the server stopped"
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_for(listening)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.kill()
        process.wait()


def test_example_workflows_loader_runs(server):
    (loader,) = (node for node in WORKFLOW["nodes"] if node["type"] == "LoadquantDiffusionLoader")
    order = ask(f"{server}/object_info/{loader['type']}")[loader["type"]]["input_order"]
    inputs = dict(zip(order["required"] + order["optional"], loader["widgets_values"])) | {"format": "fp8"}
    prompt = {
        "loader": {"class_type": loader["type"], "inputs": inputs},
        "save": {"class_type": "LoadquantSave", "inputs": {"filename_prefix": "example", "model": ["loader", 0]}},
    }
    job = ask(f"{server}/prompt", {"prompt": prompt})["prompt_id"]
    result = wait_for(lambda: ask(f"{server}/history/{job}"))[job]
    assert result["status"]["status_str"] == "success", result["status"]
    assert "flux1" in result["outputs"]["loader"]["text"][0]
    assert "flux_schnell" in ask(f"{server}/workflow_templates")["comfyui-loadquant"]


def test_example_workflow_runs_in_a_browser_and_shows_its_reports(server, tmp_path):
    """Leaves a screenshot in pytest's temporary folder."""
    chromium = shutil.which("chromium")
    require(chromium, "chromium on the PATH")
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)
        page = browser.new_page(viewport={"width": 1500, "height": 1150})
        page.set_default_timeout(180_000)
        page.route(lambda url: not url.startswith(server), lambda route: route.abort())
        page.request.post(f"{server}/settings", data={"Comfy.TutorialCompleted": True, "Comfy.Minimap.Visible": False})
        page.goto(server)
        page.wait_for_function("() => window.app?.extensionManager?.workflow?.activeWorkflow")
        page.evaluate("async workflow => { await app.loadGraphData(workflow, true, true, 'flux_schnell') }", WORKFLOW)
        # On the CPU, auto converts no diffusion model, and a full-size image takes minutes.
        page.evaluate(SET_WIDGET, ["LoadquantDiffusionLoader", "format", "nvfp4"])
        for side in ("width", "height"):
            page.evaluate(SET_WIDGET, ["EmptySD3LatentImage", side, 128])
        with page.expect_response("**/api/prompt") as queued:
            page.evaluate("app.queuePrompt(0)")
        job = queued.value.json()["prompt_id"]
        result = wait_for(lambda: ask(f"{server}/history/{job}"))[job]
        assert result["status"]["status_str"] == "success", result["status"]
        page.evaluate("app.canvas.ds.scale = 1; app.canvas.ds.offset = [70, 80]; app.canvas.setDirty(true, true)")
        reports = [output["text"][0] for output in result["outputs"].values() if "text" in output]
        boxes = page.locator("textarea.loadquant-report:visible")
        assert len(reports) == 2
        wait_for(lambda: sorted(box.input_value() for box in boxes.all()) == sorted(reports), seconds=20)
        page.screenshot(path=tmp_path / "comfyui.png")
