//! The CPU back end. Its kernels are written once over a small vector trait. They take whole rows
//! and buffers, and leave threads and layouts to `host`.

#[cfg(target_arch = "x86_64")]
#[path = "avx2.rs"]
mod native;
#[cfg(target_arch = "aarch64")]
#[path = "neon.rs"]
mod native;

#[cfg(target_arch = "x86_64")]
mod avx512;
mod blocks;
mod calibrated;
mod codes;
mod decode;
mod dispatch;
mod eight;
mod ggml;
mod grids;
mod grouped;
pub(crate) mod host;
mod int_groups;
mod rotation;
mod rows;
mod scales;
mod search;
#[cfg(test)]
mod tests;
mod thresholds;
mod vector;

use once_cell::sync::Lazy;

use crate::format::{Element, Encoding, ErrorFeedback, Moment, NonFinite, Planes, Role, Scheme, magnitude, reference};
pub(crate) use dispatch::thread_rate;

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

/// The input of an encoding kernel: whole rows, and the output planes in the plain layout.
pub(crate) struct Run<'a> {
    pub encoding: &'a Encoding,
    pub values: Floats<'a>,
    /// Overrides each row's amax.
    pub row_amax: Option<&'a [f32]>,
    pub feedback: Option<&'a ErrorFeedback>,
    /// A buffer of [`Run::scratch_len`] floats.
    pub scratch: &'a mut [f32],
    pub planes: Planes<&'a mut [u8]>,
}

impl Run<'_> {
    /// Returns the number of floats of scratch space that a kernel needs.
    pub fn scratch_len(scheme: Scheme, width: usize, is_calibrated: bool) -> usize {
        match is_calibrated {
            true => calibrated::scratch_len(width),
            false if scheme.rotation > 1 => width,
            false => 0,
        }
    }

    /// Splits off the blocks of `size` values that do not fill a vector's eight lanes.
    fn split_off_odd_blocks(&mut self, size: usize) -> Self {
        let kept = self.planes[Role::BlockScale].len() / 8 * 8;
        let bytes = self.values.bytes.split_off(self.values.element.bytes(kept * size)..).unwrap_or_default();
        let mut planes = Planes::default();
        for (role, len) in [(Role::Codes, self.encoding.scheme.element.bytes(kept * size)), (Role::BlockScale, kept)] {
            planes[role] = self.planes[role].split_off_mut(len..).unwrap_or_default();
        }
        Self { values: Floats { bytes, ..self.values }, scratch: &mut [], planes, ..*self }
    }

    fn encode_by_reference(self) -> Result<(), NonFinite> {
        if self.values.bytes.is_empty() {
            return Ok(());
        }
        reference::encode(self.encoding, self.values.to_vec(), self.row_amax, self.feedback, self.planes)
    }
}

/// Compiles the kernels for one vector type.
macro_rules! entry_points {
    ($vector:ty, $features:literal) => {
        #[inline(never)]
        #[target_feature(enable = $features)]
        fn apart<Output>(kernel: impl FnOnce() -> Output) -> Output {
            kernel()
        }

        #[target_feature(enable = $features)]
        pub(super) fn amax(values: crate::kernels::cpu::Floats) -> f32 {
            crate::kernels::cpu::dispatch::amax::<$vector>(values)
        }

        #[target_feature(enable = $features)]
        pub(super) fn encode(run: crate::kernels::cpu::Run) -> Result<(), crate::format::NonFinite> {
            crate::kernels::cpu::dispatch::encode::<$vector>(run)
        }

        #[target_feature(enable = $features)]
        pub(super) fn feedback(
            moment: &crate::format::Moment,
            scheme: crate::format::Scheme,
        ) -> crate::format::ErrorFeedback {
            crate::format::ErrorFeedback::new(moment, scheme)
        }

        #[target_feature(enable = $features)]
        pub(super) fn decode(
            encoding: &crate::format::Encoding,
            planes: crate::format::Planes<&[u8]>,
            values: &mut [f32],
        ) {
            crate::kernels::cpu::decode::decode::<$vector>(encoding, planes, values)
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
    /// `LOADQUANT_SCALAR=1` forces the reference, to check another back end against it.
    pub fn best() -> Self {
        static IS_FORCED: Lazy<bool> = Lazy::new(|| crate::support::text::is_switched_on("LOADQUANT_SCALAR"));
        Self { vector: native::is_available() && !*IS_FORCED }
    }

    /// Returns the largest magnitude. Infinities and NaNs propagate.
    pub fn amax(self, values: Floats) -> f32 {
        // SAFETY: `vector` is set only where the CPU has the instructions.
        if self.vector { unsafe { native::amax(values) } } else { magnitude::amax(&values.to_vec()) }
    }

    /// See [`reference::encode`]. Tiled formats must be passed one band at a time. Formats with a tensor scale must be
    /// passed finite values.
    pub fn encode(self, run: Run) -> Result<(), NonFinite> {
        // SAFETY: `vector` is set only where the CPU has the instructions.
        if self.vector { unsafe { native::encode(run) } } else { run.encode_by_reference() }
    }

    pub fn feedback(self, moment: &Moment, scheme: Scheme) -> ErrorFeedback {
        // SAFETY: `vector` is set only where the CPU has the instructions.
        if self.vector { unsafe { native::feedback(moment, scheme) } } else { ErrorFeedback::new(moment, scheme) }
    }

    /// See [`reference::decode`].
    pub fn decode(self, encoding: &Encoding, planes: Planes<&[u8]>, values: &mut [f32]) {
        if self.vector {
            // SAFETY: `vector` is set only where the CPU has the instructions.
            unsafe { native::decode(encoding, planes, values) }
        } else {
            reference::decode(encoding, planes, values);
        }
    }

    /// Turns plain floats into F32.
    pub fn widen(self, floats: Floats, values: &mut [f32]) {
        let encoding = Encoding::new(Scheme::plain(floats.element), values.len());
        self.decode(&encoding, Planes::default().with(Role::Codes, floats.bytes), values);
    }
}

/// The instruction set that the CPU kernels use on this machine.
pub fn cpu_kernels() -> &'static str {
    if Kernels::best().vector { native::NAME } else { "scalar" }
}
