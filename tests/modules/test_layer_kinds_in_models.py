"""Stacked experts, `Conv1D`, tied embeddings and convolutions in small transformers and diffusers models."""

import copy
import pickle

import accelerate
import diffusers
import peft
import pytest
import torch
import transformers
from sweeps import sampled
from tensors import relative_error
from torch_modules.module_checks import ERRORS, held_bytes, quantized_layers

import loadquant
from loadquant import ErrorCode, LoadquantConfig, LoadquantError
from loadquant._torch import _kitchen
from transformers_catalogue.small_models import LATENT_ATTENTION, Specimen

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
IDS = torch.arange(3, 15)[None]
DBRX = {
    "attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4},
    "ffn_config": {"ffn_hidden_size": 256, "moe_num_experts": 3, "moe_top_k": 3},
}
# One model for each way in which transformers stores or runs its experts.
MIXTURES = {
    "MixtralForCausalLM": {},
    "GraniteMoeForCausalLM": {},
    "GptOssForCausalLM": {},
    "Llama4ForCausalLM": {},
    "JetMoeForCausalLM": {"kv_channels": 64, "num_attention_heads": 6},
    "DbrxForCausalLM": DBRX,
    "AriaTextForCausalLM": {"moe_num_experts": 3, "moe_topk": 3},
    "NemotronHForCausalLM": {"layers_block_type": ["attention", "moe"], "moe_shared_expert_intermediate_size": 256},
    "LongcatFlashForCausalLM": LATENT_ATTENTION
    | {"expert_ffn_hidden_size": 256, "ffn_hidden_size": 256, "zero_expert_num": 1, "moe_topk": 4, "num_layers": 1},
}
SMALLEST = {"format": "int8-convrot", "budget": "1%", "target": "none"}


def build(name, **settings):
    model = Specimen("", name, MIXTURES.get(name, {}) | settings).build().float()
    for key, parameter in model.named_parameters():
        if key.endswith("_proj_bias"):
            parameter.data.normal_(std=0.02)
    return model


def stacks(model):
    return {name: layer for name, layer in quantized_layers(model).items() if hasattr(layer, "multiply")}


def expert_outputs(model):
    """Returns a list that receives the arguments and the output of each call of a module with experts."""
    calls = []
    for module in model.modules():
        if type(module).__name__.endswith("Experts"):
            module.register_forward_hook(lambda own, args, output: calls.append((own, args, output.clone())))
    return calls


@pytest.mark.parametrize(
    "name", [*sampled(MIXTURES, ["MixtralForCausalLM", "GptOssForCausalLM", "JetMoeForCausalLM"]), "GPT2LMHeadModel"]
)
@torch.no_grad()
def test_each_layout_loads_runs_saves_and_offloads(name, tmp_path):
    build(name, num_hidden_layers=1 + name.startswith(("Nemotron", "Longcat"))).save_pretrained(tmp_path / "source")
    load = getattr(transformers, name).from_pretrained
    source = load(tmp_path / "source")
    calls = expert_outputs(original := copy.deepcopy(source))
    expected, names = original(IDS).logits, {module: name for name, module in original.named_modules()}
    model = load(tmp_path / "source", quantization_config=LoadquantConfig(**SMALLEST))
    loadquant.quantize_model(source, **SMALLEST)
    output = model(IDS).logits
    assert held_bytes(model) < 0.3 * held_bytes(original) and relative_error(output, expected) < 0.04
    assert bool(calls) == bool(stacks(model)) == (name in MIXTURES)
    for module, args, result in calls:
        assert 0 < relative_error(model.get_submodule(names[module])(*args), result) < 0.03
    planned = loadquant.plan(tmp_path / "source", engine="pytorch", **SMALLEST)
    assert planned.bytes_after == pytest.approx(held_bytes(model), rel=0.01)

    model.save_pretrained(tmp_path / "saved")
    again, keys = load(tmp_path / "saved", output_loading_info=True)
    assert not any(keys.values()) and held_bytes(again) == held_bytes(model) == held_bytes(source)
    # Even unquantized, these models read weights outside the forward pass that loads them.
    is_whole = not name.startswith(("Llama4", "JetMoe", "Longcat"))
    for part in [model] if is_whole else [model.get_submodule(names[module]) for module, *_ in calls]:
        accelerate.cpu_offload(part, "cpu")
    for same in [source, again, pickle.loads(pickle.dumps(source)), model]:
        assert torch.equal(same(IDS).logits, output)


@pytest.mark.parametrize("format", ERRORS)
@torch.no_grad()
def test_only_the_chosen_experts_are_read(format, monkeypatch):
    experts = build("GptOssForCausalLM", num_local_experts=5, num_hidden_layers=1).model.layers[0].mlp.experts
    arguments = torch.randn(3, 128), torch.tensor([[3, 1], [1, 3], [3, 4]]), torch.rand(3, 2)
    expected, weight, real, read = experts(*arguments), experts.down_proj.clone(), _kitchen.expert_of, []
    assert loadquant.quantize_model(experts, format=format, target="none").converted == 2
    assert relative_error(experts.down_proj.weight.clone(), weight) < ERRORS[format]
    monkeypatch.setattr(_kitchen, "expert_of", lambda parts, expert: read.append(expert) or real(parts, expert))
    assert 0 < relative_error(experts(*arguments), expected) < 1.6 * ERRORS[format] and read == [1, 3, 4] * 2


