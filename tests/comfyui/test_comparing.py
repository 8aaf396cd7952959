"""Compare Models gives what two samplers would, and an honest figure."""

import math

import pytest
import torch
from graph import load, nodes_module, noise, run, stock_load
from small_models import TEXT_WIDTH, flux, save, saved, vae

CONDITIONING = [[noise(1, 8, TEXT_WIDTH), {"pooled_output": noise(1, 64)}]]
SAMPLING = {"positive": CONDITIONING, "negative": CONDITIONING, "latent_image": {"samples": torch.zeros(1, 16, 8, 8)}}
SAMPLING |= {"seed": 7, "steps": 3, "cfg": 1.0, "sampler_name": "euler_ancestral", "scheduler": "simple"}


def compare(candidate, **more):
    return run("LoadquantCompare", reference=stock_load(saved(flux)), candidate=candidate, **SAMPLING, **more)


def test_the_results_are_the_samplers_and_the_psnr_is_that_of_the_images():
    candidate, (decoder,) = load(saved(flux), format="nvfp4"), run("VAELoader", vae_name=saved(vae, "vae"))
    *latents, psnr, reference_seconds, candidate_seconds, report = compare(candidate, vae=decoder)
    for model, latent in zip((stock_load(saved(flux)), candidate), latents):
        assert torch.equal(run("KSampler", model=model, **SAMPLING)[0]["samples"], latent["samples"])
    first, second = (run("VAEDecode", vae=decoder, samples=latent)[0] for latent in latents)
    assert psnr == pytest.approx(-10 * math.log10((first - second).square().mean()))
    assert f"{psnr:.1f} dB" in report and not report.warnings
    assert reference_seconds > 0 < candidate_seconds and not candidate.wrappers


def test_a_more_accurate_format_has_a_higher_psnr():
    coarse, fine, same = (compare(load(saved(flux), format=format)) for format in ("nvfp4", "int8-convrot", "auto"))
    assert coarse[2] + 10 < fine[2] < same[2] == 100
    assert (fine[-1].outcomes, same[-1].outcomes) == (["latents-differ"], ["identical"])


@pytest.mark.parametrize(
    ("psnr", "code"), [(45, "indistinguishable"), (35, "very-similar"), (25, "similar"), (12, "different")]
)
def test_images_get_a_judgement_and_a_slower_candidate_is_called_slower(psnr, code):
    card = nodes_module("comparing")._describe(psnr, True, 1.0, 1.6)
    assert card.code == code and "1.6" in card.facts[-1]["value"] and card.facts[-1]["tone"] == "bad"


def test_a_result_that_is_not_finite_is_named():
    state = flux()
    state["final_layer.linear.bias"][0] = torch.nan
    *_, psnr, _, _, report = compare(stock_load(save("diffusion_models", "nan", state)))
    assert psnr == 0 and report.warnings == ["invalid-result"]
