//! ggml's block types. The scale search runs the reference implementation, with one block per lane.

use super::Run;
use super::blocks::{BATCHES, block_amax, by_run, for_batches};
use super::codes::{Float, code_of, prefetch, round};
use super::columns::{self, join_bytes, store_words};
use super::lanewise::Lanewise;
use super::vector::{MAX_LANES, Vector, lanes};
use crate::format::element::HALF;
use crate::format::family::ggml::search::{self, Equal};
use crate::format::lanes::Lanes;
use crate::format::{BlockType, NonFinite, Planes, magnitude};

/// Encodes blocks of `SIZE` values. Only the `importance` of the error feedback is used here.
#[inline(always)]
pub(super) fn encode_searched<V: Vector, const SIZE: usize>(block_type: BlockType, run: Run) -> Result<(), NonFinite> {
    let Run { encoding, values, feedback, planes: Planes([out, ..]), .. } = run;
    let block_bytes = block_type.size().bytes;
    let ([mut columns, mut weights], mut codes) = ([[Lanewise::<V>::of(0.0); SIZE]; 2], [[0; SIZE]; MAX_LANES]);
    for (number, (batch, blocks)) in
        values.chunks(V::LANES * SIZE).zip(out.chunks_mut(V::LANES * block_bytes)).enumerate()
    {
        NonFinite::check_below(columns::load_blocks(batch, &mut columns), block_type.largest_value())?;
        let scales = match feedback {
            None => search::quantize(block_type, encoding.search, &mut columns, Equal),
            Some(feedback) => {
                columns::load_importance(feedback, V::LANES * SIZE * number, &mut weights);
                search::quantize(block_type, encoding.search, &mut columns, &weights[..])
            }
        };
        for (part, columns) in columns.as_chunks::<32>().0.iter().enumerate() {
            let words = lanes!(word in 8 => {
                join_bytes(lanes!(i in 4 => columns[4 * word + i].0.truncate_to_int().and(V::splat_bits(0xff))))
            });
            store_words(words, &mut codes.as_flattened_mut()[32 * part..], SIZE);
        }
        let units = lanes!(i in 2 => {
            let unit = scales.units[i].0.add(V::splat(0.0));
            code_of(HALF, unit.abs()).or(unit.shift_right(31).shift_left(15))
        });
        let multiples = lanes!(i in search::MULTIPLES => scales.multiples[i].0.truncate_to_int());
        for (lane, (block, codes)) in blocks.chunks_exact_mut(block_bytes).zip(&codes[..V::LANES]).enumerate() {
            block_type.write_scales(|i| units[i].bits()[lane] as u16, |i| multiples[i].bits()[lane] as u8, block);
            block_type.write_codes(codes, block);
        }
    }
    Ok(())
}

/// Encodes Q8_0, which has no scale search and therefore needs no transpose.
#[inline(always)]
pub(super) fn encode_q8_0<V: Vector, F: Float>(run: Run) -> Result<(), NonFinite> {
    const BLOCK_BYTES: usize = 34;
    let (scheme, batch_bytes, mut overall) = (run.encoding.scheme, V::LANES * 32 * F::SIZE, V::splat_bits(0));
    let lowest = BlockType::Q8_0.levels().lowest();
    for_batches::<V>(
        run,
        [32 * F::SIZE, BLOCK_BYTES, 0],
        #[inline(always)]
        |values, blocks, _| {
            let [mut steps, mut inverses] = [[V::splat(0.0); BATCHES]; 2];
            for ((values, steps), inverses) in values.chunks_exact(batch_bytes).zip(&mut steps).zip(&mut inverses) {
                let amax = block_amax::<V, F>(values, 32);
                let step = amax.div(V::splat(-lowest));
                overall = overall.max_bits(amax);
                (*steps, *inverses) = (code_of(HALF, step), Lanewise(round(HALF, step)).inverse_or_zero().0);
            }
            let runs =
                values.chunks_exact(4 * V::LANES * F::SIZE).zip(blocks.chunks_exact_mut(V::LANES / 8 * BLOCK_BYTES));
            for ((run, blocks), (steps, inverses)) in runs.zip(by_run(&steps, 32).zip(by_run(&inverses, 32))) {
                prefetch::<V>(run, BATCHES * batch_bytes);
                prefetch::<V>(blocks, BATCHES * batch_bytes);
                // `narrow` saturates, which clamps the levels from above.
                let levels = V::narrow(lanes!(i in 4 => {
                    F::load::<V>(run, i).mul(V::splat(inverses[i * V::LANES / 32])).max(V::splat(lowest)).round_to_int()
                }));
                for (index, levels) in bytemuck::bytes_of(&levels).chunks_exact(32).enumerate() {
                    let block = &mut blocks[index * BLOCK_BYTES..][..BLOCK_BYTES];
                    block[..2].copy_from_slice(&(steps[index].to_bits() as u16).to_le_bytes());
                    block[2..].copy_from_slice(levels);
                }
            }
        },
    );
    scheme.check_amax(magnitude::amax(overall.floats())).map(drop)
}
