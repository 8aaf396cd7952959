"""Records a release: `python tests/released/record.py FOLDER`, with that release's package and build, and COMFYUI set.

FOLDER gets the documented interface, and one file of each kind that the release added. For the next release, replace
what is listed here by what that one adds.
"""

import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("python", "comfyui")]

import recorded_models
import surface
import torch
from safetensors.torch import load_file, save_file

import loadquant

CHECKOUT = Path(loadquant.__file__).parents[3]
LAYOUTS = [f"comfy_w{bits}a8" for bits in (3, 4, 5, 6)]
LAYOUTS += [f"gguf_{format}" for format in ("q8_0", "q6_k", "q5_k", "q4_k", "q4_0", "mxfp4")]
LAYOUTS += ["ggml_q4_k", "ggml_nvfp4", "comfy_fp8+profile", "comfy-legacy_fp8+profile"]
LAYOUTS += [f"{name}_{format}+profile" for name in ("compressed-tensors", "modelopt") for format in ("fp8", "nvfp4")]


def record_files(folder):
    model, source = recorded_models.Source().bfloat16(), folder / "files/source"
    source.mkdir(parents=True)
    save_file(model.state_dict(), source / "model.safetensors", {"kept": "yes"})
    (source / "config.json").write_text('{"model_type": "toy"}\n')
    with loadquant.record(model.float()) as profile:
        model(recorded_models.correlated_inputs())
    profile.save(folder / "profile.safetensors")
    for layout in LAYOUTS:
        recorded_models.convert(source, folder / "files" / layout, layout)


def record_modules(folder, source):
    import diffusers
    import transformers

    folder.mkdir()
    layers = recorded_models.layer_in_each_format(source)
    torch.save(layers, folder / "pickled.pt")
    save_file(layers.state_dict(), folder / "state_dict.safetensors")
    expected = {format: layer(recorded_models.correlated_inputs(4)).detach() for format, layer in layers.items()}

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, **sizes))
    sizes = {"num_attention_heads": 1, "attention_head_dim": 32, "num_layers": 1, "sample_size": 8}
    dit = diffusers.DiTTransformer2DModel(num_embeds_ada_norm=2, **sizes)
    models = [("transformers", llama, recorded_models.run_llama), ("diffusers", dit, recorded_models.run_dit)]
    for name, model, run in models:
        with tempfile.TemporaryDirectory() as plain:
            model.save_pretrained(plain)
            config = loadquant.LoadquantConfig("int8", recipe="all-linear", target="none")
            quantized = type(model).from_pretrained(plain, quantization_config=config)
            quantized.save_pretrained(folder / name)
            expected[name] = run(quantized)
        # diffusers saves the folder that it loaded from.
        config = folder / name / "config.json"
        config.write_text(re.sub(r' *"_name_or_path": .*\n', "", config.read_text()))
    save_file({name: output.contiguous() for name, output in expected.items()}, folder / "outputs.safetensors")


def record_comfyui(folder):
    """Returns the nodes' interface."""
    import startup

    startup.NODES = CHECKOUT / "bindings/comfyui"
    shutil.copytree(CHECKOUT / "example_workflows", folder / "workflows")
    settings = {"Loadquant.Format": "int8-convrot", "Loadquant.Budget": "12", "Loadquant.CacheGB": 40}
    (folder / "comfy.settings.json").write_text(json.dumps(settings, indent=4) + "\n")
    with tempfile.TemporaryDirectory() as base:
        startup.start_in_this_process(base)
        from graph import nodes_module

        # The API prompt that an image keeps when the switch is on.
        switch, loaders = nodes_module("switch"), list(nodes_module("proxies").LOADERS)
        prompt = {name: {"class_type": name, "inputs": {}} for name in loaders}
        prompt = switch.rewritten(prompt, switch.read({}, settings), loaders)
        (folder / "prompt.json").write_text(json.dumps(prompt, indent=1) + "\n")
        return surface.node_surface()


def documented(names):
    pages = [*CHECKOUT.glob("docs/*.md"), CHECKOUT / "include/loadquant.h"]
    text = "".join(page.read_text() for page in pages)
    return [name for name in names if re.search(rf'[`".]{name}[`"(.]|^ \*   (\w+, )?{name}\b', text, re.MULTILINE)]


def record(folder):
    torch.manual_seed(0)
    record_files(folder)
    record_modules(folder / "modules", load_file(folder / "files/source/model.safetensors"))
    shutil.copy(CHECKOUT / "include/loadquant.h", folder)
    python = surface.python_surface()
    python["classes"] |= {name: documented(names) for name, names in python["classes"].items() if name != "ErrorCode"}
    described = {
        "python": python,
        "config": surface.parameters(loadquant.LoadquantConfig),
        "commands": surface.command_surface(),
        "nodes": record_comfyui(folder / "comfyui"),
        "keys": {name: documented(keys) for name, keys in surface.answer_keys(folder / "files/source").items()},
        "recipes": [recipe["name"] for recipe in loadquant.recipes()],
    }
    (folder / "surface.json").write_text(json.dumps(described, indent=1) + "\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]).resolve())
