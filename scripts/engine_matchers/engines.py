"""Asks an engine's matchers whether a layer is quantized, under the name that the engine has for it."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from .source import Classes, Namespace

# Layers that an engine fuses even if the model's class does not declare them.
USUAL_FUSIONS = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
EXPERT_LAYERS = ["gate_proj", "up_proj", "down_proj"]


class ColumnParallelLinear:
    """The matchers also look at the name of a layer's class."""


class Engine:
    name: str
    mapper_attribute: str

    def __init__(self) -> None:
        self.names = Namespace()
        self.classes: Classes
        self.registered: dict[str, str]

    def class_for(self, class_name: str) -> str | None:
        """Returns the engine's class for a transformers model, with the same head or a different one."""
        family = re.split("For|LMHead", class_name)[0]
        others = [name for name in self.registered if re.fullmatch(rf"{family}(For\w+|Model|LMHeadModel)", name)]
        return next((self.registered[name] for name in [class_name, *others] if name in self.registered), None)

    def matcher(self, model_class: str, config: dict[str, Any]) -> Callable[[str], set[bool]]:
        """A function from a weight's key to the engine's answers: one, or one for each layer of an expert."""
        mapper = self.classes.attribute(model_class, self.mapper_attribute) or self.names["WeightsMapper"]()
        fusions = self.classes.attribute(model_class, "packed_modules_mapping") or {}
        (group,) = config["config_groups"].values()
        ours = SimpleNamespace(
            target_scheme_map={target: {"format": "ours"} for target in group["targets"]},
            **dict.fromkeys(["ignore", "exclude_modules"], config["ignore"]),
            packed_modules_mapping=fusions,
            **{"kv_cache_scheme": None, "sparsity_scheme_map": {}, "sparsity_ignore_list": []},
            _loaded_scheme_key=lambda target: "ours",
        )
        is_modelopt = config["quant_method"] == "modelopt"
        mapper = self.rename_config(ours, mapper, is_modelopt)

        def answers(key: str) -> set[bool]:
            name = (mapper._map_name(key) or key).removesuffix(".weight")
            if expert := re.fullmatch(r"(.*\.experts)\.(\d+\.)?(\w+)", name):
                layers = [f"{expert[1]}.0.{layer}" for layer in self.expert_layers(expert[3])]
                asked = [expert[1]] if is_modelopt else layers
            else:
                parent, _, leaf = name.rpartition(".")
                fused = next((fused for fused, parts in (USUAL_FUSIONS | fusions).items() if leaf in parts), leaf)
                asked = [f"{parent}.{fused}".lstrip(".")]
            if is_modelopt:
                return {not self.names["is_layer_excluded"](ours, name) for name in asked}
            return {self.names["get_scheme_dict"](ours, ColumnParallelLinear(), name) is not None for name in asked}

        return answers

    def expert_layers(self, one_of_them: str) -> list[str]:
        return EXPERT_LAYERS

    def rename_config(self, config: SimpleNamespace, mapper: Any, is_modelopt: bool) -> Any:
        """Lets the engine rewrite the config to its own layer names, and returns the name mapper."""
        raise NotImplementedError


class Vllm(Engine):
    name, mapper_attribute = "vLLM", "hf_to_vllm_mapper"

    def __init__(self, package: Path) -> None:
        super().__init__()
        models, quantization = package / "model_executor/models", package / "model_executor/layers/quantization"
        config = quantization / "compressed_tensors/compressed_tensors.py"
        self.names.take(models / "utils.py", "WeightsMapper")
        for path in [quantization / "utils/config_utils.py", config.with_name("utils.py"), config]:
            self.names.take_functions(path)
        self.names.take(quantization / "utils/quant_utils.py", "is_layer_skipped")
        self.names.take(config, "CompressedTensorsConfig.get_scheme_dict", "CompressedTensorsConfig.apply_vllm_mapper")
        self.rename_compressed_tensors = self.names["apply_vllm_mapper"]
        methods = ["is_layer_excluded", "apply_vllm_mapper"]
        self.names.take(quantization / "modelopt.py", *(f"ModelOptQuantConfigBase.{name}" for name in methods))
        self.classes = Classes(package.glob("**/models/**/*.py"), self.names)
        registry = (models / "registry.py").read_text(encoding="utf-8")
        self.registered = dict(re.findall(r'"(\w+)": \(\s*"[\w.]+",\s*"(\w+)"', registry))

    def expert_layers(self, one_of_them: str) -> list[str]:
        return ["w1", "w3", "w2"] if re.fullmatch(r"w\d", one_of_them) else EXPERT_LAYERS

    def rename_config(self, config: SimpleNamespace, mapper: Any, is_modelopt: bool) -> Any:
        rename = self.names["apply_vllm_mapper"] if is_modelopt else self.rename_compressed_tensors
        rename(config, mapper.get_rename_mapper())
        return mapper.get_rename_mapper()


class Sglang(Engine):
    name, mapper_attribute = "SGLang", "hf_to_sglang_mapper"

    def __init__(self, package: Path) -> None:
        super().__init__()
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
        self.registered = {name: name for entry in entries for name in re.findall(r"\w+", entry)}

    def rename_config(self, config: SimpleNamespace, mapper: Any, is_modelopt: bool) -> Any:
        (self.names["apply_weight_name_mapper"] if is_modelopt else self.rename_compressed_tensors)(config, mapper)
        return mapper
