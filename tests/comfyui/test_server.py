"""The server, with a plain clone in `custom_nodes`, through its API and in a browser.

The browser's tests leave screenshots in pytest's temporary folder.
"""

import json
import re
import shutil
from contextlib import suppress
from importlib.resources import files

import pytest
from clones import ROOT, clone_into
from PIL import Image
from playwright.sync_api import expect
from safetensors.torch import save_file
from servers import (
    SET_WIDGET,
    ask,
    browsing,
    execute,
    expect_stored,
    node,
    open_page,
    queue,
    reports_of,
    serving,
    show_sidebar,
    stock_prompt,
    wait_for,
)
from small_models import TEXT_WIDTH, WIDTH, flux
from tensors import random_weight

import loadquant

pytestmark = pytest.mark.slow

# Its loaders are as the first release saved them, without their later inputs.
WORKFLOW = json.loads((ROOT / "example_workflows" / "flux_schnell.json").read_text())
# The cards of the diffusion model, T5 and CLIP-L.
FLUX_OUTCOMES = ["quantized", "quantized", "not-supported"]
TEMPLATE = files("comfyui_workflow_templates_json") / "templates" / "flux_dev_full_text_to_image.json"
MARKUP = "<img src=x onerror=window.injected=1>"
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


def open_workflow(page, workflow, name):
    page.evaluate(
        "async ([workflow, name]) => { await app.loadGraphData(workflow, true, true, name) }", [workflow, name]
    )


def use_small_images(page):
    for side in ("width", "height"):
        page.evaluate(SET_WIDGET, ["EmptySD3LatentImage", side, 64])


def expect_cards(page, container, codes):
    cards = page.locator(f"{container} .lq-card")

    def shown():
        return cards.evaluate_all("cards => cards.map(card => card.dataset.code)")

    with suppress(AssertionError):
        wait_for(lambda: sorted(shown()) == sorted(codes), seconds=15)
    assert sorted(shown()) == sorted(codes)


def expect_latest_run(page, server, codes, on_nodes=()):
    """Checks the sidebar and the nodes, after the page has seen the server's final state."""
    state = ask(f"{server}/loadquant/status")["latest_run"]["state"]
    expect(page.locator(".lq-results")).to_have_attribute("data-state", state, timeout=15_000)
    expect_cards(page, ".loadquant-panel", codes)
    expect_cards(page, ".loadquant-report", on_nodes)


def test_before_the_first_run_the_sidebar_explains_itself_and_turns_loadquant_on(server, page, tmp_path):
    page.locator(".loadquant-tab-button").click()
    expect(page.locator(".lq-introduction")).to_be_visible(timeout=15_000)
    page.screenshot(path=tmp_path / "first.png", animations="disabled")
    page.locator(".loadquant-panel select").select_option("auto")
    expect_stored(page, server, "Loadquant.Format", "auto")


def test_the_sidebar_stores_what_is_typed_and_flags_an_invalid_value_at_once(server, page, tmp_path):
    show_sidebar(page)
    for setting, invalid in [("Loadquant.Budget", "lots"), ("Loadquant.CacheGB", "-5")]:
        field = page.locator(f".loadquant-panel [name='{setting}']")
        for typed in (invalid, "12", ""):
            field.fill(typed)
            expect_stored(page, server, setting, typed)
            expect(page.locator(".lq-setting-hints [data-code=invalid-setting]")).to_have_count(int(typed == invalid))
            expect(field).to_have_value(typed)


def test_the_switch_quantizes_an_api_prompt_and_without_it_nothing_differs(server, base):
    def run(format, prompt=None):
        switch(server, format)
        result = execute(server, prompt or stock_prompt())
        return result, Image.open(base / "temp" / result["outputs"]["show"]["images"][0]["filename"])

    (off, stock), (on, quantized) = run("off"), run("int8-convrot")
    assert off["prompt"][2] == json.loads(stock.info["prompt"]) == stock_prompt() and list(off["outputs"]) == ["show"]
    assert [code for id in ("unet", "clip") for code in reports_of(on)[id].outcomes] == FLUX_OUTCOMES
    assert on["outputs"]["unet"]["loadquant_toast"][0].keys() == {"lines", "severity"}
    assert quantized.tobytes() != stock.tobytes()
    again, image = run("off", json.loads(quantized.info["prompt"]))
    assert image.tobytes() == stock.tobytes() and not reports_of(again)


