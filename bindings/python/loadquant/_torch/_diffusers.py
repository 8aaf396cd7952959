"""All uses of diffusers' private attributes. diffusers is not imported, because a model may come from elsewhere."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from .._errors import ErrorCode, LoadquantError

# The module, class and name of each method that fuses an adapter.
FUSING_METHODS = (
    ("diffusers.loaders.peft", "PeftAdapterMixin", "fuse_lora"),
    ("diffusers.loaders.lora_base", "LoraBaseMixin", "fuse_lora"),
)
# VAEs, vocoders and safety checkers are omitted because they are small and sensitive to errors.
_USUAL_COMPONENTS = ("transformer", "unet", "text_encoder", "prior", "decoder")


class PipelineConfig:
    """A mixin for the quantization config. A pipeline calls it to decide which components to quantize."""

    components_to_quantize: Collection[str] | None
    for_component: Callable[[str], PipelineConfig]

    def _resolve_quant_config(self, is_diffusers: bool, module_name: str) -> PipelineConfig | None:
        return self.for_component(module_name) if is_selected(module_name, self.components_to_quantize) else None


def is_selected(component: str, named: Collection[str] | None = None) -> bool:
    return component.startswith(_USUAL_COMPONENTS) if named is None else component in named


def is_pipeline(value: object) -> bool:
    return _has_base(value, "DiffusionPipeline")


def is_model(value: object) -> bool:
    return _has_base(value, "ModelMixin")


def _has_base(value: object, name: str) -> bool:
    """Compares names, because looking up the class would import much of diffusers."""
    return any(base.__name__ == name and base.__module__.startswith("diffusers.") for base in type(value).__mro__)


def models_of(pipeline: Any) -> dict[str, torch.nn.Module]:
    return {name: part for name, part in pipeline.components.items() if isinstance(part, torch.nn.Module)}


def text_encoders(pipeline: Any) -> list[tuple[Any, Any]]:
    """Returns each text encoder with its tokenizer."""
    encoders = {name: part for name, part in models_of(pipeline).items() if name.startswith("text_encoder")}
    pairs = [
        (part, getattr(pipeline, name.replace("text_encoder", "tokenizer"), None)) for name, part in encoders.items()
    ]
    return [(encoder, tokenizer) for encoder, tokenizer in pairs if hasattr(tokenizer, "model_max_length")]


def offload_all(subject: Any) -> None:
    """Frees the GPU, if `subject` is a pipeline that offloads its models. Otherwise the last one to run stays there."""
    if is_pipeline(subject):
        subject.maybe_free_model_hooks()


@contextmanager
def without_progress_bar(pipeline: Any) -> Iterator[None]:
    before = getattr(pipeline, "_progress_bar_config", {})
    pipeline.set_progress_bar_config(disable=True)
    try:
        yield
    finally:
        pipeline.set_progress_bar_config(**before)


def _dtype_argument(variables: Mapping[str, Any]) -> object:
    """Newer versions of diffusers have both names, and merge them into one."""
    return variables.get("dtype") or variables.get("torch_dtype")


def model_arguments(variables: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments that repeat a model's `from_pretrained`, given that method's local variables."""
    of_hub = "cache_dir", "proxies", "local_files_only", "token", "revision", "subfolder"
    names = *of_hub, "variant", "use_safetensors", "ignore_mismatched_sizes", "device_map", "max_memory"
    return {
        **{name: variables[name] for name in names},
        **variables["kwargs"],
        "torch_dtype": _dtype_argument(variables),
    }


def pipeline_arguments(variables: Mapping[str, Any]) -> tuple[Path, dict[str, Any]]:
    """Returns the folder and the arguments that repeat a pipeline's `from_pretrained` on the CPU."""
    omitted = "quantization_config", "device_map", "max_memory", "offload_folder", "force_download"
    given = variables["kwargs_copied"]
    return Path(variables["cached_folder"]), {name: value for name, value in given.items() if name not in omitted}


def pipeline_load_marker(variables: Mapping[str, Any]) -> object:
    """Returns an object that is the same for all the components of one load."""
    return variables["init_dict"]


def component_source(folder: Any, name: str, module: Any, options: Mapping[str, Any]) -> tuple[Path, dict[str, Any]]:
    """Returns the folder and the arguments that load one component of a pipeline again."""
    path = Path(folder, name) if Path(folder, name).is_dir() else Path(folder)
    variant = options.get("variant")
    has_variant = variant is not None and any(variant in file.name for file in path.iterdir())
    return path, {"variant": variant if has_variant else None, "torch_dtype": module.dtype}


def float32_keys(model: Any) -> set[str]:
    """Returns the keys of the weights that the model keeps in float32, regardless of the requested dtype."""
    names = set(model._keep_in_fp32_modules or ())
    return {key for key in model.state_dict() if names.intersection(key.split("."))}


def source_files(loader_variables: Mapping[str, Any]) -> list[object]:
    """Returns the local files that `from_pretrained` or `from_single_file` reads."""
    single = loader_variables.get("pretrained_model_link_or_path_or_dict")
    sources = loader_variables.get("resolved_model_file") or [single]
    return [source for source in sources if isinstance(source, (str, os.PathLike)) and os.path.isfile(source)]


def remove_quantization_config(model: Any) -> None:
    others = {key: value for key, value in model.config.items() if key != "quantization_config"}
    model._internal_dict = type(model.config)(others)


def refuse_offloaded_groups(model: torch.nn.Module) -> None:
    """Raises if group offloading is on: diffusers then stores the weights elsewhere, and may leave garbage here."""
    for name, module in model.named_modules():
        hooks = getattr(module, "_diffusers_hook", None)
        if hooks is not None and hooks.get_hook("group_offloading") is not None:
            cause = "group offloading is enabled. Quantize the model before offloading it"
            raise LoadquantError(f"{name or type(module).__name__}: {cause}", ErrorCode.UNSUPPORTED)
