"""The option `engine`, and its defaults."""

import json

import manifests
import pytest
import torch
from checkpoints import refusal, run
from made_up_profiles import profile_for
from refusals import assert_mentions, refused
from safetensors.torch import save_file
from tensors import chosen, random_weight

import loadquant
from loadquant import ErrorCode

SERVERS = "transformers, vllm, sglang"


def language_model(experts=0):
    mlps = [f"mlp.experts.{number}" for number in range(experts)] or ["mlp"]
    layers = [f"self_attn.{name}_proj" for name in "qkvo"]
    layers += [f"{mlp}.{name}_proj" for mlp in mlps for name in ("gate", "up", "down")]
    state = {f"model.layers.{block}.{name}.weight": random_weight(256, 256) for block in range(3) for name in layers}
    state |= {f"model.layers.{block}.post_attention_layernorm.weight": torch.ones(256) for block in range(3)}
    return state | {"model.embed_tokens.weight": random_weight(64, 256)}


def folder_of(path, state, model_type):
    path.mkdir()
    save_file(state, path / "model.safetensors")
    (path / "config.json").write_text(json.dumps({"model_type": model_type}))
    return path


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return folder_of(tmp_path_factory.mktemp("dense") / "model", language_model(), "llama")


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return folder_of(tmp_path_factory.mktemp("mixture") / "model", language_model(experts=2), "qwen3_moe")


@pytest.mark.parametrize(
    ("given", "engine", "dialect", "format"),
    [
        (None, "comfyui", "comfy", "int8-convrot"),
        ("ComfyUI 0.38.1", "comfyui-0.38", "comfy", "int8-convrot"),
        ("PyTorch", "pytorch", "comfy", "mxfp8"),
        ("transformers", "transformers", "compressed-tensors", "mxfp8"),
        ("vLLM", "vllm", "compressed-tensors", "mxfp8"),
        ("sglang", "sglang", "compressed-tensors", "fp8-channel"),
        ("llama-cpp", "llama.cpp", "ggml", "q8_0"),
        ("sd.cpp", "stable-diffusion.cpp", "ggml", "q8_0"),
        ("ComfyUI-GGUF", "comfyui-gguf", "ggml", "q8_0"),
    ],
)
def test_an_engine_implies_its_dialect_and_formats(given, engine, dialect, format):
    report = loadquant.plan(language_model(), engine=given, target="sm_120")
    assert (report.engine, report.dialect, set(chosen(report).values())) == (engine, dialect, {format})
    assert engine.replace("-0.", " 0.") in str(report).splitlines()[0].lower()


def test_an_unknown_engine_is_refused_with_the_choices():
    with refused(ErrorCode.INVALID_OPTIONS, "ollama", "llama.cpp", "vllm"):
        loadquant.plan({}, engine="ollama")


def test_dialect_and_loadable_override_the_engine():
    state = language_model()
    assert loadquant.plan(state, engine="vllm", dialect="modelopt", target="sm_120").dialect == "modelopt"
    report = loadquant.plan(state, engine="comfyui", loadable=["fp8"], target="sm_120")
    assert set(chosen(report).values()) == {"fp8"}
    report = loadquant.plan(state, engine="transformers", dialect="comfy", target="sm_120")
    assert (report.engine, report.warning_codes[0]) == ("comfyui", "engine-cannot-load")


@pytest.mark.parametrize(("engine", "format"), [("comfyui", "w6a8"), ("sglang", "mxfp4"), ("vllm", "w4a8")])
def test_a_format_that_the_named_engine_lacks_is_refused(engine, format):
    with refused(ErrorCode.UNSUPPORTED, format):
        loadquant.plan(language_model(), engine=engine, format=format, model_type="llama")


def test_a_transformers_folder_becomes_a_folder(dense, tmp_path):
    run("convert", dense, f"{tmp_path}/out/", "--format", "int8")
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert config["quantization_config"]["quant_method"] == "compressed-tensors"
    report = loadquant.plan(dense, target="sm_90")
    assert (report.engine, report.speed, set(chosen(report).values())) == (SERVERS, "faster", {"fp8-channel"})


def test_a_safetensors_output_is_for_comfyui(dense, tmp_path):
    assert loadquant.convert(dense, tmp_path / "out.safetensors", format="int8").engine == "comfyui"
    assert loadquant.plan(dense / "model.safetensors", format="int8").engine == "comfyui"
    assert loadquant.plan(dense, format="w4a8").engine == "comfyui"


