//! Shields the arithmetic from a host that flushes subnormals to zero or rounds another way.

use std::arch::asm;

/// Runs `work` with round-to-nearest and subnormals on, then restores the thread's own mode.
pub(crate) fn with_ieee_floats<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(Mode);

    impl Drop for Restore {
        fn drop(&mut self) {
            swap_mode(self.0);
        }
    }

    // The compiler assumes a fixed float mode, so this barrier stops it from moving `work` across the mode switch.
    #[inline(never)]
    fn opaque<T>(work: impl FnOnce() -> T) -> T {
        std::hint::black_box(std::hint::black_box(work)())
    }

    let _restore = Restore(swap_mode(IEEE));
    opaque(work)
}

#[cfg(target_arch = "x86_64")]
type Mode = u32;
#[cfg(target_arch = "x86_64")]
const IEEE: Mode = 0x1f80;

#[cfg(target_arch = "x86_64")]
fn swap_mode(new: Mode) -> Mode {
    let mut old = 0;
    // SAFETY: both pointers are to live words, and the new mode is the default or an earlier one.
    unsafe { asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &raw mut old, in(reg) &raw const new, options(nostack)) };
    old
}

#[cfg(target_arch = "aarch64")]
type Mode = u64;
#[cfg(target_arch = "aarch64")]
const IEEE: Mode = 0;

#[cfg(target_arch = "aarch64")]
fn swap_mode(new: Mode) -> Mode {
    let old;
    // SAFETY: the new mode is the default or an earlier one.
    unsafe { asm!("mrs {}, fpcr", "msr fpcr, {}", out(reg) old, in(reg) new, options(nostack)) };
    old
}
