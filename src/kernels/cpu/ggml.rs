//! ggml's block types. The scale search runs the reference implementation, with one block per lane.

use super::Run;
use super::blocks::block_amax;
use super::codes::{F32, Float, code_of, for_source, prefetch, round};
use super::eight::Eight;
use super::vector::{InEights, Vector, lanes, transpose};
use crate::format::element::HALF;
use crate::format::family::ggml::search::{self, Equal, MULTIPLES};
use crate::format::lanes::Lanes;
use crate::format::{BlockType, Element, NonFinite, Planes, Role, magnitude};

/// Encodes blocks of `SIZE` values. Only the `importance` of the error feedback is used here.
#[inline(always)]
pub(super) fn encode_searched<V: Vector, L: InEights<V>, const SIZE: usize>(
    block_type: BlockType,
    run: Run,
) -> Result<(), NonFinite> {
    let Run { encoding, values, feedback, planes: Planes([out, ..]), .. } = run;
    let (block_bytes, lanes) = (block_type.size().bytes, 8 * L::EIGHTS);
    let ([mut columns, mut weights], mut codes) = ([[L::of(0.0); SIZE]; 2], [[0; SIZE]; 8]);
    for (number, (batch, blocks)) in values.chunks(lanes * SIZE).zip(out.chunks_mut(lanes * block_bytes)).enumerate() {
        prefetch::<V>(batch.bytes, batch.bytes.len());
        for eight in 0..L::EIGHTS {
            // Missing blocks repeat the last.
            let starts = std::array::from_fn(|lane| ((8 * eight + lane) * SIZE).min(batch.len() - SIZE));
            let amax = for_source!(batch.element, load_columns(batch.bytes, starts, &mut columns, eight));
            NonFinite::check_below(amax, block_type.largest_value())?;
            if let Some(feedback) = feedback {
                let starts = starts.map(|start| (lanes * SIZE * number + start) % encoding.width);
                load_columns::<V, F32>(bytemuck::cast_slice(&feedback.importance), starts, &mut weights, eight);
            }
        }
        let mut scales = match feedback {
            None => search::quantize(block_type, encoding.search, &mut columns, Equal),
            Some(_) => search::quantize(block_type, encoding.search, &mut columns, &weights[..]),
        };
        for (eight, blocks) in blocks.chunks_mut(8 * block_bytes).enumerate() {
            store_codes(&mut columns, eight, &mut codes);
            let (mut units, mut multiples) = ([[0; 8]; 2], [[0; 8]; MULTIPLES]);
            for (bits, unit) in units.iter_mut().zip(&mut scales.units) {
                let unit = unit.eights()[eight].add(V::splat(0.0));
                *bits = code_of(HALF, unit.abs()).or(unit.shift_right(31).shift_left(15)).to_bits();
            }
            for (bits, multiple) in multiples.iter_mut().zip(&mut scales.multiples) {
                *bits = multiple.eights()[eight].truncate_to_int().to_bits();
            }
            for (lane, (block, codes)) in blocks.chunks_exact_mut(block_bytes).zip(&codes).enumerate() {
                block_type.write_scales(|which| units[which][lane] as u16, |which| multiples[which][lane] as u8, block);
                block_type.write_codes(codes, block);
            }
        }
    }
    Ok(())
}

/// Loads the block at each of `starts` into one of eight lanes, and returns the largest magnitude.
#[inline(always)]
pub(super) fn load_columns<V: Vector, F: Float>(
    bytes: &[u8],
    starts: [usize; 8],
    columns: &mut [impl InEights<V>],
    eight: usize,
) -> f32 {
    let (mut blocks, mut maxima) = ([bytes; 8], V::splat(0.0));
    for (block, start) in blocks.iter_mut().zip(starts) {
        *block = &bytes[start * F::SIZE..][..columns.len() * F::SIZE];
    }
    for (part, columns) in columns.as_chunks_mut::<8>().0.iter_mut().enumerate() {
        let rows = lanes!(lane in 8 => F::load::<V>(blocks[lane], part));
        for (column, values) in columns.iter_mut().zip(&transpose(rows)) {
            (column.eights()[eight], maxima) = (*values, maxima.max_bits(values.abs()));
        }
    }
    magnitude::amax(&maxima.to_floats())
}

