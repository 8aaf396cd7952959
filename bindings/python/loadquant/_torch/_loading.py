"""The loading logic that the diffusers and transformers quantizers share."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from .._api import model_files, needs_profile
from .._errors import ErrorCode, LoadquantError
from . import _diffusers, _saved
from ._model import Conversion
from ._module_tree import LoadHints
from ._quantized import QuantizedModule

if TYPE_CHECKING:
    from ._calibration._cache import Calibrated


class Loading:
    """A mixin for each library's quantizer class."""

    quantization_config: Any
    pre_quantized: bool
    remove_quantization_config: Callable[[Any], None]
    conversion: Conversion | None = None
    calibrated: Calibrated | None = None
    devices: Sequence[torch.device] = ()

    def validate_environment(self, *_: object, device_map: object = None, **__: object) -> None:
        if not isinstance(device_map, Mapping):
            return
        if "disk" in device_map.values():
            raise LoadquantError(
                "cannot quantize a model whose device_map offloads to disk. "
                "Set a budget so that the model fits in memory",
                ErrorCode.UNSUPPORTED,
            )
        self.devices = [torch.device(device) for device in device_map.values()]

    def begin(
        self,
        model: torch.nn.Module,
        in_float32: Collection[str],
        ties: Mapping[str, str],
        ambiguous_ties: Collection[str] = (),
    ) -> None:
        config = self.quantization_config
        if self.pre_quantized and config.saved is None:
            raise LoadquantError(
                "pass LoadquantConfig to from_pretrained as quantization_config, not inside the model's config"
            )
        if not self.pre_quantized and config.saved is not None:
            raise LoadquantError(
                "this quantization_config belongs to a model that is already quantized. Create a new LoadquantConfig"
            )
        if self.pre_quantized:
            _saved.rebuild(model, config.saved, in_float32, ties)
            # Before loading onto a GPU, both libraries look up each key of the state dict as a parameter or a buffer.
            for layer in quantized_layers(model):
                layer._buffers["weight"] = None
            return
        self._hints, self.calibrated = LoadHints(in_float32, ties, self.devices, ambiguous_ties), config.calibrated
        self._plan(model, will_calibrate=config.calibration is not None)

    def _plan(self, model: torch.nn.Module, will_calibrate: bool = False) -> None:
        options: Mapping[str, Any] = self.quantization_config.options
        if self.calibrated is not None:
            options = {**options, "profile": self.calibrated.profile}
        elif will_calibrate:
            options = {**options, "profile_pending": True}
        self.conversion = Conversion(model, options, hints=self._hints)

    def calibrate(self, model: Any, files: Sequence[Any], arguments: Callable[[Mapping[str, Any]], Any]) -> None:
        """Calibrates on a separate load of `files` if the config asks for that, and plans again.

        `arguments` returns the keyword arguments of that load, given the local variables of this one.
        """
        config = self.quantization_config
        if config.calibration is None or not (self.conversion and self.conversion.has_work()):
            return
        from ._calibration import _cache, _source

        variables = loader_variables()
        name = variables.get("pretrained_model_name_or_path")
        if name is None:
            raise LoadquantError(
                "calibration loads the model twice, so it needs from_pretrained with a name or a folder. "
                "Load the model unquantized, and call quantize_model with calibration instead",
                ErrorCode.INVALID_OPTIONS,
            )
        config.calibration.check(model)
        contents = [type(model).__name__, _cache.settings_of(model.config), model.dtype, [*map(Path, files)]]
        source = _source.Source(type(model).from_pretrained, name, arguments(variables), contents)
        self.conversion.discard()
        self.calibrated = _source.calibrate(source, config.calibration, config).get(_source.MODEL)
        self._plan(model)

    def check_download(self, paths: Iterable[object]) -> None:
        """Raises if a download is incomplete. Both libraries would load its zeros as weights."""
        if self.pre_quantized or self.quantization_config.options.get("allow_inaccurate"):
            return
        checked: set[str] = set()
        for path in map(str, paths):
            if path.endswith(".safetensors") and path not in checked:
                checked.update(model_files(path).files)

    def is_pending(self, key: str) -> bool:
        return self.conversion is not None and self.conversion.is_pending(key)

    def end(self, model: Any) -> None:
        replace_inference_tensors(model)
        conversion, self.conversion = self.conversion, None
        if conversion is None:
            for layer in quantized_layers(model):
                layer._buffers.pop("weight", None)
            return
        conversion.check_profile()
        model.loadquant_report = report = conversion.finish()
        if self.calibrated is not None:
            from ._calibration._reporting import add_quality

            add_quality(report, model, self.calibrated, self.quantization_config.options)
        # The model keeps this quantizer, which must not keep the caller's inputs.
        self.quantization_config, self.calibrated = self.quantization_config.without_calibration(), None
        if not report.converted:
            self.remove_quantization_config(model)  # Nothing was quantized, so save it as an ordinary model.
        # from_pretrained does not return the report, so the caller would not see these.
        if messages := [*report.warnings, *([] if report.converted else report.notes)]:
            warnings.warn(f"{type(model).__name__}: " + "\n".join(messages), stacklevel=2)

    @property
    def is_trainable(self) -> bool:
        return True  # Adapters on top of the quantized layers can be trained.

    @property
    def is_compileable(self) -> bool:
        return True


