"""A real ComfyUI server on loopback, with no loadquant package installed, and small models under real names."""

import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import startup
from cpp.toolchain import require
from node_reports import shown
from safetensors.torch import save_file
from small_models import clip_l, flux, t5, vae

MODELS = {
    "diffusion_models/flux1-schnell": flux,
    "diffusion_models/flux1-dev": flux,
    "text_encoders/t5xxl_fp16": t5,
    "text_encoders/clip_l": clip_l,
    "vae/ae": vae,
}
SHRINKING_NODE = """
import pytest, shrinking
shrinking.shrink_text_encoders(pytest.MonkeyPatch())
shrinking.share_tokenizers(pytest.MonkeyPatch())
NODE_CLASS_MAPPINGS = {}
"""
# What would cover the page. A ComfyUI that is newer than the pinned frontend warns in a toast that stays.
NO_OVERLAYS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.Minimap.Visible": False,
    "Comfy.VersionCompatibility.DisableWarnings": True,
}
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
        return json.loads(response.read() or "null")


def finished(server, job, status="success"):
    result = wait_for(lambda: ask(f"{server}/history/{job}"))[job]
    assert result["status"]["status_str"] == status, result["status"]
    return result


def execute(server, prompt, status="success", **more):
    return finished(server, ask(f"{server}/prompt", {"prompt": prompt, **more})["prompt_id"], status)


def node(class_type, **inputs):
    return {"class_type": class_type, "inputs": inputs}


def stock_prompt(unet_name="flux1-dev.safetensors"):
    sampling = {"seed": 1, "steps": 2, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0}
    text = {"positive": ["text", 0], "negative": ["text", 0]}
    return {
        "unet": node("UNETLoader", unet_name=unet_name, weight_dtype="default"),
        "clip": node(
            "DualCLIPLoader", clip_name1="clip_l.safetensors", clip_name2="t5xxl_fp16.safetensors", type="flux"
        ),
        "vae": node("VAELoader", vae_name="ae.safetensors"),
        "text": node("CLIPTextEncode", clip=["clip", 0], text="a lighthouse"),
        "empty": node("EmptySD3LatentImage", width=64, height=64, batch_size=1),
        "sample": node("KSampler", model=["unet", 0], latent_image=["empty", 0], **text, **sampling),
        "decode": node("VAEDecode", samples=["sample", 0], vae=["vae", 0]),
        "show": node("PreviewImage", images=["decode", 0]),
    }


def reports_of(result):
    return {id: shown(output) for id, output in result["outputs"].items() if "loadquant_cards" in output}


@contextmanager
def serving(base, **variables):
    """`base` has the nodes in its `custom_nodes`. Yields the server's address."""
    (base / "custom_nodes" / "small_text_encoders.py").write_text(SHRINKING_NODE)
    for name, build in MODELS.items():
        path = base / "models" / f"{name}.safetensors"
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(build(), path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = [*startup.arguments(base), "--listen", "127.0.0.1", "--port", str(port)]
    arguments += ["--database-url", "sqlite:///:memory:"]
    # With -S, Python reads no .pth file, which is how the package is installed here.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LOADQUANT")}
    environment["PYTHONPATH"] = os.pathsep.join([sysconfig.get_path("purelib"), str(Path(__file__).parent)])
    command = [sys.executable, "-S", Path(startup.CHECKOUT, "main.py"), *arguments]
    process = subprocess.Popen(command, env=environment | variables)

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


@contextmanager
def browsing(server):
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium")
    require(chromium, "chromium on the PATH")
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)
        page = browser.new_page(viewport={"width": 1600, "height": 1150})
        page.set_default_timeout(90_000)
        page.route(lambda url: not url.startswith(server), lambda route: route.abort())
        ask(f"{server}/settings", NO_OVERLAYS)
        open_page(page, server)
        yield page


def open_page(page, server):
    page.goto(server)
    page.wait_for_function("() => window.app?.extensionManager?.workflow?.activeWorkflow")


def show_sidebar(page, is_shown=True):
    page.evaluate(
        "id => { app.extensionManager.sidebarTab.activeSidebarTabId = id }", "loadquant" if is_shown else None
    )


def queue(page, server, status="success"):
    with page.expect_response("**/api/prompt") as queued:
        page.evaluate("app.queuePrompt(0)")
    return finished(server, queued.value.json()["prompt_id"], status)


def expect_stored(page, server, setting, value):
    def is_stored():
        page.wait_for_timeout(1)  # Playwright holds back the page's requests until one of its functions is called.
        return ask(f"{server}/settings/{setting}") == value

    wait_for(is_stored, seconds=20)
