//! Quantization grids for calibrated rounding. Each family's [`Grid`] chooses a block's scale and rounds values with
//! it. Each lane holds one row.

use std::cell::RefCell;
use std::marker::PhantomData;

use super::codes::{Code, E2m1, I8, code_of, round};
use super::eight::Eight;
use super::grouped;
use super::scales::{e4m3, e8m0, mx_byte, nearby_code, one_less};
use super::vector::{Vector, lanes, transpose};
use crate::format::element::{E2M1, E4M3, E5M2};
use crate::format::family::ggml::levels::{LevelSet, Line};
use crate::format::family::grouped::{BINS, BINS_PER_CODE, GROUP, Roundings, Tables};
use crate::format::family::mx::CALIBRATED_REACH;
use crate::format::family::nv::CALIBRATED_SEARCH;
use crate::format::feedback::Column;
use crate::format::search::E2M1_ROUNDER;
use crate::format::{BlockType, Element, Encoding};

/// One block of eight rows.
pub(super) struct Site<'a, V> {
    pub first_row: usize,
    pub first_column: usize,
    pub row_amax: V,
    pub columns: &'a [Column],
}

#[derive(Clone, Copy)]
pub(super) struct Scale<V> {
    /// The stored scale byte, for families that have one per block. For ggml's types, this holds the offset instead.
    pub byte: V,
    pub step: V,
    pub inverse: V,
}

impl<V: Vector> Scale<V> {
    #[inline(always)]
    pub fn new(byte: V, step: V) -> Self {
        Self { byte, step, inverse: inverse(step) }
    }
}

/// The vector form of `feedback::inverse`.
#[inline(always)]
fn inverse<V: Vector>(scale: V) -> V {
    V::splat(1.0).div(scale).min_bits(V::splat(f32::MAX))
}

pub(super) trait Grid<const BLOCK: usize> {
    type Code: Code;

    fn choose<V: Vector>(&self, site: Site<V>, expected: &[V; BLOCK]) -> Scale<V>;

    /// Returns the code and its decoded value.
    #[inline(always)]
    fn round<V: Vector>(&self, scale: &Scale<V>, value: V) -> (V, V) {
        let (element, scaled) = (Self::Code::ELEMENT, value.mul(scale.inverse));
        let (magnitude, sign, bits) = (scaled.abs(), scaled.and(V::splat_bits(1 << 31)), element.bits() as u32);
        let float = match element {
            Element::E4m3 => E4M3,
            Element::E5m2 => E5M2,
            Element::E2m1 => E2M1,
            _ => {
                let integer = magnitude.min_bits(V::splat(element.largest())).or(sign).round_to_int();
                return (integer.and(V::splat_bits((1 << bits) - 1)), integer.int_to_float().mul(scale.step));
            }
        };
        (code_of(float, magnitude).or(sign.shift_right(32 - bits)), round(float, magnitude).or(sign).mul(scale.step))
    }
}

/// The grid for families whose scales do not depend on calibration. `scale_at` returns the scale at a row and column.
pub(super) struct Fixed<C, ScaleAt> {
    pub code: PhantomData<C>,
    pub scale_at: ScaleAt,
}

impl<C: Code, ScaleAt: Fn(usize, usize) -> f32, const BLOCK: usize> Grid<BLOCK> for Fixed<C, ScaleAt> {
    type Code = C;

    #[inline(always)]
    fn choose<V: Vector>(&self, site: Site<V>, _: &[V; BLOCK]) -> Scale<V> {
        let steps = std::array::from_fn(|lane| (self.scale_at)(site.first_row + lane, site.first_column));
        Scale::new(V::splat_bits(0), V::of_floats(&steps))
    }
}

pub(super) struct Mx<C> {
    pub code: PhantomData<C>,
    pub search: bool,
}

impl<C: Code, const BLOCK: usize> Grid<BLOCK> for Mx<C> {
    type Code = C;

