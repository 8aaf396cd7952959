//! The grouped formats. The search adds up rows of a table, so most of the work is on 16-bit integers.

use super::Run;
use super::codes::{F32, Float};
use super::rotation::load_rotated;
use super::vector::{Vector, lanes};
use crate::format::family::grouped::{BINS, BINS_PER_CODE, BitPlane, CANDIDATES, GROUP, Tables};
use crate::format::lanes::ROUNDER;
use crate::format::{Grouped, NonFinite, Planes};

/// The values that pass through each stage together. Short loops let the CPU overlap many groups.
const STRETCH: usize = 256;

#[inline(always)]
pub(super) fn encode<V: Vector, F: Float>(form: Grouped, run: Run) -> Result<(), NonFinite> {
    let Run {
        encoding, values, scratch: rotated, planes: Planes([codes, group_scales, row_scales, _, codebook]), ..
    } = run;
    let (width, tables) = (encoding.width, Tables::of(form));
    form.write_codebook(codebook);
    let codes = codes.chunks_exact_mut(width * usize::from(form.bits) / 8);
    let scales = group_scales.chunks_exact_mut(width / GROUP).zip(row_scales.chunks_exact_mut(4));
    let (mut bins, mut unpacked) = ([[0; GROUP]; STRETCH / GROUP], [0; STRETCH]);
    for ((row, codes), (group_scales, row_scale)) in values.bytes.chunks_exact(width * F::SIZE).zip(codes).zip(scales) {
        let amax = load_rotated::<V, F, true>(row, encoding.scheme.rotation, rotated, |_, _| ());
        let scale = encoding.scale_for(NonFinite::check(amax)?);
        row_scale.copy_from_slice(&scale.to_le_bytes());

        let stretches = rotated.chunks(STRETCH).zip(group_scales.chunks_mut(STRETCH / GROUP));
        for (start, (values, scales)) in (0..).step_by(STRETCH).zip(stretches) {
            find_bins::<V>(tables, values, BINS_PER_CODE / scale, encoding.search, &mut bins, scales);
            if encoding.search {
                scales.iter_mut().zip(&bins).for_each(|(scale, bins)| *scale = search(tables, bins, *scale));
            }
            for ((out, bins), &scale) in unpacked.as_chunks_mut::<GROUP>().0.iter_mut().zip(&bins).zip(&*scales) {
                let nearest = &tables.nearest[usize::from(scale) % 128];
                out.iter_mut().zip(bins).for_each(|(code, &bin)| *code = nearest[bin as usize % BINS]);
            }
            let mirror = form.mirror();
            for (code, value) in unpacked.iter_mut().zip(values) {
                *code = if value.is_sign_negative() { mirror - *code } else { *code };
            }
            pack_codes(form, &unpacked[..values.len()], start, width, codes);
        }
    }
    Ok(())
}

/// Packs codes of a byte each into a row of `width`, from column `start` on.
#[inline(always)]
pub(super) fn pack_codes(form: Grouped, unpacked: &[u8], start: usize, width: usize, row: &mut [u8]) {
    for plane in form.bit_planes() {
        let out = &mut row[plane.start(width) + start * plane.bits / 8..];
        match plane.bits {
            1 => pack::<1>(unpacked, plane, out),
            2 => pack::<2>(unpacked, plane, out),
            _ => pack::<4>(unpacked, plane, out),
        }
    }
}

/// Finds each value's bin, and each group's absmax scale or, for a search, its first candidate.
#[inline(always)]
fn find_bins<V: Vector>(
    tables: &Tables,
    values: &[f32],
    bins_per_unit: f32,
    search: bool,
    bins: &mut [[u32; GROUP]],
    scales: &mut [u8],
) {
    let (factor, last) = (V::splat(bins_per_unit), V::splat_bits(BINS as u32 - 1));
    let scale_of = if search { &tables.first_candidate } else { &tables.absmax };
    for ((group, bins), scale) in values.as_chunks::<GROUP>().0.iter().zip(bins).zip(scales) {
        let group = bytemuck::cast_slice(group);
        let [low, high] = lanes!(i in 2 => F32::load::<V>(group, i).abs().mul(factor).truncate_to_int().min_bits(last));
        *bins = bytemuck::cast([low.to_bits(), high.to_bits()]);
        let eight = low.max_bits(high);
        let four = eight.max_bits(eight.swap::<4>());
        let two = four.max_bits(four.swap::<2>());
        *scale = scale_of[two.max_bits(two.swap::<1>()).to_bits()[0] as usize % BINS];
    }
}

