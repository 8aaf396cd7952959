//! The GPU back end. It needs only the driver, which is loaded when it is first used.

mod arguments;
mod batch;
mod driver;
mod feedback;
mod kernel;
mod launch;
mod modules;
mod probe;
mod resources;
mod ring;
mod slot;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, Weak};

use safetensors::Dtype;

use crate::kernels::matrix::storage::{Origin, Sink, Source};
use crate::support::error::{Result, bail};
use crate::support::lock::lock;
use crate::support::memory::{Region, Stream, zeroed};
use crate::table::TensorInfo;
use arguments::Gather;
pub(crate) use batch::{Batch, Resident};
pub(crate) use kernel::{Kernel, MAX_PER_LAUNCH, Operation, has_calibrated_kernel, has_kernel};
pub(crate) use launch::StoredScale;
use modules::Modules;
pub(crate) use probe::current_device;
pub use probe::probe;
use resources::{Buffer, Primary, Queue};
pub(crate) use ring::{Leases, is_direct};

/// The GPUs that a context has used.
#[derive(Default)]
pub(crate) struct Cards(Mutex<BTreeMap<u32, Arc<Card>>>);

impl Cards {
    pub fn get(&self, ordinal: u32) -> Result<Arc<Card>> {
        let mut gpus = lock(&self.0);
        if let Some(gpu) = gpus.get(&ordinal) {
            return Ok(gpu.clone());
        }
        let primary = Primary::retain(ordinal)?;
        let gpu = Card { modules: Modules::new(&primary), primary, ring: Mutex::default(), trials: Mutex::default() };
        Ok(gpus.entry(ordinal).or_insert(Arc::new(gpu)).clone())
    }

    /// Returns the ordinals of the GPUs that have already loaded a module, and so have no startup cost.
    pub fn started(&self) -> Vec<u32> {
        lock(&self.0).iter().filter(|(_, gpu)| gpu.modules.has_any()).map(|(&ordinal, _)| ordinal).collect()
    }
}

/// An initialized GPU.
pub(crate) struct Card {
    primary: Arc<Primary>,
    modules: Modules,
    ring: Mutex<Weak<ring::Ring>>,
    /// The cached self-test results: whether each kernel configuration matched the CPU.
    trials: Mutex<HashMap<String, bool>>,
}

/// How a pass over a matrix is run.
#[derive(Clone, Copy)]
pub(crate) struct Pass<'a> {
    /// The caller's stream, if any tensor is on the GPU.
    pub stream: Option<Stream>,
    /// The number of threads for copies to and from pinned memory.
    pub threads: usize,
    pub leases: &'a Leases,
}

impl Card {
    pub fn ordinal(&self) -> u32 {
        self.primary.ordinal
    }

