//! One slot of the staging ring: it carries a band of rows to the GPU, through a kernel, and back.
//!
//! A part that already lies on the GPU, dense and aligned, is used where it is. Any other gets a
//! place at the same offset in the slot's device buffer and, if it is on the host, its pinned one.

use std::sync::Arc;

use cudarc::driver::{result, sys};

use super::arguments::{Arguments, Gather, Matrix, kernel_for};
use super::resources::{Buffer, LoadedPtx, OwnStream, Pinned, Primary};
use crate::error::{Result, bail};
use crate::format::family::grouped::Tables;
use crate::format::{Placement, Planes, Role};
use crate::matrix::storage::{Origin, Sink, Source};
use crate::matrix::{Input, Output, workers};
use crate::memory::Device;

/// The most memory of a slot. Three of them, with the module, stay under 512 MiB.
const LIMIT: usize = 160 << 20;
/// The kernels' widest load.
const ALIGNMENT: usize = 16;
/// What one thread copies to or from pinned memory at a time.
const COPY_PIECE: usize = 4 << 20;

pub(super) struct Slot {
    primary: Arc<Primary>,
    pub own_stream: OwnStream,
    device: Option<Buffer>,
    pinned: Option<Pinned>,
}

/// What a band is to have done.
#[expect(clippy::large_enum_variant, reason = "there is one at a time")]
pub(super) enum Order<'a> {
    Amax { per_row: bool },
    Encode(Output<'a>),
}

/// A band that is queued.
pub(super) struct InFlight<'a> {
    /// Results that are on their way to the pinned buffer, with their offsets there.
    downloads: Vec<(usize, Sink<'a>)>,
    amax_count: usize,
}

/// The address of a source that a kernel can read where it is.
pub(super) fn direct_source(source: &Source) -> Option<u64> {
    match source.origin {
        _ if source.len == 0 => Some(0),
        Origin::Tensor(tensor) if source.device() != Device::Cpu && tensor.strides.is_none() => {
            aligned(tensor.address()? + source.offset)
        }
        _ => None,
    }
}

/// The address of a sink that a kernel can write where it is.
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

impl Slot {
    pub fn new(primary: &Arc<Primary>) -> Result<Self> {
        Ok(Self { primary: primary.clone(), own_stream: OwnStream::new(primary)?, device: None, pinned: None })
    }

    /// Grows the buffers. Gives the device buffer's address, and the pinned buffer.
    fn reserve(&mut self, device_len: usize, pinned_len: usize) -> Result<(u64, &mut Pinned)> {
        if device_len > LIMIT {
            bail!(OutOfMemory, "its rows are too wide to stage in the GPU memory that loadquant allows itself");
        }
        // Growing in powers of two keeps reallocation, which is slow, rare. The old buffer goes first.
        let roomy = |len: usize| len.next_power_of_two().min(LIMIT);
        let device = match self.device.take().filter(|buffer| buffer.len >= device_len) {
            Some(buffer) => buffer,
            None => Buffer::new(&self.primary, roomy(device_len))?,
        };
        let address = self.device.insert(device).address;
        let pinned = match self.pinned.take().filter(|buffer| buffer.len >= pinned_len) {
            Some(buffer) => buffer,
            None => Pinned::new(&self.primary, roomy(pinned_len))?,
        };
        Ok((address, self.pinned.insert(pinned)))
    }