def test_the_template_applies_a_whole_lora_and_its_reports_survive_reruns_tabs_reloads_and_failures(
    server, base, page, tmp_path
):
    assert "flux_schnell" in ask(f"{server}/workflow_templates")["loadquant"]
    assert ask(f"{server}/api/workflow_templates/loadquant/flux_schnell.json") == WORKFLOW
    layers = {
        "diffusion_model.double_blocks.0.img_attn.proj": (WIDTH, WIDTH),
        "text_encoders.t5xxl.transformer.encoder.block.0.layer.1.DenseReluDense.wo": (TEXT_WIDTH, 512),
    }
    lora = {f"{name}.lora_up.weight": random_weight(rows, 1) for name, (rows, _) in layers.items()}
    lora |= {f"{name}.lora_down.weight": random_weight(1, width) for name, (_, width) in layers.items()}
    (base / "models" / "loras").mkdir(exist_ok=True)
    save_file(lora, base / "models" / "loras" / "style.safetensors")
    model = base / "models" / "diffusion_models" / "flux1-schnell.safetensors"
    model.with_name("truncated.safetensors").write_bytes(model.read_bytes()[:100_000])

    open_workflow(page, WORKFLOW, "template")
    show_sidebar(page)
    use_small_images(page)
    # What auto does depends on this CPU.
    page.evaluate(SET_WIDGET, ["LoadquantDiffusionLoader", "format", "nvfp4"])
    page.evaluate(SET_WIDGET, ["LoadquantLora", "lora_name", "style.safetensors"])
    result = queue(page, server)
    encoder = result["prompt"][2]["3"]["inputs"]
    assert [encoder[name] for name in ("clip_name2", "clip_name3", "device")] == [
        "clip_l.safetensors",
        "none",
        "default",
    ]
    loras = [card for report in reports_of(result).values() for card in report.cards if card["title"] == "LoRA"]
    assert [card["messages"] for card in loras] == [[], []]
    codes = [*FLUX_OUTCOMES, "lora-merged", "lora-merged"]
    expect_latest_run(page, server, codes, codes)
    page.evaluate(SHOW_ALL)
    page.screenshot(path=tmp_path / "loaders.png")

    assert not reports_of(queue(page, server)), "ComfyUI has sent the cached loaders' outputs again"
    expect_latest_run(page, server, codes, codes)

    # The same node ids in another tab must not show these reports.
    open_workflow(page, WORKFLOW, "another")
    expect_latest_run(page, server, codes, [])
    page.locator(".workflow-tabs").get_by_text("template", exact=True).click()
    expect_latest_run(page, server, codes, codes)

    open_page(page, server)
    show_sidebar(page)
    expect_latest_run(page, server, codes, codes)

    page.evaluate(SET_WIDGET, ["LoadquantDiffusionLoader", "unet_name", "truncated.safetensors"])
    error = queue(page, server, "error")["status"]["messages"][-1][1]["exception_message"].strip()
    encoders = ["quantized", "not-supported", "lora-merged"]
    expect_latest_run(page, server, ["failed", *encoders], ["failed", "failed", *encoders])
    assert "truncated.safetensors" in error
    expect(page.locator(".lq-card-failed")).to_contain_text([error[error.index("truncated.safetensors") :]] * 3)
    expect(page.locator(".loadquant-panel")).not_to_contain_text(str(base))
    page.evaluate(SHOW_ALL)
    page.screenshot(path=tmp_path / "failure.png")


def test_the_settings_describe_each_format_and_store_what_is_typed(server, page, tmp_path):
    page.evaluate("app.extensionManager.command.execute('Comfy.ShowSettingsDialog')")
    dialog = page.get_by_role("dialog")
    dialog.get_by_text("loadquant", exact=True).click()
    for typed in ("1.5", "1,5", ""):
        field = dialog.locator("[id='Loadquant.CacheGB']")
        field.clear()
        field.press_sequentially(typed)
        expect_stored(page, server, "Loadquant.CacheGB", typed)
    dialog.locator("[id='Loadquant.Format']").click()
    option = page.get_by_role("listbox").get_by_role("option", name="(int8-convrot)")
    expect(option).to_contain_text(re.compile("50%.*near-lossless"))
    assert page.get_by_role("option", name="f16").count() == 0
    page.screenshot(path=tmp_path / "setting.png", animations="disabled")
    option.click()
    expect_stored(page, server, "Loadquant.Format", "int8-convrot")
    dialog.get_by_role("button", name="Close").click()
    dialog.wait_for(state="hidden")


