//! Quantization grids for calibrated rounding. Each family's [`Grid`] chooses a block's scale and rounds values with
//! it. Each lane holds one row.

use std::cell::RefCell;
use std::marker::PhantomData;

use super::codes::{Code, E2m1, I8, code_of, round};
use super::grouped::{choose_scale, offsets_of};
use super::lanewise::Lanewise;
use super::scales::{e4m3, e8m0, inverse, mx_byte, nearby_code, one_less};
use super::search::{NvTrials, e2m1_costs};
use super::vector::{MAX_LANES, Vector, lanes};
use crate::format::element::{E2M1, E4M3, E5M2};
use crate::format::family::ggml::levels::{LevelSet, Line};
use crate::format::family::grouped::{BINS, BINS_PER_CODE, GROUP, Levels, Tables};
use crate::format::family::mx::CALIBRATED_REACH;
use crate::format::feedback::Column;
use crate::format::{self, BlockType, Element, Encoding, NV_BLOCK};

/// The vectors that are processed together. Each column depends on the previous one, and this many independent vectors
/// hide that latency.
pub(super) const VECTORS: usize = 4;

/// A value for each of the rows that are rounded together.
pub(super) type Tall<V> = [V; VECTORS];

/// One block of a vector's rows.
#[derive(Clone, Copy)]
pub(super) struct Site<'a, V, const BLOCK: usize> {
    pub first_row: usize,
    pub first_column: usize,
    /// What [`Grid::of_row`] has returned for each row.
    pub of_row: V,
    pub columns: &'a [Column; BLOCK],
}

#[derive(Clone, Copy)]
pub(super) struct Scale<V> {
    /// The stored scale byte, for families that have one per block. For ggml's types, this holds the offset instead.
    pub byte: V,
    pub step: V,
    pub inverse: V,
    /// For the grouped formats: the group's own scale, and `Levels::inverse` of it.
    of_group: [V; 2],
}

impl<V: Vector> Scale<V> {
    #[inline(always)]
    pub fn new(byte: V, step: V) -> Self {
        Self { byte, step, inverse: inverse(step), of_group: [step; 2] }
    }
}

pub(super) trait Grid<const BLOCK: usize> {
    type Code: Code;

    /// Returns what the grid needs to know about a row with this amax.
    fn of_row(&self, amax: f32) -> f32 {
        amax
    }

    fn choose<V: Vector>(&self, site: Site<V, BLOCK>, expected: &[V; BLOCK]) -> Scale<V>;

    #[inline(always)]
    fn choose_all<V: Vector>(
        &self,
        sites: [Site<V, BLOCK>; VECTORS],
        expected: &[Tall<V>; BLOCK],
    ) -> [Scale<V>; VECTORS] {
        let mut scales = [Scale::new(V::splat(1.0), V::splat(1.0)); VECTORS];
        for (part, (scale, site)) in scales.iter_mut().zip(sites).enumerate() {
            *scale = self.choose(site, &lanes!(i in BLOCK => expected[i][part]));
        }
        scales
    }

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
    fn choose<V: Vector>(&self, site: Site<V, BLOCK>, _: &[V; BLOCK]) -> Scale<V> {
        let steps = V::from_fn(|lane| (self.scale_at)(site.first_row + lane, site.first_column).to_bits());
        Scale::new(V::splat_bits(0), steps)
    }
}

pub(super) struct Mx<C> {
    pub code: PhantomData<C>,
    pub search: bool,
}

impl<C: Code, const BLOCK: usize> Grid<BLOCK> for Mx<C> {
    type Code = C;

    #[inline(always)]
    fn choose<V: Vector>(&self, site: Site<V, BLOCK>, expected: &[V; BLOCK]) -> Scale<V> {
        let (magnitudes, amax) = magnitudes(expected);
        let mut byte = mx_byte::<V, C>(amax.min_bits(site.of_row.mul(V::splat(CALIBRATED_REACH))));
        if C::ELEMENT == Element::E2m1 && self.search {
            let lower = one_less(byte);
            let scales = [e8m0(byte), e8m0(lower)];
            let costs = e2m1_costs(Some(site.columns), &magnitudes, lanes!(i in 2 => inverse(scales[i])));
            let [own, of_lower] = lanes!(i in 2 => costs[i].mul(scales[i]).mul(scales[i]));
            byte = of_lower.less_than(own).select(lower, byte);
        }
        Scale::new(byte, e8m0(byte))
    }
}

pub(super) struct Nv(pub Encoding);

impl Grid<NV_BLOCK> for Nv {
    type Code = E2m1;

    /// Returns the absmax scale.
    #[inline(always)]
    fn choose<V: Vector>(&self, _: Site<V, NV_BLOCK>, expected: &[V; NV_BLOCK]) -> Scale<V> {
        self.scale(nearby_code(code_of(E4M3, self.absmax_scale(expected)), 0))
    }

