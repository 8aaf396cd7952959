"""Describes what programs and saved workflows rely on, as plain data.

`python tests/released/surface.py FOLDER` records it for a release, with a converted file in every layout. It needs
COMFYUI, for the nodes.
"""

import inspect
import json
import re
import sys
import tempfile
from pathlib import Path

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("python", "comfyui")]

from checkpoints import run
from safetensors.torch import load_file, save_file
from tensors import random_weight

import loadquant

ENGINE_FORMATS = ["fp8-channel", "fp8-block", "mxfp8", "nvfp4", "mxfp4", "int8"]
LAYOUTS = {
    "comfy": ["fp8", "fp8-e5m2", "mxfp8", "nvfp4", "int8", "int8-convrot", "int4-convrot"],
    "comfy-legacy": ["fp8"],
    "compressed-tensors": ENGINE_FORMATS,
    "modelopt": ENGINE_FORMATS,
    "ggml": ["nvfp4", "mxfp4"],
}


def parameters(function):
    """Each parameter's name, kind and default, in order."""
    described = inspect.signature(function).parameters.values()
    return [f"{p.name} {p.kind.name}" + ("" if p.default is p.empty else f" = {p.default!r}") for p in described]


def python_surface():
    public = {name: getattr(loadquant, name) for name in loadquant.__all__}
    functions = {name: parameters(value) for name, value in public.items() if inspect.isfunction(value)}
    functions["LoadquantError"] = parameters(loadquant.LoadquantError.__init__)
    classes = {
        name: sorted(member for member in {*vars(value), *inspect.get_annotations(value)} if member[0] != "_")
        for name, value in public.items()
        if inspect.isclass(value)
    }
    return {"functions": functions, "classes": classes, "codes": {code.name: code for code in loadquant.ErrorCode}}


def command_surface():
    """Each subcommand's arguments in order, and its flags, with `=` after those that take a value."""
    commands = {}
    for name in re.findall(r"^  (?!help)([a-z]+) ", run("--help").stdout, flags=re.MULTILINE):
        usage = run(name, "-h").stdout
        flags = re.findall(r"^ +(?:-\w, )?(--[\w-]+)( <)?", usage, flags=re.MULTILINE)
        arguments = re.findall(r"^  ([<\[][A-Z]+[>\]])", usage, flags=re.MULTILINE)
        commands[name] = {"arguments": arguments, "flags": [flag + "=" * bool(value) for flag, value in flags]}
    return commands


def answer_keys(source):
    report = loadquant.plan(source, recipe="all-linear", format="fp8", target="none").to_dict()
    answers = {"report": report, "layer": report["layers"][0], "work": report["work"]}
    answers |= {"inspect": loadquant.inspect(source).to_dict(), "probe": loadquant.probe().to_dict()}
    return {name: list(answer) for name, answer in answers.items()}


def node_surface():
    """Each node's inputs in the order in which a workflow stores their values, and its outputs."""
    import nodes

    def describe(section, name, kind, options):
        is_choice = isinstance(kind, list)
        choices = [choice for choice in kind if not choice.endswith(".safetensors")] if is_choice else []
        fields = {key: options[key] for key in ("default", "min", "max") if key in options}
        return {"name": name, "section": section, "type": "choice" if is_choice else kind, "choices": choices, **fields}

    return {
        name: {
            "inputs": [
                describe(section, input_name, *specification)
                for section, inputs in node.INPUT_TYPES().items()
                for input_name, specification in inputs.items()
            ],
            "outputs": list(node.RETURN_TYPES),
        }
        for name, node in nodes.NODE_CLASS_MAPPINGS.items()
        # A twin is in no saved workflow, and its inputs are those of a stock loader.
        if name.startswith("Loadquant") and not name.startswith("LoadquantBehind")
    }


def convert(source, output, dialect, format):
    """Writes one layout of the folder `source`. Returns the file that holds the weights."""
    options = {"recipe": "all-linear", "dialect": dialect, "format": format, "target": "none"}
    if dialect in ("compressed-tensors", "modelopt"):
        loadquant.convert(source, output, **options)
        return output / "model.safetensors"
    output = output.with_suffix(".safetensors")
    if dialect == "ggml":
        state = load_file(source / "model.safetensors")
        loadquant.quantize_state_dict(state, **options)
        save_file(state, output)
    else:
        loadquant.convert(source, output, **options)
    return output


def record(folder):
    import startup

    source = folder / "files/source"
    source.mkdir(parents=True)
    # The least that every layout takes: ModelOpt's tiles are 128 by 128.
    state = {"fc.weight": random_weight(128, 128), "fc.bias": random_weight(128)}
    save_file(state, source / "model.safetensors", {"kept": "yes"})
    (source / "config.json").write_text('{"model_type": "toy"}\n')
    for dialect, formats in LAYOUTS.items():
        for format in formats:
            convert(source, folder / f"files/{dialect}_{format}", dialect, format)
    with tempfile.TemporaryDirectory() as base:
        startup.start_in_this_process(base)
        surface = {"python": python_surface(), "commands": command_surface(), "nodes": node_surface()}
    surface |= {"keys": answer_keys(source), "recipes": [recipe["name"] for recipe in loadquant.recipes()]}
    (folder / "surface.json").write_text(json.dumps(surface, indent=1) + "\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
