//! One slot of the staging ring: it carries a band of rows to the GPU, through a kernel, and back.
//!
//! A plane that is already on the GPU, contiguous and aligned, is used in place. Any other plane is staged in the
//! slot's device buffer and, if it is on the host, in one of two pinned buffers (one per direction).

use std::sync::Arc;

use cudarc::driver::sys::CUstream;

use super::arguments::Gather;
use super::kernel::{Kernel, Operation};
use super::launch::{self, Addresses, direct_sink, direct_source, tables_of};
use super::modules::Modules;
use super::resources::{Buffer, Owned, Pinned, Primary, Queue, new_stream};
use crate::format::{Planes, Role};
use crate::kernels::matrix::storage::{Origin, Sink, Source};
use crate::kernels::matrix::{Input, Task, workers};
use crate::support::error::{Result, bail};
use crate::support::memory::Device;

/// The maximum memory per slot. Three slots plus the modules stay under 512 MiB.
const LIMIT: usize = 160 << 20;
/// What one thread copies to or from pinned memory at a time.
const COPY_PIECE: usize = 1 << 20;

pub(super) struct Slot {
    primary: Arc<Primary>,
    pub own_stream: Owned<CUstream>,
    device: Option<Buffer>,
    inbound: Option<Pinned>,
    outbound: Option<Pinned>,
}

#[derive(Clone, Copy)]
enum Place {
    Direct(u64),
    /// Copied through staging memory. The offset applies both to the input or output area of the device buffer and to
    /// the matching pinned buffer.
    Staged(usize),
}

/// Assigns staging offsets for one transfer direction.
#[derive(Default)]
struct StagingLayout {
    device_len: usize,
    pinned_len: usize,
}

impl StagingLayout {
    fn place(&mut self, direct: Option<u64>, len: usize, device: Device) -> Place {
        direct.map(Place::Direct).unwrap_or_else(|| {
            let offset = self.device_len;
            self.device_len = (offset + len).next_multiple_of(256);
            self.pinned_len = if device == Device::Cpu { offset + len } else { self.pinned_len };
            Place::Staged(offset)
        })
    }
}