def test_a_folders_name_is_not_given_to_a_file(dense, tmp_path):
    assert_mentions(refusal("convert", dense, f"{tmp_path}/out/", "--format", "w4a8"), "w4a8", "ComfyUI")
    assert_mentions(refusal("convert", dense, f"{tmp_path}/out/", "--engine", "comfyui"), "ComfyUI")
    assert list(tmp_path.iterdir()) == []


def test_inspect_finds_a_config_that_lacks_the_quantization(dense, tmp_path):
    loadquant.convert(dense, tmp_path / "out", format="int8")
    assert loadquant.inspect(tmp_path / "out").faults == []
    (tmp_path / "out/config.json").write_text((dense / "config.json").read_text())
    assert [fault["code"] for fault in loadquant.inspect(tmp_path / "out").faults] == ["config-not-written"]


def test_a_server_budget_says_what_the_wider_format_needs(dense):
    wide, narrow = (loadquant.plan(dense, engine="vllm", target="sm_89", **it) for it in [{}, {"budget": "45%"}])
    assert_mentions(narrow.notes[narrow.note_codes.index("within-budget")], f"{wide.bytes_after / 1e6:.1f} MB")


def test_the_first_line_names_only_the_engines_that_load_the_result(dense):
    report = loadquant.plan(dense, dialect="modelopt", format="fp8-channel", target="sm_120")
    assert report.engines and len(report.engines) < len(report.engine.split(", "))
    assert [name for name in ["vLLM", "SGLang"] if name in report.summary["result"]] == report.engines


def test_one_file_for_a_server_says_that_it_lacks_the_config(dense, tmp_path):
    report = loadquant.convert(dense, tmp_path / "out.safetensors", engine="vllm", format="int8")
    assert report.warning_codes == ["config-not-written"]


@pytest.mark.parametrize("target", ["none", "sm_86", "sm_120"])
def test_with_no_engine_a_mixture_gets_what_all_of_them_load(mixture, target):
    report = loadquant.plan(mixture, target=target)
    assert (set(chosen(report).values()), report.warnings) == ({"fp8-channel"}, [])
    assert report.engines == ["transformers", "vLLM", "SGLang"]


@pytest.mark.parametrize("dialect", [None, "compressed-tensors"])
@pytest.mark.parametrize("format", ["nvfp4", "int8"])
def test_experts_that_one_engine_misloads_need_another_to_be_named(mixture, format, dialect):
    with refused(ErrorCode.UNSUPPORTED, format, "transformers", "vllm"):
        loadquant.plan(mixture, format=format, dialect=dialect)
    assert loadquant.plan(mixture, format=format, engine="vllm").warnings == []


def test_a_plan_for_pytorch_quantizes_the_experts_as_from_pretrained_does(mixture):
    converted = chosen(loadquant.plan(mixture, engine="pytorch", format="w4a8"))
    assert len(converted) == 30 and sum("experts" in name for name in converted) == 18


@pytest.mark.parametrize(
    ("engine", "formats"),
    [
        ("vllm", [{"fp8-channel"}, {"fp8-channel", "nvfp4"}]),
        (None, [{"fp8-channel"}, {"fp8-channel", "nvfp4"}]),
        ("pytorch", [{"int8-convrot"}, {"int8-convrot", "w5a8", "w6a8"}]),
    ],
)
def test_an_engine_and_a_budget_are_enough(dense, engine, formats):
    for share, expected in zip((70, 40), formats):
        report = loadquant.plan(dense, engine=engine, budget=f"{share}%", target="none")
        assert set(chosen(report).values()) == expected
        assert share - 10 < 100 * report.bytes_after / report.bytes_before <= share
        assert report.warnings == []


@pytest.mark.parametrize("engine", [None, "transformers", "vllm", "sglang", "pytorch", "comfyui", "sd.cpp"])
def test_a_tighter_budget_is_never_larger_and_always_loads(engine):
    state, sizes = language_model(experts=2), []
    options = {"engine": engine} if engine else {"dialect": "compressed-tensors"}
    for share in range(100, 15, -7):
        report = loadquant.plan(state, budget=f"{share}%", model_type="qwen3_moe", target="sm_90", **options)
        assert "engine-cannot-load" not in report.warning_codes
        assert (100 * report.bytes_after > share * report.bytes_before) == ("over-budget" in report.warning_codes)
        sizes.append(report.bytes_after)
    assert sizes == sorted(sizes, reverse=True) and sizes[-1] < sizes[0]


