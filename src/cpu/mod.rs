//! The CPU kernels, written once over a small vector trait. They take whole rows and buffers,
//! and know nothing of threads or layouts.

#[cfg(target_arch = "x86_64")]
#[path = "avx2.rs"]
mod native;
#[cfg(target_arch = "aarch64")]
#[path = "neon.rs"]
mod native;

mod blocks;
mod codec;
mod dispatch;
pub(crate) mod host;
mod rows;
#[cfg(test)]
mod tests;
mod vector;

use once_cell::sync::Lazy;

use crate::format::{Element, Encoding, MX_BLOCK, NV_BLOCK, NonFinite, Scaling, reference};

/// Little-endian BF16, F16 or F32 values, at any alignment.
#[derive(Clone, Copy)]
pub(crate) struct Floats<'a> {
    pub element: Element,
    pub bytes: &'a [u8],
}

impl Floats<'_> {
    pub fn len(&self) -> usize {
        self.bytes.len() / self.element.bytes(1)
    }

    pub fn chunks(self, count: usize) -> impl Iterator<Item = Self> {
        self.bytes.chunks(self.element.bytes(count)).map(move |bytes| Self { bytes, ..self })
    }

    fn to_vec(self) -> Vec<f32> {
        self.element.read_all(self.bytes).collect()
    }
}

/// Whole rows to encode, and where their codes and row-major scales go.
struct Run<'a> {
    encoding: &'a Encoding,
    values: Floats<'a>,
    row_amax: Option<&'a [f32]>,
    rotated: &'a mut [f32],
    codes: &'a mut [u8],
    scales: &'a mut [u8],
}

impl Run<'_> {
    /// Splits off the last `count` blocks of a block format.
    fn split_off_blocks(&mut self, count: usize) -> Self {
        let scheme = self.encoding.scheme;
        let kept = self.scales.len() - count;
        let kept_values = kept * if scheme.scaling == Scaling::Mx { MX_BLOCK } else { NV_BLOCK };
        let bytes = self.values.bytes.split_off(self.values.element.bytes(kept_values)..).unwrap_or_default();
        Self {
            values: Floats { bytes, ..self.values },
            rotated: &mut [],
            codes: self.codes.split_off_mut(scheme.element.bytes(kept_values)..).unwrap_or_default(),
            scales: self.scales.split_off_mut(kept..).unwrap_or_default(),
            ..*self
        }
    }

    fn encode_by_reference(self) -> Result<(), NonFinite> {
        reference::encode(self.encoding, &self.values.to_vec(), self.row_amax, self.codes, self.scales)
    }
}

/// Compiles the kernels for one vector type.
macro_rules! entry_points {
    ($vector:ty, $features:literal) => {
        #[target_feature(enable = $features)]
        pub(super) fn amax(values: super::Floats) -> f32 {
            super::dispatch::amax::<$vector>(values)
        }

        #[target_feature(enable = $features)]
        pub(super) fn encode(run: super::Run) -> Result<(), super::NonFinite> {
            super::dispatch::encode::<$vector>(run)
        }

        #[target_feature(enable = $features)]
        pub(super) fn decode(encoding: &super::Encoding, codes: &[u8], scales: &[u8], values: &mut [f32]) {
            super::dispatch::decode::<$vector>(encoding, codes, scales, values)
        }
    };
}

use entry_points;

/// The vector kernels, where this CPU can run them, or else the scalar reference.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kernels {
    vector: bool,
}

impl Kernels {
    /// Setting `LOADQUANT_SCALAR` forces the reference, to check another back end against it.
    pub fn best() -> Self {
        static IS_FORCED: Lazy<bool> = Lazy::new(|| std::env::var_os("LOADQUANT_SCALAR").is_some());
        Self { vector: native::is_available() && !*IS_FORCED }
    }

    pub fn name(self) -> &'static str {
        if self.vector { native::NAME } else { "scalar" }
    }

    /// The largest magnitude; an infinity or a NaN wins.
    pub fn amax(self, values: Floats) -> f32 {
        // SAFETY: `vector` is set only where the CPU has the instructions.
        if self.vector { unsafe { native::amax(values) } } else { reference::amax(&values.to_vec()) }
    }

    /// See [`reference::encode`]. `rotated` has room for one row if the scheme rotates. Tiles come
    /// one band at a time, and under a tensor scale the values are known to be finite.
    pub fn encode(
        self,
        encoding: &Encoding,
        values: Floats,
        row_amax: Option<&[f32]>,
        rotated: &mut [f32],
        codes: &mut [u8],
        scales: &mut [u8],
    ) -> Result<(), NonFinite> {
        let run = Run { encoding, values, row_amax, rotated, codes, scales };
        // SAFETY: `vector` is set only where the CPU has the instructions.
        if self.vector { unsafe { native::encode(run) } } else { run.encode_by_reference() }
    }

    /// See [`reference::decode`].
    pub fn decode(self, encoding: &Encoding, codes: &[u8], scales: &[u8], values: &mut [f32]) {
        if self.vector {
            // SAFETY: `vector` is set only where the CPU has the instructions.
            unsafe { native::decode(encoding, codes, scales, values) }
        } else {
            reference::decode(encoding, codes, scales, values);
        }
    }
}

/// The instruction set that the CPU kernels use on this machine.
pub fn cpu_kernels() -> &'static str {
    Kernels::best().name()
}
