"""SmolLM2 through loadquant and the real llama.cpp, and llama.cpp's importance matrices."""

import pydoc_data.topics
import struct

import pytest
import real_ggml
import torch
from made_up_profiles import inputs_for, write_profile
from real_ggml import llama, our_blocks, write_gguf
from tensors import assert_same_bytes, chosen, quantized, random_weight

import loadquant
from loadquant import LoadquantError


def test_llama_cpp_generates_from_what_is_requantized_with_its_imatrix(smollm_folder, tmp_path):
    real_ggml.require(real_ggml.PROGRAMS / "llama-completion")
    source, eight, four = (
        real_ggml.write_smollm(smollm_folder, tmp_path / "bf16.gguf"),
        tmp_path / "8.gguf",
        tmp_path / "4.gguf",
    )
    assert loadquant.plan(source).converted == loadquant.convert(source, eight).converted == 211
    (tmp_path / "text").write_text(pydoc_data.topics.topics["compound"][:3000])
    llama(
        "imatrix",
        "-m",
        eight,
        "-f",
        tmp_path / "text",
        "-o",
        tmp_path / "imatrix.gguf",
        "-c",
        128,
        "--chunks",
        1,
        "--no-ppl",
    )
    llama(
        "imatrix",
        "-m",
        eight,
        "--in-file",
        tmp_path / "imatrix.gguf",
        "-o",
        tmp_path / "imatrix.dat",
        "--output-format",
        "dat",
    )

    results = []
    for imatrix in ["imatrix.dat", "imatrix.gguf"]:
        report = loadquant.convert(
            eight, four, overwrite=True, format="Q4_K", requantize=True, profile=tmp_path / imatrix
        )
        assert (report["profile"]["guided"], report["profile"]["lacking"]) == (210, 0)
        results.append(report["error"]["typical"])
    assert results[0] == pytest.approx(results[1], rel=0.01) and report["profile"]["tokens"] == 128
    assert set(chosen(report).values()) == {"q4_k", "q4_0"}
    prompt = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
    for model in [eight, four]:
        assert "Paris" in llama("completion", "-m", model, "-p", prompt, "-n", 12, "--temp", 0, "-no-cnv", "-c", 128)


def older_imatrix(path, sums):
    entries = (
        struct.pack(f"<I{len(key)}sII", len(key), key.encode(), 1, it.numel()) + it.numpy().tobytes()
        for key, it in sums.items()
    )
    path.write_bytes(struct.pack("<I", len(sums)) + b"".join(entries))
    return path


def gguf_imatrix(path, sums):
    tensors = {f"{key}.in_sum2": it for key, it in sums.items()}
    return write_gguf(path, tensors | {f"{key}.counts": torch.full((len(it), 1), 2000.0) for key, it in sums.items()})


@pytest.mark.parametrize("write", [older_imatrix, gguf_imatrix])
def test_each_expert_has_its_own_importance(tmp_path, write):
    key, bank, sums = (
        "blk.0.ffn_up_exps.weight",
        random_weight(3, 16, 256),
        random_weight(3, 256, scale=2).float().exp(),
    )
    sums[2] = 0  # No token has reached it.
    state = {key: bank}
    loadquant.quantize_state_dict(
        state, recipe="llama-cpp", format="q4_k", profile=write(tmp_path / "imatrix", {key: sums})
    )
    for blocks, weight, importance in zip(state[key], bank, sums):
        assert_same_bytes(blocks, our_blocks("q4_k", weight, importance))


def test_an_imatrix_guides_the_other_formats_and_gives_no_input_scale(tmp_path):
    weight, sums = random_weight(64, 256), random_weight(1, 256, scale=2).float().exp()
    imatrix, errors = gguf_imatrix(tmp_path / "imatrix.gguf", {"layer.weight": sums}), []
    for state in [quantized(weight, "nvfp4", profile=imatrix), quantized(weight, "nvfp4")]:
        loadquant.dequantize_state_dict(state, "f32")
        errors.append(((state["layer.weight"] - weight).square() * sums).sum())
    assert errors[0] < 0.9 * errors[1]
    assert "layer.input_scale" not in quantized(weight, "fp8", profile=imatrix)


def test_a_profile_from_transformers_finds_llama_cpps_names(tmp_path):
    layers = {"self_attn.o_proj": "attn_output", "mlp.down_proj": "ffn_down"}
    inputs = {f"model.layers.{number}.{name}.weight": inputs_for(256) for number in (0, 1) for name in layers}
    state = {f"blk.{number}.{name}.weight": random_weight(8, 256) for number in (0, 1) for name in layers.values()}
    state["token_embd.weight"] = random_weight(8, 256)
    report = loadquant.plan(state, format="q4_k", profile=write_profile(tmp_path / "profile", inputs))
    assert (report["profile"]["guided"], report["profile"]["lacking"]) == (4, 0)


@pytest.mark.parametrize("write", [older_imatrix, gguf_imatrix])
def test_a_wrong_imatrix_is_refused_and_a_sound_one_is_never_replaced(tmp_path, write):
    weight, path = random_weight(8, 256), tmp_path / "imatrix.gguf"
    wrong = {
        "another model": torch.ones(1, 512),
        "negative": -torch.ones(1, 256),
        "NaN": torch.full((1, 256), torch.nan),
    }
    for cause, sums in wrong.items():
        with pytest.raises(LoadquantError, match=f"imatrix.gguf.*{cause}"):
            quantized(weight, "q4_k", profile=write(path, {"layer.weight": sums}))
    model = write_gguf(tmp_path / "model.gguf", {"layer.weight": weight})
    with pytest.raises(LoadquantError, match="it is a profile"):
        loadquant.convert(model, write(path, {"layer.weight": torch.ones(1, 256)}), overwrite=True, recipe="all-linear")
    path.write_bytes(path.read_bytes()[:500])
    for profile, cause in [(path, "cut off"), (model, "no importance matrix")]:
        with pytest.raises(LoadquantError, match=cause):
            quantized(weight, "q4_k", profile=profile)
