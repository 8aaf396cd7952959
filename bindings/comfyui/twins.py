"""A hidden twin of each stock loader, with its inputs and outputs, and the hook that puts them into prompts."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, ClassVar

import nodes as stock
from aiohttp import web
from server import PromptServer

from . import control_loras, loading, switch
from .library import require
from .loading import Loaded, NothingConverted, is_sharded
from .planning import Settings
from .reporting import Report
from .sockets import Inputs, path_of

# ControlNets and model patches are not here, because ComfyUI ignores their scales.
LOADERS: dict[str, tuple[tuple[str, ...], Callable[..., Loaded]]] = {
    "UNETLoader": (("MODEL",), loading.load_diffusion_model),
    "CLIPLoader": (("CLIP",), loading.load_encoders),
    "DualCLIPLoader": (("CLIP",), loading.load_encoders),
    "TripleCLIPLoader": (("CLIP",), loading.load_encoders),
    "QuadrupleCLIPLoader": (("CLIP",), loading.load_encoders),
    "LTXAVTextEncoderLoader": (("CLIP",), loading.load_ltx_encoder),
    "CheckpointLoaderSimple": (("MODEL", "CLIP", "VAE"), loading.load_checkpoint),
    "ImageOnlyCheckpointLoader": (("MODEL", "CLIP_VISION", "VAE"), loading.load_image_only_checkpoint),
}


class Twin:
    DESCRIPTION = "Takes a stock loader's place while loadquant's switch is on. Use the stock loader in workflows."
    CATEGORY = "loadquant"
    FUNCTION = "load"
    DEV_ONLY = True
    STOCK: ClassVar[str]

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        inputs: Inputs = stock.NODE_CLASS_MAPPINGS[cls.STOCK].INPUT_TYPES()
        return {**inputs, "optional": {**inputs.get("optional", {}), switch.INPUT: ("LOADQUANT_SWITCH", {})}}

    def load(self, **inputs: Any) -> dict[str, Any]:
        outputs, report = self._convert(json.loads(inputs.pop(switch.INPUT)), inputs)
        logging.info("loadquant: %s", report)
        if outputs is None:
            outputs = self._load_as_stock(inputs, report.verdict)
        toast = {"lines": [report.verdict, *report.highlights], "severity": "warn" if report.has_warning else "info"}
        return {"ui": {"loadquant": [str(report)], "loadquant_toast": [toast]}, "result": tuple(outputs)}

    def _convert(self, values: dict[str, str], inputs: dict[str, Any]) -> tuple[list[Any] | None, Report]:
        """The outputs, or None if the stock loader is to make them; and the report."""
        load, reason, has_failed = LOADERS[self.STOCK][1], values["stock_because"], False
        if not reason:
            try:
                require()
                *outputs, report = load(switch.settings_of(values), **inputs)
                return outputs, report
            except NothingConverted as nothing:
                (report,) = nothing.args
                return None, replace(report, verdict=f"Loaded as stock. {report.verdict}")
            except Exception as cause:  # The workflow ran without us, so it must still run. A cancel is no Exception.
                logging.debug("loadquant: the conversion failed", exc_info=True)
                reason, has_failed = str(cause) or type(cause).__name__, True

        files = _files(inputs)
        if _has_shards(files):
            *outputs, report = load(Settings(behind_stock=True, left_because=f"{reason}."), **inputs)
            return outputs, report
        prefix, names = "Warning: loaded" if has_failed else "Loaded", ", ".join(name for _, name in files)
        return None, Report(f"{prefix} as stock: {names}: {reason.rstrip('.')}.", has_warning=has_failed)

    def _load_as_stock(self, inputs: dict[str, Any], verdict: str) -> Any:
        loader = stock.NODE_CLASS_MAPPINGS[self.STOCK]()
        try:
            result = getattr(loader, loader.FUNCTION)(**inputs)
        except RuntimeError as failure:
            # A node that fails shows no verdict, and ours may name the cause, such as a missing shard.
            failure.args = (f"{failure}\nloadquant: {verdict}",)
            raise
        return getattr(result, "args", result)  # ComfyUI's newer kind of node wraps its outputs.


def _files(inputs: dict[str, Any]) -> list[tuple[str, str]]:
    """The folder and the name of each file among a stock loader's inputs."""
    folders = {"unet_name": "diffusion_models", "ckpt_name": "checkpoints"}
    names = (name for name in inputs if "name" in name or name == "text_encoder")
    return [(folders.get(name, "text_encoders"), str(inputs[name])) for name in names]


def _has_shards(files: list[tuple[str, str]]) -> bool:
    """Whether the stock loader would read just a part of a model that we can read whole."""
    with suppress(Exception):  # No library, or a shard is missing.
        require()
        return any(is_sharded(path_of(*file)) for file in files)
    return False


def install() -> list[type]:
    """Hooks into the server, if there is one. Returns a twin for each stock loader that gives what we would."""
    twins = {
        name: type(switch.TWIN_PREFIX + name, (Twin,), {"STOCK": name, "RETURN_TYPES": outputs})
        for name, (outputs, _) in LOADERS.items()
        if tuple(getattr(stock.NODE_CLASS_MAPPINGS.get(name), "RETURN_TYPES", ())) == outputs
    }
    server = getattr(PromptServer, "instance", None)
    if server is not None:
        _hook(server, list(twins))
    return list(twins.values())


def _hook(server: Any, loaders: list[str]) -> None:
    # A prompt handler is not told whose prompt it is, and settings belong to a user.
    request: ContextVar[web.Request] = ContextVar("request")

    @web.middleware
    async def remember(current: web.Request, handler: Any) -> Any:
        request.set(current)
        return await handler(current)

    def saved_settings() -> dict[str, object]:
        with suppress(LookupError, web.HTTPException):  # No request, or no such user.
            return dict(server.user_manager.settings.get_settings(request.get()))
        return {}

    def rewrite(body: Any) -> Any:
        if isinstance(body, dict) and isinstance(body.get("prompt"), dict):
            values = switch.read(os.environ, saved_settings())
            body["prompt"] = switch.rewritten(body["prompt"], values, loaders, control_loras.is_one)
        return body

    server.app.middlewares.append(remember)
    server.add_on_prompt_handler(rewrite)
