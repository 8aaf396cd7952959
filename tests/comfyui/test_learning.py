"""Learn from my generations, in this process. test_learning_in_a_browser.py has the page and the node cache."""

import gc
import os
import shutil
import weakref

import comfy.model_management
import comfy.ops
import folder_paths
import pytest
import torch
from comfy.nested_tensor import NestedTensor
from comfy.patcher_extension import WrappersMP
from comfy_extras.nodes_model_merging import CLIPMergeSimple, ModelMergeSimple
from graph import encode, forward, load, loras, nodes_module, noise, rebuilt, run, stock_load, with_switch
from small_models import TEXT_WIDTH, WIDTH, checkpoint, flux, h3, lora, path_of, save, saved, t5
from tensors import random_weight, relative_error

import loadquant
from loadquant._torch import _profile_file, _sampling

progress, status = nodes_module("progress"), nodes_module("status")
RUNS = progress.RUNS


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    """Each test starts as a new ComfyUI that has learned nothing."""
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "loadquant_learned", ([str(tmp_path / "learned")], set()))
    monkeypatch.setattr(status, "LEARNER", None)
    restart()
    return tmp_path / "learned"


@pytest.fixture
def one_run(monkeypatch):
    """Learning finishes after one run or prompt."""
    monkeypatch.setattr(progress, "MAX_PROMPTS", 1)
    monkeypatch.setattr(progress, "RUNS", 1)
    monkeypatch.setattr(progress, "steps_to_record", lambda steps, _: list(range(steps)))


def restart():
    status.LEARNER = nodes_module("learner").Learner(status.learned_profiles, lambda: None)


def learning_load(name=None, format="nvfp4", **settings):
    return run("LoadquantDiffusionLoader", unet_name=name or saved(flux), format=format, learn=True, **settings)


def sample(model, prompt=0, seed=0, steps=2, side=16, cfg=1.0):
    """The prompts' tokens lie near the same few directions, as real ones do."""
    words = random_weight(1, 16, 4, dtype=torch.float32, scale=1, seed=prompt) @ noise(4, TEXT_WIDTH)
    positive, negative = ([[factor * words, {"pooled_output": noise(1, 64)}]] for factor in (1, 0))
    is_flux = model.model.model_config.unet_config["image_model"] == "flux"
    video_and_sound = NestedTensor([torch.zeros(1, 24, 2, side, side), torch.zeros(1, 32, 2, 4)])
    latent = {"samples": torch.zeros(1, 16, side, side) if is_flux else video_and_sound}
    settings = {"seed": seed, "steps": steps, "cfg": cfg, "sampler_name": "euler", "scheduler": "simple"}
    (result,) = run("KSampler", model=model, positive=positive, negative=negative, latent_image=latent, **settings)
    status.LEARNER.wait()
    return result["samples"] if is_flux else result["samples"].unbind()[0]


def states():
    """Each listed model's state, its runs and the codes of its messages."""
    status.LEARNER.wait()
    return [(it["code"], it["runs"], *(note["code"] for note in it["messages"])) for it in status.LEARNER.describe()]


def is_calibrated(report):
    return "learned-profile" in report.notes and "Calibrated" in report.facts


def the_profile(folder):
    (path,) = folder.glob("*.safetensors")
    return path


@pytest.mark.slow
def test_it_learns_across_a_restart_stops_and_makes_the_next_load_more_accurate(folder):
    plain, report = learning_load(cache_gb=1)
    assert states() == [("learning", 0)]
    for number in range(RUNS):
        if number == 3:
            restart()
            plain, report = learning_load(cache_gb=1)
            assert states() == [("learning", 3)] and report.notes == ["cache-hit"]
        sample(plain, prompt=number, seed=number)
    written = the_profile(folder).read_bytes()
    expected, before = (sample(model, prompt=50, seed=50) for model in (stock_load(saved(flux)), plain))
    assert states() == [("learned", RUNS)] and the_profile(folder).read_bytes() == written
    assert torch.equal(forward(rebuilt(plain)), forward(plain))

    for cache_note in ("cache-stored", "cache-hit"):
        calibrated, report = learning_load(cache_gb=1)
        assert is_calibrated(report) and cache_note in report.notes and report.warnings == []
    assert states() == [("calibrated", RUNS)]
    after = sample(calibrated, prompt=50, seed=50)
    assert relative_error(after, expected) < 0.8 * relative_error(before, expected)
    assert torch.equal(forward(rebuilt(calibrated)), forward(calibrated))
    assert torch.equal(forward(load(saved(flux), format="nvfp4")), forward(plain))


