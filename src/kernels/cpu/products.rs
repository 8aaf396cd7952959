//! The small matrix product that is most of guided rounding's work.

use super::vector::{Vector, lanes};

/// A column must wait for the one before it, and it takes this many vectors to fill that wait.
pub(super) const VECTORS: usize = 4;

/// A value for each of the rows that are rounded together.
pub(super) type Tall<V> = [V; VECTORS];

#[inline(always)]
pub(super) fn add_product<V: Vector>(sums: &mut Tall<V>, factor: f32, values: &Tall<V>) {
    *sums = lanes!(i in VECTORS => V::splat(factor).mul_add(values[i], sums[i]));
}

/// Adds to each sum, in order, the products of its own row of `factors` with `values`.
#[inline(always)]
pub(super) fn add_products<V: Vector, const TERMS: usize>(
    sums: &mut [Tall<V>],
    factors: &[f32],
    values: &[Tall<V>; TERMS],
) {
    // Two sums are eight vectors, which is what the CPU needs to start two products in each cycle.
    for (sums, [a, b]) in sums.as_chunks_mut().0.iter_mut().zip(factors.as_chunks::<TERMS>().0.as_chunks().0) {
        let [mut first, mut second] = *sums;
        // Four terms in a turn save the loop's overhead.
        for four in 0..TERMS / 4 {
            for term in (0..4).map(|step| 4 * four + step) {
                add_product(&mut first, a[term], &values[term]);
                add_product(&mut second, b[term], &values[term]);
            }
        }
        *sums = [first, second];
    }
}
