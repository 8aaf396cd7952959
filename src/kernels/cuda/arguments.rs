//! Kernel arguments. These structs mirror those in `kernels/`.

use super::kernel::Support;
use crate::format::{Nibbles, Packing, Planes, Role};
use crate::table::{MAX_DIMENSIONS, TensorInfo};

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct Matrix {
    codes: u64,
    block_scales: u64,
    row_scales: u64,
    codebook: u64,
    row_bytes: u64,
    blocks_per_row: u64,
    element: u32,
    family: u32,
    rotation: u32,
    even_high: u32,
    placement: u32,
    float_scales: u32,
    tensor_scale: f32,
    group_bits: u32,
    group_size: u32,
    group_scales: u32,
}

impl Matrix {
    pub fn new(packing: &Packing, addresses: Planes<u64>, tensor_scale: f32) -> Self {
        let grouped = packing.scheme.family.grouped();
        Self {
            codes: addresses[Role::Codes],
            block_scales: addresses[Role::BlockScale],
            row_scales: addresses[Role::RowScale],
            codebook: addresses[Role::Codebook],
            row_bytes: packing.row_bytes() as u64,
            blocks_per_row: packing.blocks_per_row() as u64,
            element: packing.scheme.element as u32,
            family: Support::of(packing.scheme.family).expect("the caller checked `has_kernel`").number,
            rotation: packing.scheme.rotation as u32,
            even_high: (packing.layout.nibbles == Nibbles::EvenHigh).into(),
            placement: packing.layout.placement as u32,
            float_scales: packing.layout.float_scales as u32,
            tensor_scale,
            group_bits: grouped.map_or(0, |form| form.bits.into()),
            group_size: grouped.map_or(0, |form| form.size.into()),
            group_scales: grouped.map_or(0, |form| form.scale as u32),
        }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct Arguments {
    pub source: Matrix,
    pub target: Matrix,
    pub column_scales: u64,
    pub row_amax: u64,
    pub tables: u64,
    pub feedback: u64,
    pub widened: u64,
    pub amax: u64,
    pub stored_scale: u64,
    pub rows: u64,
    pub width: u64,
    pub inverse_of_blocks: u64,
    pub scale_steps: [u32; 4],
    pub top: f32,
    pub least_scale: f32,
    pub search: u32,
    pub per_row: u32,
    pub stores_reciprocal: u32,
    pub mirror: u32,
    pub is_dense: u32,
    pub padding: u32,
}

const _: () = assert!(size_of::<Arguments>() == 304, "kernels/arguments.cuh asserts the same size");

#[repr(C)]
pub(super) struct Gather {
    first_element: u64,
    out: u64,
    offset: u64,
    len: u64,
    element_size: u64,
    dimensions: u64,
    shape: [u64; MAX_DIMENSIONS],
    steps: [i64; MAX_DIMENSIONS],
}

impl Gather {
    /// Copies `len` bytes from `offset` of a contiguous copy of a strided tensor to `out`.
    pub fn new(first_element: u64, info: &TensorInfo, steps: &[isize], offset: usize, len: usize, out: u64) -> Self {
        let shape = info.shape();
        Self {
            first_element,
            out,
            offset: offset as u64,
            len: len as u64,
            element_size: info.dtype().bitsize() as u64 / 8,
            dimensions: shape.len() as u64,
            shape: std::array::from_fn(|index| shape.get(index).map_or(1, |&size| size as u64)),
            steps: std::array::from_fn(|index| steps.get(index).map_or(0, |&step| step as i64)),
        }
    }
}
