//! ggml's block types. Each block contains its own scales, so the codes are the only plane.

mod blocks;
pub(crate) mod levels;
pub(crate) mod search;
mod types;

use safetensors::Dtype;

use super::{Codec, Rows};
use crate::format::element::HALF;
use crate::format::{Element, Encoding, ErrorFeedback, Planes, Role};
pub(crate) use blocks::LARGEST_BLOCK;
use levels::Line;
use search::Equal;
use types::with_constant_type;
pub(crate) use types::{BlockSize, BlockType};

impl Codec for BlockType {
    fn encode(&self, encoding: &Encoding, rows: Rows, Planes([codes, ..]): Planes<&mut [u8]>) {
        let size = self.size();
        for (number, (values, block)) in rows.values.chunks(size.values).zip(codes.chunks_mut(size.bytes)).enumerate() {
            let mut values = values.to_vec();
            let scales = match rows.feedback {
                None => search::quantize(*self, encoding.search, &mut values, Equal),
                Some(feedback) => {
                    let weights = &feedback.importance[number * size.values % encoding.width..];
                    search::quantize(*self, encoding.search, &mut values, weights)
                }
            };
            // Adding zero drops the sign of a zero.
            let unit = |which: usize| HALF.encode(scales.units[which] + 0.0) as u16;
            self.write_scales(unit, |which| scales.multiples[which] as i32 as u8, block);
            self.write_codes(&values.iter().map(|&code| code as i32 as u8).collect::<Vec<_>>(), block);
        }
        if let Some(feedback) = rows.feedback.filter(|feedback| feedback.carries_errors()) {
            let blocks = codes.chunks_mut(self.row_bytes(encoding.scheme.element, encoding.width));
            rows.values
                .chunks(encoding.width)
                .zip(blocks)
                .for_each(|(row, blocks)| self.round_again(feedback, row, blocks));
        }
    }

    fn decode(&self, encoding: &Encoding, planes: Planes<&[u8]>, values: &mut [f32]) {
        self.decode_blocks(planes[Role::Codes], encoding.tensor_scale, values);
    }

    fn code_bits(&self, _element: Element) -> usize {
        self.bits()
    }

    fn codes_dtype(&self, _element: Element) -> Dtype {
        Dtype::U8
    }

    fn row_bytes(&self, _element: Element, width: usize) -> usize {
        width / self.size().values * self.size().bytes
    }

    fn searches_by_importance(&self) -> bool {
        true
    }

    fn limit(&self, _element: Element) -> f32 {
        self.largest_value()
    }
}

impl BlockType {
    /// Always inlined, so that back ends can compile it for wider vectors. `tensor_scale` is 1 except for NVFP4.
    #[inline(always)]
    pub fn decode_blocks(self, blocks: &[u8], tensor_scale: f32, values: &mut [f32]) {
        let mut levels = [0; LARGEST_BLOCK];
        with_constant_type!(self, block_type => {
            let (size, run) = (block_type.size(), block_type.row().run);
            for (block, values) in blocks.chunks_exact(size.bytes).zip(values.chunks_exact_mut(size.values)) {
                block_type.read_levels(block, &mut levels[..size.values]);
                for (number, (values, levels)) in values.chunks_exact_mut(run).zip(levels.chunks_exact(run)).enumerate() {
                    let (step, offset) = block_type.step_and_offset(block, number * run);
                    for (value, level) in values.iter_mut().zip(levels) {
                        *value = (step * f32::from(level.cast_signed()) - offset) * tensor_scale;
                    }
                }
            }
        });
    }

    /// Returns the step and offset at `column` of a row.
    #[inline(always)]
    pub fn step_and_offset_in_row(self, row: &[u8], column: usize) -> (f32, f32) {
        let size = self.size();
        self.step_and_offset(&row[column / size.values * size.bytes..], column % size.values)
    }

    #[inline(always)]
    pub fn write_row_codes(self, codes: &[u8], row: &mut [u8]) {
        for (codes, block) in codes.chunks_exact(self.size().values).zip(row.chunks_exact_mut(self.size().bytes)) {
            self.write_codes(codes, block);
        }
    }

    /// Rounds a row again with error feedback, keeping the scales that are already stored.
    fn round_again(self, feedback: &ErrorFeedback, values: &[f32], row: &mut [u8]) {
        let mut codes = vec![0; values.len()];
        let round = |(step, offset), column: usize, value| {
            let line = Line::<f32>::new(step, offset);
            let (code, level) = line.nearest(value, self.levels());
            codes[column] = code as i32 as u8;
            line.value(level)
        };
        feedback.round_row(values, |block, _| self.step_and_offset_in_row(row, block.start), round);
        self.write_row_codes(&codes, row);
    }
}
