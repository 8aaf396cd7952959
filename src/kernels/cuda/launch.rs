//! Queues the kernel for a matrix whose planes are all on the GPU.

use super::arguments::{Arguments, Matrix};
use super::kernel::{Kernel, Operation, is_dense};
use super::modules::Modules;
use super::resources::Queue;
use crate::format::family::grouped::Tables;
use crate::format::{Packing, Placement, Planes, Role};
use crate::kernels::matrix::Input;
use crate::kernels::matrix::storage::{Sink, Source};
use crate::support::error::Result;

/// The kernels' widest load.
const ALIGNMENT: usize = 16;

/// The device addresses that a kernel uses. Zero means absent.
#[derive(Clone, Copy, Default)]
pub(super) struct Addresses {
    pub source: Planes<u64>,
    pub target: Planes<u64>,
    pub column_scales: u64,
    pub row_amax: u64,
    pub tables: u64,
    pub feedback: u64,
    /// Scratch memory of [`scratch_len`] bytes.
    pub scratch: u64,
    /// Must be zeroed beforehand or, if `stored_scale` is set, hold the result of the amax kernel.
    pub amax: u64,
    pub stored_scale: Option<StoredScale>,
}

/// Where the kernel stores the tensor scale that it computes.
#[derive(Clone, Copy)]
pub(crate) struct StoredScale {
    pub address: u64,
    pub is_reciprocal: bool,
}

/// Safety: as for the queue's methods. The addresses have the sizes that `input` and `operation` say.
pub(super) unsafe fn queue(
    modules: &Modules,
    queue: &Queue,
    input: &Input,
    operation: Operation,
    at: &Addresses,
) -> Result<()> {
    let mut arguments = Arguments {
        source: Matrix::new(&input.packing, at.source, input.tensor_scale),
        column_scales: at.column_scales,
        row_amax: at.row_amax,
        tables: at.tables,
        feedback: at.feedback,
        widened: at.scratch,
        amax: at.amax,
        stored_scale: at.stored_scale.map_or(0, |scale| scale.address),
        stores_reciprocal: at.stored_scale.is_some_and(|scale| scale.is_reciprocal).into(),
        rows: input.packing.rows as u64,
        width: input.packing.width as u64,
        is_dense: is_dense(input).into(),
        ..Arguments::default()
    };
    match operation {
        Operation::Amax { per_row } => arguments.per_row = per_row.into(),
        Operation::Encode { packing, encoding, .. } => {
            arguments.target = Matrix::new(&packing, at.target, encoding.tensor_scale);
            arguments.inverse_of_blocks = (1u64 << 63).div_ceil(packing.blocks_per_row().max(1) as u64);
            arguments.scale_steps = scale_steps(&packing);
            (arguments.top, arguments.least_scale) = (encoding.top, encoding.least_scale);
            arguments.search = encoding.search.into();
            arguments.mirror = packing.scheme.family.grouped().map_or(0, |form| form.mirror().into());
            // SAFETY: guaranteed by the caller.
            unsafe { clear_padding(queue, &packing, at.target) }?;
        }
    }
    let first = operation.is_calibrated().then(|| Kernel::widen(input));
    let mut kernels = first.into_iter().chain([Kernel::of(input, operation)]);
    // SAFETY: guaranteed by the caller.
    kernels.try_for_each(|kernel| unsafe { modules.launch(queue, &kernel, arguments) })
}

/// Returns the bytes of GPU memory that the kernels need for themselves. Calibrated rounding keeps each value, and each
/// row's amax, in F32.
pub(super) fn scratch_len(input: &Input, operation: Operation) -> usize {
    if operation.is_calibrated() { 4 * input.packing.rows * (input.packing.width + 1) } else { 0 }
}

/// Returns the byte strides between block scales that are 1, 32 and 128 rows apart, and 4 blocks apart.
fn scale_steps(packing: &Packing) -> [u32; 4] {
    let blocks = packing.blocks_per_row();
    let steps = match packing.layout.placement {
        Placement::Swizzled => [16, 4, 512 * blocks.div_ceil(4), 512],
        Placement::Plain | Placement::Inline => [blocks, 32 * blocks, 128 * blocks, 4],
    };
    steps.map(|step| step as u32)
}

/// Safety: as for [`queue`].
unsafe fn clear_padding(queue: &Queue, packing: &Packing, at: Planes<u64>) -> Result<()> {
    let (lens, codes) = (packing.lens(), packing.rows * packing.row_bytes());
    let has_gaps = packing.layout.placement == Placement::Swizzled
        && lens[Role::BlockScale] != packing.unplaced().lens()[Role::BlockScale];
    // SAFETY: guaranteed by the caller.
    unsafe {
        queue.clear(at[Role::Codes] + codes as u64, lens[Role::Codes] - codes)?;
        queue.clear(at[Role::BlockScale], if has_gaps { lens[Role::BlockScale] } else { 0 })
    }
}

/// The tables by which `packing` is encoded, if it has any.
pub(super) fn tables_of(packing: &Packing) -> &'static [u8] {
    packing.scheme.family.grouped().map_or(&[], |form| bytemuck::bytes_of(Tables::of(form)))
}

/// Returns the planes' addresses, if a kernel can read them all in place.
pub(super) fn direct_sources(planes: &Planes<Source>) -> Option<Planes<u64>> {
    all(planes.0.each_ref().map(direct_source))
}

/// Returns the planes' addresses, if a kernel can write them all in place.
pub(super) fn direct_sinks(planes: &Planes<Sink>) -> Option<Planes<u64>> {
    all(planes.0.each_ref().map(direct_sink))
}

fn all(addresses: [Option<u64>; Role::ALL.len()]) -> Option<Planes<u64>> {
    addresses.iter().all(Option::is_some).then(|| Planes(addresses.map(Option::unwrap_or_default)))
}

pub(super) fn direct_source(source: &Source) -> Option<u64> {
    if source.len == 0 { Some(0) } else { aligned(source.gpu_range()?.0 as usize) }
}

pub(super) fn direct_sink(sink: &Sink) -> Option<u64> {
    match *sink {
        _ if sink.len() == 0 => Some(0),
        Sink::Gpu { address, .. } => aligned(address),
        _ => None,
    }
}

fn aligned(address: usize) -> Option<u64> {
    address.is_multiple_of(ALIGNMENT).then_some(address as u64)
}
