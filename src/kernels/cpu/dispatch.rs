//! Picks the encoding kernel for a scheme and a source type, for any instruction set.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::codes::{E2m1, E4m3, E5m2, Float, I4, I8, for_source};
use super::eight::Eight;
use super::vector::Vector;
use super::{Floats, Run, blocks, ggml, grouped, guided, rows};
use crate::format::guide::BLOCK;
use crate::format::{BlockType, Element, Family, Guide, NonFinite, Planes};

macro_rules! apart {
    (with more registers, $kernel:expr) => {
        V::apart_with_more_registers(
            #[inline(always)]
            || $kernel,
        )
    };
    ($kernel:expr) => {
        V::apart(
            #[inline(always)]
            || $kernel,
        )
    };
}

#[inline(always)]
pub(super) fn amax<V: Vector>(values: Floats) -> f32 {
    for_source!(values.element, rows::amax(values.bytes))
}

#[inline(always)]
pub(super) fn encode<V: Vector>(mut run: Run) -> Result<(), NonFinite> {
    let (guide, width) = (run.guide, run.encoding.width);
    if guide.is_some() && !width.is_multiple_of(BLOCK) {
        return run.encode_by_reference();
    }
    // Some families' scales do not depend on the guide. They come first, and it then rounds again under them.
    let is_plain_first = match run.encoding.scheme.family {
        Family::Ggml(block_type) => {
            encode_ggml::<V>(block_type, Run { room: &mut [], planes: run.planes.reborrow(), ..run })?;
            false
        }
        Family::Rows | Family::Tiles => true,
        Family::Unscaled | Family::Tensor | Family::Mx | Family::Nv | Family::Grouped(_) => guide.is_none(),
    };
    if is_plain_first {
        let room = &mut run.room[..Run::room_for(run.encoding.scheme, width, false)];
        let plain = Run { guide: None, room, planes: run.planes.reborrow(), ..run };
        for_source!(plain.values.element, encode_from(plain))?;
    }
    guide.filter(|guide| guide.carries_errors()).map_or(
        Ok(()),
        #[inline(always)]
        |guide| encode_guided::<V>(guide, run),
    )
}

#[inline(always)]
fn encode_ggml<V: Vector>(block_type: BlockType, mut run: Run) -> Result<(), NonFinite> {
    macro_rules! searched {
        ($block_type:expr, $size:literal) => {{
            let own = Run { room: &mut [], planes: run.planes.reborrow(), ..run };
            let outcome = V::apart_in_wider_lanes(
                #[inline(always)]
                || ggml::encode_searched::<V, V::Wider, $size>($block_type, own),
            );
            outcome.unwrap_or_else(|| apart!(ggml::encode_searched::<V, Eight<V>, $size>($block_type, run)))
        }};
    }
    match block_type {
        BlockType::Q8_0 => apart!(for_source!(run.values.element, ggml::encode_q8_0(run))),
        BlockType::Q4_0 => searched!(BlockType::Q4_0, 32),
        BlockType::Q4K => searched!(BlockType::Q4K, 256),
        BlockType::Q5K => searched!(BlockType::Q5K, 256),
        BlockType::Q6K => searched!(BlockType::Q6K, 256),
        _ => run.encode_by_reference(),
    }
}

