//! Quantizes a small model shaped like MiniMax-H3 through the C ABI, as a model loader would.

use std::ffi::{CStr, CString};
use std::ptr::{null, null_mut};
use std::time::Instant;

use loadquant::ffi::*;
use loadquant::{Dtype, Error, ErrorKind, Result};

use crate::{say, weights};

const BLOCKS: usize = 10;
/// Each dimension is this many times smaller than in the real model.
const SHRINK: usize = 7;

struct Weight {
    name: CString,
    shape: [i64; 2],
    bytes: Vec<u8>,
}

pub fn run() -> Result<()> {
    let probe = loadquant::probe();
    say(&probe)?;
    let options = if probe.gpus.is_empty() {
        say("Planning for sm_120 (an RTX 50 card) instead.")?;
        cr#"{"target": "sm_120"}"#
    } else {
        c"{}"
    };
    let model = model();
    say(format_args!("Converting a random MiniMax-H3 of {BLOCKS} blocks, at 1/{SHRINK} of the real width.\n"))?;
    let start = Instant::now();
    let report = quantize(&model, options)?;
    say(format_args!("{report}\n\nDone in {:.0} ms.", start.elapsed().as_secs_f64() * 1e3))
}

fn model() -> Vec<Weight> {
    let weight = |name: &str, rows: usize, width: usize| Weight {
        name: CString::new(format!("{name}.weight")).expect("names hold no NUL"),
        shape: [rows as i64, width as i64],
        bytes: weights::random(Dtype::BF16, rows * width),
    };
    let hidden = weights::BLOCK[0].2 / SHRINK;
    let mut model = vec![weight("video_patch_proj", hidden, 96), weight("audio_patch_proj", hidden, 32)];
    for block in (0..BLOCKS).map(|index| format!("blocks.{index}")).chain(["token_refiner.blocks.0".to_owned()]) {
        model.extend(
            weights::BLOCK.map(|(name, rows, width)| weight(&format!("{block}.{name}"), rows / SHRINK, width / SHRINK)),
        );
    }
    model
}

/// Quantizes the model and returns the report's text.
fn quantize(model: &[Weight], options: &CStr) -> Result<String> {
    let describe = |weight: &Weight| lq_entry {
        name: weight.name.as_ptr(),
        data: weight.bytes.as_ptr().cast_mut().cast(),
        byte_len: weight.bytes.len() as u64,
        shape: weight.shape.as_ptr(),
        strides: null(),
        ndim: 2,
        dtype: LQ_DTYPE_BF16,
        device: LQ_DEVICE_CPU,
        ordinal: 0,
        flags: 0,
        owner: null_mut(),
    };
    let entries: Vec<_> = model.iter().map(describe).collect();
    let (mut context, mut table, mut report, mut error) = (null_mut(), null_mut(), null_mut(), null_mut());
    // SAFETY: the entries describe `model`, which outlives the table and is only read. Each object
    // is null or live when it is used, and is freed once.
    unsafe {
        let is_done = lq_context_new(&mut context, &mut error) == LQ_OK
            && lq_table_new(entries.as_ptr(), entries.len(), &mut table, &mut error) == LQ_OK
            && lq_quantize(context, table, options.as_ptr(), null(), &mut report, &mut error) == LQ_OK;
        let text = CStr::from_ptr(if is_done { lq_report_text(report) } else { lq_error_message(error) });
        let text = text.to_string_lossy().into_owned();
        lq_error_free(error);
        lq_report_free(report);
        lq_table_free(table);
        lq_context_free(context);
        if is_done { Ok(text) } else { Err(Error::new(ErrorKind::Internal, text)) }
    }
}
