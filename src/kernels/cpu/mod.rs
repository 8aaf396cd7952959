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
mod columns;
mod decode;
mod dispatch;
mod ggml;
mod grids;
mod grouped;
pub(crate) mod host;
mod int_groups;
mod lanewise;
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
use crate::support::text::is_switched_on;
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
            false if scheme.rotation > 1 => width.next_multiple_of(grouped::STRETCH),
            false => 0,
        }
    }

    fn encode_by_reference(self) -> Result<(), NonFinite> {
        reference::encode(self.encoding, self.values.to_vec(), self.row_amax, self.feedback, self.planes)
    }
}

/// Compiles the kernels for one vector type.
macro_rules! entry_points {
    ($vector:ty, $features:literal) => {
        #[inline(never)]
        #[target_feature(enable = $features)]
        pub(super) fn apart<Output>(kernel: impl FnOnce() -> Output) -> Output {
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum InstructionSet {
    Scalar,
    /// AVX2 or NEON.
    Native,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

/// The vector kernels of an instruction set that this CPU has, or else the scalar reference.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kernels(InstructionSet);

/// Calls an entry point, or evaluates `$scalar`.
macro_rules! call {
    ($kernels:expr, $entry:ident($($argument:expr),*), $scalar:expr) => {
        match $kernels.0 {
            InstructionSet::Scalar => $scalar,
            // SAFETY: `Kernels::available` has checked that the CPU has the instructions.
            InstructionSet::Native => unsafe { native::$entry($($argument),*) },
            #[cfg(target_arch = "x86_64")]
            // SAFETY: as above.
            InstructionSet::Avx512 => unsafe { avx512::$entry($($argument),*) },
        }
    };
}

impl Kernels {
    /// Lists the kernels that this CPU can run, from the slowest to the fastest.
    fn available() -> Vec<Self> {
        let mut sets = vec![InstructionSet::Scalar];
        sets.extend(native::is_available().then_some(InstructionSet::Native));
        #[cfg(target_arch = "x86_64")]
        sets.extend(avx512::is_available().then_some(InstructionSet::Avx512));
        sets.into_iter().map(Self).collect()
    }

    /// `LOADQUANT_SCALAR=1` and `LOADQUANT_NO_AVX512=1` force slower kernels, to check or measure them.
    pub fn best() -> Self {
        static BEST: Lazy<Kernels> = Lazy::new(|| {
            let is_allowed = |kernels: &Kernels| match kernels.0 {
                InstructionSet::Scalar => true,
                _ if is_switched_on("LOADQUANT_SCALAR") => false,
                set => set == InstructionSet::Native || !is_switched_on("LOADQUANT_NO_AVX512"),
            };
            Kernels::available().into_iter().rfind(is_allowed).unwrap_or(Kernels(InstructionSet::Scalar))
        });
        *BEST
    }

    /// Returns the largest magnitude. Infinities and NaNs propagate.
    pub fn amax(self, values: Floats) -> f32 {
        call!(self, amax(values), magnitude::amax(&values.to_vec()))
    }

    /// See [`reference::encode`]. Tiled formats must be passed one band at a time. Formats with a tensor scale must be
    /// passed finite values.
    pub fn encode(self, run: Run) -> Result<(), NonFinite> {
        call!(self, encode(run), run.encode_by_reference())
    }

    /// Runs scalar code that the compiler vectorizes for this instruction set. Mark the closure `#[inline(always)]`.
    #[inline(always)]
    fn vectorized<Output>(self, work: impl FnOnce() -> Output) -> Output {
        call!(self, apart(work), work())
    }

    pub fn feedback(self, moment: &Moment, scheme: Scheme) -> ErrorFeedback {
        self.vectorized(
            #[inline(always)]
            || ErrorFeedback::new(moment, scheme),
        )
    }

    /// See [`Moment::output_energy`].
    pub fn output_energy(self, moment: &Moment, rows: &[f32]) -> f64 {
        self.vectorized(
            #[inline(always)]
            || moment.output_energy(rows),
        )
    }

    /// See [`reference::decode`].
    pub fn decode(self, encoding: &Encoding, planes: Planes<&[u8]>, values: &mut [f32]) {
        call!(self, decode(encoding, planes, values), reference::decode(encoding, planes, values));
    }

    /// Turns plain floats into F32.
    pub fn widen(self, floats: Floats, values: &mut [f32]) {
        let encoding = Encoding::new(Scheme::plain(floats.element), values.len());
        self.decode(&encoding, Planes::default().with(Role::Codes, floats.bytes), values);
    }
}

/// The instruction set that the CPU kernels use on this machine.
pub fn cpu_kernels() -> &'static str {
    match Kernels::best().0 {
        InstructionSet::Scalar => "scalar",
        InstructionSet::Native => native::NAME,
        #[cfg(target_arch = "x86_64")]
        InstructionSet::Avx512 => avx512::NAME,
    }
}
