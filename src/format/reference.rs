//! The scalar encoder and decoder of every format: slow, plain, and the definition of the bytes.
//!
//! They work on whole rows with row-major, unpadded scales; `layout` places the result.

use super::element::{E2M1, E4M3, decode_e8m0};
use super::rotate::rotate;
use super::{Element, Encoding, MX_BLOCK, NV_BLOCK, NonFinite, Scaling, TILE};

/// The offsets from its absmax code at which NVFP4's search tries a block's scale.
pub(crate) const NV_SEARCH: [i32; 8] = [-2, -1, 1, 2, 3, 4, 5, 6];

/// The multiples of its absmax scale that INT4's search tries for a row.
pub(crate) const INT4_SEARCH: [f32; 11] = [1.0, 0.95, 0.9, 0.85, 0.8, 0.75, 0.7, 0.65, 0.6, 0.55, 0.5];

/// The largest magnitude. Comparing bits lets an infinity or a NaN win.
pub(crate) fn amax(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().map(|value| value.abs().to_bits()).max().unwrap_or(0))
}

/// Encodes whole rows. `row_amax`, when given, replaces each row's own amax.
pub(crate) fn encode(
    encoding: &Encoding,
    values: &[f32],
    row_amax: Option<&[f32]>,
    codes: &mut [u8],
    scales: &mut [u8],
) -> Result<(), NonFinite> {
    let Encoding { scheme, width, even_high, .. } = *encoding;
    let element = scheme.element;
    let mut values = values.to_vec();
    rotate(&mut values, scheme.rotation);
    let largest = scheme.check_amax(amax(&values))?;

    // A scale of zero marks a block whose codes are all zero.
    let mut write_run = |start: usize, run: &[f32], scale: f32| {
        for (index, value) in (start..).zip(run) {
            let code = if scale == 0.0 { 0 } else { element.encode(value / scale) };
            element.write(codes, index, even_high, code);
        }
    };
    match scheme.scaling {
        Scaling::None => {
            NonFinite::check(element.decode(element.encode(largest)))?;
            write_run(0, &values, 1.0);
        }
        Scaling::Tensor => write_run(0, &values, encoding.tensor_scale),
        Scaling::Row => {
            for (index, row) in values.chunks_exact(width).enumerate() {
                let scale = row_scale(encoding, row, row_amax.map_or_else(|| amax(row), |given| given[index]));
                Element::F32.write(scales, index, false, scale.to_bits());
                write_run(index * width, row, scale);
            }
        }
        Scaling::Tile => {
            for (band, rows) in values.chunks(TILE * width).enumerate() {
                for column in (0..width).step_by(TILE) {
                    let runs = || rows.chunks_exact(width).map(|row| &row[column..column + TILE]);
                    let scale = encoding.scale_for(runs().map(amax).fold(0.0, f32::max));
                    Element::F32.write(scales, (band * width + column) / TILE, false, scale.to_bits());
                    for (row, run) in runs().enumerate() {
                        write_run((band * TILE + row) * width + column, run, scale);
                    }
                }
            }
        }
        Scaling::Mx => {
            for (index, block) in values.chunks_exact(MX_BLOCK).enumerate() {
                scales[index] = mx_scale(encoding, block);
                let scale = if amax(block) == 0.0 { 0.0 } else { decode_e8m0(scales[index]) };
                write_run(index * MX_BLOCK, block, scale);
            }
        }
        Scaling::Nv => {
            for (index, block) in values.chunks_exact(NV_BLOCK).enumerate() {
                let code = nv_scale(encoding, block);
                scales[index] = code as u8;
                write_run(index * NV_BLOCK, block, encoding.tensor_scale * E4M3.decode(code));
            }
        }
    }
    Ok(())
}

/// Decodes whole rows.
pub(crate) fn decode(encoding: &Encoding, codes: &[u8], scales: &[u8], values: &mut [f32]) {
    let Encoding { scheme, width, tensor_scale, .. } = *encoding;
    for (index, value) in values.iter_mut().enumerate() {
        let (row, column) = (index / width, index % width);
        let scale = match scheme.scaling {
            Scaling::None | Scaling::Tensor => tensor_scale,
            Scaling::Row => Element::F32.read(scales, row, false),
            Scaling::Tile => Element::F32.read(scales, row / TILE * width.div_ceil(TILE) + column / TILE, false),
            Scaling::Mx => decode_e8m0(scales[index / MX_BLOCK]),
            Scaling::Nv => tensor_scale * E4M3.decode(scales[index / NV_BLOCK].into()),
        };
        *value = scheme.element.read(codes, index, encoding.even_high) * scale;
    }
    rotate(values, scheme.rotation);
}

/// The E8M0 byte of the smallest `e` with `amax <= largest * 2^e`; for E2M1's search, the better
/// of `e` and `e - 1`.
fn mx_scale(encoding: &Encoding, block: &[f32]) -> u8 {
    let element = encoding.scheme.element;
    let (amax, largest) = (amax(block).to_bits(), element.largest().to_bits());
    let rounds_up = amax & 0x7f_ffff > largest & 0x7f_ffff;
    let byte = ((amax >> 23) + 127 + u32::from(rounds_up)).saturating_sub(largest >> 23) as u8;
    if !encoding.search || element != Element::E2m1 || byte == 0 {
        return byte;
    }
    least_error(byte, [byte - 1], |byte| block_error(block, decode_e8m0(byte)))
}

/// The E4M3 code of an NVFP4 block's scale.
fn nv_scale(encoding: &Encoding, block: &[f32]) -> u32 {
    let code = E4M3.encode(amax(block) / E2M1.largest / encoding.tensor_scale);
    if !encoding.search {
        return code;
    }
    let nearby = NV_SEARCH.iter().map(|&offset| code.wrapping_add_signed(offset));
    let error = |code| block_error(block, encoding.tensor_scale * E4M3.decode(code));
    least_error(code, nearby.filter(|code| (1..=126).contains(code)), error)
}

fn row_scale(encoding: &Encoding, row: &[f32], amax: f32) -> f32 {
    let scale = encoding.scale_for(amax);
    if !encoding.search || encoding.scheme.element != Element::I4 {
        return scale;
    }
    least_error(scale, INT4_SEARCH[1..].iter().map(|multiple| scale * multiple), |scale| row_error(row, scale))
}

/// The candidate with the least error. The earlier one wins a tie.
fn least_error<T: Copy>(first: T, others: impl IntoIterator<Item = T>, error: impl Fn(T) -> f32) -> T {
    let mut best = (first, error(first));
    for candidate in others {
        let error = error(candidate);
        if error < best.1 {
            best = (candidate, error);
        }
    }
    best.0
}

fn squared_error(element: Element, value: f32, scale: f32) -> f32 {
    let error = value - element.decode(element.encode(value / scale)) * scale;
    error * error
}

/// The squared error of an E2M1 block.
fn block_error(block: &[f32], scale: f32) -> f32 {
    sum_by_halves(block.iter().map(|&value| squared_error(Element::E2m1, value, scale)))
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

/// Adds the upper half to the lower until one value is left. The count is a power of two up to 32.
pub(crate) fn sum_by_halves(terms: impl ExactSizeIterator<Item = f32>) -> f32 {
    let mut count = terms.len();
    let mut sums = [0.0; 32];
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum = term);
    while count > 1 {
        count /= 2;
        (0..count).for_each(|index| sums[index] += sums[index + count]);
    }
    sums[0]
}
