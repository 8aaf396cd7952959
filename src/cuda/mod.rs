//! The GPU back end. It needs only the driver, which is loaded when it is first used.

mod arguments;
mod driver;
mod probe;
mod resources;
mod slot;

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};

use cudarc::driver::{result, sys};
use once_cell::sync::OnceCell;

use crate::error::{Result, bail};
use crate::format::{NonFinite, Role, reference};
use crate::lock::lock;
use crate::matrix::storage::{Origin, Source};
use crate::matrix::workers::Tick;
use crate::matrix::{Input, Task};
use crate::memory::{Region, Stream, zeroed};
pub use probe::probe;
use resources::{Buffer, LoadedPtx, Primary};
use slot::{InFlight, Order, Slot, direct_sink, direct_source};

/// One band is copied in while another is encoded and a third is copied out.
const SLOTS: usize = 3;
/// The values in a band that passes through a slot's buffers.
const STAGED_ELEMENTS: usize = 16 << 20;

/// The GPUs that a context has used.
#[derive(Default)]
pub(crate) struct Cards(Mutex<BTreeMap<u32, Arc<Card>>>);

impl Cards {
    pub fn get(&self, ordinal: u32) -> Result<Arc<Card>> {
        let mut gpus = lock(&self.0);
        if let Some(gpu) = gpus.get(&ordinal) {
            return Ok(gpu.clone());
        }
        let gpu = Card { primary: Primary::retain(ordinal)?, module: OnceCell::new(), ring: Mutex::default() };
        Ok(gpus.entry(ordinal).or_insert(Arc::new(gpu)).clone())
    }

    /// Whether the cost of starting this GPU has been paid.
    pub fn is_started(&self, ordinal: u32) -> bool {
        lock(&self.0).get(&ordinal).is_some_and(|gpu| gpu.module.get().is_some())
    }
}

/// A GPU that is open for work.
pub(crate) struct Card {
    primary: Arc<Primary>,
    module: OnceCell<LoadedPtx>,
    /// Locked for a whole pass, which bounds the memory however many threads call.
    ring: Mutex<Vec<Slot>>,
}

/// How a pass over a matrix is run.
#[derive(Clone, Copy)]
pub(crate) struct Pass {
    /// The caller's stream, if any tensor lies on the GPU.
    pub stream: Option<Stream>,
    /// For copies to and from pinned memory.
    pub threads: usize,
}

