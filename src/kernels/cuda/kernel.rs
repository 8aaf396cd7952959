//! Picks the kernel for a job, and its grid. The names and sizes are those of `kernels/loadquant.cu`.

use crate::format::feedback::BLOCK;
use crate::format::{Element, Encoding, Family, Packing, Placement, Scheme};
use crate::kernels::matrix::{Input, Output};

/// The tuned kernels use 32-bit indices, so a launch covers at most this many values, or 128 rows if that is more.
pub(crate) const MAX_PER_LAUNCH: usize = 1 << 33;

const THREADS: usize = 128;
/// The maximum grid size of a kernel with a grid-stride loop.
const MAX_BLOCKS: usize = 8192;
/// The number of values in a run. See `runs.cuh`.
const RUN: usize = 16;
/// The number of a row's values that each thread holds. See `rows.cuh`.
const ROW_SHARE: usize = 32;
/// The maximum threads per row. Search kernels need more registers, so they use fewer threads.
const ROW_THREADS: usize = 1024;
const SEARCH_THREADS: usize = 512;
/// The threads that share a row in calibrated rounding. See `calibrated.cuh`.
const ROW_LANES: usize = 4;

pub(crate) struct Kernel {
    pub name: String,
    pub(super) blocks: u32,
    pub(super) threads: u32,
    pub(super) is_in_every_ptx: bool,
}

/// What a kernel is to do with a matrix.
#[derive(Clone, Copy)]
pub(crate) enum Operation {
    Amax { per_row: bool },
    Encode { packing: Packing, encoding: Encoding, has_row_amax: bool, is_calibrated: bool },
}

impl Operation {
    pub fn of(output: &Output) -> Self {
        Self::Encode {
            packing: output.packing,
            encoding: output.encoding,
            has_row_amax: output.row_amax.is_some(),
            is_calibrated: output.feedback.is_some(),
        }
    }

    pub fn is_calibrated(self) -> bool {
        matches!(self, Self::Encode { is_calibrated: true, .. })
    }

    /// Returns whether there are kernels that do this to a matrix of the scheme `source`.
    pub fn has_kernel(self, source: Scheme) -> bool {
        match self {
            Self::Amax { .. } => has_kernel(source, None),
            Self::Encode { packing, is_calibrated: false, .. } => has_kernel(source, Some(packing.scheme)),
            Self::Encode { packing, is_calibrated: true, .. } => has_calibrated_kernel(source, &packing),
        }
    }
}

/// Returns whether CUDA kernels can read `source` and write `target`. Other conversions run on the CPU.
pub(crate) fn has_kernel(source: Scheme, target: Option<Scheme>) -> bool {
    Support::of(source.family).is_some() && target.is_none_or(|target| general_kernel(target).is_some())
}

/// Like [`has_kernel`], for calibrated rounding.
pub(crate) fn has_calibrated_kernel(source: Scheme, target: &Packing) -> bool {
    has_kernel(source, None) && calibrated_kernel(target.scheme).is_some() && target.width.is_multiple_of(BLOCK)
}

fn calibrated_kernel(target: Scheme) -> Option<&'static str> {
    match (target.family, target.element) {
        (Family::Rows, Element::I8) => Some("calibrated_int8"),
        (Family::Mx, Element::E4m3) => Some("calibrated_mxfp8"),
        (Family::Nv, Element::E2m1) => Some("calibrated_nvfp4"),
        (Family::Grouped(_), Element::I8) => Some("calibrated_grouped"),
        _ => None,
    }
}

/// How the kernels in `general.cuh` support a family. They can read all of its element types.
pub(super) struct Support {
    /// The family's ID in `arguments.cuh`.
    pub number: u32,
    /// The elements that are written, each with its kernel.
    encoders: &'static [(Element, &'static str)],
}

impl Support {
    pub fn of(family: Family) -> Option<Self> {
        use Element::{Bf16, E2m1, E4m3, E5m2, F16, I4, I8};
        let (number, encoders): (u32, &[_]) = match family {
            Family::Unscaled => (0, &[(Bf16, "floats"), (F16, "floats")]),
            Family::Tensor => (1, &[(E4m3, "tensor"), (E5m2, "tensor")]),
            Family::Rows => (2, &[(E4m3, "rows"), (I8, "rows"), (I4, "rows")]),
            Family::Tiles => (3, &[(E4m3, "tiles")]),
            Family::Mx => (4, &[(E4m3, "mxfp8"), (E2m1, "mxfp4")]),
            Family::Nv => (5, &[(E2m1, "nvfp4")]),
            Family::Grouped(_) => (6, &[(I8, "grouped")]),
            Family::IntGroups(_) | Family::Svdquant | Family::Ggml(_) => return None,
        };
        Some(Self { number, encoders })
    }
}