@pytest.mark.parametrize(
    ("engine", "name"), [("comfyui", "out.safetensors"), ("vllm", "out"), ("stable-diffusion.cpp", "out.gguf")]
)
def test_a_plan_gives_the_size_that_is_written(engine, name, tmp_path):
    source = tmp_path / "model" / "model.safetensors"
    folder_of(source.parent, language_model(), "llama")
    options = {"engine": engine, "budget": "45%", "target": "sm_90", "recipe": "all-linear"}
    planned = loadquant.plan(source, **options)
    assert loadquant.convert(source, tmp_path / name, **options).bytes_after == planned.bytes_after
    files = [path for path in (tmp_path / name, *(tmp_path / name).glob("*.safetensors")) if path.is_file()]
    assert 0 < sum(path.stat().st_size for path in files) - planned.bytes_after < 12_000


def test_a_narrower_format_that_fits_fewer_layers_is_not_the_smallest_plan():
    state = {name: random_weight(256, 264) for name in language_model() if "proj" in name}
    loose, tight = (loadquant.plan(state, engine="vllm", target="sm_86", budget=share) for share in ("60%", "30%"))
    assert tight.bytes_after <= loose.bytes_after and set(chosen(tight).values()) == {"int8"}


@pytest.mark.parametrize("requantize", [False, True])
@pytest.mark.parametrize("format", ["nvfp4", "int8", "fp8-block"])
def test_a_budget_never_enlarges_a_quantized_folder(dense, tmp_path, format, requantize):
    loadquant.convert(dense, tmp_path / "out", format=format)
    options = {"target": "sm_86", "requantize": requantize}
    assert loadquant.plan(tmp_path / "out", budget="100%", **options).converted == 0
    report = loadquant.plan(tmp_path / "out", budget="80%", **options)
    is_lowered = requantize and format != "nvfp4"
    assert report.bytes_after <= (0.8 if is_lowered else 1) * report.bytes_before
    assert (report.converted > 0, "over-budget" in report.warning_codes) == (is_lowered, not is_lowered)


def test_a_recipe_for_other_names_says_so():
    report = loadquant.plan(language_model(), recipe="llama-cpp", format="q4_k")
    assert report.note_codes == ["nothing-to-convert", "recipe-mismatch"]
    assert_mentions(report.notes[1], "llama.cpp")


def test_the_cause_is_not_the_machine_when_no_layer_is_selected():
    state = language_model()
    report = loadquant.plan(state, engine="pytorch", measured={}, held=dict.fromkeys(state, "it is a Conv1D"))
    assert report.note_codes == ["nothing-to-convert"]
    assert_mentions(report.notes[0], "Conv1D")


def test_kept_has_every_byte_that_stays_in_floats():
    report = loadquant.plan(language_model(), format="int8", exclude="o_proj", keep_first=1)
    layer = 2 * 256 * 256
    assert report.kept == {
        "excluded": 2 * layer,
        "first-blocks": 7 * layer,
        "not-a-matrix": 3 * 256 * 4,
        "not-in-recipe": 2 * 64 * 256,
    }


@pytest.mark.parametrize(
    ("engine", "target", "avoided"),
    [("comfyui", "sm_89", True), ("comfyui", "sm_90", False), ("comfyui-0.38", "sm_89", False)],
)
def test_the_old_w4a8_kernel_gets_no_row_that_exceeds_its_shared_memory(engine, target, avoided):
    state = manifests.load("flux2_dev").state_dict()
    formats = chosen(loadquant.plan(state, engine=engine, target=target, budget="1B"))
    assert ("w4a8" not in {format for name, format in formats.items() if state[name].shape[1] == 24576}) == avoided


def test_the_table_of_formats_says_what_a_plan_accepts(tmp_path):
    state = {"fc.weight": random_weight(256, 256)}
    for row in loadquant.formats():
        assert row["is_float"] == (row["bits"] > 8) == (row["dialects"] == [])
        assert (row["marker"] is not None) == ("comfy" in row["dialects"])
        for name in [] if row["is_float"] else [row["name"], *row["aliases"]]:
            profile = profile_for(tmp_path / "profile", state) if row["needs_profile"] else None
            report = loadquant.plan(
                state, recipe="all-linear", format=name, dialect=row["dialects"][0], profile=profile
            )
            assert chosen(report) == {"fc.weight": row["name"]}


def test_an_error_in_json_has_a_code(dense):
    error = json.loads(refusal("plan", dense, "--engine", "vllm", "--format", "w4a8", "--json"))["error"]
    assert (error["code"], error["tensor"]) == ("unsupported", None)
