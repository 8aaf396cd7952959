"""The committed PTX is what its sources compile to, and NVIDIA's assembler takes it."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

NVCC_VERSION = "12.8.93"
SMS = [75, 86, 89, 90, 100, 120]


def ptxas(root):
    folder = root / "target" / f"nvcc-{NVCC_VERSION}"
    path = folder / "nvidia" / "cuda_nvcc" / "bin" / "ptxas"
    if not path.exists():
        package = f"nvidia-cuda-nvcc-cu12=={NVCC_VERSION}"
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", folder, package], check=True)
    return path


def test_ptx_is_fresh(root):
    subprocess.run([sys.executable, root / "scripts" / "build_ptx.py", "--check"], check=True)


def test_ptx_assembles_with_no_spills(root, tmp_path):
    assembler, ptx = ptxas(root), root / "kernels" / "loadquant.ptx"
    kernels = re.findall(r"\.entry (\w+)", ptx.read_text())

    def assemble(sm):
        command = [assembler, "-v", f"-arch=sm_{sm}", ptx, "-o", tmp_path / f"{sm}.cubin"]
        return subprocess.run(command, capture_output=True, text=True)

    with ThreadPoolExecutor() as pool:
        for sm, done in zip(SMS, pool.map(assemble, SMS)):
            assert done.returncode == 0, done.stderr
            spills = re.findall(
                r"properties for (\w+)\n.* (\d+) bytes spill stores, (\d+) bytes spill loads", done.stderr
            )
            assert {name for name, *_ in spills} >= set(kernels) != set(), done.stderr
            assert [row for row in spills if row[1:] != ("0", "0")] == [], f"sm_{sm}"
