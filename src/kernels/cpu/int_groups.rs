//! W4A16, and the residual of SVDQuant. The scale search runs the reference implementation, with one group per lane.

use super::Run;
use super::codes::I4;
use super::columns::{self, store_words};
use super::grids::{Grid, Scale, Site};
use super::lanewise::Lanewise;
use super::vector::{MAX_LANES, Vector, lanes};
use crate::format::family::ggml::search::Equal;
use crate::format::family::int_groups::{BIAS, INT_GROUP, choose_scale, nearest_level};
use crate::format::lanes::Lanes;
use crate::format::{Element, NonFinite, Planes};

const GROUP_BYTES: usize = INT_GROUP / 2;

/// Only the `importance` of the error feedback is used here.
#[inline(always)]
pub(super) fn encode<V: Vector>(run: Run) -> Result<(), NonFinite> {
    let Run { encoding, values, feedback, planes: Planes([codes, scales, ..]), .. } = run;
    let ([mut columns, mut weights], mut packed) =
        ([[Lanewise::<V>::of(0.0); INT_GROUP]; 2], [0; MAX_LANES * GROUP_BYTES]);
    let limit = encoding.scheme.family.codec().limit(Element::I4);
    let outputs = codes.chunks_mut(V::LANES * GROUP_BYTES).zip(scales.chunks_mut(size_of::<V>()));
    for (number, (batch, (codes, scales))) in values.chunks(V::LANES * INT_GROUP).zip(outputs).enumerate() {
        NonFinite::check_below(columns::load_blocks(batch, &mut columns), limit)?;
        let scale = match feedback {
            None => choose_scale(encoding.search, &columns, Equal),
            Some(feedback) => {
                columns::load_importance(feedback, V::LANES * INT_GROUP * number, &mut weights);
                choose_scale(encoding.search, &columns, &weights[..])
            }
        };
        scales.copy_from_slice(&bytemuck::bytes_of(&scale.0)[..scales.len()]);
        let halves = pack_halves(&columns, Lanewise::of(1.0) / scale);
        let words = lanes!(word in 8 => {
            let [low, high] = lanes!(i in 2 => halves[2 * word + i].0.truncate_to_int());
            low.or(high.shift_left(16))
        });
        store_words(words, &mut packed, GROUP_BYTES);
        codes.copy_from_slice(&packed[..codes.len()]);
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
    fn choose<V: Vector>(&self, site: Site<V, BLOCK>, _: &[V; BLOCK]) -> Scale<V> {
        let (mut steps, row_bytes) = ([1.0; MAX_LANES], Element::F32.bytes(self.width / INT_GROUP));
        for (step, row) in steps[..V::LANES].iter_mut().zip(self.scales.chunks(row_bytes).skip(site.first_row)) {
            *step = f32::from_le_bytes(row.as_chunks().0[site.first_column / INT_GROUP]);
        }
        Scale::new(V::splat_bits(0), V::of_floats(&steps))
    }

    #[inline(always)]
    fn round<V: Vector>(&self, scale: &Scale<V>, value: V) -> (V, V) {
        let Lanewise(level) = nearest_level(Lanewise(value), Lanewise(scale.inverse));
        (level.add(V::splat(f32::from(BIAS))).truncate_to_int(), level.mul(scale.step))
    }
}