    #[inline(always)]
    fn choose<V: Vector>(&self, site: Site<V>, expected: &[V; BLOCK]) -> Scale<V> {
        let (magnitudes, amax) = magnitudes(expected);
        let mut byte = mx_byte::<V, C>(amax.min_bits(site.row_amax.mul(V::splat(CALIBRATED_REACH))));
        if C::ELEMENT == Element::E2m1 && self.search {
            let lower = one_less(byte);
            let [own, of_lower] = e2m1_costs(site.columns, &magnitudes, [e8m0(byte), e8m0(lower)]);
            byte = of_lower.less_than(own).select(lower, byte);
        }
        Scale::new(byte, e8m0(byte))
    }
}

pub(super) struct Nv(pub Encoding);

impl<const BLOCK: usize> Grid<BLOCK> for Nv {
    type Code = E2m1;

    #[inline(always)]
    fn choose<V: Vector>(&self, site: Site<V>, expected: &[V; BLOCK]) -> Scale<V> {
        let ((magnitudes, amax), tensor_scale) = (magnitudes(expected), V::splat(self.0.tensor_scale));
        let first = nearby_code(code_of(E4M3, amax.div(V::splat(E2M1.largest)).div(tensor_scale)), 0);
        let (mut best, mut least) = (first, V::splat(f32::INFINITY));
        if self.0.search {
            let all = lanes!(i in 1 + CALIBRATED_SEARCH.len() => if i == 0 { first } else { nearby_code(first, CALIBRATED_SEARCH[i - 1]) });
            for codes in all.as_chunks::<3>().0 {
                let costs = e2m1_costs(site.columns, &magnitudes, lanes!(i in 3 => tensor_scale.mul(e4m3(codes[i]))));
                for (&code, cost) in codes.iter().zip(costs) {
                    let is_better = cost.less_than(least);
                    (best, least) = (is_better.select(code, best), is_better.select(cost, least));
                }
            }
        }
        Scale::new(best, tensor_scale.mul(e4m3(best)))
    }
}

pub(super) struct Grouped {
    pub encoding: Encoding,
    pub tables: &'static Tables,
    pub roundings: &'static Roundings,
}

impl Grid<GROUP> for Grouped {
    type Code = I8;

    #[inline(always)]
    fn choose<V: Vector>(&self, site: Site<V>, expected: &[V; GROUP]) -> Scale<V> {
        let mut row_scales = site.row_amax.to_floats();
        row_scales.iter_mut().for_each(|amax| *amax = self.encoding.scale_for(*amax));
        let step = V::of_floats(&row_scales);
        let inverse = V::splat(BINS_PER_CODE).div(step);
        let [low, high] =
            [lanes!(i in 8 => bin_of(expected[i], inverse)), lanes!(i in 8 => bin_of(expected[8 + i], inverse))];
        let mut bytes = bin_of(magnitudes(expected).1, inverse).to_bits();
        for (byte, (low, high)) in bytes.iter_mut().zip(transpose(low).iter().zip(&transpose(high))) {
            let largest = *byte as usize % BINS;
            *byte = u32::from(match self.encoding.search {
                true => grouped::search(
                    self.tables,
                    &bytemuck::cast([low.to_bits(), high.to_bits()]),
                    self.tables.first_candidate[largest],
                ),
                false => self.tables.absmax[largest],
            });
        }
        Scale { byte: V::of_bits(bytes), step, inverse }
    }

    #[inline(always)]
    fn round<V: Vector>(&self, scale: &Scale<V>, value: V) -> (V, V) {
        let places = scale.byte.shift_left(BINS.ilog2()).or(bin_of(value, scale.inverse)).to_bits();
        // `black_box` forces the indices through memory, which is much faster than the compiler's lane extraction.
        let (places, table) = (std::hint::black_box(&places), &self.roundings.0);
        let found = V::of_bits(std::array::from_fn(|lane| table[usize::from(places[lane] as u16)]));
        let sign = value.and(V::splat_bits(1 << 31));
        let code = V::splat(1.0).or(sign).less_than(V::splat(0.0)).select(found.shift_right(8), found);
        (code.and(V::splat_bits(0xff)), found.and(V::splat_bits(0xffff_0000)).mul(scale.step).or(sign))
    }
}

