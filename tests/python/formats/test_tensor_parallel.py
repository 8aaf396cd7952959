"""Two ranks, each with half of every weight, give the bytes of one process.

The ranks are two threads, or two processes of torch.distributed. Run as a script, this file is one such process.
One pair does every case, because torch is slow to import.
"""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import cache, partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from engines import DIALECTS, FORMATS
from tensors import ANY_MATRIX, assert_same_bytes, random_weight

import loadquant

RANKS, ROWS, COLUMNS = 2, 0, 1
LAYERS = ["attention.q_proj", "attention.k_proj", "attention.o_proj"]
CASES = [
    *[(dialect, format, axis) for dialect in DIALECTS for format in FORMATS for axis in (ROWS, COLUMNS)],
    *[("comfy", format, axis) for format in ["fp8", "fp8-e5m2", "int8"] for axis in (ROWS, COLUMNS)],
    # Swizzled scales are joined by whole tiles of rows, and a rotated row's amax is not reduced.
    *[("comfy", format, ROWS) for format in ["mxfp8", "nvfp4", "int8-convrot", "int4-convrot", "w4a8"]],
]
NAN_CASES = [("modelopt", "nvfp4", ROWS), ("compressed-tensors", "fp8-channel", COLUMNS), ("comfy", "fp8", COLUMNS)]


@cache
def whole_weights():
    state = {f"{layer}.weight": random_weight(256, 256, seed=seed) for seed, layer in enumerate(LAYERS)}
    # Only one rank sees each peak, however the weights are split.
    state["attention.k_proj.weight"][0, 0] = 0.5
    state["attention.o_proj.weight"][-1, -1] = -0.25
    return state


def shard(rank, axis):
    return {
        name: weight.chunk(RANKS, axis)[rank].clone(memory_format=torch.contiguous_format)
        for name, weight in whole_weights().items()
    }


def quantize(state, dialect, format, reduce_amax=None):
    loadquant.quantize_state_dict(state, recipe=ANY_MATRIX, format=format, dialect=dialect, reduce_amax=reduce_amax)
    return state


def reducer(all_reduce, axis):
    def reduce_amax(name, scope, values):
        if scope == "tensor" or axis == COLUMNS:
            all_reduce(torch.frombuffer(values, dtype=torch.float32))

    return reduce_amax


def run_rank(rank, all_reduce):
    results = {}
    # The failures come first, so the later cases show that the ranks are still in step.
    for dialect, format, axis in NAN_CASES:
        state = shard(rank, axis)
        if rank == 1:
            state["attention.k_proj.weight"][3, 3] = torch.nan
        with pytest.raises(loadquant.LoadquantError) as failure:
            quantize(state, dialect, format, reducer(all_reduce, axis))
        error = failure.value
        results["nan", dialect, format, axis] = error.code, error.tensor, state["attention.k_proj.weight"].dtype
    for dialect, format, axis in CASES:
        results[dialect, format, axis] = quantize(shard(rank, axis), dialect, format, reducer(all_reduce, axis))
    return results


def run_threads():
    barrier, offered = threading.Barrier(RANKS, timeout=60), [None] * RANKS

    def all_reduce(rank, values):
        offered[rank] = values.clone()
        barrier.wait()
        values.copy_(torch.stack(offered).amax(0))
        barrier.wait()

    with ThreadPoolExecutor(RANKS) as pool:
        return list(pool.map(lambda rank: run_rank(rank, partial(all_reduce, rank)), range(RANKS)))


def run_processes(folder):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    processes = [subprocess.Popen([sys.executable, __file__, str(n), folder], env=environment) for n in range(RANKS)]
    try:
        assert [process.wait(timeout=120) for process in processes] == [0] * RANKS
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]


def main(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=60), world_size=RANKS, rank=rank)
    torch.save(run_rank(rank, partial(dist.all_reduce, op=dist.ReduceOp.MAX)), folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module", params=["threads", pytest.param("processes", marks=pytest.mark.slow)])
def ranks(request, tmp_path_factory):
    """Each rank's results, by case."""
    return run_threads() if request.param == "threads" else run_processes(tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize(("dialect", "format", "axis"), CASES)
def test_the_shards_join_to_the_bytes_of_one_process(ranks, dialect, format, axis):
    expected = quantize(dict(whole_weights()), dialect, format)
    states = [results[dialect, format, axis] for results in ranks]
    assert all(sorted(state) == sorted(expected) for state in states)
    for name, whole in expected.items():
        parts = [state[name] for state in states]
        is_row_scale = name.endswith("scale") and format in ("fp8-channel", "int8")
        if whole.numel() == 1 or name.endswith(("comfy_quant", "codebook")) or (is_row_scale and axis == COLUMNS):
            for part in parts:
                assert_same_bytes(part, whole, name)
        else:
            # ModelOpt's tile scales are [rows, 1, columns, 1].
            assert_same_bytes(torch.cat(parts, axis * 2 if whole.ndim == 4 else axis), whole, name)


@pytest.mark.parametrize("format", ["nvfp4", "fp8-channel"])
def test_without_the_hook_the_ranks_disagree(format):
    first, second = (quantize(shard(rank, COLUMNS), "modelopt", format) for rank in range(RANKS))
    name = "attention.o_proj.weight_scale" + ("_2" if format == "nvfp4" else "")
    assert not torch.equal(first[name], second[name])


@pytest.mark.parametrize(("dialect", "format", "axis"), NAN_CASES)
def test_a_nan_on_one_rank_fails_both(ranks, dialect, format, axis):
    expected = loadquant.ErrorCode.NON_FINITE, "attention.k_proj.weight", torch.bfloat16
    assert [results["nan", dialect, format, axis] for results in ranks] == [expected] * RANKS


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
