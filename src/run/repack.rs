//! Copies a weight's codes and scales to another layout, so that no value is rounded again.

use super::Meter;
use super::operand::{Factors, StepData};
use crate::format::Role;
use crate::plan::Job;
use crate::support::error::Result;
use crate::support::float_mode::with_ieee_floats;
use crate::support::memory::zeroed;

/// Runs a job that keeps its codes. The data must be on the host, and the target's layout must have no padding.
pub(super) fn run(job: &Job, data: &mut StepData, meter: &mut Meter) -> Result<()> {
    const BAND_VALUES: usize = 1 << 20;
    let factors = Factors::read(&job.source, &data.inputs, |source| source.to_vec())?;
    let (matrix, target) = (factors.matrices(&job.source, &data.inputs)[0], &job.target);
    let mut append = |role: Role, bytes: &[u8]| {
        target.place_of(role).map_or(Ok(()), |index| data.outputs[index].take(bytes.len()).write(bytes))
    };
    let scale = matrix.tensor_scale;
    append(
        Role::TensorScale,
        &with_ieee_floats(|| if target.reciprocal { scale.recip() } else { scale }).to_le_bytes(),
    )?;
    for band in matrix.bands(matrix.band_rows(BAND_VALUES)) {
        let lens = target.packing.with_rows(band.packing.rows).lens();
        let mut codes = band.planes[Role::Codes].slice(0, lens[Role::Codes]).to_vec()?;
        if band.packing.layout.nibbles != target.packing.layout.nibbles {
            codes.iter_mut().for_each(|pair| *pair = pair.rotate_left(4));
        }
        append(Role::Codes, &codes)?;
        for role in [Role::BlockScale, Role::RowScale].into_iter().filter(|&role| lens[role] > 0) {
            let mut scales = zeroed(lens[role])?;
            if job.source.place_of(role).is_some() {
                band.packing.gather(role, &band.planes[role].to_vec()?, &mut scales);
            } else {
                // The source's one scale becomes the scale of every row.
                scales.as_chunks_mut().0.fill(scale.to_le_bytes());
            }
            append(role, &scales)?;
        }
        meter.advance(&job.name, codes.len())?;
    }
    Ok(())
}
