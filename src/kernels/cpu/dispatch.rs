//! Picks the encoding kernel for a scheme and a source type, for any instruction set.
//!
//! Every family and format needs a kernel here, or an explicit fallback to the scalar reference. Otherwise a new family
//! fails to compile, and a new format fails the tests.

use std::marker::PhantomData;

use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};

use super::codes::{self, Float, for_source};
use super::vector::Vector;
use super::{Floats, Run, blocks, calibrated, ggml, grids, grouped, int_groups, rows};
use crate::format::family::svdquant;
use crate::format::feedback::BLOCK;
use crate::format::{
    BlockType, Element, Encoding, ErrorFeedback, Family, MX_BLOCK, NV_BLOCK, NonFinite, Planes, Role, Scheme,
};

macro_rules! apart {
    ($kernel:expr) => {
        V::apart(
            #[inline(always)]
            || $kernel,
        )
    };
}

/// Runs `$kernel` with `C` as the type of the scheme's codes, which must be one of those listed.
macro_rules! for_code {
    ($scheme:expr, $($code:ident)|+ => $kernel:expr) => {
        match $scheme.element {
            $(Element::$code => {
                type C = codes::$code;
                $kernel
            })+
            _ => unreachable!("no kernel encodes {:?}", $scheme),
        }
    };
}

#[inline(always)]
pub(super) fn amax<V: Vector>(values: Floats) -> f32 {
    for_source!(values.element, rows::amax(values.bytes))
}

#[inline(always)]
pub(super) fn encode<V: Vector>(mut run: Run) -> Result<(), NonFinite> {
    let (feedback, width) = (run.feedback, run.encoding.width);
    if feedback.is_some() && !width.is_multiple_of(BLOCK) {
        return run.encode_by_reference();
    }
    // Some families choose their scales with plain rounding. Calibrated rounding then runs with those scales fixed.
    let is_plain_first = match run.encoding.scheme.family {
        Family::Rows | Family::Tiles | Family::IntGroups(_) | Family::Svdquant | Family::Ggml(_) => true,
        Family::Unscaled | Family::Tensor | Family::Mx | Family::Nv | Family::Grouped(_) => feedback.is_none(),
    };
    if is_plain_first {
        let plain = Run { scratch: run.scratch, planes: run.planes.reborrow(), ..run };
        for_source!(plain.values.element, encode_from(plain))?;
    }
    if let Some(feedback) = feedback.filter(|feedback| feedback.carries_errors()) {
        encode_calibrated::<V>(feedback, Run { scratch: run.scratch, planes: run.planes.reborrow(), ..run })?;
    }
    if run.encoding.scheme.family == Family::Svdquant {
        svdquant::flip_signs(run.planes[Role::Codes]);
    }
    Ok(())
}

#[inline(always)]
fn encode_ggml<V: Vector>(block_type: BlockType, run: Run) -> Result<(), NonFinite> {
    macro_rules! searched {
        ($block_type:expr, $size:literal) => {
            apart!(ggml::encode_searched::<V, $size>($block_type, run))
        };
    }
    use BlockType::*;
    match block_type {
        Q8_0 => apart!(for_source!(run.values.element, ggml::encode_q8_0(run))),
        Q4_0 => searched!(Q4_0, 32),
        Q4_1 => searched!(Q4_1, 32),
        Q5_0 => searched!(Q5_0, 32),
        Q5_1 => searched!(Q5_1, 32),
        Iq4Nl => searched!(Iq4Nl, 32),
        Q2K => searched!(Q2K, 256),
        Q3K => searched!(Q3K, 256),
        Q4K => searched!(Q4K, 256),
        Q5K => searched!(Q5K, 256),
        Q6K => searched!(Q6K, 256),
        Iq4Xs => searched!(Iq4Xs, 256),
        Mxfp4 | Nvfp4 => unreachable!("{block_type:?} is encoded by its own family"),
    }
}

#[inline(always)]
fn encode_calibrated<V: Vector>(feedback: &ErrorFeedback, run: Run) -> Result<(), NonFinite> {
    let (encoding, scheme) = (run.encoding, run.encoding.scheme);
    match scheme.family {
        Family::Unscaled => run.encode_by_reference(),
        Family::Tensor | Family::Rows | Family::Tiles => {
            for_code!(scheme, E4m3 | E5m2 | I8 | I4 => apart!(calibrated::encode_fixed::<V, C>(feedback, run)))
        }
        Family::Mx => for_code!(scheme, E4m3 | E2m1 => {
            let grid = grids::Mx { code: PhantomData::<C>, search: encoding.search };
            apart!(calibrated::encode_blocks::<V, _, MX_BLOCK>(grid, feedback, run))
        }),
        Family::Nv => {
            apart!(calibrated::encode_blocks::<V, _, NV_BLOCK>(grids::Nv(*encoding), feedback, run))
        }
        Family::IntGroups(_) | Family::Svdquant => apart!(calibrated::encode_int_groups::<V>(feedback, run)),
        Family::Grouped(form) => apart!(calibrated::encode_grouped::<V>(form, feedback, run)),
        Family::Ggml(block_type) => apart!(calibrated::encode_ggml::<V>(block_type, feedback, run)),
    }
}

#[inline(always)]
fn encode_from<V: Vector, F: Float>(run: Run) -> Result<(), NonFinite> {
    let scheme = run.encoding.scheme;
    match scheme.family {
        Family::Unscaled => apart!(cast::<V, F>(run)),
        Family::Tensor => for_code!(scheme, E4m3 | E5m2 => apart!(rows::encode_tensor::<V, F, C>(run))),
        Family::Rows if scheme.rotation > 1 => {
            for_code!(scheme, I8 | I4 => apart!(rows::encode_rotated::<V, F, C>(run)))
        }
        Family::Rows => for_code!(scheme, I8 | E4m3 => apart!(rows::encode_rows::<V, F, C>(run))),
        Family::Tiles => for_code!(scheme, E4m3 => apart!(rows::encode_tiles::<V, F, C>(run))),
        Family::Mx => for_code!(scheme, E4m3 | E2m1 => apart!(blocks::encode_mx::<V, F, C>(run))),
        Family::Nv => apart!(blocks::encode_nv::<V, F>(run)),
        Family::IntGroups(_) | Family::Svdquant => apart!(int_groups::encode::<V>(run)),
        Family::Grouped(form) => apart!(grouped::encode::<V, F>(form, run)),
        Family::Ggml(block_type) => encode_ggml::<V>(block_type, run),
    }
}

/// Roughly how many bytes of `source` one thread converts in a second.
pub(crate) fn thread_rate(source: Scheme, Encoding { scheme, search, .. }: &Encoding) -> f64 {
    match scheme.element {
        Element::E2m1 | Element::I4 if *search => 1.8e9,
        _ if !source.is_float() => 1e9,
        _ if scheme.family.grouped().is_some() => 1.8e9,
        _ if scheme.rotation > 1 || scheme.family.has_tensor_scale() => 5e9,
        _ => 8e9,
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
            _ => narrow.reinterpret_cast_mut::<f16>().convert_from_f32_slice(wide),
        }
        codes.copy_from_slice(bytemuck::cast_slice(narrow));
    }
    Ok(())
}
