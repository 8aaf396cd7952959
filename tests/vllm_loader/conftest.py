"""These tests import vLLM, so they run in a process of their own: `run_vllm_tests` in scripts/common.sh."""

import os

import pytest

# vLLM must report nothing, and listen only on loopback. It reads these as it is imported.
os.environ |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
os.environ |= {"VLLM_LOGGING_LEVEL": "ERROR", "VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_PLUGINS": ""}


@pytest.fixture(scope="session", autouse=True)
def vllm_files(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ["VLLM_CACHE_ROOT", "VLLM_CONFIG_ROOT"]:
            patch.setenv(name, str(tmp_path_factory.mktemp("vllm")))
        yield
