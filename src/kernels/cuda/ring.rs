//! Streams a matrix through the GPU in bands, using a ring of staging slots.

use std::sync::{Arc, Mutex};

use super::kernel::MAX_PER_LAUNCH;
use super::launch::{direct_sinks, direct_sources};
use super::resources::Queue;
use super::slot::{Band, Slot};
use super::{Card, Pass, feedback};
use crate::format::{NonFinite, Role, magnitude};
use crate::kernels::matrix::workers::Tick;
use crate::kernels::matrix::{Input, Task};
use crate::support::error::Result;
use crate::support::lock::lock;
use crate::support::memory::Device;

/// One band is copied in while another is encoded and a third is copied out.
const SLOTS: usize = 3;
/// The number of experts whose error feedback is packed at once, which limits the host memory for the copies.
const PACKED_TOGETHER: usize = 16;

/// Locked for a whole pass, which bounds memory use regardless of the number of calling threads.
pub(super) type Ring = Mutex<Vec<Slot>>;

/// Keeps the rings that a plan has used, so that their memory is freed with the last such plan.
#[derive(Default)]
pub(crate) struct Leases(Mutex<Vec<Arc<Ring>>>);

/// Returns the number of values per staged band. Only bands of the same matrix overlap, so each matrix gets several.
fn staged_values(input: &Input) -> usize {
    (input.packing.rows * input.packing.width / 8).clamp(2 << 20, 16 << 20)
}

/// Returns the number of values per band of calibrated rounding. A thread block works through whole rows, so a band
/// needs many rows to fill the GPU. But a slot must have room for its values in F32, beside any that are staged.
fn calibrated_values(is_direct: bool) -> usize {
    if is_direct { 24 << 20 } else { 12 << 20 }
}

impl Card {
    /// The amax of each input or, with `per_row`, of each of their rows.
    pub fn amax(&self, inputs: &[Input], per_row: bool, pass: Pass, tick: Tick) -> Result<Vec<f32>> {
        let is_direct = inputs.iter().all(|input| direct_sources(&input.planes).is_some());
        let values = if is_direct && !per_row { MAX_PER_LAUNCH } else { staged_values(&inputs[0]) };
        let bands = inputs.iter().flat_map(|input| input.bands(input.band_rows(values)));
        let found = self.run_bands(bands.map(|band| Band::for_amax(band, per_row)), pass, &mut |_| tick(0))?;
        Ok(if per_row { found } else { found.chunks(found.len() / inputs.len()).map(magnitude::amax).collect() })
    }

    pub fn encode(&self, tasks: &mut [Task], pass: Pass, tick: Tick) -> Result<()> {
        let values = match (tasks[0].output.feedback, tasks.iter().all(is_direct)) {
            (Some(_), is_direct) => calibrated_values(is_direct),
            (None, true) => MAX_PER_LAUNCH,
            (None, false) => staged_values(&tasks[0].input),
        };
        let pack = |Task { output, .. }: &Task| {
            output.feedback.map_or(Ok(Vec::new()), |factors| feedback::pack(factors, output.packing.scheme))
        };
        let together = if tasks[0].output.feedback.is_some() { PACKED_TOGETHER } else { tasks.len() };
        for tasks in tasks.chunks_mut(together) {
            let packed = tasks.iter().map(pack).collect::<Result<Vec<_>>>()?;
            let bands = (tasks.iter_mut().zip(&packed))
                .flat_map(|(task, feedback)| task.bands(values).map(|band| Band::for_encoding(band, feedback)));
            NonFinite::check(magnitude::amax(&self.run_bands(bands, pass, tick)?))?;
        }
        Ok(())
    }

    /// The ring that other plans are using, or a new one.
    pub(super) fn ring(&self, leases: &Leases) -> Result<Arc<Ring>> {
        let mut shared = lock(&self.ring);
        let ring = match shared.upgrade() {
            Some(ring) => ring,
            None => Arc::new(Mutex::new((0..SLOTS).map(|_| Slot::new(&self.primary)).collect::<Result<_>>()?)),
        };
        *shared = Arc::downgrade(&ring);
        let mut leased = lock(&leases.0);
        if !leased.iter().any(|held| Arc::ptr_eq(held, &ring)) {
            leased.push(ring.clone());
        }
        Ok(ring)
    }

    /// Processes the bands, and returns their amax values in order.
    fn run_bands<'a>(&self, bands: impl Iterator<Item = Band<'a>>, pass: Pass, tick: Tick) -> Result<Vec<f32>> {
        let ring = self.ring(pass.leases)?;
        let (mut slots, mut bands) = (lock(&ring), bands.peekable());
        let is_resident = bands.peek().is_some_and(|band| band.input.planes[Role::Codes].device() != Device::Cpu);
        let callers = pass.stream.map(|stream| stream.as_raw().cast());
        // Host tensors use our own streams so that their copies overlap. First wait for the caller's stream, which may
        // still be using an output on the GPU.
        if let Some(stream) = callers.filter(|_| !is_resident) {
            Queue::on(&self.primary, stream).finish()?;
        }

        // Declared after the slots, so that it is dropped before them on every exit path.
        let mut in_flight: [Option<(Queue, Band)>; SLOTS] = Default::default();
        let mut found = Vec::new();
        for index in (0..SLOTS).cycle() {
            let next = bands.next();
            if next.is_none() && in_flight.iter().all(Option::is_none) {
                break;
            }
            let last = in_flight[index].take().map(|(queue, band)| queue.finish().map(|()| band)).transpose()?;
            let done = last.as_ref().map(|band| band.input.byte_len());
            // SAFETY: the slot's queue, if it had one, has just finished.
            found.extend(unsafe { slots[index].exchange(last, next.as_ref(), pass.threads) }?);
            if let Some(band) = next {
                let stream = callers.filter(|_| is_resident).unwrap_or(slots[index].own_stream.handle);
                let (queue, band) = in_flight[index].insert((Queue::on(&self.primary, stream), band));
                // SAFETY: the band has just been read in, and `in_flight` keeps the queue until the slot is reused.
                unsafe { slots[index].submit(&self.modules, queue, band) }?;
            }
            done.map_or(Ok(()), &mut *tick)?;
        }
        Ok(found)
    }
}

/// Returns whether a kernel can read and write all of the task's planes in place.
pub(crate) fn is_direct(task: &Task) -> bool {
    direct_sources(&task.input.planes).is_some() && direct_sinks(&task.output.planes).is_some()
}
