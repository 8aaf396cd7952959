"""Flux, Wan and Qwen-Image, as diffusers loads, offloads, compiles, adapts and saves them."""

import copy
from itertools import product

import accelerate
import diffusers
import peft
import pytest
import torch
import transformers
from diffusion_models import DIFFUSION, FLUX
from refusals import refused
from safetensors.torch import load_file, save_file
from sweeps import sampled
from tensors import chosen, relative_error
from torch_modules.module_checks import ERRORS, quantized_layers

import loadquant
from loadquant import ErrorCode, LoadquantConfig

# A load warns if its report has a warning, or if it converts nothing.
pytestmark = pytest.mark.filterwarnings("error::UserWarning:loadquant")

# Only a small share of one layer's error reaches a model's output. Wrong weights give 0.08, 0.15 and 0.04.
ERROR_SHARES = {"flux": 0.09, "wan": 0.14, "qwen-image": 0.04}
BF16_ERROR = 0.006


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Each small diffusion model, saved in BF16."""
    root = tmp_path_factory.mktemp("models")
    for name, model in DIFFUSION.items():
        model.build().bfloat16().save_pretrained(root / name)
    return {name: root / name for name in DIFFUSION}


def quantized_flux(folders, format):
    model = FLUX.load(folders["flux"], quantization_config=LoadquantConfig(format))
    assert len(quantized_layers(model)) >= 20
    return model


@pytest.fixture(params=sampled(["int8-convrot", "nvfp4"], ["int8-convrot"]))
def flux(folders, request):
    return quantized_flux(folders, request.param)


@pytest.mark.parametrize(
    ("name", "format"), sampled(product(DIFFUSION, ERRORS), [("flux", "nvfp4"), ("wan", "fp8"), ("qwen-image", "w4a8")])
)
def test_each_model_runs_in_each_format_by_either_route_and_is_saved(folders, tmp_path, name, format):
    kind, dtype = DIFFUSION[name], torch.bfloat16
    model = kind.load(folders[name], dtype)
    expected, options = kind.run(model, dtype), {"format": format, "target": "none"}
    report = loadquant.quantize_model(model, **options)
    output = kind.run(model, dtype)
    assert report.converted >= 20 and not report.warnings and report.bytes_after < 0.7 * report.bytes_before
    assert 0 < relative_error(output, expected) < BF16_ERROR + ERROR_SHARES[name] * ERRORS[format]

    loaded = kind.load(folders[name], dtype, quantization_config=LoadquantConfig(**options))
    assert loaded.loadquant_report.converted == len(quantized_layers(loaded)) == report.converted
    assert torch.equal(kind.run(loaded, dtype), output)
    (loaded if name == "wan" else model).save_pretrained(tmp_path, max_shard_size="1MB")
    assert torch.equal(kind.run(kind.load(tmp_path, dtype), dtype), output)


@pytest.mark.slow
@pytest.mark.parametrize("backend", sampled(["aot_eager", "inductor"], ["aot_eager"]))
def test_a_model_compiles_without_graph_breaks(flux, backend):
    torch.compiler.reset()
    expected = FLUX.run(flux)
    flux.transformer_blocks[0].compile(backend=backend, fullgraph=True)
    assert relative_error(FLUX.run(flux), expected) < 0.003


def test_a_hooked_layer_multiplies_with_the_kernel():
    plain, inputs = torch.nn.Linear(256, 256), torch.randn(5, 256)
    hooked = accelerate.hooks.add_hook_to_module(copy.deepcopy(plain), accelerate.hooks.ModelHook())
    for layer in [plain, hooked]:
        assert loadquant.quantize_model(layer, format="int8-convrot").converted == 1
    assert torch.equal(hooked(inputs), plain(inputs))


@pytest.mark.parametrize("way", ["sequential", "groups", "groups on disk"])
def test_a_quantized_model_can_be_offloaded(flux, tmp_path, way):
    expected, cpu = FLUX.run(flux), torch.device("cpu")
    if way == "sequential":
        accelerate.cpu_offload(flux, cpu)
        assert all(layer.packed.is_meta for layer in quantized_layers(flux).values())
    else:
        folder = str(tmp_path) if "disk" in way else None
        flux.enable_group_offload(cpu, cpu, "leaf_level", offload_to_disk_path=folder)
    assert torch.equal(FLUX.run(flux), expected) and torch.equal(FLUX.run(flux), expected)


def test_a_model_that_is_offloaded_first_is_refused(folders, tmp_path):
    model, cpu = FLUX.load(folders["flux"]), torch.device("cpu")
    model.enable_group_offload(cpu, cpu, "leaf_level", offload_to_disk_path=str(tmp_path))
    with refused(ErrorCode.UNSUPPORTED, "time_text_embed"):
        loadquant.quantize_model(model, format="int8")


def test_a_single_file_is_converted_as_a_folder_is(flux, folders):
    [path] = folders["flux"].glob("*.safetensors")
    config = flux.hf_quantizer.quantization_config
    model = FLUX.kind.from_single_file(str(path), config=str(folders["flux"]), quantization_config=config)
    assert torch.equal(FLUX.run(model), FLUX.run(flux))


def add_lora(model, **more):
    torch.manual_seed(2)
    model.add_adapter(
        peft.LoraConfig(r=8, lora_alpha=32, target_modules=["to_v", "proj_mlp"], init_lora_weights=False, **more)
    )
    return model


@pytest.mark.parametrize("more", [{}, {"use_dora": True}], ids=["lora", "dora"])
def test_a_lora_applies_and_fusing_it_names_the_layer(flux, folders, more):
    base, expected = FLUX.run(flux), FLUX.run(add_lora(FLUX.load(folders["flux"]), **more))
    adapted = FLUX.run(add_lora(flux, **more))
    assert relative_error(adapted, expected) < 0.3 * relative_error(base, expected)
    for safe_fusing in [False, True]:
        with refused(ErrorCode.UNSUPPORTED, "quantize_model", tensor="transformer_blocks.0.attn.to_v.weight"):
            flux.fuse_lora(safe_fusing=safe_fusing)
        assert torch.equal(FLUX.run(flux), adapted)


def test_a_lora_loaded_before_quantizing_is_kept(folders):
    model = add_lora(FLUX.load(folders["flux"]))
    loadquant.quantize_model(model, format="int8-convrot")
    later = add_lora(quantized_flux(folders, "int8-convrot"))
    assert torch.equal(FLUX.run(model), FLUX.run(later))


def test_fused_projections_have_the_decoded_weights(flux):
    expected = FLUX.run(flux)
    flux.fuse_qkv_projections()
    assert flux.transformer_blocks[0].attn.fused_projections
    assert relative_error(FLUX.run(flux), expected) < 0.002


def test_a_saved_model_that_lacks_a_layer_is_refused(flux, tmp_path):
    flux.save_pretrained(tmp_path)
    [path] = tmp_path.glob("*.safetensors")
    lacking = "transformer_blocks.1.attn.to_q.packed"
    state = {key: tensor.clone() for key, tensor in load_file(path).items() if key != lacking}
    save_file(state, path)
    with refused(ErrorCode.INVALID_FILE, tensor=lacking):
        FLUX.load(tmp_path)


@pytest.fixture(scope="module")
def pipeline_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipeline")
    torch.manual_seed(0)
    t5 = transformers.T5Config(vocab_size=64, d_model=256, d_kv=64, d_ff=512, num_layers=2, num_heads=4)
    vae = diffusers.AutoencoderKL(block_out_channels=(256,), latent_channels=4, shift_factor=0.0, layers_per_block=1)
    parts = {"transformer": FLUX.build(), "text_encoder_2": transformers.T5EncoderModel(t5), "vae": vae}
    absent = dict.fromkeys(["text_encoder", "tokenizer", "tokenizer_2"])
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    diffusers.FluxPipeline(scheduler=scheduler, **parts, **absent).save_pretrained(folder)
    return folder


def load_pipeline(folder, config=None):
    absent = dict.fromkeys(["text_encoder", "tokenizer", "tokenizer_2"])
    return diffusers.FluxPipeline.from_pretrained(folder, quantization_config=config, **absent)


def image(pipeline):
    text = pipeline.text_encoder_2(torch.arange(8)[None])[0]
    sizes = {"height": 8, "width": 8, "num_inference_steps": 2, "output_type": "pt"}
    prompt = {"prompt_embeds": text, "pooled_prompt_embeds": torch.ones(1, 32)}
    return pipeline(**prompt, **sizes, generator=torch.Generator().manual_seed(0)).images


def converted_parts(pipeline):
    modules = {name: part for name, part in pipeline.components.items() if isinstance(part, torch.nn.Module)}
    return {name for name, part in modules.items() if quantized_layers(part)}


def test_a_whole_pipeline(pipeline_folder, tmp_path):
    pipeline = load_pipeline(pipeline_folder, LoadquantConfig("int8-convrot")).to("cpu")
    assert converted_parts(pipeline) == {"transformer", "text_encoder_2"}
    result = image(pipeline)
    assert 0 < relative_error(result, image(load_pipeline(pipeline_folder))) < 0.001
    pipeline.save_pretrained(tmp_path)
    assert torch.equal(image(load_pipeline(tmp_path)), result)


def test_parts_of_a_pipeline(pipeline_folder):
    one = load_pipeline(pipeline_folder, LoadquantConfig("fp8", components="transformer"))
    assert converted_parts(one) == {"transformer"}
    mapping = {"transformer": LoadquantConfig("fp8"), "text_encoder_2": LoadquantConfig("w4a8")}
    each = load_pipeline(pipeline_folder, diffusers.PipelineQuantizationConfig(quant_mapping=mapping))
    formats = {name: set(chosen(each.components[name].loadquant_report).values()) for name in mapping}
    assert formats == {"transformer": {"fp8"}, "text_encoder_2": {"w4a8"}}


def test_a_load_that_converts_nothing_says_why_and_is_saved_as_a_float_model(folders, tmp_path):
    with pytest.warns(UserWarning, match="FluxTransformer2DModel") as warnings:
        model = FLUX.load(folders["flux"], quantization_config=LoadquantConfig(target="none"))
    report = model.loadquant_report
    assert report.notes[report.note_codes.index("no-format")] in str(warnings.pop(UserWarning).message)
    model.save_pretrained(tmp_path)
    assert FLUX.load(tmp_path, quantization_config=LoadquantConfig("int8")).loadquant_report.converted >= 20