def test_a_prompt_counts_twice_and_a_run_adds_few_tokens_however_large_it_is(folder):
    model, _ = learning_load()
    for seed in range(3):
        sample(model, seed=seed, steps=5 if seed == 0 else 1, side=32 if seed == 1 else 14)
    assert states() == [("learning", 2, "repeated-prompt")]
    tokens = _profile_file.read(the_profile(folder)).entries["single_blocks.0.linear2.weight"].tokens
    assert tokens == 2 * progress.TOKENS_PER_RUN


@pytest.mark.slow
def test_recording_changes_no_image_and_sees_the_layers_that_comfyui_fuses(one_run, conversions, monkeypatch):
    fused, calls = comfy.ops.linear_input_act, []
    monkeypatch.setattr(comfy.ops, "linear_input_act", lambda *arguments: calls.append(1) or fused(*arguments))
    model, _ = learning_load(saved(h3), "int8-convrot")
    recorded, fused_calls = sample(model, side=4, steps=1, cfg=2.0), len(calls)
    assert torch.equal(recorded, sample(model, side=4, steps=1, cfg=2.0)) and len(calls) == 2 * fused_calls > 0
    assert not any(layer._forward_pre_hooks for layer in model.model.modules())
    learning_load(saved(h3), "int8")
    assert conversions[-1].profile["guided"] == conversions[-1].converted > 0


def test_the_switch_changes_to_svdquant_once_it_has_learned(one_run):
    def load_flux():
        (model,), report = with_switch(
            "UNETLoader", "svdquant", learn="1", unet_name=saved(flux), weight_dtype="default"
        )
        return model, report, model.model.get_submodule("diffusion_model.double_blocks.0.img_attn.proj").quant_format

    model, report, format = load_flux()
    assert format != "svdquant_w4a4" and "other-format" in report.notes
    expected = sample(model)
    model, report, format = load_flux()
    assert format == "svdquant_w4a4" and is_calibrated(report) and "other-format" not in report.notes
    assert relative_error(sample(model), expected) < 0.2


def test_a_profile_follows_the_contents_of_a_model(one_run):
    sample(learning_load(original := save("diffusion_models", "learned-flux", flux()))[0], steps=1)
    shutil.move(path_of("diffusion_models", original), path_of("diffusion_models", "renamed-flux.safetensors"))
    style, _ = lora("learned-style", "diffusion_model.double_blocks.0.img_attn.proj", (WIDTH, WIDTH), 0.01)
    assert is_calibrated(learning_load("renamed-flux.safetensors", loras=loras(style))[1])
    _, report = with_switch("UNETLoader", "fp8", learn="1", unet_name=saved(flux), weight_dtype="default")
    assert is_calibrated(report)

    tuned = flux()
    tuned["double_blocks.0.img_attn.proj.weight"] = tuned["double_blocks.0.img_attn.proj.weight"] * 1.1
    assert not is_calibrated(learning_load(save("diffusion_models", "learned-flux", tuned))[1])
    assert sorted(states()) == [("calibrated", 1), ("learning", 0)]


@pytest.mark.slow
def test_gguf_files_are_told_apart_by_their_matrices(one_run):
    names = []
    for factor in (1, -1):
        state = {key: tensor * factor if tensor.ndim > 1 else tensor for key, tensor in flux().items()}
        source = path_of("diffusion_models", save("diffusion_models", "learned-source", state))
        names.append(f"learned{factor}.gguf")
        loadquant.convert(source, source.with_name(names[-1]), overwrite=True, format="q8_0")
    sample(learning_load(names[0], "int8")[0], steps=1)
    assert [is_calibrated(learning_load(name, "int8")[1]) for name in names] == [True, False]


