"""Asks SGLang's matchers how many bits a layer has, under the name that SGLang has for it."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from .source import Classes, Namespace

# Layers that SGLang fuses even if the model's class does not declare them.
USUAL_FUSIONS = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
EXPERT_LAYERS = ["gate_proj", "up_proj", "down_proj"]


class ColumnParallelLinear:
    """The matchers also look at the name of a layer's class."""


class Sglang:
    def __init__(self, package: Path) -> None:
        self.names = Namespace()
        models, quantization = package / "srt/models", package / "srt/layers/quantization"
        config = quantization / "compressed_tensors/compressed_tensors.py"
        self.names.take(package / "srt/model_loader/auto_loader.py", "WeightsMapper")
        self.names.take(quantization / "utils.py", "_FALLBACK_FUSED_SHARDS")
        self.names.take_functions(config.with_name("utils.py"))
        methods = ["get_scheme_dict", "apply_weight_name_mapper"]
        self.names.take(config, *(f"CompressedTensorsConfig.{name}" for name in methods))
        self.rename_compressed_tensors = self.names["apply_weight_name_mapper"]
        methods = ["is_layer_excluded", "apply_weight_name_mapper"]
        modelopt = ["_compile_exclusion_pattern", *(f"ModelOptQuantConfig.{name}" for name in methods)]
        self.names.take(quantization / "modelopt_quant.py", *modelopt)
        self.classes = Classes(models.glob("**/*.py"), self.names)
        texts = (path.read_text(encoding="utf-8") for path in models.glob("**/*.py"))
        entries = (found for text in texts for found in re.findall(r"^EntryClass = (\[[^]]*|\w+)", text, re.MULTILINE))
        self.registered = {name for entry in entries for name in re.findall(r"\w+", entry)}

    def class_for(self, class_name: str) -> str | None:
        """Returns SGLang's class for a transformers model, with the same head or a different one."""
        family = re.split("For|LMHead", class_name)[0]
        others = [name for name in self.registered if re.fullmatch(rf"{family}(For\w+|Model|LMHeadModel)", name)]
        return next((name for name in [class_name, *others] if name in self.registered), None)

    def matcher(self, model_class: str, config: dict[str, Any]) -> Callable[[str], set[int | None]]:
        """A function from a weight's key to SGLang's answers: one, or one for each layer of an expert."""
        mapper = self.classes.attribute(model_class, "hf_to_sglang_mapper") or self.names["WeightsMapper"]()
        fusions = self.classes.attribute(model_class, "packed_modules_mapping") or {}
        groups = config["config_groups"].values()
        bits = {target: group["weights"]["num_bits"] for group in groups for target in group["targets"]}
        ours = SimpleNamespace(
            target_scheme_map={target: {"format": "ours", "bits": count} for target, count in bits.items()},
            **dict.fromkeys(["ignore", "exclude_modules"], config["ignore"]),
            packed_modules_mapping=fusions,
            **{"kv_cache_scheme": None, "sparsity_scheme_map": {}, "sparsity_ignore_list": []},
            _loaded_scheme_key=bits.get,
        )
        is_modelopt = config["quant_method"] == "modelopt"
        # SGLang rewrites the config to its own layer names.
        (self.names["apply_weight_name_mapper"] if is_modelopt else self.rename_compressed_tensors)(ours, mapper)

        def bits_of(name: str) -> int | None:
            if is_modelopt:
                return None if self.names["is_layer_excluded"](ours, name) else int(bits["Linear"])
            scheme = self.names["get_scheme_dict"](ours, ColumnParallelLinear(), name)
            return None if scheme is None else int(scheme["bits"])

        def answers(key: str) -> set[int | None]:
            name = (mapper._map_name(key) or key).removesuffix(".weight")
            if expert := re.fullmatch(r"(.*\.experts)\.(\d+\.)?\w+", name):
                asked = [expert[1]] if is_modelopt else [f"{expert[1]}.0.{layer}" for layer in EXPERT_LAYERS]
            else:
                parent, _, leaf = name.rpartition(".")
                fused = next((fused for fused, parts in (USUAL_FUSIONS | fusions).items() if leaf in parts), leaf)
                asked = [f"{parent}.{fused}".lstrip(".")]
            return set(map(bits_of, asked))

        return answers