@pytest.mark.parametrize("name", ["GptOssForCausalLM", "Llama4ForCausalLM", "GPT2LMHeadModel"])
@pytest.mark.parametrize("exclude", [None, "*down_proj"])
def test_gradients_pass_through(name, exclude):
    def gradient(model):
        inputs = torch.randn(1, 6, 128, generator=torch.Generator().manual_seed(0), requires_grad=True)
        return torch.autograd.grad(model(inputs_embeds=inputs / 50).logits.square().sum(), inputs)[0]

    model = build(name, num_hidden_layers=1, **({"num_experts_per_tok": 1} if "Llama" in name else {}))
    expected = gradient(model)
    loadquant.quantize_model(model, **SMALLEST, exclude=exclude)
    assert 0 < relative_error(gradient(model), expected) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "exclude"),
    [
        ("MixtralForCausalLM", None),
        ("MixtralForCausalLM", "*down_proj"),
        ("Llama4ForCausalLM", None),
        ("GPT2LMHeadModel", None),
    ],
)
@torch.no_grad()
def test_it_compiles_as_one_graph(name, exclude):
    model = build(name, num_hidden_layers=1)
    loadquant.quantize_model(model, **SMALLEST, exclude=exclude)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert relative_error(compiled(IDS, use_cache=False).logits, model(IDS).logits) < 0.01


