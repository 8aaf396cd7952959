"""llama.cpp's importance matrices as profiles."""

import struct

import pytest
import torch
from made_up_profiles import inputs_for, write_profile
from real_ggml import our_blocks, write_gguf
from refusals import refused
from tensors import assert_same_bytes, quantized, random_weight

import loadquant
from loadquant import ErrorCode


def older_imatrix(path, sums):
    entries = (
        struct.pack(f"<I{len(key)}sII", len(key), key.encode(), 1, it.numel()) + it.numpy().tobytes()
        for key, it in sums.items()
    )
    path.write_bytes(struct.pack("<I", len(sums)) + b"".join(entries))
    return path


def gguf_imatrix(path, sums):
    tensors = {f"{key}.in_sum2": it for key, it in sums.items()}
    tensors |= {f"{key}.counts": torch.full((len(it), 1), 2000.0) for key, it in sums.items()}
    return write_gguf(path, tensors, describe=lambda writer: writer.add_type("imatrix"))


@pytest.mark.parametrize("write", [older_imatrix, gguf_imatrix])
def test_each_expert_has_its_own_importance(tmp_path, write):
    key, experts, sums = (
        "blk.0.ffn_up_exps.weight",
        random_weight(3, 16, 256),
        random_weight(3, 256, scale=2).float().exp(),
    )
    sums[2] = 0  # No token has reached it.
    state = {key: experts}
    loadquant.quantize_state_dict(
        state, recipe="llama-cpp", format="q4_k", profile=write(tmp_path / "imatrix", {key: sums})
    )
    for blocks, weight, importance in zip(state[key], experts, sums):
        assert_same_bytes(blocks, our_blocks("q4_k", weight, importance))


def test_an_imatrix_calibrates_the_other_formats_and_gives_no_input_scale(tmp_path):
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
    wrong = [
        (torch.ones(1, 512), ErrorCode.INVALID_OPTIONS, None),
        (-torch.ones(1, 256), ErrorCode.INVALID_FILE, None),
        (torch.full((1, 256), torch.nan), ErrorCode.INVALID_FILE, None),
    ]
    for sums, code, tensor in wrong:
        with refused(code, path, "layer.weight", tensor=tensor):
            quantized(weight, "q4_k", profile=write(path, {"layer.weight": sums}))
    quantized(weight, "q4_k", profile=write(path, {"layer.weight": torch.ones(1, 256)}))

    model, sound = write_gguf(tmp_path / "model.gguf", {"layer.weight": weight}), path.read_bytes()
    with refused(ErrorCode.INVALID_ARGUMENT, path):
        loadquant.convert(model, path, overwrite=True, recipe="all-linear")
    assert path.read_bytes() == sound
    path.write_bytes(sound[:500])
    for profile, named in [(path, 500), (model, "llama-imatrix")]:
        with refused(ErrorCode.INVALID_FILE, profile, named):
            quantized(weight, "q4_k", profile=profile)


def llama(seed=0, variation=0.3):
    """The tensors of six blocks, and the importance matrix that they would give."""
    state, sums = {}, {}
    for block in range(6):
        hidden = random_weight(1, 256, scale=1, seed=100 * seed + block).float().exp()
        for number, (norm, layer) in enumerate([("attn_norm", "attn_q"), ("ffn_norm", "ffn_up")], 1):
            draws = random_weight(2, 256, scale=1, seed=100 * seed + 10 * number + block).float()
            state[f"blk.{block}.{norm}.weight"] = weight = (variation * draws[0]).exp()
            state[f"blk.{block}.{layer}.weight"] = random_weight(8, 256)
            sums[f"blk.{block}.{layer}.weight"] = hidden * (0.1 * draws[1]).exp() * weight.square()
    return state, sums


@pytest.mark.parametrize("write", [older_imatrix, gguf_imatrix])
def test_the_norms_tell_another_training_from_a_fine_tune(tmp_path, write):
    def plan(state, sums):
        return loadquant.plan(state, recipe="llama-cpp", format="q4_k", profile=write(tmp_path / "imatrix", sums))

    state, sums = llama()
    tuned = {key: tensor * (1 + random_weight(*tensor.shape, scale=0.03, seed=9)) for key, tensor in state.items()}
    report = plan(tuned, sums)
    assert "profile-unconfirmed" not in report.warning_codes + report.note_codes
    with refused(ErrorCode.INVALID_OPTIONS, "imatrix", "blk.0.attn_norm.weight"):
        plan(llama(seed=1)[0], sums)
    # Norms that hardly vary say nothing either way.
    assert "profile-unconfirmed" in plan(*llama(variation=0.005)).warning_codes


@pytest.mark.parametrize("write", [older_imatrix, gguf_imatrix])
def test_a_download_whose_second_half_is_zeros(tmp_path, write):
    state, sums = llama()
    data = (path := write(tmp_path / "imatrix.gguf", sums)).read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    with refused(ErrorCode.INVALID_FILE, path):
        loadquant.plan(state, recipe="llama-cpp", format="q4_k", profile=path)
    if write is gguf_imatrix:
        assert [fault["code"] for fault in loadquant.inspect(path).faults] == ["invalid-profile"]
        assert str(loadquant.inspect(path)).count("profile: ") == 1
