"""Describes the documented interface that programs and saved workflows rely on, as plain data."""

import inspect
import re
from pathlib import Path

from checkpoints import run

import loadquant

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))


def parameters(function):
    """Each parameter's name, kind and default, in order."""
    described = inspect.signature(function).parameters.values()
    return [f"{p.name} {p.kind.name}" + ("" if p.default is p.empty else f" = {p.default!r}") for p in described]


def members(kind):
    annotated = {name for base in kind.__mro__ for name in inspect.get_annotations(base)}
    return sorted(member for member in {*vars(kind), *annotated} if member[0] != "_")


def python_surface():
    public = {name: getattr(loadquant, name) for name in loadquant.__all__}
    return {
        "functions": {name: parameters(value) for name, value in public.items() if inspect.isfunction(value)},
        "classes": {name: members(value) for name, value in public.items() if inspect.isclass(value)},
        "codes": {code.name: code for code in loadquant.ErrorCode},
    }


def command_surface():
    """Each subcommand's arguments in order, and its flags, with `=` after those that take a value."""
    commands = {}
    for name in re.findall(r"^  (?!help)([a-z]+) ", run("--help").stdout, flags=re.MULTILINE):
        usage = run(name, "-h").stdout
        flags = re.findall(r"^ +(?:-\w, )?(--[\w-]+)( <)?", usage, flags=re.MULTILINE)
        flags += re.findall(r"\[alias(?:es)?: (--[\w-]+)()\]", usage)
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
        choices = [choice for choice in kind if not choice.endswith((".safetensors", ".gguf"))] if is_choice else []
        fields = {key: options[key] for key in ("default", "min", "max") if key in options}
        return {"name": name, "section": section, "type": "choice" if is_choice else kind, "choices": choices, **fields}

    return {
        name: {
            "inputs": [
                describe(section, input_name, *specification)
                for section, inputs in node.INPUT_TYPES().items()
                if section != "hidden"  # A workflow stores no value for these.
                for input_name, specification in inputs.items()
            ],
            "outputs": list(node.RETURN_TYPES),
        }
        for name, node in nodes.NODE_CLASS_MAPPINGS.items()
        # The switch's hidden loaders have the inputs of a stock loader, which are ComfyUI's to change.
        if name.startswith("Loadquant") and not name.startswith("LoadquantBehind")
    }


def assert_calls_still_bind(old, new):
    """Compares two results of `parameters`."""
    positional = [parameter for parameter in old if "POSITIONAL" in parameter]
    assert new[: len(positional)] == positional and set(old) <= set(new)
    assert [parameter for parameter in set(new) - set(old) if " = " not in parameter] == []