def test_the_switch_reports_on_an_official_template_in_a_toast_and_after_a_second_run(server, page, tmp_path):
    switch(server, "int8-convrot")
    workflow = json.loads(TEMPLATE.read_bytes())
    (subgraph,) = workflow["definitions"]["subgraphs"]
    (latent,) = (node for node in subgraph["nodes"] if node["type"] == "EmptySD3LatentImage")
    latent["widgets_values"] = [64, 64, 1]
    (sampler,) = (node for node in subgraph["nodes"] if node["type"] == "KSampler")
    sampler["widgets_values"][2] = 1  # Steps. On a slow CPU, the toast would be gone before the twentieth.
    open_workflow(page, workflow, "official")
    show_sidebar(page, False)
    reports = reports_of(queue(page, server))
    assert [":" in id for id in reports] == [True, True]
    page.get_by_role("alert").filter(has_text="flux1-dev.safetensors").wait_for()
    page.screenshot(path=tmp_path / "toast.png", animations="disabled")
    assert not reports_of(queue(page, server)), "ComfyUI has sent the cached loaders' outputs again"
    page.evaluate("app.extensionManager.toast.removeAll()")
    show_sidebar(page)
    expect_latest_run(page, server, FLUX_OUTCOMES)
    facts = [fact for report in reports.values() for fact in report.facts.values() if fact["label"] == "Size"]
    for fact in facts:
        expect(page.locator(".loadquant-panel")).to_contain_text(fact["value"].replace("->", "→"))
    expect(page.locator(".loadquant-panel .lq-line:visible")).to_have_count(0)
    page.screenshot(path=tmp_path / "sidebar.png", animations="disabled")


def test_names_stay_text_and_a_run_without_loadquant_clears_the_sidebar(server, base, page):
    name = f"{MARKUP}.safetensors"
    save_file(flux() | {f"{MARKUP}.weight": random_weight(8, 8)}, base / "models" / "diffusion_models" / name)
    switch(server, "fp8")
    show_sidebar(page, False)
    execute(server, stock_prompt(name), client_id=page.evaluate("app.api.clientId"))
    page.get_by_role("alert").filter(has_text=name).wait_for()
    show_sidebar(page)
    expect(page.locator(".loadquant-panel")).to_contain_text(f"{MARKUP}.weight", timeout=15_000)
    assert page.locator("img[src=x]").count() == 0 and page.evaluate("window.injected") is None
    switch(server, "off")
    execute(server, stock_prompt(name))
    expect(page.locator(".lq-unused")).to_be_visible(timeout=15_000)
    expect_cards(page, ".loadquant-panel", [])


def test_the_comparison_shows_two_labelled_images_and_a_judgement(server, base, page, tmp_path):
    switch(server, "fp8")
    open_workflow(page, json.loads((ROOT / "example_workflows" / "compare.json").read_text()), "comparison")
    show_sidebar(page)
    page.evaluate(SET_WIDGET, ["LoadquantDiffusionLoader", "format", "int8-convrot"])
    use_small_images(page)
    result = queue(page, server)
    captions = [Image.open(base / "temp" / image["filename"]) for image in result["outputs"]["8"]["images"]]
    first, second = (image.crop((0, 0, 64, image.height - 64)).convert("L") for image in captions)
    assert first.tobytes() != second.tobytes() and first.getextrema()[0] < 100 < 250 < first.getextrema()[1]
    page.evaluate("app.extensionManager.toast.removeAll()")
    page.evaluate(SHOW_ALL)
    on_nodes = ["quantized", "indistinguishable"]
    expect_latest_run(page, server, ["needs-exact-weights", *FLUX_OUTCOMES[1:], *on_nodes], on_nodes)
    expect(page.locator(".loadquant-panel .lq-card").first).to_have_attribute("data-code", "indistinguishable")
    for code, role in [("needs-exact-weights", "reference"), ("quantized", "candidate")]:
        expect(page.locator(f".loadquant-panel [data-code={code}] .lq-title").first).to_contain_text(role)
    page.wait_for_function("app.graph.findNodesByType('LoadquantCompare')[0].imgs?.length === 2")
    page.screenshot(path=tmp_path / "comparison.png", animations="disabled")


def test_a_long_error_from_comfyui_is_shown_once_and_folded(server, base, page, tmp_path):
    state, layer = flux(), "double_blocks.0.img_attn.proj.bias"
    state[layer] = state[layer][:8].clone()
    save_file(state, base / "models" / "diffusion_models" / "mismatched.safetensors")
    switch(server, "fp8")
    show_sidebar(page)
    result = execute(server, stock_prompt("mismatched.safetensors"), status="error")
    assert result["status"]["messages"][-1][1]["exception_message"].count(layer) == 1
    lines = page.locator(".loadquant-panel .lq-card-failed").get_by_text(layer)
    expect(lines).to_have_count(1, timeout=15_000)
    expect(lines).to_be_hidden()
    page.screenshot(path=tmp_path / "long-error.png", animations="disabled")