    pub fn allocate(&self, len: usize) -> Result<Region<'static>> {
        Ok(Buffer::new(&self.primary, len)?.into_region())
    }

    /// Returns an error if `address` is not in this GPU's memory.
    pub fn check_owns(&self, address: usize) -> Result<()> {
        self.primary.check_owns(address)
    }

    /// Runs the self-test `trial` on the first call for `key`, and returns its cached result.
    pub fn passes(&self, key: String, trial: impl FnOnce() -> Result<bool>) -> Result<bool> {
        if let Some(&passed) = lock(&self.trials).get(&key) {
            return Ok(passed);
        }
        let passed = trial()?;
        lock(&self.trials).insert(key, passed);
        Ok(passed)
    }

    /// Copies a tensor from the GPU, after the work on `stream` or, with none, on all streams.
    pub fn download(&self, source: Source, stream: Option<Stream>) -> Result<Vec<u8>> {
        let Origin::Tensor(tensor @ crate::table::Tensor { region: Some(region), .. }) = source.origin else {
            bail!(Internal, "there is nothing to download");
        };
        let (span, queue_stream) = (region.addresses(), stream.unwrap_or_default());
        self.check_owns(span.start)?;
        if stream.is_none() {
            self.primary.wait_for_all_streams()?;
        }
        let mut bytes = zeroed::<u8>(source.len)?;
        match &tensor.strides {
            // SAFETY: the range is a validated tensor's, and `bytes` outlives the wait.
            None => self.wait_after(queue_stream, |queue| unsafe {
                queue.download(&mut bytes, (span.start + source.offset) as u64)
            })?,
            // A few rows are gathered on the GPU, so that the rest of the tensor need not be copied.
            Some(strides) if source.len < tensor.info.byte_len() && self.can_gather(queue_stream)? => {
                let (buffer, first) = (Buffer::new(&self.primary, source.len)?, (span.start + strides.origin) as u64);
                let gather =
                    Gather::new(first, &tensor.info, &strides.steps, source.offset, source.len, buffer.address());
                // SAFETY: the kernel reads a validated tensor and fills `buffer`, which outlives the wait, as does
                // `bytes`.
                self.wait_after(queue_stream, |queue| unsafe {
                    self.modules.launch(queue, &Kernel::gather(source.len), gather)?;
                    queue.download(&mut bytes, buffer.address())
                })?;
            }
            Some(strides) => {
                let mut whole = zeroed::<u8>(span.len())?;
                // SAFETY: the range is a validated tensor's, and `whole` outlives the wait.
                self.wait_after(queue_stream, |queue| unsafe { queue.download(&mut whole, span.start as u64) })?;
                strides.gather(&tensor.info, &whole, source.offset, &mut bytes);
            }
        }
        Ok(bytes)
    }

    /// Fills `sink`, which is on this GPU or on the host, from the start of `bytes`.
    pub fn write(&self, sink: Sink, bytes: &[u8], stream: Stream) -> Result<()> {
        let Sink::Gpu { address, len, .. } = sink else { return sink.write(bytes) };
        // SAFETY: the range is a validated output's, and `bytes` outlives the wait.
        self.wait_after(stream, |queue| unsafe { queue.upload(address as u64, &bytes[..len]) })
    }

    /// Whether the kernel that copies strided tensors works on this GPU. It is tested on the first call.
    pub fn can_gather(&self, stream: Stream) -> Result<bool> {
        self.passes("gather".to_owned(), || self.transposes_correctly(stream))
    }

    fn transposes_correctly(&self, stream: Stream) -> Result<bool> {
        const ROWS: usize = 37;
        const WIDTH: usize = 11;
        let stored: Vec<u16> = (0..(ROWS * WIDTH) as u16).collect();
        let (info, mut gathered) = (TensorInfo::new("trial", Dtype::U16, [WIDTH, ROWS])?, vec![0u16; stored.len()]);
        let (len, buffer) = (info.byte_len(), Buffer::new(&self.primary, 2 * info.byte_len())?);
        let (from, to) = (buffer.address(), buffer.address() + len as u64);
        let gather = Gather::new(from, &info, &[2, 2 * WIDTH as isize], 0, len, to);
        // SAFETY: both ranges lie in the buffer, which outlives the wait, as do the vectors.
        self.wait_after(stream, |queue| unsafe {
            queue.upload(from, bytemuck::cast_slice(&stored))?;
            self.modules.launch(queue, &Kernel::gather(len), gather)?;
            queue.download(bytemuck::cast_slice_mut(&mut gathered), to)
        })?;
        Ok(gathered.iter().enumerate().all(|(index, &value)| value == stored[index % ROWS * WIDTH + index / ROWS]))
    }

    /// Calls `work` to fill a queue while the context is current, then waits for the queue.
    fn wait_after(&self, stream: Stream, work: impl FnOnce(&Queue) -> Result<()>) -> Result<()> {
        let _current = self.primary.enter()?;
        let queue = Queue::on(&self.primary, stream.as_raw().cast());
        work(&queue)?;
        queue.finish()
    }
}