#[inline(always)]
fn encode_guided<V: Vector>(guide: &Guide, run: Run) -> Result<(), NonFinite> {
    let scheme = run.encoding.scheme;
    match (scheme.family, scheme.element) {
        (Family::Tensor | Family::Rows | Family::Tiles, Element::E4m3) => {
            apart!(guided::encode_fixed::<V, E4m3>(guide, run))
        }
        (Family::Tensor, Element::E5m2) => apart!(guided::encode_fixed::<V, E5m2>(guide, run)),
        (Family::Rows, Element::I8) => apart!(guided::encode_fixed::<V, I8>(guide, run)),
        (Family::Rows, Element::I4) => apart!(guided::encode_fixed::<V, I4>(guide, run)),
        (Family::Mx, Element::E4m3) => apart!(guided::encode_mx::<V, E4m3>(guide, run)),
        (Family::Mx, Element::E2m1) => apart!(guided::encode_mx::<V, E2m1>(guide, run)),
        (Family::Nv, Element::E2m1) => apart!(with more registers, guided::encode_nv::<V>(guide, run)),
        (Family::Grouped(form), Element::I8) => {
            apart!(with more registers, guided::encode_grouped::<V>(form, guide, run))
        }
        (Family::Ggml(block_type), _) => apart!(guided::encode_ggml::<V>(block_type, guide, run)),
        _ => run.encode_by_reference(),
    }
}

/// A pairing that has no kernel falls to the reference.
#[inline(always)]
fn encode_from<V: Vector, F: Float>(run: Run) -> Result<(), NonFinite> {
    let (scheme, is_rotated) = (run.encoding.scheme, run.encoding.scheme.rotation > 1);
    match (scheme.family, scheme.element) {
        (Family::Unscaled, Element::Bf16 | Element::F16 | Element::F32) => apart!(cast::<V, F>(run)),
        (Family::Tensor, Element::E4m3) => apart!(rows::encode_tensor::<V, F, E4m3>(run)),
        (Family::Tensor, Element::E5m2) => apart!(rows::encode_tensor::<V, F, E5m2>(run)),
        (Family::Rows, Element::I8) if is_rotated => apart!(with more registers, rows::encode_rotated::<V, F, I8>(run)),
        (Family::Rows, Element::I4) if is_rotated => apart!(with more registers, rows::encode_rotated::<V, F, I4>(run)),
        (Family::Rows, Element::I8) => apart!(rows::encode_rows::<V, F, I8>(run)),
        (Family::Rows, Element::E4m3) if !is_rotated => apart!(rows::encode_rows::<V, F, E4m3>(run)),
        (Family::Tiles, Element::E4m3) => apart!(rows::encode_tiles::<V, F, E4m3>(run)),
        (Family::Mx, Element::E4m3) => apart!(blocks::encode_mx::<V, F, E4m3>(run)),
        (Family::Mx, Element::E2m1) => apart!(blocks::encode_mx::<V, F, E2m1>(run)),
        (Family::Nv, Element::E2m1) => apart!(with more registers, blocks::encode_nv::<V, F>(run)),
        (Family::Grouped(form), Element::I8) => apart!(grouped::encode::<V, F>(form, run)),
        _ => run.encode_by_reference(),
    }
}

/// Rounds to BF16 or F16, or widens to F32.
#[inline(always)]
fn cast<V: Vector, F: Float>(run: Run) -> Result<(), NonFinite> {
    const STEP: usize = 256;
    let (scheme, values, Planes([codes, ..])) = (run.encoding.scheme, run.values.bytes, run.planes);
    scheme.check_amax(rows::amax::<V, F>(values))?;
    let (mut wide, mut narrow) = ([0.0; STEP], [0u16; STEP]);
    for (values, codes) in values.chunks(STEP * F::SIZE).zip(codes.chunks_mut(scheme.element.bytes(STEP))) {
        let (wide, narrow) = (&mut wide[..values.len() / F::SIZE], &mut narrow[..values.len() / F::SIZE]);
        rows::widen::<V, F>(values, wide);
        if scheme.element == Element::F32 {
            codes.copy_from_slice(bytemuck::cast_slice(wide));
            continue;
        }
        match scheme.element {
            Element::Bf16 => {
                narrow.iter_mut().zip(wide).for_each(|(out, value)| *out = bf16::from_f32(*value).to_bits())
            }
            _ => half::slice::HalfBitsSliceExt::reinterpret_cast_mut::<f16>(narrow).convert_from_f32_slice(wide),
        }
        codes.copy_from_slice(bytemuck::cast_slice(narrow));
    }
    Ok(())
}
