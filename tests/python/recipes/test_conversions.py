"""The five conversions, each against its description worked out in torch."""

import json

import kitchen
import manifests
import pytest
import torch
from refusals import refused
from tensors import assert_same_state, assert_untouched, chosen, decisions, random_weight, relative_error
from two_paths import assert_any_stop_can_be_resumed, convert_both_ways, read, save

import loadquant
from loadquant import ErrorCode

H3_LINEARS = ["attn.qkv_proj", "attn.out_proj", "mlp.fc1", "mlp.fc2"]
TOKENIZER = '{"model": {"vocab": {"é": 1}}}'.encode()
E4M3 = {"format": "float8_e4m3fn"}


def model_of(shapes, dtype=torch.bfloat16):
    return {name: random_weight(*shape, dtype=dtype, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}


def fp8(weight, top=448):
    scale = weight.float().abs().max() / top
    return (weight.float() / scale).to(torch.float8_e4m3fn), scale


def marked_fp8(layer, weight, top=448):
    codes, scale = fp8(weight, top)
    return {
        f"{layer}.weight": codes,
        f"{layer}.weight_scale": scale,
        f"{layer}.comfy_quant": kitchen.marker_tensor(E4M3),
    }


def h3():
    return model_of({f"blocks.{block}.{linear}.weight": (32, 64) for block in range(7) for linear in H3_LINEARS})


def h3_int8():
    state = model_of({"token_refiner.blocks.0.mlp.fc1.weight": (64, 256), "blocks.0.norm1.weight": (256,)})
    state |= model_of({"blocks.0.adaln_proj.linear.weight": (64, 8)}, torch.float16)
    for seed, (linear, width) in enumerate(zip(H3_LINEARS, (256, 320, 512, 48), strict=True)):
        state |= kitchen.encode(f"blocks.0.{linear}", random_weight(128, width, seed=seed), "int8-convrot")
    state["blocks.0.mlp.fc1.comfy_quant"] = kitchen.marker_tensor({"format": "int8_tensorwise", "convrot": True})
    state |= kitchen.encode("unrotated", random_weight(128, 64), "int8")
    return state | kitchen.encode("blocks.1.mlp.fc1", random_weight(64, 256), "fp8")


def qwen3(dtype=torch.float32):
    shapes = {
        "model.embed_tokens.weight": (400, 256),
        "model.layers.0.input_layernorm.weight": (256,),
        "model.layers.0.mlp.up_proj.weight": (400, 256),
        "model.layers.0.mlp.up_proj.bias": (400,),
        "model.layers.0.self_attn.q_proj.weight": (9091, 11),  # 100,001 elements
        "model.layers.0.self_attn.k_proj.weight": (400, 250),  # 100,000
        "model.table": (400, 256),
        "model.norm.weight": (256,),
    }
    return model_of(shapes, dtype) | {"model.position_ids": torch.arange(5)}


def nucleus():
    shapes = {"img_in.weight": (24, 8), "img_in.bias": (24,), "txt_norm.weight": (24,), "conv.weight": (4, 3, 2, 2)}
    for block in (3, 4):
        mlp = f"transformer_blocks.{block}.img_mlp"
        shapes |= {f"{mlp}.gate.weight": (4, 24), f"{mlp}.experts.gate_up_proj": (4, 24, 20)}
        shapes |= {f"{mlp}.experts.down_proj": (4, 10, 24)}
    return model_of(shapes) | {"table": random_weight(8, 8, dtype=torch.float32)}


def gemma():
    layer = "model.decoder.layers.0"
    shapes = {
        "lm_head.weight": (4096, 8),
        "lm_head.bias": (4096,),
        "model.decoder.embed_tokens.weight": (4096, 8),
        "model.encoder.vision_tower.encoder.layers.0.mlp.up_proj.linear.weight": (4304, 8),
        f"{layer}.experts.gate_up_proj": (3, 20, 24),
        f"{layer}.experts.down_proj": (3, 24, 10),
        f"{layer}.self_attn.q_proj.weight": (4096, 8),
        f"{layer}.self_attn.o_proj.weight": (8, 4096),
        f"{layer}.self_attn.k_proj.weight": (4095, 8),
        f"{layer}.wide_norm.weight": (2, 4096),
        f"{layer}.router.proj.weight": (3, 24),
        f"{layer}.router.per_expert_scale": (3,),
        f"{layer}.router.scale": (24,),
    }
    return model_of(shapes)


MODELS = {
    "minimax-h3": h3,
    "minimax-h3-nvfp4": h3_int8,
    "qwen3-scaled-fp8": qwen3,
    "nucleus-fp8": nucleus,
    "diffusion-gemma": gemma,
}
every_recipe = pytest.mark.parametrize("recipe", MODELS)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "tokenizer.json").write_bytes(TOKENIZER)
    return tmp_path


