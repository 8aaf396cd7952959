//! Decodes any scheme, for any instruction set.

use once_cell::sync::Lazy;

use super::codes::for_source;
use super::vector::Vector;
use super::{grouped, rows};
use crate::format::element::decode_e8m0;
use crate::format::family::svdquant::SIGN_BITS;
use crate::format::family::tiles::tile_scale;
use crate::format::{Element, Encoding, Family, IntGroups, MX_BLOCK, NV_BLOCK, Planes, Role, TILE};

/// The values of each byte's two nibbles, low nibble first. For 8-bit codes only the first value is used.
type ByteValues = [[f32; 2]; 256];

fn byte_values(element: Element) -> &'static ByteValues {
    const CODES: [Element; 5] = [Element::E4m3, Element::E5m2, Element::E2m1, Element::I8, Element::I4];
    static TABLES: Lazy<[ByteValues; CODES.len()]> = Lazy::new(|| {
        CODES.map(|code| std::array::from_fn(|byte| [0, 1].map(|index| code.read(&[byte as u8, 0], index, false))))
    });
    &TABLES[CODES.iter().position(|&code| code == element).expect("the element has at most 8 bits")]
}

#[inline(always)]
pub(super) fn decode<V: Vector>(encoding: &Encoding, planes: Planes<&[u8]>, values: &mut [f32]) {
    let Encoding { scheme, width, tensor_scale, .. } = *encoding;
    let (codes, blocks) = (planes[Role::Codes], planes[Role::BlockScale]);
    if scheme.is_float() {
        return for_source!(scheme.element, rows::widen(codes, values));
    }
    let (e4m3, row_bytes) = (byte_values(Element::E4m3), scheme.family.codec().row_bytes(scheme.element, width));
    for (row, (values, codes)) in values.chunks_exact_mut(width).zip(codes.chunks_exact(row_bytes)).enumerate() {
        let row_scale = || Element::F32.read(planes[Role::RowScale], row, false);
        match scheme.family {
            Family::Unscaled | Family::Tensor => decode_runs(encoding, codes, values, width, |_| tensor_scale),
            Family::Rows => decode_runs(encoding, codes, values, width, |_| row_scale()),
            Family::Tiles => {
                decode_runs(encoding, codes, values, TILE, |run| tile_scale(blocks, width, row, run * TILE));
            }
            Family::Mx => {
                let scales = &blocks[row * width / MX_BLOCK..];
                decode_runs(encoding, codes, values, MX_BLOCK, |run| decode_e8m0(scales[run]));
            }
            Family::Nv => {
                let scales = &blocks[row * width / NV_BLOCK..];
                decode_runs(encoding, codes, values, NV_BLOCK, |run| tensor_scale * e4m3[usize::from(scales[run])][0]);
            }
            Family::IntGroups(groups) => decode_groups::<V>(groups, row, codes, 0, blocks, values),
            Family::Svdquant => decode_groups::<V>(IntGroups::WRITTEN, row, codes, SIGN_BITS, blocks, values),
            Family::Grouped(form) => {
                let first = row * width / usize::from(form.size);
                let group_scale = |group: usize| match form.scale {
                    Element::E4m3 => e4m3[usize::from(blocks[first + group])][0],
                    float => float.read(blocks, first + group, false),
                };
                grouped::decode_row(form, codes, planes[Role::Codebook], group_scale, row_scale(), values);
            }
            Family::Ggml(block_type) => V::apart(
                #[inline(always)]
                || block_type.decode_blocks(codes, tensor_scale, values),
            ),
        }
        super::rotation::rotate::<V>(values, scheme.rotation);
    }
}

#[inline(always)]
fn decode_groups<V: Vector>(
    groups: IntGroups,
    row: usize,
    codes: &[u8],
    flipped: u8,
    scales: &[u8],
    values: &mut [f32],
) {
    let scales = &scales[Element::F32.bytes(row * values.len() / groups.size())..];
    V::apart(
        #[inline(always)]
        || groups.decode_groups(codes, flipped, scales, values),
    )
}

/// Decodes a row in which each run of `len` values has a scale.
#[inline(always)]
fn decode_runs(encoding: &Encoding, codes: &[u8], values: &mut [f32], len: usize, scale_of: impl Fn(usize) -> f32) {
    let element = encoding.scheme.element;
    let table = byte_values(element);
    for (run, (values, codes)) in values.chunks_mut(len).zip(codes.chunks(element.bytes(len))).enumerate() {
        let scale = scale_of(run);
        if element == Element::I8 {
            values.iter_mut().zip(codes).for_each(|(value, &code)| *value = f32::from(code as i8) * scale);
        } else if element.bits() == 8 {
            values.iter_mut().zip(codes).for_each(|(value, &code)| *value = table[usize::from(code)][0] * scale);
        } else {
            for (pair, &code) in values.as_chunks_mut::<2>().0.iter_mut().zip(codes) {
                let [even, odd] = table[usize::from(if encoding.even_high { code.rotate_left(4) } else { code })];
                *pair = [even * scale, odd * scale];
            }
        }
    }
}