/// Turns the codes in each of eight lanes into a run of signed bytes.
#[inline(always)]
fn store_codes<V: Vector, const SIZE: usize>(
    columns: &mut [impl InEights<V>; SIZE],
    eight: usize,
    codes: &mut [[u8; SIZE]; 8],
) {
    for (part, columns) in columns.as_chunks_mut::<32>().0.iter_mut().enumerate() {
        let words = lanes!(word in 8 => {
            let bytes = lanes!(i in 4 => columns[4 * word + i].eights()[eight].truncate_to_int().and(V::splat_bits(0xff)));
            bytes[0].or(bytes[1].shift_left(8)).or(bytes[2].shift_left(16)).or(bytes[3].shift_left(24))
        });
        for (codes, bytes) in codes.iter_mut().zip(&transpose(words)) {
            codes[32 * part..][..32].copy_from_slice(&bytes.to_bytes());
        }
    }
}

/// Encodes Q8_0, which has no scale search and therefore needs no transpose.
#[inline(always)]
pub(super) fn encode_q8_0<V: Vector, F: Float>(run: Run) -> Result<(), NonFinite> {
    const BLOCK_BYTES: usize = 34;
    // As in `blocks`, the scales of several batches are found side by side.
    const BATCHES: usize = 8;
    let Run { encoding, values, planes: Planes([codes, ..]), .. } = run;
    let (batch_bytes, lowest) = (8 * 32 * F::SIZE, BlockType::Q8_0.levels().lowest());
    let (batches, odd_blocks) = codes.as_chunks_mut::<{ 8 * BLOCK_BYTES }>();
    let (whole, rest) = values.bytes.split_at(batches.len() * batch_bytes);
    let mut overall = V::splat_bits(0);
    for (values, batches) in whole.chunks(BATCHES * batch_bytes).zip(batches.chunks_mut(BATCHES)) {
        let (mut steps, mut inverses) = ([[0; 8]; BATCHES], [[0.0; 8]; BATCHES]);
        for ((values, steps), inverses) in values.chunks_exact(batch_bytes).zip(&mut steps).zip(&mut inverses) {
            let amax = block_amax::<V, F>(values, 32);
            let step = amax.div(V::splat(-lowest));
            overall = overall.max_bits(amax);
            (*steps, *inverses) =
                (code_of(HALF, step).to_bits(), Eight(round(HALF, step)).inverse_or_zero().0.to_floats());
        }
        let blocks = values.chunks_exact(32 * F::SIZE).zip(batches.as_flattened_mut().as_chunks_mut::<BLOCK_BYTES>().0);
        for ((values, block), (&step, &inverse)) in blocks.zip(steps.as_flattened().iter().zip(inverses.as_flattened()))
        {
            prefetch::<V>(values, BATCHES * batch_bytes);
            prefetch::<V>(block, BATCHES * batch_bytes);
            // `narrow` saturates, which clamps the levels from above.
            let levels =
                lanes!(i in 4 => F::load::<V>(values, i).mul(V::splat(inverse)).max(V::splat(lowest)).round_to_int());
            block[..2].copy_from_slice(&(step as u16).to_le_bytes());
            block[2..].copy_from_slice(&V::narrow(levels).to_bytes());
        }
    }
    encoding.scheme.check_amax(magnitude::amax(&overall.to_floats()))?;
    let planes = Planes::default().with(Role::Codes, odd_blocks);
    Run { values: super::Floats { bytes: rest, ..values }, feedback: None, planes, ..run }.encode_by_reference()
}
