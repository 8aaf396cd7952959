//! The few vector operations that the kernels need.

use bytemuck::Pod;

/// The lanes of the widest vector.
pub(super) const MAX_LANES: usize = 16;

/// Eight or sixteen 32-bit lanes, seen as floats or as bits. A *four* or an *eight* is an aligned run of that many
/// lanes.
///
/// An implementation is private to its instruction set's file, whose entry points are the only
/// code that names it. That is why its methods can be safe.
pub(super) trait Vector: Pod {
    const LANES: usize;

    fn splat_bits(bits: u32) -> Self;
    /// `of_fours`, `of_eights` and `widen_f16_eights` call `part` with the number of each four or eight.
    fn of_fours(part: impl Fn(usize) -> [u8; 16]) -> Self;
    fn of_eights(part: impl Fn(usize) -> [u8; 32]) -> Self;
    fn widen_f16_eights(part: impl Fn(usize) -> [u8; 16]) -> Self;
    /// Like every load, these read from the start of `bytes`.
    fn widen_bf16(bytes: &[u8]) -> Self;
    fn widen_f16(bytes: &[u8]) -> Self;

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
    /// `min_halves` and `max_halves` operate on unsigned 16-bit lanes.
    fn min_halves(self, other: Self) -> Self;
    fn max_halves(self, other: Self) -> Self;
    /// `sub_halves` and `greater_halves` operate on signed 16-bit lanes. The comparison returns all ones or zero.
    fn sub_halves(self, other: Self) -> Self;
    fn greater_halves(self, other: Self) -> Self;
    /// Compares signed bytes.
    fn greater_bytes(self, other: Self) -> Self;
    fn shift_left(self, count: u32) -> Self;
    fn shift_right(self, count: u32) -> Self;
    /// `chosen` where this mask is all ones, and `other` where it is zero.
    fn select(self, chosen: Self, other: Self) -> Self;
    /// The nearest integer, ties to even.
    fn round_to_int(self) -> Self;
    fn truncate_to_int(self) -> Self;
    fn int_to_float(self) -> Self;
    /// The entry that each lane's lowest four bits select.
    fn look_up(self, table: &[f32; 16]) -> Self;
    /// Replaces each byte, which is below 16, with that byte of the same four in `tables`.
    fn look_up_bytes(self, tables: Self) -> Self;

    /// Lane `i` becomes lane `i ^ DISTANCE`, for a distance of 1, 2 or 4.
    fn swap<const DISTANCE: usize>(self) -> Self;
    /// Two vectors that between them hold all lanes of `a` and `b`, such that each lane of
    /// the second comes from `DISTANCE` lanes after that of the first: one stage of [`transpose`].
    fn pair_up<const DISTANCE: usize>(a: Self, b: Self) -> (Self, Self);
    /// Interleaves `a` and `b` within each four. Returns the low lanes and the high lanes.
    fn zip(a: Self, b: Self) -> (Self, Self);
    /// Interleaves the fours of `a` and `b`. Returns the first half of the result, and the second.
    fn zip_fours(a: Self, b: Self) -> (Self, Self);
    /// The inverse of [`Self::zip_fours`].
    fn unzip_fours(a: Self, b: Self) -> (Self, Self);
    /// Narrows signed lanes to bytes, in order, with saturation.
    fn narrow(vectors: [Self; 4]) -> Self;
    /// Narrows signed lanes to 16 bits, in order, with saturation.
    fn narrow_to_halves(vectors: [Self; 2]) -> Self;
    /// Narrows signed 16-bit lanes to bytes, in order, with saturation.
    fn narrow_halves(vectors: [Self; 2]) -> Self;
    /// Fills `out` with the lanes, which are all below 256.
    fn store_low_bytes(self, out: &mut [u8]);
    /// Fills `out` by joining each two bytes, which are all below 16, into one.
    fn store_nibbles(self, even_high: bool, out: &mut [u8]);
    /// The index of the first minimum.
    fn index_of_least(values: [u16; 8]) -> u8;
    /// Hints that the cache line at `address` is read soon. The address may be anywhere.
    fn prefetch(address: *const u8);
    /// Like [`Self::prefetch`], but only into the second-level cache.
    fn prefetch_for_later(address: *const u8);
    /// Runs a kernel in a separate function, so that it does not compete with other kernels for registers. Mark the
    /// closure `#[inline(always)]`, or it will not be compiled for the instruction set.
    fn apart<Output>(kernel: impl FnOnce() -> Output) -> Output;

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self::splat_bits(value.to_bits())
    }

    #[inline(always)]
    fn load(bytes: &[u8]) -> Self {
        bytemuck::pod_read_unaligned(&bytes[..size_of::<Self>()])
    }

    #[inline(always)]
    fn of_floats(values: &[f32]) -> Self {
        Self::load(bytemuck::cast_slice(values))
    }

    /// Builds a vector from the bits of each lane, one at a time.
    #[inline(always)]
    fn from_fn(mut lane: impl FnMut(usize) -> u32) -> Self {
        let mut bits = [0; MAX_LANES];
        for (index, bits) in bits[..Self::LANES].iter_mut().enumerate() {
            *bits = lane(index);
        }
        Self::load(bytemuck::cast_slice(&bits))
    }

    #[inline(always)]
    fn abs(self) -> Self {
        self.and(Self::splat_bits(0x7fff_ffff))
    }

    #[inline(always)]
    fn floats(&self) -> &[f32] {
        bytemuck::cast_slice(std::slice::from_ref(self))
    }

    #[inline(always)]
    fn bits(&self) -> &[u32] {
        bytemuck::cast_slice(std::slice::from_ref(self))
    }
}

/// Copies the first `COUNT` bytes.
#[inline(always)]
pub(super) fn first<const COUNT: usize>(bytes: &[u8]) -> [u8; COUNT] {
    bytes.as_chunks().0[0]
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
            // SAFETY: only the entry points name a vector type, and their callers have checked the CPU.
            unsafe { $body }
        }
    )*};
}

pub(super) use {lanes, methods};

/// How [`fold`] joins two values.
pub(super) const SUM: u8 = 0;
pub(super) const MAX_BITS: u8 = 1;
pub(super) const MAX_HALVES: u8 = 2;

/// Reduces eight vectors at once. In each eight, lane `i` of the result joins the lanes of vector `i`, by halves as in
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

/// In each eight, lane `j` of vector `i` becomes lane `i` of vector `j`.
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