@pytest.fixture
def options(recipe, folder):
    """Only minimax-h3 follows the target."""
    return {"recipe": recipe, "folder": folder, "target": "sm_120" if recipe == "minimax-h3" else "none"}


@pytest.mark.parametrize(
    ("recipe", "model", "format", "linears", "stacks"),
    [
        ("minimax-h3", "minimax_h3", "mxfp8", 180, 0),
        ("minimax-h3", "minimax_h3_pruned", "mxfp8", 180, 0),
        ("minimax-h3-nvfp4", "minimax_h3_pruned_int8_convrot", "nvfp4", 200, 0),
        ("qwen3-scaled-fp8", "qwen3_4b", "fp8", 252, 0),
        ("nucleus-fp8", "nucleus_image", "fp8", 354, 58),
        ("diffusion-gemma", "diffusion_gemma_26b_a4b", "fp8", 60, 60),
    ],
)
def test_counts_on_the_full_model(options, folder, model, format, linears, stacks):
    manifest = manifests.load(model)
    report = loadquant.plan(manifest.state_dict(), **options)
    dimensions = [len(manifest.tensors[name][1]) for name in chosen(report)]
    assert (dimensions.count(2), dimensions.count(3), report.converted) == (linears, stacks, linears + stacks)
    assert set(chosen(report).values()) == {format}
    from_file = loadquant.plan(manifest.write_sparse(folder / "model.safetensors"), **options)
    assert (chosen(from_file), from_file.bytes_after) == (chosen(report), report.bytes_after)


@every_recipe
def test_metadata_is_kept_and_a_second_call_changes_nothing(recipe, options):
    metadata = {"config": '{"depth": 1}'}
    expected = metadata | ({"format": "pt"} if recipe == "nucleus-fp8" else {})
    state, _ = convert_both_ways(MODELS[recipe](), metadata, **options)
    assert metadata == expected
    before = dict(state)
    assert loadquant.quantize_state_dict(state, metadata=metadata, **options).converted == 0
    assert_untouched(state, before)
    assert metadata == expected


@every_recipe
def test_any_stop_can_be_resumed(recipe, options):
    assert_any_stop_can_be_resumed(MODELS[recipe](), **options)


@every_recipe
@pytest.mark.parametrize("value", [0.0, float("nan"), float("inf")])
def test_zeros_stay_zeros_and_non_finite_weights_are_errors(recipe, options, value):
    state = MODELS[recipe]()
    layers = chosen(loadquant.plan(state, **options))
    assert layers
    for name in layers:
        spoilt = f"{name}_scale" if state[name].dtype == torch.int8 else name
        state[spoilt] = torch.full_like(state[spoilt], value)
    if value != 0:
        with pytest.raises(loadquant.LoadquantError) as failure:
            loadquant.quantize_state_dict(state, **options)
        assert failure.value.code == ErrorCode.NON_FINITE and failure.value.tensor in layers
        return
    loadquant.quantize_state_dict(state, **options)
    loadquant.dequantize_state_dict(state)
    for name in layers:
        assert not state[name if name in state else f"{name}.weight"].any()


def test_minimax_h3():
    source = h3()
    expected = dict(source)
    for layer in (f"blocks.{block}.{linear}" for block in (2, 3) for linear in H3_LINEARS):
        expected |= kitchen.encode(layer, source[f"{layer}.weight"], "mxfp8")
    assert_same_state(convert_both_ways(source, recipe="minimax-h3", target="sm_120")[0], expected)


