//! W4A16. The scale search runs the reference implementation, with one group per lane.

use super::Run;
use super::codes::{F32, I4, for_source, prefetch};
use super::eight::Eight;
use super::ggml::load_columns;
use super::grids::{Grid, Scale, Site};
use super::vector::{InEights, Vector, lanes, transpose};
use crate::format::family::ggml::search::Equal;
use crate::format::family::int_groups::{BIAS, INT_GROUP, LIMIT, choose_scale, nearest_level};
use crate::format::lanes::Lanes;
use crate::format::{Element, NonFinite, Planes};

const GROUP_BYTES: usize = INT_GROUP / 2;

/// Only the `importance` of the error feedback is used here.
#[inline(always)]
pub(super) fn encode<V: Vector, L: InEights<V>>(run: Run) -> Result<(), NonFinite> {
    let Run { encoding, values, feedback, planes: Planes([codes, scales, ..]), .. } = run;
    let lanes = 8 * L::EIGHTS;
    let [mut columns, mut weights] = [[L::of(0.0); INT_GROUP]; 2];
    let outputs = codes.chunks_mut(lanes * GROUP_BYTES).zip(scales.chunks_mut(lanes * size_of::<f32>()));
    for (number, (batch, (codes, scales))) in values.chunks(lanes * INT_GROUP).zip(outputs).enumerate() {
        prefetch::<V>(batch.bytes, batch.bytes.len());
        for eight in 0..L::EIGHTS {
            // Missing groups repeat the last.
            let starts = std::array::from_fn(|lane| ((8 * eight + lane) * INT_GROUP).min(batch.len() - INT_GROUP));
            let amax = for_source!(batch.element, load_columns(batch.bytes, starts, &mut columns, eight));
            NonFinite::check_below(amax, LIMIT)?;
            if let Some(feedback) = feedback {
                let starts = starts.map(|start| (lanes * INT_GROUP * number + start) % encoding.width);
                load_columns::<V, F32>(bytemuck::cast_slice(&feedback.importance), starts, &mut weights, eight);
            }
        }
        let mut scale = match feedback {
            None => choose_scale(encoding.search, &columns, Equal),
            Some(_) => choose_scale(encoding.search, &columns, &weights[..]),
        };
        let mut halves = pack_halves(&columns, L::of(1.0) / scale);
        for (eight, (codes, scales)) in codes.chunks_mut(8 * GROUP_BYTES).zip(scales.chunks_mut(32)).enumerate() {
            scales.copy_from_slice(&scale.eights()[eight].to_bytes()[..scales.len()]);
            let words = lanes!(word in 8 => {
                let [low, high] = lanes!(i in 2 => halves[2 * word + i].eights()[eight].truncate_to_int());
                low.or(high.shift_left(16))
            });
            for (codes, group) in codes.as_chunks_mut().0.iter_mut().zip(&transpose(words)) {
                *codes = group.to_bytes();
            }
        }
    }
    Ok(())
}

/// Rounds the values, and joins each four codes into a 16-bit number, which a float holds exactly.
#[inline(always)]
fn pack_halves<L: Lanes>(columns: &[L; INT_GROUP], inverse: L) -> [L; INT_GROUP / 4] {
    let mut halves = [L::of(f32::from(BIAS) * 0x1111 as f32); INT_GROUP / 4];
    for (half, four) in halves.iter_mut().zip(columns.as_chunks::<4>().0) {
        for (&value, place) in four.iter().zip([1.0, 16.0, 256.0, 4096.0]) {
            *half = nearest_level(value, inverse).mul_add(L::of(place), *half);
        }
    }
    halves
}

/// The grid for calibrated rounding, with the F32 scales that [`encode`] has written.
pub(super) struct Scaled<'a> {
    pub scales: &'a [u8],
    pub width: usize,
}

impl<const BLOCK: usize> Grid<BLOCK> for Scaled<'_> {
    type Code = I4;

    #[inline(always)]
    fn choose<V: Vector>(&self, site: Site<V>, _: &[V; BLOCK]) -> Scale<V> {
        let (mut steps, row_bytes) = ([1.0; 8], Element::F32.bytes(self.width / INT_GROUP));
        for (step, row) in steps.iter_mut().zip(self.scales.chunks(row_bytes).skip(site.first_row)) {
            *step = f32::from_le_bytes(row.as_chunks().0[site.first_column / INT_GROUP]);
        }
        Scale::new(V::splat_bits(0), V::of_floats(&steps))
    }

    #[inline(always)]
    fn round<V: Vector>(&self, scale: &Scale<V>, value: V) -> (V, V) {
        let Eight(level) = nearest_level(Eight(value), Eight(scale.inverse));
        (level.add(V::splat(f32::from(BIAS))).truncate_to_int(), level.mul(scale.step))
    }
}