/// Returns the best scale among the candidates from `first`. The compiler sums all candidates in one instruction.
#[inline(always)]
pub(super) fn search(tables: &Tables, bins: &[u32; GROUP], first: u8) -> u8 {
    let mut sums = [0u16; CANDIDATES];
    for &bin in bins {
        let errors = &tables.errors[bin as usize % BINS][usize::from(first) % 128..][..CANDIDATES];
        sums.iter_mut().zip(errors).for_each(|(sum, &error)| *sum = sum.saturating_add(error));
    }
    // Packing the index into the low bits makes `min` return it too, and the earlier candidate wins a tie.
    let least = (0..).zip(sums).map(|(index, sum)| u32::from(sum) * CANDIDATES as u32 + index).min();
    first + (least.unwrap_or(0) % CANDIDATES as u32) as u8
}

/// The low `bits` bits of each run of `stride` bits.
const fn low_bits(bits: usize, stride: usize) -> u64 {
    u64::MAX / (u64::MAX >> (64 - stride)) * ((1 << bits) - 1)
}

/// Packs one bit plane. Eight one-byte codes are loaded into a word, and three rounds of merging adjacent fields
/// compress the word to `BITS` bytes.
#[inline(always)]
fn pack<const BITS: usize>(codes: &[u8], plane: BitPlane, out: &mut [u8]) {
    for (eight, out) in codes.as_chunks::<8>().0.iter().zip(out.as_chunks_mut::<BITS>().0) {
        let mut word = u64::from_le_bytes(*eight) >> plane.first & low_bits(BITS, 8);
        for fields in [1, 2, 4] {
            word = (word | word >> ((8 - BITS) * fields)) & low_bits(2 * fields * BITS, 16 * fields);
        }
        out.copy_from_slice(&word.to_le_bytes()[..BITS]);
    }
}

/// The reverse of [`pack`]. It adds the plane's bits to `codes`.
#[inline(always)]
fn unpack<const BITS: usize>(packed: &[u8], plane: BitPlane, codes: &mut [u8]) {
    for (bytes, eight) in packed.as_chunks::<BITS>().0.iter().zip(codes.as_chunks_mut::<8>().0) {
        let mut word = bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
        for fields in [4, 2, 1] {
            word = (word | word << ((8 - BITS) * fields)) & low_bits(fields * BITS, 8 * fields);
        }
        *eight = (u64::from_le_bytes(*eight) | word << plane.first).to_le_bytes();
    }
}

/// Decodes one row, but does not rotate it back.
#[inline(always)]
pub(super) fn decode_row(
    form: Grouped,
    codes: &[u8],
    codebook: &[u8],
    group_scale: impl Fn(usize) -> f32,
    row_scale: f32,
    values: &mut [f32],
) {
    let (width, mut levels) = (values.len(), [0.0; 256]);
    (0..2 * form.middle()).for_each(|code| levels[usize::from(code)] = form.level(codebook, code));
    for (start, values) in (0..).step_by(STRETCH).zip(values.chunks_mut(STRETCH)) {
        let unpacked = &mut [0; STRETCH][..values.len()];
        for plane in form.bit_planes() {
            let packed = &codes[plane.start(width) + start * plane.bits / 8..];
            match plane.bits {
                1 => unpack::<1>(packed, plane, unpacked),
                2 => unpack::<2>(packed, plane, unpacked),
                _ => unpack::<4>(packed, plane, unpacked),
            }
        }
        values.iter_mut().zip(unpacked).for_each(|(value, code)| *value = levels[usize::from(*code)]);
    }
    for (group, values) in values.chunks_exact_mut(form.size.into()).enumerate() {
        let scale = group_scale(group);
        values.as_chunks_mut::<4>().0.iter_mut().for_each(|four| *four = four.map(|level| level * scale));
    }
    values.iter_mut().for_each(|value| *value = (value.clamp(-127.0, 127.0) + ROUNDER - ROUNDER) * row_scale);
}
