//! Tells from the shape of a float scale which codes each of its values multiplies.

use super::Readable;
use crate::format::{Element, Family, Role, TILE};
use crate::table::TensorInfo;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reach {
    /// One scale for the whole tensor, or for each expert.
    Matrix,
    Rows,
    /// Some stacked experts are stored as `[experts, inputs, outputs]`, with a scale for each output.
    Columns,
    Tiles,
}

impl Reach {
    /// Returns `None` if the scale's shape matches no layout, or is ambiguous.
    pub fn of(scale: &TensorInfo, codes: &Readable) -> Option<Self> {
        Element::of_float(scale.dtype())?;
        if scale.elements() == 1 {
            return Some(Self::Matrix);
        }
        let (rows, width) = (codes.packing.rows, codes.packing.width);
        let shape = if codes.is_stacked { scale.shape().strip_prefix(&[codes.experts()])? } else { scale.shape() };
        match *shape {
            _ if shape.iter().all(|&size| size == 1) => Some(Self::Matrix),
            [_] if codes.is_stacked && rows == width => None,
            [size] | [size, 1] if size == rows => Some(Self::Rows),
            [size] | [1, size] if size == width && codes.is_stacked => Some(Self::Columns),
            [down, across] if [down, across] == [rows, width].map(|size| size.div_ceil(TILE)) => Some(Self::Tiles),
            _ => None,
        }
    }

    /// Attaches `scale` to `codes`.
    pub fn apply(self, scale: &TensorInfo, mut codes: Readable) -> Readable {
        let (family, role) = match self {
            Self::Matrix => (Family::Tensor, Some(Role::TensorScale)),
            Self::Rows => (Family::Rows, Some(Role::RowScale)),
            Self::Tiles => (Family::Tiles, Some(Role::BlockScale)),
            Self::Columns => (Family::Unscaled, None),
        };
        codes.packing.scheme.family = family;
        codes.packing.layout.float_scales = Element::of_float(scale.dtype()).unwrap_or(Element::F32);
        match role {
            Some(role) => codes.add_plane(role, scale.name()),
            None => codes.column_scales = Some(scale.name().into()),
        }
        codes
    }
}

#[cfg(test)]
mod tests {
    use safetensors::Dtype;

    use super::*;

    fn reach(codes: &[usize], scale: &[usize]) -> Option<Reach> {
        let plain = Readable::plain(&TensorInfo::new("w", Dtype::F8_E4M3, codes).unwrap(), Element::E4m3);
        let codes = if codes.len() == 3 { plain.into_stacked() } else { plain };
        Reach::of(&TensorInfo::new("s", Dtype::F32, scale).unwrap(), &codes)
    }

    #[test]
    fn the_shape_decides_and_not_the_count() {
        assert_eq!(reach(&[256, 256], &[256, 1]), Some(Reach::Rows));
        assert_eq!(reach(&[256, 256], &[16, 16]), None);
        assert_eq!(reach(&[256, 256], &[1, 256]), None);
        assert_eq!(reach(&[300, 256], &[3, 2]), Some(Reach::Tiles));
        assert_eq!(reach(&[4, 4, 8], &[1, 4, 1]), None);
        assert_eq!(reach(&[4, 4, 8], &[4, 1, 1]), Some(Reach::Matrix));
    }

    #[test]
    fn square_stacked_experts_need_an_explicit_axis() {
        assert_eq!(reach(&[2, 64, 64], &[2, 1, 64]), Some(Reach::Columns));
        assert_eq!(reach(&[2, 64, 64], &[2, 64, 1]), Some(Reach::Rows));
        assert_eq!(reach(&[2, 64, 64], &[2, 64]), None);
        assert_eq!(reach(&[2, 32, 64], &[2, 64]), Some(Reach::Columns));
    }
}
