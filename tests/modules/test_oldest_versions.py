"""The oldest Python, transformers and diffusers that the package declares. `.ci/full` installs them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from cpp.toolchain import require

from loadquant._torch._extra import OLDEST

pytestmark = pytest.mark.sweep

ON_OLDEST_PYTHON = """
import importlib, pkgutil, sys, torch, loadquant

for module in pkgutil.walk_packages(loadquant.__path__, "loadquant."):
    try:
        if "_native" not in module.name:
            importlib.import_module(module.name)
    except ModuleNotFoundError as error:
        assert error.name in ("comfy_kitchen", "diffusers", "psutil", "safetensors", "tqdm", "transformers"), error

def make_layer(state, width):
    if state["layer.weight"].dtype == torch.int8:
        raise RuntimeError("no such kernel")
    loadquant.dequantize_state_dict(state, "f32")
    return lambda inputs: inputs @ state["layer.weight"].float().T + state["layer.bias"]

sys.modules["loadquant._torch._timing"].SIDES = (256,)
machine = make_layer, torch.device("cpu"), torch.float32
timings = loadquant.time_formats(["int8", "fp8"], *machine)
assert "failure" in timings["int8"] and timings["fp8"]["error"] < 0.03, timings
assert loadquant.try_shapes({"int8": [(32, 64)], "fp8": [(32, 64)]}, *machine) == {"int8": [[32, 64]]}
print(*sys.version_info[:2], sep=".")
"""

WITH_OLDEST_LIBRARIES = """
import sys

# These releases fail with the newest versions of the two, which they import if installed.
sys.modules["torchao"] = sys.modules["kernels"] = None
import diffusers, torch, transformers
from diffusion_models import FLUX
from loadquant import LoadquantConfig

sizes = {"vocab_size": 64, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
config = transformers.LlamaConfig(**sizes, num_attention_heads=4, tie_word_embeddings=True)
llama = transformers.LlamaForCausalLM(config), lambda model: model(torch.arange(4)[None]).logits
for source, run in [llama, (FLUX.build(), FLUX.run)]:
    source.save_pretrained(folder := f"{sys.argv[1]}/{type(source).__name__}")
    model = source.from_pretrained(folder, quantization_config=LoadquantConfig("int8", target="none"))
    assert 0 < (run(model) - run(source)).norm() < 0.03 * run(source).norm()
    model.save_pretrained(f"{folder}-saved")
    assert torch.equal(run(source.from_pretrained(f"{folder}-saved", device_map="cpu:0")), run(model))
    calibrated = LoadquantConfig("int8", target="none", calibration=lambda model: [run(model) for _ in range(2)])
    assert 0 < source.from_pretrained(folder, quantization_config=calibrated).loadquant_report.quality["value"] < 0.03
print(transformers.__version__, diffusers.__version__)
"""

# diffusers 0.35 cannot import its pipelines with transformers 5.
WITH_OLDEST_PIPELINE = """
import sys

sys.modules["torchao"] = sys.modules["kernels"] = sys.modules["transformers"] = sys.modules["peft"] = None
import diffusers
from loadquant import LoadquantConfig

blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
unet = diffusers.UNet2DModel(8, block_out_channels=(64, 64), **blocks)
diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(folder := f"{sys.argv[1]}/pipeline")
calibrated = LoadquantConfig(budget="40%", target="none", calibration=[{"num_inference_steps": 1}] * 2)
pipeline = diffusers.DDPMPipeline.from_pretrained(folder, quantization_config=calibrated)
print(pipeline.unet.loadquant_report.quality["metric"])
"""


def installed(variable, default):
    path = Path(os.environ.get(variable, default))
    require(path.exists(), f"{path}, which .ci/full installs")
    return path


def output(python, *arguments, import_paths=()):
    paths = os.pathsep.join([*map(str, import_paths), os.environ["PYTHONPATH"]])
    command, environment = [python, "-c", *arguments], os.environ | {"PYTHONPATH": paths}
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout.split()


def test_the_oldest_python(root):
    python = installed("OLDEST_PYTHON", root / "target" / "oldest-python") / "bin" / "python"
    [version] = output(python, ON_OLDEST_PYTHON)
    assert f'requires-python = ">={version}"' in (root / "pyproject.toml").read_text()


def test_the_oldest_transformers_and_diffusers(root, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    paths = installed("OLDEST_LIBRARIES", root / "target" / "oldest-libraries"), Path(__file__).parent
    versions = output(sys.executable, WITH_OLDEST_LIBRARIES, tmp_path, import_paths=paths)
    assert versions == [f"{OLDEST['transformers']}.0", f"{OLDEST['diffusers']}.0"]
    assert output(sys.executable, WITH_OLDEST_PIPELINE, tmp_path, import_paths=paths) == ["relative-error"]
