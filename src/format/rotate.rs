//! ConvRot's rotation: the Kronecker power of the 4 x 4 matrix with -1 on the anti-diagonal and
//! +1 elsewhere, normalised. It is symmetric and its own inverse.

/// The sizes of rotation that are read, largest first.
pub(crate) const SIZES: [usize; 4] = [256, 64, 16, 4];

/// The size of rotation for rows of `width` values, which is a multiple of 16.
pub(crate) fn size_for(width: usize) -> usize {
    SIZES.into_iter().find(|&size| width.is_multiple_of(size)).unwrap_or(1)
}

/// `1 / sqrt(size)`, which is a power of two.
#[inline]
pub(crate) fn normaliser(size: usize) -> f32 {
    1.0 / (size as f32).sqrt()
}

/// Rotates each run of `size` values. Every back end adds in exactly this order.
pub(crate) fn rotate(values: &mut [f32], size: usize) {
    rotate_each::<1>(values.as_chunks_mut().0, size);
}

/// Rotates `COUNT` interleaved rows.
#[inline(always)]
pub(super) fn rotate_each<const COUNT: usize>(columns: &mut [[f32; COUNT]], size: usize) {
    let mut stride = 1;
    while stride < size {
        for run in columns.chunks_exact_mut(4 * stride) {
            for first in 0..stride {
                let x = [0, 1, 2, 3].map(|i| run[first + i * stride]);
                for i in 0..4 {
                    for (row, value) in run[first + i * stride].iter_mut().enumerate() {
                        *value = (x[i][row] + x[i ^ 1][row]) + (x[i ^ 2][row] - x[i ^ 3][row]);
                    }
                }
            }
        }
        stride *= 4;
    }
    let normaliser = normaliser(size);
    columns.as_flattened_mut().iter_mut().for_each(|value| *value *= normaliser);
}