    /// Each stage is a separate loop, so that the CPU can overlap the vectors' long dependency chains.
    #[inline(always)]
    fn choose_all<V: Vector>(
        &self,
        sites: [Site<V, NV_BLOCK>; VECTORS],
        expected: &[Tall<V>; NV_BLOCK],
    ) -> [Scale<V>; VECTORS] {
        let (mut scales, tensor_scale) = ([self.scale(V::splat_bits(1)); VECTORS], V::splat(self.0.tensor_scale));
        if !self.0.search {
            for (part, scale) in scales.iter_mut().enumerate() {
                *scale = self.choose(sites[part], &lanes!(i in NV_BLOCK => expected[i][part]));
            }
            return scales;
        }
        let absmax_scales = lanes!(part in VECTORS => self.absmax_scale(&lanes!(i in NV_BLOCK => expected[i][part])));
        let mut trials = [NvTrials::new(absmax_scales[0], tensor_scale); VECTORS];
        for (trials, &absmax_scale) in trials.iter_mut().zip(&absmax_scales).skip(1) {
            *trials = NvTrials::new(absmax_scale, tensor_scale);
        }
        for (part, (scale, trials)) in scales.iter_mut().zip(&trials).enumerate() {
            *scale =
                self.scale(trials.best(Some(sites[part].columns), &lanes!(i in NV_BLOCK => expected[i][part].abs())));
        }
        scales
    }
}

impl Nv {
    #[inline(always)]
    fn absmax_scale<V: Vector>(&self, values: &[V; NV_BLOCK]) -> V {
        magnitudes(values).1.div(V::splat(E2M1.largest)).div(V::splat(self.0.tensor_scale))
    }

    #[inline(always)]
    fn scale<V: Vector>(&self, code: V) -> Scale<V> {
        Scale::new(code, V::splat(self.0.tensor_scale).mul(e4m3(code)))
    }
}

pub(super) struct Grouped {
    pub encoding: Encoding,
    pub form: format::Grouped,
    pub tables: &'static Tables,
    pub levels: Levels,
}

impl Grid<GROUP> for Grouped {
    type Code = I8;

    fn of_row(&self, amax: f32) -> f32 {
        self.encoding.scale_for(amax)
    }

    #[inline(always)]
    fn choose<V: Vector>(&self, site: Site<V, GROUP>, expected: &[V; GROUP]) -> Scale<V> {
        let (step, mut largest) = (site.of_row, V::splat_bits(0));
        let inverse = V::splat(BINS_PER_CODE).div(step);
        let offsets = lanes!(pair in GROUP / 2 => {
            // Feedback can shift a value far beyond its row's amax, so it is clamped.
            let [a, b] = lanes!(i in 2 => {
                expected[2 * pair + i].abs().mul(inverse).min_bits(V::splat((BINS - 1) as f32)).truncate_to_int()
            });
            let bins = a.or(b.shift_left(16));
            largest = largest.max_halves(bins);
            offsets_of(bins)
        });
        let largest = largest.max_halves(largest.shift_right(16));
        // `black_box` forces the indices through memory, which is much faster than extracting them from lanes.
        let (offsets, largest) = std::hint::black_box((&offsets, &largest));
        let byte = V::from_fn(
            #[inline(always)]
            |lane| {
                choose_scale::<V>(self.tables, self.encoding.search, largest.bits()[lane], |i| offsets[i].bits()[lane])
                    .into()
            },
        );
        Scale { byte, step, inverse, of_group: [e4m3(byte), self.levels.inverse(Lanewise(e4m3(byte))).0] }
    }

    #[inline(always)]
    fn round<V: Vector>(&self, scale: &Scale<V>, value: V) -> (V, V) {
        let (bins, sign) = (Lanewise(value.abs().mul(scale.inverse)), value.and(V::splat_bits(1 << 31)));
        let (index, level) = self.levels.nearest(bins, Lanewise(scale.of_group[0]), Lanewise(scale.of_group[1]));
        let positive = index.0.and(V::splat_bits(0xff)).or(V::splat_bits(self.form.middle().into()));
        let negative = V::splat_bits(self.form.mirror().into()).sub_halves(positive);
        let code = V::splat(1.0).or(sign).less_than(V::splat(0.0)).select(negative, positive);
        (code, level.0.mul(scale.step).or(sign))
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
    fn choose<V: Vector>(&self, site: Site<V, BLOCK>, _: &[V; BLOCK]) -> Scale<V> {
        let (blocks, mut steps, mut offsets) = (self.blocks.borrow(), [0.0; MAX_LANES], [0.0; MAX_LANES]);
        for (lane, row) in blocks.chunks(self.row_bytes).skip(site.first_row).take(V::LANES).enumerate() {
            (steps[lane], offsets[lane]) = self.block_type.step_and_offset_in_row(row, site.first_column);
        }
        let line = Line::new(Lanewise(V::of_floats(&steps)), Lanewise(V::of_floats(&offsets)));
        Scale { byte: line.offset.0, step: line.step.0, inverse: line.inverse.0, of_group: [line.step.0; 2] }
    }

    #[inline(always)]
    fn round<V: Vector>(&self, scale: &Scale<V>, value: V) -> (V, V) {
        let line = Line { step: Lanewise(scale.step), offset: Lanewise(scale.byte), inverse: Lanewise(scale.inverse) };
        let (code, level) = line.nearest(Lanewise(value), self.levels);
        (code.0.truncate_to_int().and(V::splat_bits(0xff)), line.value(level).0)
    }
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
