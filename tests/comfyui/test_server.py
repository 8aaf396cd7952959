"""The server, with a plain clone in `custom_nodes`, through its API and in a browser.

The browser's tests leave screenshots in pytest's temporary folder.
"""

import json
import shutil
from importlib.resources import files

import node_phrases as phrases
import pytest
from clones import ROOT, clone_into
from node_phrases import converted_to, first_line, warnings_in
from PIL import Image
from safetensors.torch import save_file
from servers import ask, browsing, execute, finished, node, serving, stock_prompt, verdicts, wait_for
from small_models import flux
from tensors import random_weight

import loadquant

pytestmark = pytest.mark.slow

# As the first release saved it, before the loaders had their later inputs.
WORKFLOW = json.loads((ROOT / "example_workflows" / "flux_schnell.json").read_text())
TEMPLATE = files("comfyui_workflow_templates_json") / "templates" / "flux_dev_full_text_to_image.json"
MARKUP = "<img src=x onerror=window.injected=1>"
SET_WIDGET = """([type, name, value]) => {
    app.graph.findNodesByType(type)[0].widgets.find(widget => widget.name === name).value = value
}"""
SHOW_ALL = "app.canvas.ds.scale = 1; app.canvas.ds.offset = [70, 80]; app.canvas.setDirty(true, true)"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tmp_path_factory.mktemp("server")


@pytest.fixture(scope="module")
def server(base, library):
    built = clone_into(base / "custom_nodes" / "loadquant") / "target" / "release"
    built.mkdir(parents=True)
    shutil.copy(library, built)
    with serving(base) as address:
        yield address


@pytest.fixture(scope="module")
def page(server):
    with browsing(server) as page:
        yield page


def switch(server, format):
    ask(f"{server}/settings", {"Loadquant.Format": format})


def open_workflow(page, workflow):
    page.evaluate("async workflow => { await app.loadGraphData(workflow, true, true, 'example') }", workflow)


def queue(page, server):
    with page.expect_response("**/api/prompt") as queued:
        page.evaluate("app.queuePrompt(0)")
    return finished(server, queued.value.json()["prompt_id"])


def report_boxes(page):
    return sorted(box.input_value() for box in page.locator("textarea.loadquant-report:visible").all())


def test_the_switch_quantizes_an_api_prompt_and_without_it_nothing_differs(server, base):
    def run(format, prompt=None):
        switch(server, format)
        result = execute(server, prompt or stock_prompt())
        return result, Image.open(base / "temp" / result["outputs"]["show"]["images"][0]["filename"])

    (off, stock), (on, quantized) = run("off"), run("int8-convrot")
    assert off["prompt"][2] == json.loads(stock.info["prompt"]) == stock_prompt() and list(off["outputs"]) == ["show"]
    assert all(converted_to("int8-convrot") in first_line(verdicts(on)[id]) for id in ("unet", "clip"))
    assert quantized.tobytes() != stock.tobytes()
    again, image = run("off", json.loads(quantized.info["prompt"]))
    assert image.tobytes() == stock.tobytes() and not verdicts(again)


def test_a_saved_workflow_runs_in_a_browser_and_shows_its_reports(server, page, tmp_path):
    assert "flux_schnell" in ask(f"{server}/workflow_templates")["loadquant"]
    assert ask(f"{server}/api/workflow_templates/loadquant/flux_schnell.json") == WORKFLOW
    open_workflow(page, WORKFLOW)
    # What auto does depends on this CPU, and a full-size image takes minutes.
    page.evaluate(SET_WIDGET, ["LoadquantDiffusionLoader", "format", "nvfp4"])
    for side in ("width", "height"):
        page.evaluate(SET_WIDGET, ["EmptySD3LatentImage", side, 128])
    result = queue(page, server)
    encoder = result["prompt"][2]["3"]["inputs"]
    assert [encoder[name] for name in ("clip_name2", "clip_name3", "device")] == [
        "clip_l.safetensors",
        "none",
        "default",
    ]
    page.evaluate(SHOW_ALL)
    reports = [output["text"][0] for output in result["outputs"].values() if "text" in output]
    assert len(reports) == 2
    wait_for(lambda: report_boxes(page) == sorted(reports), seconds=20)
    page.screenshot(path=tmp_path / "loaders.png")


