//! Picks the kernel for a scheme and a source type, for any instruction set.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use once_cell::sync::Lazy;

use super::codec::{AHEAD, Bf16, E2m1, E4m3, E5m2, F16, F32, Float, I4, I8};
use super::vector::Vector;
use super::{Floats, Run, blocks, rows};
use crate::format::element::decode_e8m0;
use crate::format::{Element, Encoding, MX_BLOCK, NV_BLOCK, NonFinite, Scaling, TILE};

/// Calls a kernel with the type of `$floats` as its second type argument.
macro_rules! for_source {
    ($element:expr, $($kernel:ident)::+($($argument:expr),*)) => {
        match $element {
            Element::Bf16 => $($kernel)::+::<V, Bf16>($($argument),*),
            Element::F16 => $($kernel)::+::<V, F16>($($argument),*),
            _ => $($kernel)::+::<V, F32>($($argument),*),
        }
    };
}

#[inline(always)]
pub(super) fn amax<V: Vector>(values: Floats) -> f32 {
    for_source!(values.element, rows::amax(values.bytes))
}

#[inline(always)]
pub(super) fn encode<V: Vector>(run: Run) -> Result<(), NonFinite> {
    for_source!(run.values.element, encode_from(run))
}

#[inline(always)]
fn encode_from<V: Vector, F: Float>(mut run: Run) -> Result<(), NonFinite> {
    let (encoding, scheme) = (run.encoding, run.encoding.scheme);
    if matches!(scheme.scaling, Scaling::Mx | Scaling::Nv) {
        run.split_off_blocks(run.scales.len() % 8).encode_by_reference()?;
    }
    let Run { values: Floats { bytes: values, .. }, row_amax, rotated, codes, scales, .. } = run;
    let ahead = values.as_ptr().wrapping_add(AHEAD);
    match (scheme.scaling, scheme.element) {
        (Scaling::None, _) => cast::<V, F>(scheme.element, values, codes)?,
        (Scaling::Tensor, Element::E4m3) => {
            rows::encode_run::<V, F, E4m3>(encoding, values, encoding.tensor_scale, codes, ahead)
        }
        (Scaling::Tensor, _) => rows::encode_run::<V, F, E5m2>(encoding, values, encoding.tensor_scale, codes, ahead),
        (Scaling::Row, Element::I8) => {
            rows::encode_rows::<V, F, I8>(encoding, values, row_amax, rotated, codes, scales)?
        }
        (Scaling::Row, Element::I4) => {
            rows::encode_rows::<V, F, I4>(encoding, values, row_amax, rotated, codes, scales)?
        }
        (Scaling::Row, _) => rows::encode_rows::<V, F, E4m3>(encoding, values, row_amax, rotated, codes, scales)?,
        (Scaling::Tile, _) => rows::encode_tiles::<V, F, E4m3>(encoding, values, codes, scales)?,
        (Scaling::Mx, Element::E4m3) => blocks::encode_mx::<V, F, E4m3>(encoding, values, codes, scales)?,
        (Scaling::Mx, _) => blocks::encode_mx::<V, F, E2m1>(encoding, values, codes, scales)?,
        (Scaling::Nv, _) => blocks::encode_nv::<V, F>(encoding, values, codes, scales),
    }
    Ok(())
}

/// Rounds to BF16 or F16.
#[inline(always)]
fn cast<V: Vector, F: Float>(element: Element, values: &[u8], codes: &mut [u8]) -> Result<(), NonFinite> {
    const STEP: usize = 256;
    NonFinite::check(element.decode(element.encode(rows::amax::<V, F>(values))))?;
    let (mut wide, mut narrow) = ([0.0; STEP], [0u16; STEP]);
    for (values, codes) in values.chunks(STEP * F::SIZE).zip(codes.chunks_mut(STEP * 2)) {
        let (wide, narrow) = (&mut wide[..codes.len() / 2], &mut narrow[..codes.len() / 2]);
        rows::widen::<V, F>(values, wide);
        match element {
            Element::Bf16 => {
                narrow.iter_mut().zip(wide).for_each(|(out, value)| *out = bf16::from_f32(*value).to_bits())
            }
            _ => half::slice::HalfBitsSliceExt::reinterpret_cast_mut::<f16>(narrow).convert_from_f32_slice(wide),
        }
        codes.copy_from_slice(bytemuck::cast_slice(narrow));
    }
    Ok(())
}

/// The values of the two nibbles of each byte, low first; an 8-bit code has the first alone.
type ByteValues = [[f32; 2]; 256];

fn byte_values(element: Element) -> &'static ByteValues {
    static TABLES: Lazy<[ByteValues; 4]> = Lazy::new(|| {
        [Element::E4m3, Element::E5m2, Element::E2m1, Element::I4]
            .map(|element| std::array::from_fn(|byte| [0, 1].map(|index| element.read(&[byte as u8, 0], index, false))))
    });
    &TABLES[match element {
        Element::E4m3 => 0,
        Element::E5m2 => 1,
        Element::E2m1 => 2,
        _ => 3,
    }]
}

#[inline(always)]
pub(super) fn decode<V: Vector>(encoding: &Encoding, codes: &[u8], scales: &[u8], values: &mut [f32]) {
    let Encoding { scheme, width, tensor_scale, .. } = *encoding;
    if scheme.is_float() {
        return for_source!(scheme.element, rows::widen(codes, values));
    }
    let run_len = match scheme.scaling {
        Scaling::Mx => MX_BLOCK,
        Scaling::Nv => NV_BLOCK,
        Scaling::Tile => TILE,
        _ => width,
    };
    let (table, e4m3) = (byte_values(scheme.element), byte_values(Element::E4m3));
    let runs_per_row = width.div_ceil(run_len);
    let rows = values.chunks_exact_mut(width).zip(codes.chunks_exact(scheme.element.bytes(width)));
    for (row, (values, codes)) in rows.enumerate() {
        for (run, (values, codes)) in
            values.chunks_mut(run_len).zip(codes.chunks(scheme.element.bytes(run_len))).enumerate()
        {
            let scale = match scheme.scaling {
                Scaling::None | Scaling::Tensor => tensor_scale,
                Scaling::Row => Element::F32.read(scales, row, false),
                Scaling::Tile => Element::F32.read(scales, row / TILE * runs_per_row + run, false),
                Scaling::Mx => decode_e8m0(scales[row * runs_per_row + run]),
                Scaling::Nv => tensor_scale * e4m3[usize::from(scales[row * runs_per_row + run])][0],
            };
            if scheme.element == Element::I8 {
                values.iter_mut().zip(codes).for_each(|(value, &code)| *value = f32::from(code as i8) * scale);
            } else if scheme.element.bits() == 8 {
                values.iter_mut().zip(codes).for_each(|(value, &code)| *value = table[usize::from(code)][0] * scale);
            } else {
                for (pair, &code) in values.as_chunks_mut::<2>().0.iter_mut().zip(codes) {
                    let [even, odd] = table[usize::from(if encoding.even_high { code.rotate_left(4) } else { code })];
                    *pair = [even * scale, odd * scale];
                }
            }
        }
        rows::rotate::<V>(values, scheme.rotation);
    }
}