def test_minimax_h3_nvfp4():
    source = h3_int8()
    state, report = convert_both_ways(source, recipe="minimax-h3-nvfp4")
    expected = dict(source)
    for layer in [*(f"blocks.0.{linear}" for linear in H3_LINEARS), "unrotated"]:
        decoded = kitchen.decode(source, layer)
        through_bf16 = kitchen.encode(layer, decoded.bfloat16(), "nvfp4")
        for name, part in through_bf16.items():
            assert (state[name].dtype, state[name].shape) == (part.dtype, part.shape)
            expected[name] = state[name]
        assert kitchen.marker(state, layer) == {"format": "nvfp4"}
        errors = [relative_error(kitchen.decode(side, layer), decoded) for side in (state, through_bf16)]
        assert errors[0] <= errors[1]
    assert_same_state(state, expected)
    assert decisions(report)["blocks.1.mlp.fc1.weight"]["code"] == "not-marked"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_qwen3_scaled_fp8(dtype):
    source = qwen3(dtype)
    expected = {name: tensor.bfloat16() if tensor.is_floating_point() else tensor for name, tensor in source.items()}
    for layer in ("model.layers.0.mlp.up_proj", "model.layers.0.self_attn.q_proj"):
        expected[f"{layer}.weight"], expected[f"{layer}.scale_weight"] = fp8(source[f"{layer}.weight"])
        expected[f"{layer}.scale_input"] = torch.tensor([2.0**-10])
    expected["scaled_fp8"] = torch.ones(1)
    assert_same_state(convert_both_ways(source, recipe="qwen3-scaled-fp8")[0], expected)


def test_qwen3_scaled_fp8_flags_nothing_if_nothing_is_converted():
    state = model_of({"model.layers.0.mlp.up_proj.weight": (16, 16)})
    before = dict(state)
    assert loadquant.quantize_state_dict(state, recipe="qwen3-scaled-fp8").converted == 0
    assert_untouched(state, before)


def test_nucleus_fp8():
    source = nucleus()
    expected = dict(source)
    for name, weight in source.items():
        module = name.rpartition(".")[0]
        if ".experts." in name:
            expected[name], expected[f"{name}_scale"] = fp8(weight)
            expected[f"{module}.comfy_quant"] = kitchen.marker_tensor(E4M3)
        elif name.endswith(".weight") and weight.ndim >= 2:
            expected |= marked_fp8(module, weight)
    state, _ = convert_both_ways(source, recipe="nucleus-fp8")
    assert_same_state(state, expected)

    scaled = [name for name in source if f"{name}_scale" in state]
    decoded = {name: (state[name].float() * state[f"{name}_scale"]).bfloat16() for name in scaled}
    assert_same_state(convert_both_ways(state, format="bf16")[0], source | decoded)


def test_a_detected_fp8_recipe_does_not_clip_activations():
    state = manifests.load("nucleus_image").state_dict()
    detected, named = (loadquant.plan(state, target="sm_89", recipe=recipe) for recipe in ["auto", "nucleus-fp8"])
    assert detected.recipe == named.recipe and chosen(detected) == chosen(named)
    assert "activations-clipped" in named.warning_codes and "activations-clipped" not in detected.warning_codes

    state = nucleus() | {"txt_norm.weight": torch.ones(8), "img_in.weight": random_weight(32, 32)}
    state["transformer_blocks.3.img_mlp.experts.gate_up_proj"] = random_weight(2, 32, 32)
    assert loadquant.quantize_state_dict(state, target="sm_89").recipe == "nucleus-fp8"
    markers = [json.loads(bytes(marker)) for key, marker in state.items() if key.endswith("comfy_quant")]
    assert markers and all(marker["full_precision_matrix_mult"] for marker in markers)


@pytest.mark.parametrize("format", ["fp8", "bf16"])
def test_expert_stacks_that_share_a_marker_are_converted_together_or_not_at_all(format):
    """The marker speaks for both, so a loader would look for the scale of the one that stayed."""
    state = nucleus()
    if format == "bf16":
        loadquant.quantize_state_dict(state, recipe="nucleus-fp8")
    before = dict(state)
    with refused(ErrorCode.UNSUPPORTED, tensor="transformer_blocks.3.img_mlp.experts.down_proj"):
        loadquant.quantize_state_dict(state, recipe="nucleus-fp8", format=format, exclude="down_proj")
    assert_untouched(state, before)


