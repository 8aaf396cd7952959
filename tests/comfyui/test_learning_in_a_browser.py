"""Turn learning on, generate, restart, and see the calibrated load. It leaves screenshots in its temporary folder."""

import shutil
import urllib.error

import pytest
from clones import clone_into
from playwright.sync_api import expect
from servers import SET_WIDGET, ask, browsing, expect_stored, queue, reports_of, serving, show_sidebar, stock_prompt

pytestmark = pytest.mark.slow

PATIENT = {"timeout": 60_000}
SUBJECTS = ["lighthouse", "fox", "bakery", "street", "lemon", "astronaut", "dragonfly", "market", "train"]


def open_workflow(page):
    prompt = stock_prompt()
    prompt["sample"]["inputs"]["steps"] = 1
    ids = {name: str(number) for number, name in enumerate(prompt, 1)}
    for node in prompt.values():
        links = {name: [ids[value[0]], value[1]] for name, value in node["inputs"].items() if isinstance(value, list)}
        node["inputs"] |= links
    page.evaluate("prompt => app.loadApiJson(prompt, 'learning')", {ids[name]: node for name, node in prompt.items()})
    show_sidebar(page)


def generate(page, server, subject):
    """Returns whether each loader that ran was calibrated. The diffusion model's is first."""
    # Eight prompts of this length are enough for the text encoder too.
    page.evaluate(SET_WIDGET, ["CLIPTextEncode", "text", f"a {subject} in the fog, " * 25])
    return ["learned-profile" in report.notes for _, report in sorted(reports_of(queue(page, server)).items())]


def expect_profiles(page, *states):
    """Each state is a code and a number of runs."""
    profiles = page.locator(".lq-profile")
    for number, (code, runs) in enumerate(states):
        expect(profiles.nth(number)).to_have_attribute("data-runs", str(runs), **PATIENT)
        expect(profiles.nth(number)).to_have_attribute("data-code", code, **PATIENT)
    expect(profiles).to_have_count(len(states), **PATIENT)


def take_screenshots(page, path):
    panel = page.locator(".loadquant-panel")
    for theme in ("light", "dark"):
        colour = panel.evaluate("panel => getComputedStyle(panel).color")
        page.evaluate("theme => app.extensionManager.setting.set('Comfy.ColorPalette', theme)", theme)
        expect(panel).not_to_have_css("color", colour, **PATIENT)
        panel.screenshot(path=f"{path}-{theme}.png", animations="disabled")


def test_turn_it_on_generate_restart_and_see_the_calibrated_load(library, tmp_path):
    built = clone_into(tmp_path / "custom_nodes" / "loadquant") / "target" / "release"
    built.mkdir(parents=True)
    shutil.copy(library, built)

    with serving(tmp_path) as server, browsing(server) as page:
        open_workflow(page)
        expect(page.locator(".lq-learning-hint")).to_have_attribute("data-code", "off", **PATIENT)
        page.get_by_label("Learn from my generations").check()
        expect(page.locator(".lq-learning-hint")).to_have_attribute("data-code", "not-quantizing", **PATIENT)
        page.locator(".loadquant-panel select").select_option("nvfp4")
        expect_stored(page, server, "Loadquant.Learn", True)
        expect_stored(page, server, "Loadquant.Format", "nvfp4")
        for runs, subject in enumerate(SUBJECTS[:8], 1):
            assert generate(page, server, subject) == [False, False] * (runs == 1)
            expect_profiles(page, *[("learning" if runs < 8 else "learned", runs)] * 2)
            if runs == 3:
                take_screenshots(page, tmp_path / "learning")
        assert generate(page, server, SUBJECTS[8]) == [], "finishing has made a model load again"
        expect_profiles(page, ("learned", 8), ("learned", 8))
        take_screenshots(page, tmp_path / "learned")
        with page.expect_response("**/api/free"):
            page.locator(".lq-profile [name=reload]").first.click()
        assert generate(page, server, SUBJECTS[0]) == [True, True]

    with serving(tmp_path) as server, browsing(server) as page:
        open_workflow(page)
        expect(page.get_by_label("Learn from my generations")).to_be_checked(**PATIENT)
        expect_profiles(page, ("learned", 8), ("learned", 8))
        assert generate(page, server, SUBJECTS[0]) == [True, True]
        expect_profiles(page, ("calibrated", 8), ("calibrated", 8))
        expect(page.locator(".loadquant-panel .lq-card [data-code=learned-profile]")).to_have_count(2, **PATIENT)
        take_screenshots(page, tmp_path / "calibrated")

        for body in ({"id": "../diffusion_models/flux1-dev"}, {"id": [1]}, {"name": "flux"}, ["flux"]):
            with pytest.raises(urllib.error.HTTPError, match="400"):
                ask(f"{server}/loadquant/forget", body)
        page.locator(".lq-profile [name=forget]").first.click()
        expect_profiles(page, ("forgotten", 0), ("calibrated", 8))
        assert len([*(tmp_path / "models" / "loadquant_learned").glob("*.safetensors")]) == 1
        take_screenshots(page, tmp_path / "forgotten")
        assert generate(page, server, SUBJECTS[0]) == [False]
        expect_profiles(page, ("learning", 1), ("calibrated", 8))
