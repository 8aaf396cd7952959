//! The few vector operations that the kernels need.

use crate::format::lanes::Lanes;

/// The vectors processed together in calibrated rounding. Each column depends on the previous one, and this many
/// independent vectors hide that latency.
pub(super) const VECTORS: usize = 4;

/// A value for each of the rows that are rounded together.
pub(super) type Tall<V> = [V; VECTORS];

/// Lanes that are filled and read eight at a time.
pub(super) trait InEights<V>: Lanes {
    const EIGHTS: usize;
    fn eights(&mut self) -> &mut [V];
}

/// Eight 32-bit lanes, seen as floats or as bits.
///
/// An implementation is private to its instruction set's file, whose entry points are the only
/// code that names it. That is why its methods can be safe.
pub(super) trait Vector: Copy {
    /// More lanes, which only some CPUs with this instruction set have.
    type Wider: InEights<Self>;

    fn splat_bits(bits: u32) -> Self;
    fn load(bytes: &[u8; 32]) -> Self;
    fn widen_bf16(bytes: &[u8; 16]) -> Self;
    fn widen_f16(bytes: &[u8; 16]) -> Self;
    fn to_bits(self) -> [u32; 8];

    fn add(self, other: Self) -> Self;
    fn sub(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    fn div(self, other: Self) -> Self;
    /// `self * factor + addend`, rounded once.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// `self * factor - subtrahend`, rounded once.
    fn mul_sub(self, factor: Self, subtrahend: Self) -> Self;
    /// `min` and `max` require finite floats.
    fn min(self, other: Self) -> Self;
    fn max(self, other: Self) -> Self;
    /// All ones in the lanes where `self < other` as floats.
    fn less_than(self, other: Self) -> Self;

    fn and(self, other: Self) -> Self;
    fn or(self, other: Self) -> Self;
    fn add_bits(self, other: Self) -> Self;
    /// `min_bits` and `max_bits` compare as integers. For magnitudes this matches float order, with NaN greatest.
    fn min_bits(self, other: Self) -> Self;
    fn max_bits(self, other: Self) -> Self;
    /// `min_halves` and `max_halves` operate on sixteen unsigned 16-bit lanes.
    fn min_halves(self, other: Self) -> Self;
    fn max_halves(self, other: Self) -> Self;
    /// `sub_halves` and `greater_halves` operate on signed 16-bit lanes. The comparison returns all ones or zero.
    fn sub_halves(self, other: Self) -> Self;
    fn greater_halves(self, other: Self) -> Self;
    fn shift_left(self, count: u32) -> Self;
    fn shift_right(self, count: u32) -> Self;
    /// `chosen` where this mask is all ones, and `other` where it is zero.
    fn select(self, chosen: Self, other: Self) -> Self;
    /// Whether this mask is all ones in every lane.
    fn all(self) -> bool;
    /// The nearest integer, ties to even.
    fn round_to_int(self) -> Self;
    fn truncate_to_int(self) -> Self;
    fn int_to_float(self) -> Self;
    /// The entry that each lane's lowest four bits select.
    fn look_up(self, table: &[f32; 16]) -> Self;

    /// Lane `i` becomes lane `i ^ DISTANCE`, for a distance of 1, 2 or 4.
    fn swap<const DISTANCE: usize>(self) -> Self;
    /// Two vectors that between them hold all lanes of `a` and `b`, such that each lane of
    /// the second comes from `DISTANCE` lanes after that of the first: one stage of [`transpose`].
    fn pair_up<const DISTANCE: usize>(a: Self, b: Self) -> (Self, Self);
    /// Interleaves `a` and `b` within each 128-bit half. Returns the low lanes and the high lanes.
    fn zip(a: Self, b: Self) -> (Self, Self);
    /// Narrows 32 signed lanes to bytes, in order, with saturation.
    fn narrow(vectors: [Self; 4]) -> Self;
    /// Narrows 32 signed 16-bit lanes to bytes, in order, with saturation.
    fn narrow_halves(vectors: [Self; 2]) -> Self;
    /// The lanes, all below 256, as bytes.
    fn low_bytes(self) -> [u8; 8];
    /// Joins each two bytes of `self`, all below 16, into one.
    fn join_nibbles(self, even_high: bool) -> [u8; 16];
    /// Hints that the cache line at `address` is read soon. The address may be anywhere.
    fn prefetch(address: *const u8);
    /// Runs a kernel in a separate function, so that it does not compete with other kernels for registers. Mark the
    /// closure `#[inline(always)]`, or it will not be compiled for the instruction set.
    fn apart<Output>(kernel: impl FnOnce() -> Output) -> Output;

    /// Like [`Self::apart`], but also compiles the kernel for CPUs with more vector registers.
    #[inline(always)]
    fn apart_with_more_registers<Output>(kernel: impl FnOnce() -> Output) -> Output {
        Self::apart(kernel)
    }

    /// Like [`Self::apart`], for a kernel that uses [`Self::Wider`]. Returns `None` if the CPU does not support that
    /// type.
    #[inline(always)]
    fn apart_in_wider_lanes<Output>(_kernel: impl FnOnce() -> Output) -> Option<Output> {
        None
    }

    /// See [`add_products()`]. The number of sums is a multiple of eight.
    #[inline(always)]
    fn add_products<const TERMS: usize>(sums: &mut [Tall<Self>], factors: &[f32], values: &[Tall<Self>; TERMS]) {
        add_products(sums, factors, values);
    }

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self::splat_bits(value.to_bits())
    }