    /// Queues a band on `stream`.
    ///
    /// Safety: the slot is idle. Whatever the outcome, `stream` is waited for before the slot is
    /// used again, and before the memory of `input` and `order` is given back.
    pub unsafe fn submit<'a>(
        &mut self,
        module: &LoadedPtx,
        stream: sys::CUstream,
        input: &Input,
        order: Order<'a>,
        threads: usize,
    ) -> Result<InFlight<'a>> {
        let (rows, width) = (input.packing.rows, input.packing.width);
        let (per_row, output) = match order {
            Order::Amax { per_row } => (per_row, None),
            Order::Encode(output) => (false, Some(output)),
        };
        let target = output.as_ref().map(|output| (output.packing, output.encoding));
        let floats = |values: Option<_>| Source::of_bytes(bytemuck::cast_slice::<f32, u8>(values.unwrap_or(&[])));
        let grouped = target.and_then(|(packing, _)| packing.scheme.family.grouped());
        let extras = [
            floats(input.column_scales),
            floats(output.as_ref().and_then(|output| output.row_amax)),
            Source::of_bytes(grouped.map_or(&[], |form| bytemuck::bytes_of(Tables::of(form)))),
        ];
        let sinks = output.map_or_else(Planes::default, |output| output.planes).0;

        // The amax comes first in both buffers.
        let amax_count = if per_row { rows } else { 1 };
        let (mut device_len, mut pinned_len) = (4 * amax_count, 4 * amax_count);
        let mut place = |direct: Option<u64>, len: usize, device: Device| {
            direct.ok_or_else(|| {
                let offset = device_len.next_multiple_of(256);
                device_len = offset + len;
                pinned_len = if device == Device::Cpu { device_len } else { pinned_len };
                offset
            })
        };
        let mut place_source = |source: Source| place(direct_source(&source), source.len, source.device());
        let (plane_places, extra_places) = (input.planes.0.map(&mut place_source), extras.map(place_source));
        let sink_places = sinks.each_ref().map(|sink| place(direct_sink(sink), sink.len(), sink.device()));
        let _current = self.primary.enter()?;
        let (base, pinned) = self.reserve(device_len, pinned_len)?;
        let address = |place: Result<u64, usize>| place.unwrap_or_else(|offset| base + offset as u64);
        let ([column_scales, row_amax, tables], out) = (extra_places.map(address), Planes(sink_places.map(address)));

        let mut arguments = Arguments {
            source: Matrix::new(&input.packing, Planes(plane_places.map(address)), input.tensor_scale),
            column_scales,
            row_amax,
            tables,
            mirror: grouped.map_or(0, |form| form.mirror().into()),
            amax: base,
            rows: rows as u64,
            width: width as u64,
            per_row: per_row.into(),
            ..Arguments::default()
        };
        let mut to_clear = vec![(base, 4 * amax_count)];
        if let Some((packing, encoding)) = &target {
            arguments.target = Matrix::new(packing, out, encoding.tensor_scale);
            (arguments.top, arguments.least_scale, arguments.search) =
                (encoding.top, encoding.least_scale, encoding.search.into());
            let (written, lens) =
                (packing.unplaced().lens().with(Role::Codes, rows * packing.row_bytes()), packing.lens());
            to_clear.push((out[Role::Codes] + written[Role::Codes] as u64, lens[Role::Codes] - written[Role::Codes]));
            if packing.layout.placement == Placement::Swizzled && lens[Role::BlockScale] != written[Role::BlockScale] {
                to_clear.push((out[Role::BlockScale], lens[Role::BlockScale]));
            }
        }

        let sources = input.planes.0.iter().zip(plane_places).chain(extras.iter().zip(extra_places));
        let mut downloads = Vec::new();
        // SAFETY: the context is current. Each address is a validated tensor's or lies in the
        // buffers reserved above, whose ranges are disjoint and, by the caller's promise, idle.
        unsafe {
            for (source, offset) in sources.filter_map(|(source, place)| Some((source, place.err()?))) {
                let to = base + offset as u64;
                match source.origin {
                    Origin::Tensor(tensor) if source.device() != Device::Cpu => match &tensor.strides {
                        Some(strides) => {
                            let gather = Gather::new(tensor, strides, source.offset, source.len, to);
                            module.launch(Gather::KERNEL, source.len / 64, gather, stream)?;
                        }
                        None => result::memcpy_dtod_async(
                            to,
                            (tensor.address().unwrap_or(0) + source.offset) as u64,
                            source.len,
                            stream,
                        )?,
                    },
                    _ => {
                        let staged = pinned.range(offset, source.len);
                        read_in_parallel(source, staged, threads)?;
                        result::memcpy_htod_async(to, staged, stream)?;
                    }
                }
            }
            for (address, len) in to_clear.into_iter().filter(|&(_, len)| len > 0) {
                result::memset_d8_async(address, 0, len, stream)?;
            }
            let kernel = kernel_for(input, target.as_ref().map(|(_, encoding)| encoding));
            module.launch(kernel, rows * width.div_ceil(1024), arguments, stream)?;
            for (sink, offset) in
                sinks.into_iter().zip(sink_places).filter_map(|(sink, place)| Some((sink, place.err()?)))
            {
                if let Sink::Gpu { address, len, .. } = sink {
                    result::memcpy_dtod_async(address as u64, base + offset as u64, len, stream)?;
                } else {
                    result::memcpy_dtoh_async(pinned.range(offset, sink.len()), base + offset as u64, stream)?;
                    downloads.push((offset, sink));
                }
            }
            result::memcpy_dtoh_async(pinned.range(0, 4 * amax_count), base, stream)?;
        }
        Ok(InFlight { downloads, amax_count })
    }

    /// Delivers a band's results, and gives its amax values.
    ///
    /// Safety: its stream has been waited for.
    pub unsafe fn collect(&mut self, band: InFlight, threads: usize) -> Result<Vec<f32>> {
        let Some(pinned) = &mut self.pinned else { bail!(Internal, "a slot lost its buffer") };
        for (offset, mut sink) in band.downloads {
            // SAFETY: the caller's promise.
            let staged = unsafe { pinned.range(offset, sink.len()) };
            let pieces = staged.chunks(COPY_PIECE).map(|piece| (piece, sink.take(piece.len()))).collect();
            workers::for_each(threads, pieces, &mut |_| Ok(()), |(): &mut (), (piece, sink): (_, Sink)| {
                sink.write(piece).map(|()| 0)
            })?;
        }
        // SAFETY: the caller's promise.
        Ok(bytemuck::pod_collect_to_vec(unsafe { pinned.range(0, 4 * band.amax_count) }))
    }
}

/// One thread cannot copy as fast as PCIe does.
fn read_in_parallel(source: &Source, out: &mut [u8], threads: usize) -> Result<()> {
    let pieces = out.chunks_mut(COPY_PIECE).enumerate().collect();
    workers::for_each(threads, pieces, &mut |_| Ok(()), |(): &mut (), (index, piece): (usize, &mut [u8])| {
        source.slice(index * COPY_PIECE, piece.len()).read_into(piece).map(|()| 0)
    })
}