@pytest.mark.parametrize(
    ("name", "targets"),
    [("GPT2LMHeadModel", ["c_attn", "wte", "lm_head"]), ("GptOssForCausalLM", ["q_proj"])],
)
def test_a_lora_trains(name, targets):
    model = build(name, num_hidden_layers=1)
    loadquant.quantize_model(model, **SMALLEST)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=targets))
    optimizer, losses = torch.optim.Adam([it for it in model.parameters() if it.requires_grad], lr=0.01), []
    for _ in range(8):
        optimizer.zero_grad()
        losses.append(model(IDS, labels=IDS).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.99 * losses[0]
    model.tie_weights()


EXPERT_ADAPTERS = {
    "MixtralForCausalLM": {"target_modules": ["w1", "w2", "w3"]},
    "GptOssForCausalLM": {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
    "Llama4ForCausalLM": {"target_modules": ["down_proj"], "target_parameters": ["experts.gate_up_proj"]},
    "JetMoeForCausalLM": {"target_modules": [], "target_parameters": ["input_linear.weight"]},
}


@pytest.mark.parametrize("name", sampled(EXPERT_ADAPTERS, ["MixtralForCausalLM", "Llama4ForCausalLM"]))
def test_a_lora_on_the_experts_does_what_it_does_unquantized(name, tmp_path):
    source = build(name, num_hidden_layers=1)
    model, unadapted = copy.deepcopy(source), source(IDS).logits.detach()
    adapted = peft.get_peft_model(
        source, peft.LoraConfig(**EXPERT_ADAPTERS[name], init_lora_weights=False, lora_alpha=32)
    )
    adapted.save_pretrained(tmp_path)
    expected = adapted(IDS).logits
    loadquant.quantize_model(model, **SMALLEST)
    in_transformers = copy.deepcopy(model)
    in_transformers.load_adapter(tmp_path)
    model = peft.PeftModel.from_pretrained(model, tmp_path, is_trainable=True)
    for output in [in_transformers(IDS).logits, model(IDS).logits]:
        assert (
            relative_error(output.detach(), expected.detach()) < 0.04 < relative_error(unadapted, expected.detach()) / 3
        )

    def gradient(module):
        trained = [it for _, it in sorted(module.named_parameters()) if it.requires_grad]
        return torch.cat([it.flatten() for it in torch.autograd.grad(module(IDS, labels=IDS).loss, trained)])

    assert relative_error(gradient(model), gradient(adapted)) < 0.1
    with pytest.raises(LoadquantError) as refusal:
        model.merge_and_unload()
    assert refusal.value.code == ErrorCode.UNSUPPORTED


@torch.no_grad()
def test_a_tie_survives_saving_with_or_without_the_head(tmp_path):
    build("LlamaForCausalLM", tie_word_embeddings=True, num_hidden_layers=1).model.save_pretrained(tmp_path / "source")
    model = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "source")
    base = transformers.AutoModel.from_pretrained(tmp_path / "source", quantization_config=LoadquantConfig(**SMALLEST))
    base.save_pretrained(tmp_path / "base")
    loadquant.quantize_model(model, **SMALLEST)
    model.save_pretrained(tmp_path / "whole")
    for folder in ["base", "whole"]:
        again = type(model).from_pretrained(tmp_path / folder)
        again.tie_weights()
        assert again.lm_head.packed is again.model.embed_tokens.packed
        assert torch.equal(again(IDS).logits, model(IDS).logits)
    assert torch.equal(transformers.AutoModel.from_pretrained(tmp_path / "whole")(IDS)[0], base(IDS)[0])


@pytest.mark.parametrize("exclude", [None, "lm_head", "embed_tokens"])
@pytest.mark.parametrize("differs", [False, True])
@torch.no_grad()
def test_a_head_that_is_stored_despite_a_tie_keeps_its_own_values(differs, exclude, tmp_path):
    source = build("LlamaForCausalLM", num_hidden_layers=1, tie_word_embeddings=False)
    if not differs:
        source.lm_head.weight.copy_(source.model.embed_tokens.weight)
    source.save_pretrained(tmp_path / "source")
    config = LoadquantConfig(**SMALLEST, exclude=exclude)
    model = type(source).from_pretrained(tmp_path / "source", tie_word_embeddings=True, quantization_config=config)
    model.save_pretrained(tmp_path / "saved")
    for same in [model, type(source).from_pretrained(tmp_path / "saved")]:
        assert relative_error(same(IDS).logits, source(IDS).logits) < 0.04
        assert held_bytes(same) == pytest.approx(model.loadquant_report.bytes_after, rel=0.005)


@torch.no_grad()
def test_each_expert_is_calibrated_on_its_own_inputs(tmp_path):
    torch.manual_seed(0)
    experts = build("GptOssForCausalLM", num_local_experts=5, num_hidden_layers=1).model.layers[0].mlp.experts
    mixings, path = torch.randn(5, 4, 128), tmp_path / "profile.safetensors"

    def run(module, expert, count, inputs=None):
        inputs = torch.randn(count, 4) @ mixings[expert] if inputs is None else inputs
        return module(inputs, torch.full((count, 1), expert), torch.ones(count, 1))

    # The last three experts see too few tokens to learn from, and later get other inputs.
    for counts in [{0: 600, 2: 3}, {1: 600, 3: 40}]:
        with loadquant.record(experts, add_to=path) as profile:
            for expert, count in counts.items():
                run(experts, expert, count)
        profile.save(path)
    assert "forward" not in vars(experts)
    plain, calibrated = copy.deepcopy(experts), copy.deepcopy(experts)
    loadquant.quantize_model(plain, format="w4a8", target="none")
    assert loadquant.quantize_model(calibrated, format="w4a8", target="none", profile=path).profile["guided"] == 2
    ratios = []
    for expert in range(5):
        inputs = torch.randn(64, 4) @ mixings[expert] if expert < 2 else torch.randn(64, 128)
        ours, theirs, expected = (run(module, expert, 64, inputs) for module in (calibrated, plain, experts))
        ratios.append(relative_error(ours, expected) / relative_error(theirs, expected))
    assert max(ratios[:2]) < 0.6 and ratios[2:] == pytest.approx([1, 1, 1], abs=0.001)


@pytest.mark.parametrize(
    "name", sampled(["GPT2LMHeadModel", *list(MIXTURES)[:6]], ["GPT2LMHeadModel", "DbrxForCausalLM"])
)
@pytest.mark.parametrize("is_quantized", [False, True])
@torch.no_grad()
def test_a_profile_covers_every_layer_that_has_inputs(name, is_quantized):
    model = build(name, num_hidden_layers=1)
    recorded = copy.deepcopy(model)
    if is_quantized:
        loadquant.quantize_model(recorded, **SMALLEST)
    expected = recorded(IDS).logits
    with loadquant.record(recorded) as profile:
        assert relative_error(recorded(IDS).logits, expected) < 1e-4
    report = loadquant.quantize_model(model, **SMALLEST, profile=profile)
    assert report.profile["lacking"] == 0 and report.profile["guided"] >= report.converted - 1


@torch.no_grad()
def test_a_unet_fits_its_budget_is_saved_and_is_offloaded(tmp_path):
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2, "layers_per_block": 1}
    source, inputs = diffusers.UNet2DModel(8, block_out_channels=[64, 64], **blocks), (torch.randn(1, 3, 8, 8), 5)
    source.save_pretrained(tmp_path / "source")
    options = {"budget": "35%", "target": "none"}
    model = type(source).from_pretrained(tmp_path / "source", quantization_config=LoadquantConfig(**options))
    output, share = model(*inputs).sample, held_bytes(model) / held_bytes(source)
    assert share <= 0.35 and 0 < relative_error(output, source(*inputs).sample) < 0.03
    planned = loadquant.plan(tmp_path / "source", engine="pytorch", **options)
    assert planned.bytes_after == model.loadquant_report.bytes_after
    model.save_pretrained(tmp_path / "saved")
    model.enable_group_offload(torch.device("cpu"), offload_type="leaf_level", offload_to_disk_path=str(tmp_path))
    for same in [model, type(source).from_pretrained(tmp_path / "saved")]:
        assert torch.equal(same(*inputs).sample, output)
