//! The grouped formats. The search adds up rows of a table, so most of the work is on 16-bit integers.

use super::Run;
use super::codes::{Float, pack_nibbles};
use super::rotation::load_rotated;
use super::vector::{MAX_HALVES, MAX_LANES, Vector, fold, lanes};
use crate::format::family::grouped::{BINS, BINS_PER_CODE, BitPlane, CANDIDATES, GROUP, SCALES, Tables};
use crate::format::lanes::ROUNDER;
use crate::format::{Grouped, NonFinite, Planes};

/// The values that pass through each stage together. Short loops let the CPU overlap many groups.
pub(super) const STRETCH: usize = MAX_LANES * GROUP;

#[inline(always)]
pub(super) fn encode<V: Vector, F: Float>(form: Grouped, run: Run) -> Result<(), NonFinite> {
    let Run { encoding, values, scratch, planes: Planes([codes, group_scales, row_scales, _, codebook]), .. } = run;
    let (width, rotated) = (encoding.width, &mut scratch[..encoding.width.next_multiple_of(STRETCH)]);
    form.write_codebook(codebook);
    rotated[width..].fill(0.0);
    let codes = codes.chunks_exact_mut(width * usize::from(form.bits) / 8);
    let scales = group_scales.chunks_exact_mut(width / GROUP).zip(row_scales.chunks_exact_mut(4));
    for ((row, codes), (group_scales, row_scale)) in values.bytes.chunks_exact(width * F::SIZE).zip(codes).zip(scales) {
        let amax = load_rotated::<V, F, true>(row, encoding.scheme.rotation, &mut rotated[..width], |_, _| ());
        let scale = encoding.scale_for(NonFinite::check(amax)?);
        row_scale.copy_from_slice(&scale.to_le_bytes());
        encode_row::<V>(form, encoding.search, rotated, BINS_PER_CODE / scale, group_scales, codes);
    }
    Ok(())
}

/// Encodes a rotated row that is filled up to whole stretches. It is compiled only once.
#[inline(always)]
fn encode_row<V: Vector>(
    form: Grouped,
    is_search: bool,
    row: &[f32],
    bins_per_unit: f32,
    scales: &mut [u8],
    codes: &mut [u8],
) {
    V::apart(
        #[inline(always)]
        || {
            let (width, tables, factor) = (GROUP * scales.len(), Tables::of(form), V::splat(bins_per_unit));
            let (mut bins, mut chosen, mut unpacked) =
                ([[0u32; GROUP / 2]; STRETCH / GROUP], [0; STRETCH / GROUP], [0; STRETCH]);
            let (mut offsets, mut largest) = (bins, [0; STRETCH / GROUP]);
            let stretches = row.as_chunks::<STRETCH>().0.iter().zip(scales.chunks_mut(STRETCH / GROUP));
            for (start, (values, scales)) in (0..).step_by(STRETCH).zip(stretches) {
                let outs = bins
                    .as_flattened_mut()
                    .chunks_exact_mut(V::LANES)
                    .zip(offsets.as_flattened_mut().chunks_exact_mut(V::LANES));
                for (run, (bins, offsets)) in values.chunks_exact(2 * V::LANES).zip(outs) {
                    let found = V::narrow_to_halves(
                        lanes!(i in 2 => V::of_floats(&run[V::LANES * i..]).abs().mul(factor).truncate_to_int()),
                    );
                    let found = found.min_halves(V::splat_bits((BINS as u32 - 1) * 0x0001_0001));
                    bins.copy_from_slice(found.bits());
                    offsets.copy_from_slice(offsets_of(found).bits());
                }
                for (bins, largest) in bins.chunks_exact(V::LANES).zip(largest.chunks_exact_mut(V::LANES)) {
                    let maxima = fold::<V, MAX_HALVES>(
                        lanes!(i in 8 => V::of_eights(|eight| bytemuck::cast(bins[8 * eight + i]))),
                    );
                    largest.copy_from_slice(maxima.max_halves(maxima.shift_right(16)).bits());
                }
                // `black_box` forces the indices through memory, which is much faster than extracting them from lanes.
                let (offsets, largest) = std::hint::black_box((&offsets, &largest));
                for ((scale, offsets), &largest) in chosen[..scales.len()].iter_mut().zip(offsets).zip(largest) {
                    *scale = choose_scale::<V>(tables, is_search, largest, |i| offsets[i]);
                }
                scales.copy_from_slice(&chosen[..scales.len()]);
                let runs = values.chunks_exact(4 * V::LANES).zip(unpacked.chunks_exact_mut(4 * V::LANES));
                let bins = bytemuck::cast_slice::<_, u8>(&bins).chunks_exact(8 * V::LANES);
                for ((run, out), (bins, scales)) in runs.zip(bins.zip(chosen.chunks_exact(V::LANES / 4))) {
                    let coarse = V::narrow_halves(lanes!(i in 2 => {
                        let halved = V::load(&bins[4 * V::LANES * i..]).shift_right(1).and(V::splat_bits(0x00ff_00ff));
                        halved.sub_halves(V::splat_bits(0x0080_0080))
                    }));
                    let positive = nearest_codes(form, tables, coarse, scales);
                    let negative = V::splat_bits(u32::from(form.mirror()) * 0x0101_0101).sub_halves(positive);
                    let is_negative =
                        V::splat_bits(0).greater_bytes(V::narrow(lanes!(i in 4 => V::of_floats(&run[V::LANES * i..]))));
                    let codes = positive.sub_halves(positive.and(is_negative)).or(negative.and(is_negative));
                    out.copy_from_slice(bytemuck::bytes_of(&codes));
                }
                pack_codes::<V>(form, &unpacked[..GROUP * scales.len()], start, width, codes);
            }
        },
    );
}

