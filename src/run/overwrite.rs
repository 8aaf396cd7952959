//! Encodes a weight in place, over its own bytes.
//!
//! Codes are at most half the size of their source. Once the first n rows are done, their bytes
//! are free for the codes of the next n, so the work proceeds in waves that double in size, each
//! on all threads. Only the first band goes through a buffer.

use super::executor::Executor;
use crate::format::{Packing, Role};
use crate::kernels::cpu::host::BAND_ELEMENTS;
use crate::kernels::matrix::storage::{Sink, Source};
use crate::kernels::matrix::workers::Tick;
use crate::kernels::matrix::{Input, Task};
use crate::support::error::Result;
use crate::support::memory::Scratch;

/// Allocates what [`encode_in_place`] needs, because it must not fail once it has begun.
pub(super) fn reserve(
    executor: &Executor,
    staging: &mut Scratch,
    input: &Input,
    target: &Packing,
    is_calibrated: bool,
) -> Result<()> {
    staging.bytes(target.with_rows(input.band_rows(BAND_ELEMENTS).min(target.rows)).lens()[Role::Codes])?;
    executor.host.reserve(&executor.converters, input, target, is_calibrated)
}

/// Runs `tasks`, whose sources are consecutive in `buffer`, and writes their codes from the start of `buffer`. The
/// tasks' own code outputs are placeholders.
pub(super) fn encode_in_place(
    executor: &Executor,
    staging: &mut Scratch,
    buffer: &mut [u8],
    tasks: &mut [Task],
    tick: Tick,
) -> Result<()> {
    let mut bands = tasks.iter_mut().flat_map(|task| task.bands(BAND_ELEMENTS)).peekable();
    let (mut read, mut written) = (0, 0);
    while let Some(first) = bands.next() {
        let mut wave_len = first.output.packing.lens()[Role::Codes];
        let mut wave = vec![first];
        while let Some(band) =
            bands.next_if(|band| written + wave_len + band.output.packing.lens()[Role::Codes] <= read)
        {
            wave_len += band.output.packing.lens()[Role::Codes];
            wave.push(band);
        }
        let fits = written + wave_len <= read;
        let staged = staging.bytes(if fits { 0 } else { wave_len })?;

        let (free, unread) = buffer.split_at_mut(read);
        let (mut unread, mut codes) = (&*unread, Sink::Bytes(if fits { &mut free[written..] } else { &mut *staged }));
        let mut wave: Vec<Task> = wave;
        for band in &mut wave {
            band.input.planes[Role::Codes] =
                Source::of_bytes(unread.split_off(..band.input.byte_len()).unwrap_or_default());
            band.output.planes[Role::Codes] = codes.take(band.output.packing.lens()[Role::Codes]);
            read += band.input.byte_len();
        }
        executor.host.encode(&executor.converters, &mut wave, tick)?;
        buffer[written..written + staged.len()].copy_from_slice(staged);
        written += wave_len;
    }
    Ok(())
}
