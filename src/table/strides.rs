//! Tensors that are not row-major.

use super::TensorInfo;
use crate::support::error::{Result, bail, error};

/// The byte steps of a tensor that is not contiguous.
#[derive(Clone, Debug)]
pub(crate) struct Strides {
    pub steps: Vec<isize>,
    /// The distance from the lowest byte that is reached to the first element.
    pub origin: usize,
    /// The distance from the lowest byte that is reached to the end of the highest element.
    pub span: usize,
}

impl Strides {
    /// Validates strides given in elements. Returns `None` if they are row-major.
    pub fn new(info: &TensorInfo, strides: &[i64]) -> Result<Option<Self>> {
        let mut dense = 1;
        let mut dimensions = info.shape().iter().zip(strides).rev();
        let row_major = |(&size, &stride): (&usize, &i64)| {
            let matches = size == 1 || stride == dense;
            dense *= size as i64;
            matches
        };
        if info.elements() == 0 || dimensions.all(row_major) {
            return Ok(None);
        }
        let element = info.dtype().bitsize() / 8;
        if element == 0 {
            bail!(InvalidTensor, "a packed {} tensor must be contiguous", info.dtype());
        }
        let checked = || {
            let mut checked = Self { steps: Vec::new(), origin: 0, span: element };
            for (&size, &stride) in info.shape().iter().zip(strides) {
                let step = if size == 1 { 0 } else { isize::try_from(stride).ok()?.checked_mul(element as isize)? };
                let reach = step.unsigned_abs().checked_mul(size - 1)?;
                checked.span = checked.span.checked_add(reach).filter(|&span| span <= isize::MAX as usize)?;
                checked.origin += if step < 0 { reach } else { 0 };
                checked.steps.push(step);
            }
            Some(checked)
        };
        checked().map(Some).ok_or_else(|| error!(InvalidTensor, "strides {strides:?} overflow"))
    }

    /// Fills `out` with the bytes that a contiguous copy has from `offset` on.
    pub fn gather(&self, info: &TensorInfo, span: &[u8], offset: usize, out: &mut [u8]) {
        match info.dtype().bitsize() / 8 {
            1 => self.gather_as::<1>(info.shape(), span, offset, out),
            2 => self.gather_as::<2>(info.shape(), span, offset, out),
            4 => self.gather_as::<4>(info.shape(), span, offset, out),
            _ => self.gather_as::<8>(info.shape(), span, offset, out),
        }
    }

    fn gather_as<const SIZE: usize>(&self, shape: &[usize], span: &[u8], offset: usize, out: &mut [u8]) {
        let (width, step) = (shape[shape.len() - 1], self.steps[shape.len() - 1]);
        let mut index = offset / SIZE;
        let mut out = out.as_chunks_mut::<SIZE>().0;
        while let Some(run) = out.split_off_mut(..out.len().min(width - index % width)).filter(|run| !run.is_empty()) {
            let mut at = self.position(shape, index);
            index += run.len();
            if step == SIZE as isize {
                let run = run.as_flattened_mut();
                run.copy_from_slice(&span[at..at + run.len()]);
                continue;
            }
            for element in run {
                element.copy_from_slice(&span[at..at + SIZE]);
                at = at.wrapping_add_signed(step);
            }
        }
    }

    /// Returns the byte offset in the span of the element at row-major `index`.
    fn position(&self, shape: &[usize], mut index: usize) -> usize {
        let mut at = self.origin;
        for (&size, &step) in shape.iter().zip(&self.steps).rev() {
            at = at.wrapping_add_signed((index % size) as isize * step);
            index /= size;
        }
        at
    }
}