/// Returns the start of each bin's row in `Tables::errors`. Bins and offsets have 16 bits.
#[inline(always)]
pub(super) fn offsets_of<V: Vector>(bins: V) -> V {
    bins.shift_left((SCALES + 1).ilog2()).sub_halves(bins)
}

/// Returns a group's scale, given its `largest` bin. `offsets` returns those of two values. The compiler sums the
/// errors of all candidates in one instruction.
#[inline(always)]
pub(super) fn choose_scale<V: Vector>(
    tables: &Tables,
    is_search: bool,
    largest: u32,
    offsets: impl Fn(usize) -> u32,
) -> u8 {
    if !is_search {
        return tables.absmax[largest as usize % BINS];
    }
    let first = tables.first_candidate[largest as usize % BINS];
    let (errors, mut sums) = (&tables.errors[usize::from(first) % 128..], [0u16; CANDIDATES]);
    for index in 0..GROUP / 2 {
        let both = offsets(index);
        for offset in [both as u16, (both >> 16) as u16] {
            let errors = &errors[usize::from(offset)..][..CANDIDATES];
            sums.iter_mut().zip(errors).for_each(|(sum, &error)| *sum = sum.saturating_add(error));
        }
    }
    first + V::index_of_least(sums)
}

/// Finds the codes of magnitudes by a binary search of `Tables::thresholds`. Each four holds one group, a byte for each
/// value.
#[inline(always)]
fn nearest_codes<V: Vector>(form: Grouped, tables: &Tables, coarse_bins: V, scales: &[u8]) -> V {
    let table = |group: usize, half: usize| bytemuck::cast(tables.thresholds[usize::from(scales[group]) % 128][half]);
    let (ones, upper_levels) = (V::splat_bits(0x0101_0101), V::of_fours(|group| table(group, 0)));
    let mut node = ones;
    for _ in 1..form.bits.min(5) {
        node = node.add_bits(node).or(coarse_bins.greater_bytes(node.look_up_bytes(upper_levels)).and(ones));
    }
    if form.bits == 6 {
        let threshold = node.and(V::splat_bits(0x0f0f_0f0f)).look_up_bytes(V::of_fours(|group| table(group, 1)));
        node = node.add_bits(node).or(coarse_bins.greater_bytes(threshold).and(ones));
    }
    node
}

/// Packs codes of a byte each into a row of `width`, from column `start` on.
#[inline(always)]
pub(super) fn pack_codes<V: Vector>(form: Grouped, unpacked: &[u8], start: usize, width: usize, row: &mut [u8]) {
    for plane in form.bit_planes() {
        let out = &mut row[plane.start(width) + start * plane.bits / 8..];
        match plane.bits {
            1 => pack::<1>(unpacked, plane, out),
            2 => pack::<2>(unpacked, plane, out),
            _ => pack_nibbles::<V>(unpacked, false, out),
        }
    }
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