def test_recording_saving_and_a_stock_lora_node_report_to_the_page_in_every_run(server, base, page, tmp_path):
    switch(server, "off")
    layer = "diffusion_model.double_blocks.0.img_attn.proj"
    lora = {f"{layer}.lora_up.weight": random_weight(WIDTH, 1), f"{layer}.lora_down.weight": random_weight(1, WIDTH)}
    (base / "models" / "loras").mkdir(exist_ok=True)
    save_file(lora, base / "models" / "loras" / "late.safetensors")
    prompt = stock_prompt() | {
        "unet": node("LoadquantDiffusionLoader", unet_name="flux1-dev.safetensors", format="nvfp4"),
        "lora": node("LoraLoaderModelOnly", model=["unet", 0], lora_name="late.safetensors", strength_model=1),
        "record": node("LoadquantRecord", name="flux", model=["lora", 0]),
        "save": node("LoadquantSave", filename_prefix="loadquant/model", model=["unet", 0]),
    }
    show_sidebar(page)
    progress = []
    for seed in (1, 2):
        prompt["sample"]["inputs"] |= {"model": ["record", 0], "seed": seed}
        execute(server, prompt)
        cards = {node["id"]: node["cards"][0] for node in ask(f"{server}/loadquant/status")["latest_run"]["nodes"]}
        progress.append(cards["record"]["bar"])
        assert [message["code"] for message in cards["save"]["messages"]] == ["not-repeated"] * (seed - 1)
    assert progress[1] == 2 * progress[0] > 0
    expect_cards(page, ".loadquant-panel", ["quantized", "patched-after-quantizing", "recording", "saved"])
    expect(page.locator(".loadquant-panel [data-code=not-repeated]")).to_have_count(1, timeout=15_000)
    page.screenshot(path=tmp_path / "actions.png", animations="disabled")
    listed = ask(f"{server}/object_info/UNETLoader")["UNETLoader"]["input"]["required"]["unet_name"][0]
    assert [name for name in listed if name.startswith("loadquant")] == ["loadquant/model_00001_.safetensors"]


def test_two_save_nodes_with_one_prefix_each_replace_their_own_deleted_file(server, base, page):
    folder = base / "models" / "diffusion_models"
    prompt = {}
    for name in ("a", "b"):
        (folder / name).mkdir()
        shutil.copy(folder / "flux1-dev.safetensors", folder / name / "model.safetensors")
        prompt[name] = node("LoadquantDiffusionLoader", unet_name=f"{name}/model.safetensors", format="fp8")
        prompt[f"save {name}"] = node("LoadquantSave", filename_prefix="twice", model=[name, 0])

    def files_by_node():
        execute(server, prompt)
        return {it["id"]: it["cards"][0]["file"] for it in ask(f"{server}/loadquant/status")["latest_run"]["nodes"]}

    for deleted in ("save a", "save b"):
        (base / "output" / files_by_node()[deleted]).unlink()
        written = {base / "output" / file for id, file in files_by_node().items() if id.startswith("save")}
        assert len(written) == 2 and written == set((base / "output").rglob("twice_*"))
    # The sidebar groups the cards by kind, and tells the two files apart.
    show_sidebar(page)
    expect_cards(page, ".loadquant-panel", ["quantized", "quantized", "saved", "saved"])
    shown = page.locator(".loadquant-panel .lq-file").all_inner_texts()
    assert sorted(shown[:2]) == ["a/model.safetensors", "b/model.safetensors"]


def test_with_no_library_the_server_starts_and_says_what_to_get(tmp_path):
    clone = clone_into(tmp_path / "custom_nodes" / "ComfyUI-loadquant")
    advice = f"comfyui-loadquant-{loadquant.__version__}.zip", str(clone / "install.py")
    with serving(tmp_path, LOADQUANT_ALL="auto") as server:
        report = reports_of(execute(server, stock_prompt()))["unet"]
        own = stock_prompt() | {
            "unet": node("LoadquantDiffusionLoader", unet_name="flux1-dev.safetensors", format="fp8")
        }
        error = execute(server, own, status="error")["status"]["messages"][-1][1]["exception_message"]
        description = ask(f"{server}/object_info/LoadquantLora")["LoadquantLora"]["description"]
        status = ask(f"{server}/loadquant/status")
    assert report.warnings == ["conversion-failed"] and status["settings"]["Loadquant.Format"]["value"] == "auto"
    assert all(words in text for words in advice for text in (report, error, description, status["problem"]))


def test_our_loader_keeps_floats_only_while_the_workflow_subtracts_its_weights(server):
    switch(server, "off")
    prompt = stock_prompt() | {
        "unet": node("LoadquantDiffusionLoader", unet_name="flux1-dev.safetensors", format="int8")
    }
    subtracting = prompt | {
        "difference": node("ModelMergeSubtract", model1=["unet", 0], model2=["unet", 0], multiplier=1.0)
    }
    for each, is_converted in [(prompt, True), (subtracting, False), (prompt, True)]:
        report = reports_of(execute(server, each))["unet"]
        assert (report.outcomes == ["quantized"], "ModelMergeSubtract" in report) == (is_converted, not is_converted)