def test_nothing_is_learned_unless_the_model_is_quantized_without_a_chosen_profile(folder):
    model, report = learning_load(format="auto")
    assert "not-learning" in report.notes
    sample(run("LoadquantRecord", name="chosen", model=model)[0], steps=1)
    sample(learning_load(profile="chosen.safetensors")[0], steps=1)
    sample(load(saved(flux), format="int8"), steps=1)
    assert states() == [] and not folder.exists()


def test_forgetting_reloads_only_a_calibrated_model_and_learning_starts_again(one_run, folder):
    model, _ = learning_load()
    for is_in_use in (False, True):
        before = status.reloads()
        sample(model, steps=1)
        assert status.reloads() == before and states() == [("learned", 1)]
        if is_in_use:
            learning_load()
        status.LEARNER.forget(the_profile(folder).stem)
        assert status.reloads() == status.reloads() == before + is_in_use
        assert states() == [("forgotten", 0)] and [path.suffix for path in folder.iterdir()] in ([], [".lock"])
    assert not is_calibrated(learning_load()[1])


@pytest.mark.parametrize("error", [comfy.model_management.InterruptProcessingException, ZeroDivisionError])
def test_a_cancelled_or_failed_run_adds_nothing(error):
    def failing(executor, *arguments, **options):
        executor(*arguments, **options)
        raise error

    model, _ = learning_load()
    (clone := model.clone()).add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, "test", failing)
    with pytest.raises(error):
        sample(clone)
    assert states() == [("learning", 0)] and not any(layer._forward_pre_hooks for layer in model.model.modules())
    sample(model, steps=1)
    assert states() == [("learning", 1)]


@pytest.mark.parametrize("fault", ["full disk", "no folder", "recorder", "memory"])
def test_a_fault_stops_the_learning_but_not_the_generation(fault, folder, monkeypatch):
    errors = {"full disk": OSError(28, "No space left"), "memory": torch.OutOfMemoryError("CUDA out of memory")}
    failures = []

    def fail(*_):
        failures.append(1)
        raise errors.get(fault, RuntimeError("unsupported operation"))

    def failing_once(executor, *arguments, **options):
        return executor(*arguments, **options) if failures else fail()

    expected = sample(load(saved(flux), format="int8"), steps=1)
    if fault == "no folder":
        folder.write_text("A file is in the way.")
    model, _ = learning_load(format="int8")
    with monkeypatch.context() as patch:
        if fault == "full disk":
            patch.setattr(os, "fsync", fail)
        elif fault == "recorder":
            patch.setattr(_sampling, "sample_rows", fail)
        elif fault == "memory":
            model.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, "test", failing_once)
        assert all(torch.equal(sample(model, steps=1), expected) for _ in range(2))
    assert states() == [("learning", 0, "learning-failed")] and len(failures) == (fault != "no folder")
    assert not [*folder.glob("*.partial")]
    if fault == "no folder":
        folder.unlink()
    sample(learning_load(format="int8")[0], steps=1)
    assert states() == [("learning", 1)]


@pytest.mark.parametrize("damage", [lambda data: data[:-100], lambda data: data[:-1] + b"?", lambda data: b"junk"])
def test_a_damaged_profile_is_learned_again(damage, one_run, folder):
    sample(learning_load()[0], steps=1)
    the_profile(folder).write_bytes(damage(the_profile(folder).read_bytes()))
    model, report = learning_load(format="int8")
    assert (report.outcomes, report.warnings, states()) == (["quantized"], ["learned-damaged"], [("learning", 0)])
    sample(model, steps=1)
    assert is_calibrated(learning_load()[1])


def test_a_model_that_cannot_be_calibrated_still_loads(one_run, monkeypatch):
    model, _ = learning_load(format="int8")
    sample(model, steps=1)
    library = nodes_module("library").loadquant
    quantize = library.quantize_state_dict

    def without_memory_for_a_profile(tensors, **options):
        if options.get("profile"):
            tensors.clear()
            raise MemoryError
        return quantize(tensors, **options)

    monkeypatch.setattr(library, "quantize_state_dict", without_memory_for_a_profile)
    again, report = learning_load(format="int8")
    assert report.warnings == ["learned-not-used"] and torch.equal(forward(again), forward(model))