/// A band, and the location of each of its planes during the kernel.
pub(super) struct Band<'a> {
    pub input: Input<'a>,
    operation: Operation,
    planes: Planes<(Source<'a>, Place)>,
    /// The column scales, each row's amax, the tables, and the packed error feedback.
    extras: [(Source<'a>, Place); 4],
    sinks: Planes<(Sink<'a>, Place)>,
    /// The size of the amax values, which are at the start of the outbound buffer.
    amax_len: usize,
    inbound: StagingLayout,
    outbound: StagingLayout,
}

impl<'a> Band<'a> {
    pub fn for_amax(input: Input<'a>, per_row: bool) -> Self {
        let amax_len = if per_row { 4 * input.packing.rows } else { 4 };
        Self::new(input, Operation::Amax { per_row }, [&[]; 3], Planes::default(), amax_len)
    }

    pub fn for_encoding(Task { input, output }: Task<'a>, feedback: &'a [u32]) -> Self {
        let operation = Operation::of(&output);
        let extras = [
            bytemuck::cast_slice(output.row_amax.unwrap_or(&[])),
            tables_of(&output.packing),
            bytemuck::cast_slice(feedback),
        ];
        Self::new(input, operation, extras, output.planes, 4)
    }

    fn new(
        input: Input<'a>,
        operation: Operation,
        extras: [&'a [u8]; 3],
        sinks: Planes<Sink<'a>>,
        amax_len: usize,
    ) -> Self {
        let (mut inbound, mut outbound) = (StagingLayout::default(), StagingLayout::default());
        let mut place =
            |source: Source<'a>| (source, inbound.place(direct_source(&source), source.len, source.device()));
        let planes = Planes(input.planes.0.map(&mut place));
        let column_scales = bytemuck::cast_slice(input.column_scales.unwrap_or(&[]));
        let extras = [column_scales, extras[0], extras[1], extras[2]].map(Source::of_bytes).map(place);
        outbound.place(None, amax_len, Device::Cpu);
        let sinks = Planes(sinks.0.map(|sink| {
            let place = outbound.place(direct_sink(&sink), sink.len(), sink.device());
            (sink, place)
        }));
        Self { input, operation, planes, extras, sinks, amax_len, inbound, outbound }
    }

    /// The sources that need a place in the slot, in the order of their offsets.
    fn staged_sources(&self) -> impl Iterator<Item = (Source<'a>, usize)> {
        self.planes.0.iter().chain(&self.extras).filter_map(|&(source, place)| match place {
            Place::Staged(offset) => Some((source, offset)),
            Place::Direct(_) => None,
        })
    }
}

/// A piece of a copy between pinned memory and the caller's.
enum Piece<'a> {
    In(Source<'a>, &'a mut [u8]),
    Out(&'a [u8], Sink<'a>),
}

/// Rounds a buffer size up to a power of two, so that slow reallocations are rare.
fn capacity_for(len: usize) -> Result<usize> {
    if len > LIMIT {
        bail!(OutOfMemory, "the rows are too wide for the GPU staging buffers. Convert this layer on the CPU");
    }
    Ok(len.next_power_of_two().min(LIMIT))
}

/// A buffer of at least `len` bytes. One that is too small is freed first.
fn grown<'b>(buffer: &'b mut Option<Pinned>, primary: &Arc<Primary>, len: usize) -> Result<&'b mut Pinned> {
    let kept = buffer.take().filter(|buffer| buffer.len >= len);
    Ok(buffer.insert(kept.map_or_else(|| Pinned::new(primary, capacity_for(len)?), Ok)?))
}

impl Slot {
    pub fn new(primary: &Arc<Primary>) -> Result<Self> {
        let own_stream = new_stream(primary)?;
        Ok(Self { primary: primary.clone(), own_stream, device: None, inbound: None, outbound: None })
    }

    /// Grows the device buffer and the outbound pinned buffer. Returns the device address and the pinned buffer.
    /// Freeing the old buffers is safe, because the caller has already waited for the slot's queue.
    pub fn reserve(&mut self, device_len: usize, pinned_len: usize) -> Result<(u64, &mut Pinned)> {
        let kept = self.device.take().filter(|buffer| buffer.len >= device_len);
        let device =
            self.device.insert(kept.map_or_else(|| Buffer::new(&self.primary, capacity_for(device_len)?), Ok)?);
        Ok((device.address(), grown(&mut self.outbound, &self.primary, pinned_len)?))
    }

    /// Copies out the results of band `last` while copying in band `next`. Returns the amax values of `last`.
    ///
    /// Safety: the slot's queue is finished.
    pub unsafe fn exchange(&mut self, last: Option<Band>, next: Option<&Band>, threads: usize) -> Result<Vec<f32>> {
        let (mut pieces, mut amax) = (Vec::new(), Vec::new());
        if let (Some(last), Some(pinned)) = (last, &mut self.outbound) {
            // SAFETY: guaranteed by the caller.
            let results: &[u8] = unsafe { pinned.range(0, last.outbound.pinned_len) };
            amax = bytemuck::pod_collect_to_vec(&results[..last.amax_len]);
            for (mut sink, place) in last.sinks.0 {
                if let (Place::Staged(offset), Device::Cpu) = (place, sink.device()) {
                    let staged = results[offset..][..sink.len()].chunks(COPY_PIECE);
                    pieces.extend(staged.map(|piece| Piece::Out(piece, sink.take(piece.len()))));
                }
            }
        }
        if let Some(next) = next.filter(|next| next.inbound.pinned_len > 0) {
            let len = next.inbound.pinned_len;
            // SAFETY: guaranteed by the caller.
            let mut unclaimed = unsafe { grown(&mut self.inbound, &self.primary, len)?.range(0, len) };
            for (source, offset) in next.staged_sources().filter(|(source, _)| source.device() == Device::Cpu) {
                let gap = offset - (len - unclaimed.len());
                let claimed = unclaimed.split_off_mut(..gap + source.len).unwrap_or_default();
                for (index, piece) in claimed[gap..].chunks_mut(COPY_PIECE).enumerate() {
                    pieces.push(Piece::In(source.slice(index * COPY_PIECE, piece.len()), piece));
                }
            }
        }
        // One thread cannot copy as fast as PCIe does.
        workers::for_each(threads, pieces, &mut |_| Ok(()), |(): &mut (), piece| match piece {
            Piece::In(source, staged) => source.read_into(staged).map(|()| 0),
            Piece::Out(staged, sink) => sink.write(staged).map(|()| 0),
        })?;
        Ok(amax)
    }

    /// Queues a band.
    ///
    /// Safety: [`Self::exchange`] must have just read the band in. The queue must be finished or dropped before the
    /// slot is reused, and before the band's memory is released.
    pub unsafe fn submit(&mut self, modules: &Modules, queue: &Queue, band: &Band) -> Result<()> {
        let _current = self.primary.enter()?;
        let staged_len = band.inbound.device_len + band.outbound.device_len;
        let device_len = staged_len + launch::scratch_len(&band.input, band.operation);
        let (inputs, _) = self.reserve(device_len, band.outbound.pinned_len)?;
        let outputs = inputs + band.inbound.device_len as u64;
        let address = |base: u64, place: Place| match place {
            Place::Direct(address) => address,
            Place::Staged(offset) => base + offset as u64,
        };
        let [column_scales, row_amax, tables, feedback] = band.extras.map(|(_, place)| address(inputs, place));
        let at = Addresses {
            source: Planes::from_fn(|role: Role| address(inputs, band.planes[role].1)),
            target: Planes::from_fn(|role: Role| address(outputs, band.sinks[role].1)),
            column_scales,
            row_amax,
            tables,
            feedback,
            scratch: inputs + staged_len as u64,
            amax: outputs,
            stored_scale: None,
        };
        // SAFETY: the context is current. Each address belongs to a validated tensor or to the reserved buffers, whose
        // ranges are disjoint and, as the caller guarantees, idle.
        unsafe {
            for (source, offset) in band.staged_sources() {
                let to = inputs + offset as u64;
                match (source.origin, &mut self.inbound) {
                    (Origin::Tensor(tensor), _) if source.device() != Device::Cpu => {
                        let start = tensor.address().unwrap_or(0) as u64;
                        let Some(strides) = &tensor.strides else {
                            queue.copy(to, start + source.offset as u64, source.len)?;
                            continue;
                        };
                        let gather = Gather::new(start, &tensor.info, &strides.steps, source.offset, source.len, to);
                        modules.launch(queue, &Kernel::gather(source.len), gather)?;
                    }
                    (_, Some(pinned)) => queue.upload(to, pinned.range(offset, source.len))?,
                    (_, None) => bail!(Internal, "a staging slot has no pinned buffer"),
                }
            }
            queue.clear(at.amax, band.amax_len)?;
            launch::queue(modules, queue, &band.input, band.operation, &at)?;
            let Some(pinned) = &mut self.outbound else { bail!(Internal, "a staging slot has no pinned buffer") };
            for (sink, place) in &band.sinks.0 {
                match (sink, *place) {
                    (_, Place::Direct(_)) => {}
                    (&Sink::Gpu { address: to, len, .. }, _) => queue.copy(to as u64, address(outputs, *place), len)?,
                    (_, Place::Staged(offset)) => {
                        queue.download(pinned.range(offset, sink.len()), address(outputs, *place))?;
                    }
                }
            }
            queue.download(pinned.range(0, band.amax_len), at.amax)
        }
    }
}
