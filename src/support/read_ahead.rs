//! Keeps the disk busy while a mapped file's weights are encoded, by faulting in those that come next.
//!
//! This module only passes addresses to the kernel as advice and never dereferences them, so stale addresses are safe.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

/// A weight is prefetched once it starts within this many bytes of the current step's weight.
const WINDOW: usize = 512 << 20;
/// The bytes to read between checks for the end of the step. Smaller weights are not prefetched.
const PIECE: usize = 2 << 20;

#[derive(Default)]
pub(crate) struct ReadAhead {
    weights: Vec<Weight>,
    /// The first weight that may still be on the disk, and how many of its bytes have been read.
    next: Mutex<(usize, usize)>,
}

struct Weight {
    step: usize,
    addresses: Range<usize>,
    /// The total size of all earlier weights.
    before: usize,
}

impl ReadAhead {
    /// `sources` has the host memory that each step reads, in the order of the steps.
    pub fn new(sources: impl Iterator<Item = (usize, Range<usize>)>) -> Self {
        let mut total = 0;
        let weight = |(step, addresses): (usize, Range<usize>)| {
            total += addresses.len();
            Weight { step, before: total - addresses.len(), addresses }
        };
        let weights = sources.filter(|(_, addresses)| addresses.len() >= PIECE).map(weight).collect();
        Self { weights, ..Self::default() }
    }

    /// Calls `run`, which performs `step` on the sources at `addresses`, while a second thread prefetches.
    pub fn during<T>(&self, step: usize, addresses: &[usize], run: impl FnOnce() -> T) -> T {
        // If other threads run steps of this plan too, one of them reads for all.
        let Ok(mut next) = self.next.try_lock() else { return run() };
        let own = self.weights.partition_point(|weight| weight.step < step);
        let start = self.weights.get(own).map_or(0, |weight| weight.before);
        let end = self.weights.partition_point(|weight| weight.step <= step + 1 || weight.before < start + WINDOW);
        *next = (*next).max((own, 0));
        while next.0 < end && next.1 == 0 && !system::is_on_disk(&self.weights[next.0].addresses) {
            next.0 += 1;
        }
        if next.0 >= end {
            drop(next);
            return run();
        }

        // Huge-page advice persists on a mapping, so skip it if the memory may have been reused since planning.
        let is_as_planned = self.weights.get(own).is_some_and(|weight| addresses.contains(&weight.addresses.start));
        let (next, has_ended) = (&mut *next, AtomicBool::new(false));
        let read = || {
            while next.0 < end && !has_ended.load(Relaxed) {
                let addresses = &self.weights[next.0].addresses;
                let piece = addresses.start + next.1..addresses.end.min(addresses.start + next.1 + PIECE);
                if next.1 == 0 && is_as_planned && system::is_on_disk(addresses) {
                    system::read_in_large_pages(addresses);
                }
                let goes_on = system::fault_in(&piece) && piece.end < addresses.end;
                *next = if goes_on { (next.0, next.1 + PIECE) } else { (next.0 + 1, 0) };
            }
        };
        thread::scope(|scope| {
            let reader = thread::Builder::new().spawn_scoped(scope, read);
            let outcome = run();
            has_ended.store(true, Relaxed);
            // Unlike the end of the scope, a join waits until the thread has left this library's code.
            drop(reader.map(|reader| reader.join()));
            outcome
        })
    }
}

#[cfg(target_os = "linux")]
mod system {
    use std::ffi::{c_int, c_void};
    use std::ops::Range;

    /// A multiple of every page size.
    const ALIGNMENT: usize = 64 << 10;

    fn page_from(address: usize) -> *mut c_void {
        std::ptr::without_provenance_mut(address.next_multiple_of(ALIGNMENT))
    }

    /// Samples a few interior pages, because a loader may already have touched both ends.
    pub fn is_on_disk(addresses: &Range<usize>) -> bool {
        (1..4).any(|quarter| {
            let mut state = 1u8;
            // SAFETY: it writes one byte for the one page, and only reports on the address.
            unsafe { libc::mincore(page_from(addresses.start + addresses.len() / 4 * quarter), 1, &raw mut state) };
            state & 1 == 0
        })
    }

    /// Reading 2 MiB at a time takes a fraction of the CPU time that small pages do.
    pub fn read_in_large_pages(addresses: &Range<usize>) {
        advise(addresses, libc::MADV_HUGEPAGE);
    }

    /// Returns false if the memory is unmapped, or if Linux is older than 5.14.
    pub fn fault_in(addresses: &Range<usize>) -> bool {
        advise(addresses, libc::MADV_POPULATE_READ)
    }

    fn advise(addresses: &Range<usize>, advice: c_int) -> bool {
        let start = page_from(addresses.start);
        // SAFETY: neither advice changes any memory's contents, and an address that is not mapped only gives an error.
        unsafe { libc::madvise(start, addresses.end.saturating_sub(start.addr()), advice) == 0 }
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use std::ops::Range;

    pub fn is_on_disk(_: &Range<usize>) -> bool {
        false
    }

    pub fn read_in_large_pages(_: &Range<usize>) {}

    pub fn fault_in(_: &Range<usize>) -> bool {
        false
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::io::Write;
    use std::os::fd::AsRawFd;
    use std::time::{Duration, Instant};

    use super::*;

    #[test]
    fn the_next_weight_is_read_during_a_step_and_memory_that_is_gone_is_passed_over() {
        const LEN: usize = 16 << 20;
        // The system temporary folder may be a tmpfs, which is never on disk.
        let mut file = tempfile::tempfile_in(env!("CARGO_MANIFEST_DIR")).unwrap();
        file.write_all(&vec![1; 2 * LEN]).and_then(|()| file.sync_all()).unwrap();
        // SAFETY: the descriptor is open, and nothing else has the file.
        let mapping = unsafe {
            libc::posix_fadvise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_DONTNEED);
            memmap2::Mmap::map(&file).unwrap()
        };
        let [first, second] = [0, LEN].map(|offset| mapping.as_ptr().addr() + offset).map(|start| start..start + LEN);
        assert!(system::is_on_disk(&second), "this file system keeps its files in memory");

        let gone = 1 << 16..LEN.min(3 << 20);
        ReadAhead::new([first, gone, second.clone()].into_iter().enumerate()).during(0, &[], || {
            let deadline = Instant::now() + Duration::from_secs(60);
            while system::is_on_disk(&second) {
                assert!(Instant::now() < deadline, "it was never read");
                thread::sleep(Duration::from_millis(1));
            }
        });
    }
}