def test_the_setting_quantizes_an_official_template_and_its_verdict_shows_outside_the_subgraph(server, page, tmp_path):
    switch(server, "off")
    page.evaluate("app.extensionManager.command.execute('Comfy.ShowSettingsDialog')")
    dialog = page.get_by_role("dialog")
    dialog.get_by_text("loadquant", exact=True).click()
    dialog.get_by_text("off", exact=True).click()
    page.get_by_role("option", name="int8-convrot").hover()
    assert page.get_by_role("option", name="f16").count() == 0
    page.screenshot(path=tmp_path / "setting.png", animations="disabled")
    page.get_by_role("option", name="int8-convrot").click()
    wait_for(lambda: ask(f"{server}/settings/Loadquant.Format") == "int8-convrot", seconds=20)
    dialog.get_by_role("button", name="Close").click()
    dialog.wait_for(state="hidden")

    workflow = json.loads(TEMPLATE.read_bytes())
    (subgraph,) = workflow["definitions"]["subgraphs"]
    (latent,) = (node for node in subgraph["nodes"] if node["type"] == "EmptySD3LatentImage")
    latent["widgets_values"] = [128, 128, 1]
    (sampler,) = (node for node in subgraph["nodes"] if node["type"] == "KSampler")
    sampler["widgets_values"][2] = 1  # Steps. On a slow CPU, the verdict's toast would be gone before the twentieth.
    open_workflow(page, workflow)
    reports = verdicts(queue(page, server))
    assert len(reports) == 2
    assert all(":" in id and converted_to("int8-convrot") in first_line(report) for id, report in reports.items())
    (report,) = (report for report in reports.values() if "flux1-dev.safetensors" in report)
    page.get_by_role("alert").filter(has_text=first_line(report)).wait_for()
    page.evaluate("app.extensionManager.sidebarTab.activeSidebarTabId = 'loadquant'")
    page.locator(".loadquant-verdicts").get_by_text(report.partition("\n\n")[0].splitlines()[-1]).first.wait_for()
    page.screenshot(path=tmp_path / "verdict.png", animations="disabled")


def test_names_in_a_verdict_stay_text(server, base, page):
    name = f"{MARKUP}.safetensors"
    save_file(flux() | {f"{MARKUP}.weight": random_weight(8, 8)}, base / "models" / "diffusion_models" / name)
    switch(server, "fp8")
    execute(server, stock_prompt(name), client_id=page.evaluate("app.api.clientId"))
    page.get_by_role("alert").filter(has_text=name).wait_for()
    page.evaluate("app.extensionManager.sidebarTab.activeSidebarTabId = 'loadquant'")
    wait_for(lambda: f"{MARKUP}.weight" in page.locator(".loadquant-verdicts").text_content(), seconds=20)
    assert page.locator("img[src=x]").count() == 0 and page.evaluate("window.injected") is None
    switch(server, "off")
    execute(server, stock_prompt(name), client_id=page.evaluate("app.api.clientId"))
    page.locator(".loadquant-verdicts").get_by_text(phrases.SWITCH_NOT_USED).wait_for()


def test_the_comparison_shows_both_images_and_its_figures(server, page, tmp_path):
    switch(server, "fp8")
    open_workflow(page, json.loads((ROOT / "example_workflows" / "compare.json").read_text()))
    page.evaluate(SET_WIDGET, ["LoadquantDiffusionLoader", "format", "int8-convrot"])
    for side in ("width", "height"):
        page.evaluate(SET_WIDGET, ["EmptySD3LatentImage", side, 128])
    result = queue(page, server)
    (comparison,) = (output for output in result["outputs"].values() if "images" in output)
    assert len(comparison["images"]) == 2 and "dB" in first_line(comparison["text"][0])
    assert any(phrases.COMPARISON_REFERENCE in report for report in verdicts(result).values())
    page.evaluate("app.extensionManager.sidebarTab.activeSidebarTabId = null; app.extensionManager.toast.removeAll()")
    page.evaluate(SHOW_ALL)
    wait_for(lambda: comparison["text"][0] in report_boxes(page), seconds=20)
    page.wait_for_function("app.graph.findNodesByType('LoadquantCompare')[0].imgs?.length === 2")
    page.screenshot(path=tmp_path / "comparison.png", animations="disabled")


def test_with_no_library_the_server_starts_and_says_what_to_get(tmp_path):
    clone = clone_into(tmp_path / "custom_nodes" / "ComfyUI-loadquant")
    advice = f"comfyui-loadquant-{loadquant.__version__}.zip", str(clone / "install.py")
    with serving(tmp_path, LOADQUANT_ALL="auto") as server:
        verdict = verdicts(execute(server, stock_prompt()))["unet"]
        own = stock_prompt() | {
            "unet": node("LoadquantDiffusionLoader", unet_name="flux1-dev.safetensors", format="fp8")
        }
        error = execute(server, own, status="error")["status"]["messages"][-1][1]["exception_message"]
        description = ask(f"{server}/object_info/LoadquantLora")["LoadquantLora"]["description"]
    assert warnings_in(verdict) == [verdict]
    assert all(words in text for words in advice for text in (verdict, error, description))


def test_our_loader_keeps_floats_only_while_the_workflow_subtracts_its_weights(server):
    switch(server, "off")
    prompt = stock_prompt() | {
        "unet": node("LoadquantDiffusionLoader", unet_name="flux1-dev.safetensors", format="int8")
    }
    subtracting = prompt | {
        "difference": node("ModelMergeSubtract", model1=["unet", 0], model2=["unet", 0], multiplier=1.0)
    }
    for each, is_converted in [(prompt, True), (subtracting, False), (prompt, True)]:
        (report,) = execute(server, each)["outputs"]["unet"]["text"]
        assert (converted_to("int8") in report, "ModelMergeSubtract" in report) == (is_converted, not is_converted)
