"""Record while sampling, load with the profile, and sample again."""

from functools import partial
from pathlib import Path

import folder_paths
import nodes
import pytest
import torch
from graph import HAS_W4A8, encode, forward, load, noise, quantized_weights, rebuilt, run, stock_load
from small_models import TEXT_WIDTH, checkpoint, flux, h3, path_of, save, saved, t5, wan
from sweeps import sampled
from tensors import assert_same_state, relative_error

import loadquant

pytestmark = pytest.mark.usefixtures("no_profiles")
PROFILE = "test.safetensors"


@pytest.fixture
def no_profiles():
    path_of("loadquant_profiles", PROFILE).unlink(missing_ok=True)


def recording(**models):
    return run("LoadquantRecord", name="test", **models)


def sample(model, seed=0, side=8, words=16):
    """Two steps of ComfyUI's own sampler. The prompt's tokens lie near a few directions, as real ones do."""
    is_flux = model.model.model_config.unet_config["image_model"] == "flux"
    context = noise(1, words, 4) @ noise(4, TEXT_WIDTH if is_flux else 4096)
    prompt = [[context, {"pooled_output": noise(1, 64)}]]
    latent = {"samples": torch.zeros(1, 16, side, side) if is_flux else torch.zeros(1, 16, 1, side, side)}
    settings = {"seed": seed, "steps": 2, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple"}
    return run("KSampler", model=model, positive=prompt, negative=prompt, latent_image=latent, **settings)[0]["samples"]


def is_fully_calibrated(report):
    return report.profile is not None and report.profile["guided"] == report.converted > 0


def tokens():
    return loadquant.inspect(path_of("loadquant_profiles", PROFILE)).profile["tokens"]


@pytest.mark.parametrize("format", ["nvfp4", *["w4a8"] * HAS_W4A8])
def test_record_load_and_sample(format, conversions):
    stock, sample_large = stock_load(saved(flux)), partial(sample, side=24)
    expected = sample_large(stock, seed=9)
    recorder, _ = recording(model=stock)
    assert torch.equal(sample_large(recorder, seed=1), sample_large(stock, seed=1))
    first = tokens()
    sample_large(recorder, seed=2)
    assert tokens() == 2 * first

    calibrated = load(saved(flux), format=format, profile=PROFILE)
    assert is_fully_calibrated(conversions[0])
    plain = load(saved(flux), format=format)
    errors = [relative_error(sample_large(model, seed=9), expected) for model in (calibrated, plain)]
    assert errors[0] < 0.8 * errors[1]
    assert torch.equal(forward(rebuilt(calibrated)), forward(calibrated))


@pytest.mark.parametrize("format", sampled(["int8-convrot", "fp8", "mxfp8"], ["int8-convrot"]))
def test_a_model_in_8_bits_gives_every_layer(format, conversions):
    """Wan's MLP is one of those that ComfyUI fuses in INT8."""
    sample(recording(model=load(saved(wan), format=format))[0])
    load(saved(wan), format="int8", profile=PROFILE)
    assert is_fully_calibrated(conversions[-1]) and conversions[-1].converted == 20


def test_comfyui_takes_the_fp8_input_scales():
    stock = stock_load(saved(flux))
    sample(recording(model=stock)[0])
    model = load(saved(flux), format="fp8", profile=PROFILE)
    scales = [model.model.get_submodule(name).input_scale for name in quantized_weights(model.model)]
    assert scales and all(0 < scale < 1 for scale in scales)
    assert relative_error(sample(model), sample(stock)) < 0.012


def test_a_text_encoder(small_text_encoders, conversions):
    name = saved(t5, "text_encoders")
    (stock,) = run("CLIPLoader", clip_name=name, type="mochi")
    _, recorder = recording(clip=stock)
    expected = encode(recorder.clone())
    first = tokens()
    assert torch.equal(encode(stock), expected) and tokens() == first
    loads = [
        run("LoadquantTextEncoderLoader", clip_name=name, type="mochi", format="nvfp4", profile=it)
        for it in (PROFILE, "none")
    ]
    assert [is_fully_calibrated(report) for report in conversions] == [True, False]
    assert relative_error(encode(loads[0][0]), expected) < 0.8 * relative_error(encode(loads[1][0]), expected)


@pytest.mark.slow
def test_a_checkpoint_takes_what_the_profile_has_of_it(small_text_encoders, conversions):
    name = saved(checkpoint, "checkpoints")
    model, clip = recording(**dict(zip(["model", "clip"], run("CheckpointLoaderSimple", ckpt_name=name))))
    for record, has_model in [(lambda: encode(clip), False), (lambda: sample(model), True)]:
        record()
        conversions.clear()
        loaded, *_, report = run("LoadquantCheckpointLoader", ckpt_name=name, format="nvfp4", profile=PROFILE)
        assert [is_fully_calibrated(conversion) for conversion in conversions] == [has_model, True]
        assert report.warnings.count("profile-not-used") == (0 if has_model else 1)
        assert_same_state(rebuilt(loaded).model.state_dict(), loaded.model.state_dict())


def test_another_models_profile_is_refused_by_the_loader_and_the_recorder():
    sample(recording(model=stock_load(saved(flux)))[0])
    with pytest.raises(loadquant.LoadquantError, match=PROFILE) as by_loader:
        load(saved(h3), format="nvfp4", profile=PROFILE)
    with pytest.raises(loadquant.LoadquantError, match=PROFILE) as by_recorder:
        sample(recording(model=stock_load(saved(wan)))[0])
    assert by_loader.value.code == by_recorder.value.code == loadquant.ErrorCode.INVALID_OPTIONS


def test_the_recorder_refuses_a_profile_of_another_model_with_the_same_shapes_before_it_samples():
    sample(recording(model=stock_load(saved(flux)))[0])
    other = save("diffusion_models", "other-flux", {key: tensor.flip(-1) for key, tensor in flux().items()})
    with pytest.raises(loadquant.LoadquantError, match=PROFILE):
        recording(model=stock_load(other))


def test_the_recorder_shows_its_progress_and_agrees_with_the_loader_on_what_is_enough(published):
    recorder, _ = recording(model=stock_load(saved(flux)))
    assert (published[-1].outcomes, published[-1].notes) == (["waiting"], [])
    for side, outcome in [(8, "recording"), (48, "recorded")]:
        sample(recorder, side=side, words=side * side // 4)
        progress = published[-1]
        _, report = run("LoadquantDiffusionLoader", unet_name=saved(flux), format="int8", profile=PROFILE)
        assert progress.outcomes == [outcome] and ("too-few-tokens" in report.warnings) == (outcome == "recording")
        assert 0 < progress.cards[0]["bar"] <= 1 and (progress.cards[0]["bar"] == 1) == (outcome == "recorded")
    recording(model=stock_load(saved(flux)))
    assert published[-1].notes == ["existing-profile"]


def test_an_added_run_is_a_miss_in_both_caches(conversions):
    def state():
        conversions.clear()
        load(saved(flux), format="nvfp4", profile=PROFILE, cache_gb=1, exclude="double_blocks.*")
        return not conversions, nodes.NODE_CLASS_MAPPINGS["LoadquantDiffusionLoader"].IS_CHANGED(PROFILE)

    recorder, _ = recording(model=stock_load(saved(flux)))
    sample(recorder, seed=3)
    (_, before), again = state(), state()
    assert again == (True, before)
    sample(recorder, seed=4)
    is_hit, after = state()
    assert not is_hit and after != before
    assert PROFILE in folder_paths.get_filename_list("loadquant_profiles")


@pytest.mark.parametrize("name", ["", "../outside", "..\\outside", str(Path.home() / "outside"), "folder/"])
def test_a_name_stays_in_its_folder(name):
    with pytest.raises(loadquant.LoadquantError, match="loadquant_profiles"):
        run("LoadquantRecord", name=name, model=object())
