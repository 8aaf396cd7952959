"""Has vLLM parse a folder's config, build its model and load its weights, on a CPU.

vLLM's wheel has kernels only for GPUs. So no kernel is selected, and the weights stay as they were before a kernel
would repack them.
"""

import functools
import tempfile
from pathlib import Path
from unittest import mock

import vllm.platforms
from vllm.platforms.cpu import CpuPlatform


class NoKernels(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.compilation_config.custom_ops = ["none"]


# The modules below read the platform as they are imported.
vllm.platforms._current_platform = NoKernels()

import torch  # noqa: E402
from vllm import distributed  # noqa: E402
from vllm.config import set_current_vllm_config  # noqa: E402
from vllm.engine.arg_utils import EngineArgs  # noqa: E402
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import compressed_tensors_wNa16  # noqa: E402
from vllm.model_executor.layers.quantization.online.requantization import (  # noqa: E402
    skip_checkpoint_backend_selection,
)
from vllm.model_executor.model_loader import get_model_loader  # noqa: E402
from vllm.model_executor.models import registry  # noqa: E402
from vllm.utils.torch_utils import set_default_torch_dtype  # noqa: E402

# Some activation layers look up their compiled operator as they are built. Nothing calls it.
for activation in ["gelu_new", "gelu_quick"]:
    torch.library.define(f"_C::{activation}", "(Tensor(a!) out, Tensor input) -> ()")


def config_of(folder):
    arguments = EngineArgs(
        model=str(folder),
        dtype="bfloat16",
        max_model_len=64,
        enforce_eager=True,
        skip_tokenizer_init=True,
        use_tqdm_on_load=False,
    )
    # vLLM inspects a model's class in a new process, which would take many seconds and lack the platform above.
    with mock.patch.object(registry, "_run_in_subprocess", lambda function: function()):
        return arguments.create_engine_config()


@functools.cache
def start_distributed():
    """Returns the folder of the rendezvous file, which is deleted as the process ends."""
    folder = tempfile.TemporaryDirectory()
    distributed.init_distributed_environment(1, 0, Path(folder.name, "store").as_uri(), 0, "gloo")
    return folder


def make_process_groups():
    """The groups depend on the model, because only a mixture of experts gets one for its experts."""
    start_distributed()
    distributed.destroy_model_parallel()
    distributed.initialize_model_parallel(1, 1)


def load(folder):
    """Returns vLLM's model and config. A float parameter that the folder does not set is NaN, and any other is zero."""
    config = config_of(folder)
    # This is the only choice of a kernel that `skip_checkpoint_backend_selection` does not cover.
    no_int4_kernel = mock.patch.object(compressed_tensors_wNa16, "choose_mp_linear_kernel", lambda _: None)
    with set_current_vllm_config(config), skip_checkpoint_backend_selection(), no_int4_kernel, torch.no_grad():
        make_process_groups()
        loader = get_model_loader(config.load_config)
        with set_default_torch_dtype(torch.bfloat16):
            model = loader.create_model(config, config.model_config)
            for parameter in model.parameters():
                parameter.data.fill_(torch.nan if parameter.is_floating_point() else 0)
            loader.load_weights(model, config.model_config)
    return model, config
