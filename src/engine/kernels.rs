//! What ComfyUI's GPU kernels ask of a layer. These facts are read from its source and comfy-kitchen's.

use crate::format::{Element, Family, Format};
use crate::kernels::gpu::Sm;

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
    // Each need is a side, a multiple, and whether ComfyUI raises without it.
    let needs = match (format.traits().family, format.traits().element) {
        (Family::Rows, Element::I8) => [("width", 4, true), ("height", 4, true)],
        // They end in the INT8 product, and only the largest rotation has a fast way there.
        (Family::Grouped(_), _) => [("height", 4, true), ("width", 256, false)],
        (Family::Tensor, Element::E4m3) => [("width", 16, false), ("height", 16, false)],
        (Family::Mx, Element::E4m3) => [("width", 32, false), ("height", unless_padded(32), false)],
        (Family::Nv, _) => [("width", 32, false), ("height", unless_padded(16), false)],
        (Family::Unscaled | Family::Tensor | Family::Rows | Family::Tiles | Family::Mx | Family::Ggml(_), _) => {
            return None;
        }
    };
    let with_size = |(side, multiple, raises)| KernelNeed {
        side,
        size: if side == "width" { width } else { height },
        multiple,
        raises,
    };
    needs.into_iter().map(with_size).find(|need| !need.size.is_multiple_of(need.multiple))
}

/// Whether `format` is multiplied without being decoded to floats, though perhaps not natively.
pub(crate) fn has_kernel(sm: Sm, format: Format) -> bool {
    sm.is_native(if format == Format::Int4Convrot { Format::Int8Convrot } else { format })
}
