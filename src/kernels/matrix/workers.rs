//! Spreads tasks over threads. The threads live only for the call, so `fork` and `dlclose` are
//! safe between calls; starting one costs far less than the smallest share that it is given.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use once_cell::sync::OnceCell;

use crate::support::error::Result;
use crate::support::float_mode::with_ieee_floats;
use crate::support::lock::lock;

/// A progress callback. It is called on the calling thread with the bytes newly finished, and an error stops the work.
pub(crate) type Tick<'a> = &'a mut dyn FnMut(usize) -> Result<()>;

/// Runs `work` on every task, with one `State` per thread. `work` returns the number of bytes that it processed.
pub(crate) fn for_each<Task: Send, State: Default>(
    threads: usize,
    tasks: Vec<Task>,
    tick: Tick,
    work: impl Fn(&mut State, Task) -> Result<usize> + Sync,
) -> Result<()> {
    // Each thread starts on a contiguous share. Neighbouring bands are in the same huge page, and two threads that
    // fault in the same page would both clear it.
    let threads = threads.min(tasks.len()).max(1);
    let share = tasks.len().div_ceil(threads);
    let mut tasks = tasks.into_iter();
    let queues: Vec<Mutex<VecDeque<Task>>> =
        (0..threads).map(|_| Mutex::new(tasks.by_ref().take(share).collect())).collect();
    let (done, failure) = (AtomicUsize::new(0), OnceCell::new());

    let run = |own: usize, after_each: &mut dyn FnMut() -> Result<()>| {
        let mut state = State::default();
        while failure.get().is_none() {
            let next = lock(&queues[own]).pop_front();
            let Some(task) = next.or_else(|| (1..threads).find_map(|n| lock(&queues[(own + n) % threads]).pop_back()))
            else {
                break;
            };
            let outcome = with_ieee_floats(|| work(&mut state, task)).map(|bytes| done.fetch_add(bytes, Relaxed));
            if let Err(error) = outcome.and_then(|_| after_each()) {
                failure.get_or_init(|| error);
            }
        }
    };
    thread::scope(|scope| {
        // If a thread cannot be started, the others take its share.
        let spawn = |own| thread::Builder::new().spawn_scoped(scope, move || run(own, &mut || Ok(()))).ok();
        let helpers: Vec<_> = (1..threads).filter_map(spawn).collect();
        run(0, &mut || tick(done.swap(0, Relaxed)));
        // Unlike the end of the scope, a join waits until the thread has left this library's code.
        for helper in helpers {
            helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        }
    });
    match (failure.into_inner(), done.into_inner()) {
        (Some(error), _) => Err(error),
        (None, 0) => Ok(()),
        (None, bytes) => tick(bytes),
    }
}
