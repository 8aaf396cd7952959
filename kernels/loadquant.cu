// The kernels' entry points. Each must match a codec in src/format/family byte for byte, so implicit FMA contraction is
// disabled. scripts/build_ptx.py compiles this file three times, and src/kernels/cuda/kernel.rs has the names and
// grids.

#include "runs.cuh"

#define KERNEL extern "C" __global__ void

#define TUNED(name, threads) \
    KERNEL __launch_bounds__(threads) bf16_##name(const Arguments a) { tuned_##name<BF16>(a); } \
    KERNEL __launch_bounds__(threads) f16_##name(const Arguments a) { tuned_##name<F16>(a); }

TUNED(amax, RUN_THREADS)
TUNED(fp8, RUN_THREADS)
TUNED(mxfp8, RUN_THREADS)
TUNED(nvfp4, RUN_THREADS)
TUNED(nvfp4_search, RUN_THREADS)

// The rest gain nothing from a newer SM, so only the portable PTX has them.
#if !HAS_E4M3

#include "general.cuh"
#include "rounders.cuh"
#include "rows.cuh"

TUNED(int8, ROW_THREADS)
TUNED(int8_convrot, ROW_THREADS)
TUNED(int4_convrot, ROW_THREADS)
TUNED(int4_search, SEARCH_THREADS)
TUNED(grouped, SEARCH_THREADS)

// `__grid_constant__` lets `load_any` read the arguments in place, without a per-thread copy.
#define GENERAL(name) KERNEL __launch_bounds__(128, 4) any_##name(const __grid_constant__ Arguments a) { general_##name(a); }

GENERAL(amax)
GENERAL(floats)
GENERAL(tensor)
GENERAL(mxfp8)
GENERAL(mxfp4)
GENERAL(nvfp4)
GENERAL(rows)
GENERAL(grouped)
GENERAL(tiles)
GENERAL(widen)

#define CALIBRATED(name, Rounder) \
    KERNEL __launch_bounds__(CALIBRATED_THREADS, 4) calibrated_##name(const Arguments a) { round_rows<Rounder>(a); }

CALIBRATED(int8, Int8Rounder)
CALIBRATED(mxfp8, Mxfp8Rounder)
CALIBRATED(nvfp4, Nvfp4Rounder)
CALIBRATED(grouped, GroupedRounder)

KERNEL gather(const __grid_constant__ Gather g) { gather_range(g); }

#endif
