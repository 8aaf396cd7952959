"""Compare Models gives what two samplers would, and an honest figure."""

import math

import pytest
import torch
from graph import load, noise, run, stock_load
from node_phrases import first_line, warnings_in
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
    assert f"{psnr:.1f} dB" in report and not warnings_in(report)
    assert reference_seconds > 0 < candidate_seconds and not candidate.wrappers


def test_a_more_accurate_format_has_a_higher_psnr():
    coarse, fine, same = (compare(load(saved(flux), format=format)) for format in ("nvfp4", "int8-convrot", "auto"))
    assert coarse[2] + 10 < fine[2] < same[2] == 100
    assert "dB" in fine[-1] and "dB" not in same[-1]


def test_a_result_that_is_not_finite_is_named():
    state = flux()
    state["final_layer.linear.bias"][0] = torch.nan
    *_, psnr, _, _, report = compare(stock_load(save("diffusion_models", "nan", state)))
    assert psnr == 0 and warnings_in(report) == [first_line(report)]