/// Rows of ggml blocks whose scales are already stored. `RefCell` is needed because the codes of finished rows are
/// written while the grid still reads the scales of other rows.
pub(super) struct Ggml<'a> {
    pub block_type: BlockType,
    pub levels: LevelSet,
    pub row_bytes: usize,
    pub blocks: RefCell<&'a mut [u8]>,
}

impl<const BLOCK: usize> Grid<BLOCK> for Ggml<'_> {
    type Code = I8;

    #[inline(always)]
    fn choose<V: Vector>(&self, site: Site<V>, _: &[V; BLOCK]) -> Scale<V> {
        let (blocks, mut steps, mut offsets) = (self.blocks.borrow(), [0.0; 8], [0.0; 8]);
        for (lane, row) in blocks.chunks(self.row_bytes).skip(site.first_row).take(8).enumerate() {
            (steps[lane], offsets[lane]) = self.block_type.step_and_offset_in_row(row, site.first_column);
        }
        let line = Line::new(Eight(V::of_floats(&steps)), Eight(V::of_floats(&offsets)));
        Scale { byte: line.offset.0, step: line.step.0, inverse: line.inverse.0 }
    }

    #[inline(always)]
    fn round<V: Vector>(&self, scale: &Scale<V>, value: V) -> (V, V) {
        let line = Line { step: Eight(scale.step), offset: Eight(scale.byte), inverse: Eight(scale.inverse) };
        let (code, level) = line.nearest(Eight(value), self.levels);
        (code.0.truncate_to_int().and(V::splat_bits(0xff)), line.value(level).0)
    }
}

/// Returns each value's bin. Feedback can shift a value far beyond its row's amax, so it is clamped first.
#[inline(always)]
fn bin_of<V: Vector>(value: V, bins_per_unit: V) -> V {
    value.abs().mul(bins_per_unit).min_bits(V::splat((BINS - 1) as f32)).truncate_to_int()
}

/// Returns the magnitudes of `values`, and their maximum.
#[inline(always)]
fn magnitudes<V: Vector, const BLOCK: usize>(values: &[V; BLOCK]) -> ([V; BLOCK], V) {
    let mut amax = V::splat_bits(0);
    let magnitudes = lanes!(i in BLOCK => {
        amax = amax.max_bits(values[i].abs());
        values[i].abs()
    });
    (magnitudes, amax)
}

/// The vector form of `search::e2m1_cost`. Evaluating several scales at once hides the latency of each sum.
#[inline(always)]
fn e2m1_costs<V: Vector, const BLOCK: usize, const SCALES: usize>(
    columns: &[Column],
    magnitudes: &[V; BLOCK],
    scales: [V; SCALES],
) -> [V; SCALES] {
    let inverses = lanes!(i in SCALES => inverse(scales[i]));
    let mut sums = [V::splat(0.0); SCALES];
    for (column, magnitude) in columns.iter().zip(magnitudes) {
        sums = lanes!(i in SCALES => {
            let scaled = magnitude.mul(inverses[i]);
            let reachable = scaled.min_bits(V::splat(E2M1.largest));
            let binade = reachable.max_bits(V::splat(1.0));
            let error = scaled.sub(binade.mul_add(V::splat(-E2M1_ROUNDER), binade.mul_add(V::splat(E2M1_ROUNDER), reachable)));
            error.mul(V::splat(column.cost)).mul_add(error, sums[i])
        });
    }
    lanes!(i in SCALES => sums[i].mul(scales[i]).mul(scales[i]))
}
