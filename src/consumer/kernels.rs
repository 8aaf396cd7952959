//! What ComfyUI's GPU kernels ask of a layer. These facts are read from its source and comfy-kitchen's.

use crate::format::Format;
use crate::gpu::Sm;

/// A size that a kernel needs and a layer lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct KernelNeed {
    /// "width" or "height".
    pub side: &'static str,
    pub size: usize,
    pub multiple: usize,
    /// Whether ComfyUI then raises an error. Otherwise it decodes the weight for each product.
    pub raises: bool,
}

/// What keeps ComfyUI from multiplying a matrix in `format` with that format's own kernel.
pub(crate) fn unmet_need(
    format: Format,
    [height, width]: [usize; 2],
    has_bias: impl Fn() -> bool,
) -> Option<KernelNeed> {
    // Padded rows do not match an unpadded bias.
    let unless_padded = |multiple| if height.is_multiple_of(multiple) || has_bias() { multiple } else { 1 };
    let (height_multiple, width_multiple, raises) = match format {
        Format::Int8 | Format::Int8Convrot => (4, 4, true),
        Format::Fp8 => (16, 16, false),
        Format::Mxfp8 => (unless_padded(32), 32, false),
        Format::Nvfp4 => (unless_padded(16), 32, false),
        Format::Int4Convrot
        | Format::Fp8E5m2
        | Format::Fp8Channel
        | Format::Fp8Block
        | Format::Mxfp4
        | Format::Bf16
        | Format::F16 => return None,
    };
    let sides = [("width", width, width_multiple), ("height", height, height_multiple)];
    let (side, size, multiple) = sides.into_iter().find(|&(_, size, multiple)| !size.is_multiple_of(multiple))?;
    Some(KernelNeed { side, size, multiple, raises })
}

/// Whether `format` is multiplied without being decoded to floats, though perhaps not natively.
pub(crate) fn has_kernel(sm: Sm, format: Format) -> bool {
    sm.is_native(if format == Format::Int4Convrot { Format::Int8Convrot } else { format })
}