class PipelineCalibration:
    """Calibrates a whole pipeline when its first component is about to load, and keeps the results for the others."""

    def __init__(self) -> None:
        self._load: object = None
        self._results: dict[str, Calibrated] = {}

    def __reduce__(self) -> tuple[type[PipelineCalibration], tuple[()]]:
        return PipelineCalibration, ()

    def result(self, config: Any, name: str) -> Calibrated | None:
        from ._calibration import _source

        variables = loader_variables()
        if self._load is not _diffusers.pipeline_load_marker(variables):
            source = _source.pipeline_source(variables["cls"], *_diffusers.pipeline_arguments(variables))
            self._results = _source.calibrate(source, config.calibration, config)
            self._load = _diffusers.pipeline_load_marker(variables)
        if self._results and name not in self._results:
            warn_not_calibrated(name, config.options)
        return self._results.get(name)


def warn_not_calibrated(component: str, options: Mapping[str, Any]) -> None:
    """Raises instead if the format cannot do without a profile."""
    if needs_profile(options.get("format")):
        raise LoadquantError(
            f"{component} never ran during calibration, and {options['format']} needs a recording of its inputs. "
            "Run it too, or leave it out: pass components to LoadquantConfig, or give quantize_model only the denoiser",
            ErrorCode.INVALID_OPTIONS,
        )
    warnings.warn(f"{component} never ran during calibration, so it is quantized without it.", stacklevel=2)


def loader_variables() -> Mapping[str, Any]:
    """Returns the locals of the library's loading method, which does not pass all of its sources to the quantizer."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name not in ("from_pretrained", "from_single_file"):
        frame = frame.f_back
    return {} if frame is None else frame.f_locals


@torch.inference_mode(False)
def replace_inference_tensors(model: torch.nn.Module) -> None:
    """Lets a model that was loaded in inference mode run with gradients. Preserves tied weights and copies no data."""
    replaced: dict[torch.Tensor, torch.Tensor] = {}
    for module in model.modules():
        for name, old in [*module._parameters.items(), *module._buffers.items()]:
            is_plain = type(old) in (torch.Tensor, torch.nn.Parameter)
            if old is None or not (is_plain and old.layout == torch.strided and old.is_inference()):
                continue
            if old not in replaced:
                new = torch.empty(0, dtype=old.dtype, device=old.device)
                new.set_(old.untyped_storage(), old.storage_offset(), old.shape, old.stride())
                replaced[old] = torch.nn.Parameter(new, old.requires_grad) if name in module._parameters else new
                vars(replaced[old]).update(vars(old))
            setattr(module, name, replaced[old])


def quantized_layers(model: torch.nn.Module) -> list[QuantizedModule]:
    return [layer for layer in model.modules() if isinstance(layer, QuantizedModule)]


def saved_layer(model: torch.nn.Module, key: str) -> QuantizedModule | None:
    """Returns the quantized layer whose `weight` has this key, or None."""
    name, _, own = key.rpartition(".")
    layer = model.get_submodule(name) if own == "weight" else None
    return layer if isinstance(layer, QuantizedModule) else None


def missing_layer_error(key: str) -> LoadquantError:
    """Returns the error for a missing tensor. Both libraries would otherwise continue without it."""
    return LoadquantError(
        f"{key}: the config lists this layer as quantized, but its data is missing from the checkpoint. "
        "Download or save the model again",
        ErrorCode.INVALID_FILE,
        key,
    )