impl Card {
    pub fn allocate(&self, len: usize) -> Result<Region<'static>> {
        Ok(Buffer::new(&self.primary, len)?.into_region())
    }

    /// Refuses an address that is not this GPU's memory.
    pub fn check_owns(&self, address: usize) -> Result<()> {
        let _current = self.primary.enter()?;
        self.primary.check_owns(address)
    }

    /// Copies a small tensor from the GPU, after the work on `stream` or, with none, on all streams.
    pub fn download(&self, source: Source, stream: Option<Stream>) -> Result<Vec<u8>> {
        let Origin::Tensor(tensor @ crate::table::Tensor { region: Some(region), .. }) = source.origin else {
            bail!(Internal, "there is nothing to download");
        };
        let span = region.addresses();
        let (start, len) =
            if tensor.strides.is_some() { (span.start, span.len()) } else { (span.start + source.offset, source.len) };
        self.check_owns(start)?;
        let mut bytes = zeroed::<u8>(len)?;
        if stream.is_none() {
            let _current = self.primary.enter()?;
            result::ctx::synchronize()?;
        }
        // SAFETY: the range is a validated tensor's, and `bytes` outlives the wait.
        self.wait_after(stream.unwrap_or_default(), |stream| unsafe {
            result::memcpy_dtoh_async(&mut bytes, start as u64, stream)
        })?;
        let Some(strides) = &tensor.strides else { return Ok(bytes) };
        let mut gathered = zeroed(source.len)?;
        strides.gather(&tensor.info, &bytes, source.offset, &mut gathered);
        Ok(gathered)
    }

    /// Copies a few bytes to an output on the GPU.
    pub fn upload(&self, address: usize, bytes: &[u8], stream: Stream) -> Result<()> {
        // SAFETY: the address is that of an output of this length, and `bytes` outlives the wait.
        self.wait_after(stream, |stream| unsafe { result::memcpy_htod_async(address as u64, bytes, stream) })
    }

    fn wait_after(
        &self,
        stream: Stream,
        queue: impl FnOnce(sys::CUstream) -> Result<(), result::DriverError>,
    ) -> Result<()> {
        let _current = self.primary.enter()?;
        queue(stream.as_raw().cast())?;
        wait(stream.as_raw().cast())
    }

    /// The amax of each input or, with `per_row`, of each of their rows.
    pub fn amax(&self, inputs: &[Input], per_row: bool, pass: Pass, tick: Tick) -> Result<Vec<f32>> {
        let is_direct = inputs.iter().all(is_direct);
        let elements = if is_direct && !per_row { usize::MAX / 2 } else { STAGED_ELEMENTS };
        let bands = inputs.iter().flat_map(|input| input.bands(input.band_rows(elements)));
        let found = self.stream_bands(bands.map(|band| (band, Order::Amax { per_row })), pass, &mut |_| tick(0))?;
        Ok(if per_row { found } else { found.chunks(found.len() / inputs.len()).map(reference::amax).collect() })
    }

    pub fn encode(&self, tasks: &mut [Task], pass: Pass, tick: Tick) -> Result<()> {
        let is_direct =
            |task: &Task| is_direct(&task.input) && task.output.planes.0.iter().all(|sink| direct_sink(sink).is_some());
        let elements = if tasks.iter().all(is_direct) { usize::MAX / 2 } else { STAGED_ELEMENTS };
        let bands = tasks.iter_mut().flat_map(|task| task.bands(elements));
        let found = self.stream_bands(bands.map(|band| (band.input, Order::Encode(band.output))), pass, tick)?;
        NonFinite::check(reference::amax(&found))?;
        Ok(())
    }

    /// Sends the bands round the ring. Gives their amax values, in order.
    fn stream_bands<'a>(
        &self,
        bands: impl Iterator<Item = (Input<'a>, Order<'a>)>,
        pass: Pass,
        tick: Tick,
    ) -> Result<Vec<f32>> {
        let module = self.module.get_or_try_init(|| LoadedPtx::load(&self.primary))?;
        let mut ring = lock(&self.ring);
        while ring.len() < SLOTS {
            ring.push(Slot::new(&self.primary)?);
        }
        let mut bands = bands.peekable();
        let is_resident =
            bands.peek().is_some_and(|(band, _)| band.planes[Role::Codes].device() != crate::memory::Device::Cpu);
        // Host tensors overlap their copies on streams of our own, once the caller's has finished
        // with any output that lies on the GPU.
        if let Some(stream) = pass.stream.filter(|_| !is_resident) {
            self.wait_after(stream, |_| Ok(()))?;
        }
        let stream_of =
            |slot: &Slot| pass.stream.filter(|_| is_resident).map_or(slot.own_stream.stream.0, |s| s.as_raw().cast());

        // Declared after the ring and so dropped before it, on every way out.
        let mut queued = Queued { primary: &self.primary, streams: VecDeque::new() };
        let mut in_flight: VecDeque<(usize, InFlight, usize)> = VecDeque::new();
        let mut found = Vec::new();
        for index in (0..SLOTS).cycle() {
            if in_flight.len() == SLOTS || bands.peek().is_none() {
                let Some((oldest, band, bytes)) = in_flight.pop_front() else { break };
                queued.wait_for_oldest()?;
                // SAFETY: its stream has just been waited for.
                found.extend(unsafe { ring[oldest].collect(band, pass.threads) }?);
                tick(bytes)?;
            }
            if let Some((input, order)) = bands.next() {
                let stream = stream_of(&ring[index]);
                queued.streams.push_back(stream);
                // SAFETY: the slot's last band was collected above, and `queued` waits for the stream.
                let band = unsafe { ring[index].submit(module, stream, &input, order, pass.threads) }?;
                in_flight.push_back((index, band, input.byte_len()));
            }
        }
        Ok(found)
    }
}

fn is_direct(input: &Input) -> bool {
    input.planes.0.iter().all(|plane| direct_source(plane).is_some())
}

/// Waits for a stream of the current context. Memory may be freed next, so a failure gets a second try.
fn wait(stream: sys::CUstream) -> Result<()> {
    // SAFETY: the stream is our own, or one that the caller vouches for.
    let synchronize = || unsafe { result::stream::synchronize(stream) };
    Ok(synchronize().inspect_err(|_| _ = synchronize())?)
}

/// The streams with queued bands, oldest first. No work outlives it, even after an error.
struct Queued<'a> {
    primary: &'a Primary,
    streams: VecDeque<sys::CUstream>,
}

impl Queued<'_> {
    fn wait_for_oldest(&mut self) -> Result<()> {
        let _current = self.primary.enter()?;
        self.streams.pop_front().map_or(Ok(()), wait)
    }
}

impl Drop for Queued<'_> {
    fn drop(&mut self) {
        if !self.streams.is_empty() {
            let _current = self.primary.enter().or_else(|_| self.primary.enter());
            self.streams.iter().for_each(|&stream| drop(wait(stream)));
        }
    }
}
