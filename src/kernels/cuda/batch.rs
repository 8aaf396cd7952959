//! Encodes many GPU-resident matrices with a single synchronization. Their tensor scales are computed on the device.

use super::kernel::Operation;
use super::launch::{self, Addresses, StoredScale, direct_sinks, direct_sources, tables_of};
use super::{Card, Pass};
use crate::kernels::matrix::Task;
use crate::support::error::{Result, error};
use crate::support::lock::lock;

/// A matrix for which [`super::is_direct`] holds, with no column scales, error feedback or amax override.
pub(crate) struct Resident<'a> {
    pub task: Task<'a>,
    pub stored_scale: Option<StoredScale>,
}

#[derive(Default)]
pub(crate) struct Batch<'a> {
    /// The matrices in a group share one amax.
    pub groups: Vec<Vec<Resident<'a>>>,
    /// Small outputs that are known beforehand, and their addresses.
    pub constants: Vec<(u64, &'a [u8])>,
    /// The address and length of each small range to download after the batch.
    pub wanted: Vec<(u64, usize)>,
}

impl Card {
    /// Runs the batch, and returns the bytes of each `wanted` range and each group's amax. For formats without a tensor
    /// scale, the amax only indicates whether the values are finite.
    pub fn run(&self, batch: &Batch, pass: Pass) -> Result<(Vec<Vec<u8>>, Vec<f32>)> {
        let mut all_tables: Vec<&[u8]> = Vec::new();
        for tables in batch.groups.iter().flatten().map(|matrix| tables_of(&matrix.task.output.packing)) {
            if !tables.is_empty() && !all_tables.iter().any(|&known| std::ptr::eq(known, tables)) {
                all_tables.push(tables);
            }
        }
        // Both buffers start with the amax values. The tables follow on the device, and `wanted` in pinned memory.
        let amax_len = 4 * batch.groups.len();
        let stride = all_tables.iter().map(|tables| tables.len()).fold(amax_len, usize::max).next_multiple_of(256);
        let wanted_len: usize = batch.wanted.iter().map(|&(_, len)| len).sum();

        let ring = self.ring(pass.leases)?;
        let mut slots = lock(&ring);
        let (base, pinned) = slots[0].reserve(stride * (1 + all_tables.len()), amax_len + wanted_len)?;
        let place_of = |tables: &[u8]| {
            let index = all_tables.iter().position(|&known| std::ptr::eq(known, tables));
            index.map_or(0, |index| base + (stride * (1 + index)) as u64)
        };
        // SAFETY: the context is current. Each address is a validated tensor's, or lies in the idle buffers that were
        // reserved above. The queue is dropped before the lock on those, and before `batch`.
        self.wait_after(pass.stream.unwrap_or_default(), |queue| unsafe {
            queue.clear(base, amax_len)?;
            all_tables.iter().try_for_each(|tables| queue.upload(place_of(tables), tables))?;
            batch.constants.iter().try_for_each(|&(address, bytes)| queue.upload(address, bytes))?;
            for (group, amax) in batch.groups.iter().zip((base..).step_by(4)) {
                let addresses = |Resident { task: Task { input, output }, stored_scale }: &Resident| -> Result<_> {
                    let places = direct_sources(&input.planes).zip(direct_sinks(&output.planes));
                    let (source, target) = places.ok_or_else(|| error!(Internal, "a batch cannot stage a tensor"))?;
                    let (tables, stored_scale) = (place_of(tables_of(&output.packing)), *stored_scale);
                    Ok(Addresses { source, target, tables, amax, stored_scale, ..Addresses::default() })
                };
                for matrix in group.iter().filter(|matrix| matrix.stored_scale.is_some()) {
                    let operation = Operation::Amax { per_row: false };
                    launch::queue(&self.modules, queue, &matrix.task.input, operation, &addresses(matrix)?)?;
                }
                for matrix in group {
                    let operation = Operation::of(&matrix.task.output);
                    launch::queue(&self.modules, queue, &matrix.task.input, operation, &addresses(matrix)?)?;
                }
            }
            let mut offset = 0;
            for &(address, len) in [(base, amax_len)].iter().chain(&batch.wanted) {
                queue.download(pinned.range(offset, len), address)?;
                offset += len;
            }
            Ok(())
        })?;
        // SAFETY: the queue has finished.
        let (amax, mut rest) = unsafe { pinned.range(0, amax_len + wanted_len) }.split_at(amax_len);
        let wanted = batch.wanted.iter().map(|&(_, len)| rest.split_off(..len).unwrap_or_default().to_vec());
        Ok((wanted.collect(), bytemuck::pod_collect_to_vec(amax)))
    }
}