@pytest.mark.parametrize("suffix", [".json", ".safetensors"])
def test_damage_half_way_starts_the_count_again(suffix, folder):
    model, _ = learning_load()
    sample(model, steps=1)
    the_profile(folder).with_suffix(suffix).write_text("[]")
    sample(model, prompt=1, steps=1)
    assert states() == [("learning", 1)] and _profile_file.read(the_profile(folder)).entries


def test_a_recording_leaves_comfyui_the_memory_that_it_expects_to_need(monkeypatch):
    recording, limits = nodes_module("recording"), []
    spare_memory = recording.spare_memory
    monkeypatch.setattr(recording, "spare_memory", lambda *run: limits.append(spare_memory(*run)) or limits[-1])
    sample(learning_load(format="int8")[0], steps=1)
    reserved = comfy.model_management.minimum_inference_memory()
    for free, (least, most) in [(reserved, (0, 0)), (reserved + 1e9, (1e8, 1e9 - 1e5))]:
        monkeypatch.setattr(comfy.model_management, "get_free_memory", lambda _, free=free: free)
        assert least <= limits[0](torch.device("cuda")) <= most


def test_a_merge_is_not_recorded(one_run, folder, small_text_encoders):
    model, _ = learning_load()
    sample(ModelMergeSimple().merge(model, stock_load(saved(flux)), 0.5)[0])
    inputs = {"clip_name": saved(t5, "text_encoders"), "type": "mochi"}
    clip, _ = run("LoadquantTextEncoderLoader", format="nvfp4", learn=True, **inputs)
    encode(CLIPMergeSimple().merge(clip, run("CLIPLoader", **inputs)[0], 0.5)[0])
    assert states() == [("learning", 0)] * 2 and not list(folder.glob("*.safetensors"))


def test_a_compiled_model_is_not_recorded():
    model, _ = learning_load()
    model.model_options["torch_compile_kwargs"] = {}
    sample(model, steps=1)
    assert states() == [("learning", 0, "compiled")]


def test_a_text_encoder_counts_each_prompt_once_and_stops(small_text_encoders, monkeypatch, conversions):
    monkeypatch.setattr(progress, "MAX_PROMPTS", 2)
    inputs = {"clip_name": saved(t5, "text_encoders"), "type": "mochi"}
    clip, _ = run("LoadquantTextEncoderLoader", format="nvfp4", learn=True, **inputs)
    recorded = encode(clip)
    assert torch.equal(encode(clip.clone()), recorded) and states() == [("learning", 1)]
    assert status.learned_profiles().all()[0].progress.tokens < 12
    for text in ("a red fox", "a blue bowl"):
        run("CLIPTextEncode", clip=clip, text=text)
    assert states() == [("learned", 2)]
    calibrated, report = run("LoadquantTextEncoderLoader", format="nvfp4", learn=True, **inputs)
    assert is_calibrated(report) and conversions[-1].profile["lacking"] == 0
    assert "too-few-tokens" in conversions[-1].warning_codes and "too-few-tokens" not in report.warnings
    expected = encode(run("CLIPLoader", **inputs)[0])
    assert relative_error(encode(calibrated), expected) < 0.8 * relative_error(recorded, expected)


@pytest.mark.slow
def test_a_checkpoints_models_learn_separately_and_are_freed(small_text_encoders, one_run, conversions):
    def load_checkpoint():
        conversions.clear()
        outputs, _ = with_switch(
            "CheckpointLoaderSimple", "nvfp4", learn="on", ckpt_name=saved(checkpoint, "checkpoints")
        )
        return *outputs[:2], [conversion.profile is not None for conversion in conversions]

    model, clip, _ = load_checkpoint()
    encode(clip)
    assert states() == [("learning", 0), ("learned", 1)] and load_checkpoint()[2] == [False, True]
    sample(model, steps=1)
    assert load_checkpoint()[2] == [True, True]

    modules = [weakref.ref(it) for it in (model.model, clip.cond_stage_model)]
    comfy.model_management.unload_all_models()
    gc.disable()
    try:
        del model, clip
        assert [module() for module in modules] == [None, None]
    finally:
        gc.enable()
