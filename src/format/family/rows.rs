//! One float scale for each row: INT8, INT4 and FP8.

use std::ops::Range;

use safetensors::Dtype;

use super::{Codec, Rows, read_scaled, write_calibrated, write_run};
use crate::format::magnitude::amax;
use crate::format::search::{least_error, squared_error, sum_by_halves};
use crate::format::{Element, Encoding, Plane, Planes, Role};

/// The multiples of its absmax scale that INT4's search may choose for a row.
pub(crate) const INT4_SEARCH: [f32; 11] = [1.0, 0.95, 0.9, 0.85, 0.8, 0.75, 0.7, 0.65, 0.6, 0.55, 0.5];

/// The search first tries these indices into [`INT4_SEARCH`].
pub(crate) const INT4_FIRST_TRIALS: [usize; 4] = [0, 3, 6, 9];

/// Returns the indices that it then tries beside the `best` of those.
pub(crate) fn int4_second_trials(best: usize) -> [usize; 2] {
    if best == 0 { [1, 2] } else { [best - 1, best + 1] }
}

pub(super) struct RowScaled;

impl Codec for RowScaled {
    fn side_planes(&self, rows: usize, _width: usize) -> Planes<Option<Plane>> {
        Planes::default().and(Role::RowScale, Dtype::F32, [rows, 1])
    }

    fn encode(&self, encoding: &Encoding, rows: Rows, mut planes: Planes<&mut [u8]>) {
        for (index, row) in rows.values.chunks_exact(encoding.width).enumerate() {
            let scale = row_scale(encoding, row, rows.amax.map_or_else(|| amax(row), |given| given[index]));
            Element::F32.write(&mut planes[Role::RowScale][..], index, false, scale.to_bits());
            write_run(encoding, &mut planes[Role::Codes][..], index * encoding.width, row, scale);
        }
        if let (Some(feedback), Planes([codes, _, scales, ..])) = (rows.feedback, planes) {
            write_calibrated(encoding, feedback, rows.values, codes, |row, _, _| Element::F32.read(scales, row, false));
        }
    }

    fn decode(&self, encoding: &Encoding, planes: Planes<&[u8]>, values: &mut [f32]) {
        let scale_at = |index| Element::F32.read(planes[Role::RowScale], index / encoding.width, false);
        read_scaled(encoding, planes[Role::Codes], values, scale_at);
    }

    fn takes_row_amax(&self) -> bool {
        true
    }

    fn values_under_scale(&self, width: usize, row: usize) -> Option<Range<usize>> {
        Some(row * width..(row + 1) * width)
    }
}

fn row_scale(encoding: &Encoding, row: &[f32], amax: f32) -> f32 {
    let scale = encoding.scale_for(amax);
    if !encoding.search || encoding.scheme.element != Element::I4 {
        return scale;
    }
    let error = |index: usize| row_error(row, scale * INT4_SEARCH[index]);
    let [first, others @ ..] = INT4_FIRST_TRIALS;
    let best = least_error(first, others, error);
    scale * INT4_SEARCH[least_error(best, int4_second_trials(best), error)]
}

/// The squared error of an INT4 row. Runs of 8 are added in turn to 32 running sums, an order
/// that suits a vector unit and a CUDA warp alike.
fn row_error(row: &[f32], scale: f32) -> f32 {
    let mut sums = [0.0; 32];
    for (index, run) in row.chunks_exact(8).enumerate() {
        sums[index % 32] += sum_by_halves(run.iter().map(|&value| squared_error(Element::I4, value, scale)));
    }
    sum_by_halves(sums.into_iter())
}