def test_a_budget_lowers_both_expert_stacks_of_a_block():
    source = nucleus()
    budget = sum(tensor.nbytes for tensor in source.values()) - 1
    lowered = chosen(convert_both_ways(source, recipe="nucleus-fp8", budget=f"{budget}B")[1])
    assert sorted(name.rpartition(".")[2] for name in lowered) == ["down_proj", "gate_up_proj"]
    assert len({name.rpartition(".")[0] for name in lowered}) == 1


@pytest.mark.parametrize("split", [None, "gate_up_projs", "down_projs"])
def test_nucleus_fp8_needs_stacked_experts(split, tmp_path):
    state = nucleus()
    expert = split and f"transformer_blocks.5.img_mlp.experts.{split}.0.weight"
    if split:
        state[expert] = random_weight(8, 8)
    else:
        state = {name: weight for name, weight in state.items() if ".experts." not in name}
    before = dict(state)
    advice = loadquant.recipes("nucleus-fp8")["forbid" if split else "require"][0]["message"]
    with refused(ErrorCode.UNSUPPORTED, "nucleus-fp8", advice, tensor=expert):
        loadquant.quantize_state_dict(state, recipe="nucleus-fp8")
    assert_untouched(state, before)
    with refused(ErrorCode.UNSUPPORTED, "nucleus-fp8", advice, tensor=expert):
        loadquant.convert(save(state, tmp_path / "in.safetensors"), tmp_path / "out.safetensors", recipe="nucleus-fp8")
    assert not (tmp_path / "out.safetensors").exists()


@pytest.mark.parametrize("format", ["auto", "bf16"])
def test_diffusion_gemma(folder, format):
    source = gemma()
    expected = {"tokenizer_json": torch.tensor(list(TOKENIZER), dtype=torch.uint8)}
    for name, weight in source.items():
        if name.startswith("lm_head."):
            continue
        if ".experts." in name and format == "bf16":
            expected[f"{name}.weight"] = weight
        elif ".experts." in name:
            codes, scales = zip(*(fp8(expert, 416) for expert in weight), strict=True)
            expected |= {f"{name}.weight": torch.stack(codes), f"{name}.weight_scale": torch.stack(scales)}
            expected[f"{name}.comfy_quant"] = kitchen.marker_tensor(E4M3 | {"num_experts": 3})
        elif name.endswith(("q_proj.weight", "o_proj.weight")) and format != "bf16":
            expected |= marked_fp8(name.removesuffix(".weight"), weight, 416)
        else:
            expected[name] = weight
    assert_same_state(convert_both_ways(source, recipe="diffusion-gemma", format=format, folder=folder)[0], expected)

    for shard in (0, 1):
        save(dict(list(source.items())[shard::2]), folder / f"model-0000{shard + 1}-of-00002.safetensors")
    output = folder / "new" / "encoder.safetensors"
    loadquant.convert(folder, output, recipe="diffusion-gemma", format=format)
    assert_same_state(read(output)[0], expected)


def test_diffusion_gemma_needs_its_tokenizer_before_any_work(tmp_path):
    state = gemma()
    before = dict(state)
    for folder, code in [(None, ErrorCode.INVALID_OPTIONS), (tmp_path, ErrorCode.IO)]:
        with refused(code, "tokenizer.json"):
            loadquant.quantize_state_dict(state, recipe="diffusion-gemma", folder=folder)
    assert_untouched(state, before)


@pytest.mark.parametrize("recipe", ["minimax-h3", "minimax-h3-nvfp4", "diffusion-gemma"])
def test_another_model_is_not_written(options, folder):
    source = save(model_of({"a.weight": (64, 64), "lm_head.weight": (64, 64)}), folder / "in.safetensors")
    assert "nothing-to-convert" in loadquant.plan(source, **options).note_codes
    with refused(ErrorCode.UNSUPPORTED, source):
        loadquant.convert(source, folder / "out.safetensors", **options)
    assert not (folder / "out.safetensors").exists()