fn general_kernel(target: Scheme) -> Option<&'static str> {
    Support::of(target.family)?.encoders.iter().find(|(element, _)| *element == target.element).map(|&(_, name)| name)
}

impl Kernel {
    pub fn of(input: &Input, operation: Operation) -> Self {
        if let Operation::Encode { packing, is_calibrated: true, .. } = operation {
            let name = calibrated_kernel(packing.scheme).expect("the caller checked `has_kernel`").to_owned();
            let blocks = (packing.rows * ROW_LANES).div_ceil(THREADS) as u32;
            return Self { name, blocks, threads: THREADS as u32, is_in_every_ptx: false };
        }
        Self::tuned(input, operation).unwrap_or_else(|| {
            let name = match operation {
                Operation::Amax { .. } => "amax",
                Operation::Encode { encoding, .. } => {
                    general_kernel(encoding.scheme).expect("the caller checked `has_kernel`")
                }
            };
            Self::looping(format!("any_{name}"), input.packing.rows * input.packing.width.div_ceil(256))
        })
    }

    /// The kernel that prepares the values for calibrated rounding.
    pub(super) fn widen(input: &Input) -> Self {
        Self::looping("any_widen".to_owned(), input.packing.rows)
    }

    pub(super) fn gather(len: usize) -> Self {
        Self::looping("gather".to_owned(), len / 64)
    }

    fn looping(name: String, warps: usize) -> Self {
        let blocks = warps.div_ceil(THREADS / 32).clamp(1, MAX_BLOCKS) as u32;
        Self { name, blocks, threads: THREADS as u32, is_in_every_ptx: false }
    }

    fn tuned(input: &Input, operation: Operation) -> Option<Self> {
        let Packing { scheme: source, rows, width, .. } = input.packing;
        if !is_dense(input) || !input.is_plain() || width > MAX_PER_LAUNCH / 128 {
            return None;
        }
        let named = |name: &str| format!("{}_{name}", if source.element == Element::Bf16 { "bf16" } else { "f16" });
        let in_runs = |name, runs_each: usize, max_blocks: usize| {
            let blocks = (rows * width / RUN).div_ceil(THREADS * runs_each).clamp(1, max_blocks) as u32;
            let kernel = Self { name: named(name), blocks, threads: THREADS as u32, is_in_every_ptx: true };
            width.is_multiple_of(RUN).then_some(kernel)
        };
        let in_rows = |name, max_threads: usize| {
            let threads = width.div_ceil(ROW_SHARE).next_multiple_of(32);
            let kernel =
                Self { name: named(name), blocks: rows as u32, threads: threads as u32, is_in_every_ptx: false };
            (threads <= max_threads).then_some(kernel)
        };
        let (packing, Encoding { scheme, search, top, .. }, has_row_amax) = match operation {
            Operation::Amax { per_row } => return in_runs("amax", 4, MAX_BLOCKS / 4).filter(|_| !per_row),
            Operation::Encode { packing, encoding, has_row_amax, .. } => (packing, encoding, has_row_amax),
        };
        // With a `top` below 1, a scale could be infinite.
        if packing.layout.placement == Placement::Inline || has_row_amax || top < 1.0 {
            return None;
        }
        match (scheme.family, scheme.element, scheme.rotation, search) {
            (Family::Tensor, Element::E4m3, 1, _) => in_runs("fp8", 2, usize::MAX),
            (Family::Mx, Element::E4m3, 1, _) => in_runs("mxfp8", 2, usize::MAX),
            (Family::Nv, Element::E2m1, 1, false) => in_runs("nvfp4", 4, usize::MAX),
            (Family::Nv, Element::E2m1, 1, true) => in_runs("nvfp4_search", 2, usize::MAX),
            (Family::Rows, Element::I8, 1, _) => in_rows("int8", ROW_THREADS),
            (Family::Rows, Element::I8, 256, _) => in_rows("int8_convrot", ROW_THREADS),
            (Family::Rows, Element::I4, 256, false) => in_rows("int4_convrot", ROW_THREADS),
            (Family::Rows, Element::I4, 256, true) => in_rows("int4_search", SEARCH_THREADS),
            (Family::Grouped(_), Element::I8, 256, _) => in_rows("grouped", SEARCH_THREADS),
            // The general kernel does the rest.
            _ => None,
        }
    }
}

/// Returns whether `input` is BF16 or F16, with rows that are a multiple of 16 bytes.
pub(super) fn is_dense(input: &Input) -> bool {
    input.packing.scheme.element.bits() == 16 && input.packing.width.is_multiple_of(8)
}
