//! Shows progress on standard error, and turns Ctrl-C, SIGTERM and SIGHUP into a cancel so that files are cleaned up.

use std::io::{IsTerminal, Write, stderr};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytesize::ByteSize;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use loadquant::{Error, ErrorKind, Hooks, Progress, Result};

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Catches termination signals, so that a conversion can remove its temporary file before the process exits.
pub fn catch_signals() {
    // Without the handler Ctrl-C still stops the process, only less tidily.
    let _ = ctrlc::set_handler(|| INTERRUPTED.store(true, Relaxed));
    #[cfg(unix)]
    {
        extern "C" fn interrupt(_: libc::c_int) {
            INTERRUPTED.store(true, Relaxed);
        }
        let handler = interrupt as extern "C" fn(libc::c_int) as libc::sighandler_t;
        // SAFETY: the handler only stores to an atomic, which is safe at any moment.
        unsafe {
            libc::signal(libc::SIGTERM, handler);
            // Under `nohup` the signal is ignored, and must stay so.
            if libc::signal(libc::SIGHUP, libc::SIG_IGN) != libc::SIG_IGN {
                libc::signal(libc::SIGHUP, handler);
            }
            // With this signal ignored, a write past `ulimit -f` fails with an ordinary I/O error.
            libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
        }
    }
}

pub enum Display {
    Bar(ProgressBar),
    /// A line for each tenth of the work, for logs.
    Lines {
        tenths: u64,
    },
    Silent,
}

impl Display {
    pub fn new(json: bool) -> Self {
        if !stderr().is_terminal() {
            return if json { Self::Silent } else { Self::Lines { tenths: 0 } };
        }
        let template = "{wide_bar} {decimal_bytes} of {decimal_total_bytes}, {decimal_bytes_per_sec}, {eta} left";
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        let bar = ProgressBar::with_draw_target(None, ProgressDrawTarget::stderr());
        Self::Bar(bar.with_style(style).with_finish(ProgressFinish::AndClear))
    }
}

impl Hooks for Display {
    fn progress(&mut self, &Progress { bytes_done, bytes_total, .. }: &Progress) -> Result<()> {
        let reached = bytes_done.saturating_mul(10) / bytes_total.max(1);
        match self {
            Self::Bar(bar) => {
                bar.set_length(bytes_total);
                bar.set_position(bytes_done);
            }
            Self::Lines { tenths } if reached > *tenths => {
                *tenths = reached;
                let _ = writeln!(stderr(), "{:>3}% of {}", 10 * reached, ByteSize(bytes_total).display().si());
            }
            _ => {}
        }
        if INTERRUPTED.load(Relaxed) {
            Err(Error::new(ErrorKind::Cancelled, "cancelled; nothing was written"))
        } else {
            Ok(())
        }
    }
}