    #[inline(always)]
    fn of_floats(values: &[f32; 8]) -> Self {
        Self::load(bytemuck::cast_ref(values))
    }

    #[inline(always)]
    fn of_bits(bits: [u32; 8]) -> Self {
        Self::load(&bytemuck::cast(bits))
    }

    #[inline(always)]
    fn abs(self) -> Self {
        self.and(Self::splat_bits(0x7fff_ffff))
    }

    #[inline(always)]
    fn to_floats(self) -> [f32; 8] {
        bytemuck::cast(self.to_bits())
    }

    #[inline(always)]
    fn to_bytes(self) -> [u8; 32] {
        bytemuck::cast(self.to_bits())
    }
}

/// Builds an array from an expression of its index. A closure would do, but it would not inherit
/// the instruction set of the entry point into which the kernels are inlined.
macro_rules! lanes {
    ($index:ident in $count:expr => $value:expr) => {{
        let mut vectors = [V::splat_bits(0); $count];
        for ($index, vector) in vectors.iter_mut().enumerate() {
            *vector = $value;
        }
        vectors
    }};
}

/// Defines methods whose bodies are intrinsics.
macro_rules! methods {
    ($(fn $name:ident $(<const $distance:ident: usize>)? ($($argument:tt)*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe)]
        fn $name $(<const $distance: usize>)? ($($argument)*) $(-> $result)? {
            // SAFETY: the CPU has been checked: by the callers of the entry points, which alone name the native vector,
            // or by `apart_in_wider_lanes`, outside which nothing computes with `Wider`. Every load reads exactly the
            // array that it is given.
            unsafe { $body }
        }
    )*};
}

pub(super) use {lanes, methods};

/// How [`fold`] joins two values.
pub(super) const SUM: u8 = 0;
pub(super) const MAX_BITS: u8 = 1;
pub(super) const MAX_HALVES: u8 = 2;

/// Reduces eight vectors at once: lane `i` of the result joins all of vector `i`, by halves as in
/// `search::sum_by_halves`.
#[inline(always)]
pub(super) fn fold<V: Vector, const JOIN: u8>(vectors: [V; 8]) -> V {
    #[inline(always)]
    fn merge<V: Vector, const JOIN: u8>((low, high): (V, V)) -> V {
        match JOIN {
            SUM => low.add(high),
            MAX_BITS => low.max_bits(high),
            _ => low.max_halves(high),
        }
    }
    let fours = lanes!(i in 4 => merge::<V, JOIN>(V::pair_up::<4>(vectors[i], vectors[i + 4])));
    let twos = lanes!(i in 2 => merge::<V, JOIN>(V::pair_up::<2>(fours[2 * i], fours[2 * i + 1])));
    merge::<V, JOIN>(V::pair_up::<1>(twos[0], twos[1]))
}

/// Lane `j` of vector `i` becomes lane `i` of vector `j`.
#[inline(always)]
pub(super) fn transpose<V: Vector>(rows: [V; 8]) -> [V; 8] {
    let (mut halves, mut quarters, mut columns) = (rows, rows, rows);
    for i in 0..4 {
        (halves[i], halves[i + 4]) = V::pair_up::<4>(rows[i], rows[i + 4]);
    }
    for (from, to) in [(0, 0), (2, 1), (4, 4), (6, 5)] {
        (quarters[to], quarters[to + 2]) = V::pair_up::<2>(halves[from], halves[from + 1]);
    }
    for i in [0, 2, 4, 6] {
        (columns[i], columns[i + 1]) = V::pair_up::<1>(quarters[i], quarters[i + 1]);
    }
    columns
}

#[inline(always)]
pub(super) fn add_product<V: Vector>(sums: &mut Tall<V>, factor: f32, values: &Tall<V>) {
    *sums = lanes!(i in VECTORS => V::splat(factor).mul_add(values[i], sums[i]));
}

/// Computes `sums += factors * values` as a matmul, adding terms in order. This dominates calibrated rounding.
#[inline(always)]
pub(super) fn add_products<V: Vector, const TERMS: usize>(
    sums: &mut [Tall<V>],
    factors: &[f32],
    values: &[Tall<V>; TERMS],
) {
    // Two sums are eight vectors, which is enough for the CPU to issue two FMAs per cycle.
    for (sums, [a, b]) in sums.as_chunks_mut().0.iter_mut().zip(factors.as_chunks::<TERMS>().0.as_chunks().0) {
        let [mut first, mut second] = *sums;
        // Unrolling by four reduces loop overhead.
        for four in 0..TERMS / 4 {
            for term in (0..4).map(|step| 4 * four + step) {
                add_product(&mut first, a[term], &values[term]);
                add_product(&mut second, b[term], &values[term]);
            }
        }
        *sums = [first, second];
    }
}
