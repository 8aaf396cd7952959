//! Plans, and running one step into the caller's buffers.

use std::ffi::{CString, c_char};
use std::ptr::null;
use std::sync::Mutex;

use once_cell::sync::OnceCell;

use super::entry::{Exported, import_all};
use super::hooks::CHooks;
use super::*;
use crate::plan::report::Work;
use crate::plan::{Plan, Step};
use crate::support::lock::lock;

/// The steps that would rewrite a table. It does not refer to the table that it was made from.
pub struct lq_plan {
    plan: Plan,
    exported: Vec<OnceCell<Box<ExportedStep>>>,
    work: Mutex<Work>,
}

impl lq_plan {
    fn new(plan: Plan, work: Work) -> Self {
        Self { exported: plan.steps.iter().map(|_| OnceCell::new()).collect(), plan, work: Mutex::new(work) }
    }
}

/// An `lq_step` together with all that it points to.
struct ExportedStep {
    step: lq_step,
    _entries: (Vec<Exported>, Vec<lq_entry>),
    _names: (Vec<CString>, Vec<*const c_char>, Vec<lq_pair>),
}

impl ExportedStep {
    fn new(step: &Step) -> Self {
        let exported: Vec<_> = step.inputs.iter().chain(step.outputs()).map(Exported::described).collect();
        let entries: Vec<_> = exported.iter().map(|exported| exported.entry).collect();
        let (inputs, outputs) = entries.split_at(step.inputs.len());

        let mut strings = Vec::new();
        let mut keep = |text: &str| {
            strings.push(c_string(text));
            strings[strings.len() - 1].as_ptr()
        };
        let removed: Vec<_> = step.removed.iter().map(|name| keep(name)).collect();
        let renamed = step.renamed.iter().map(|(old, new)| (old, Some(new)));
        let pairs: Vec<_> = renamed
            .chain(step.metadata.iter().map(|(key, value)| (key, value.as_ref())))
            .map(|(key, value)| lq_pair { key: keep(key), value: value.map_or(null(), |value| keep(value)) })
            .collect();
        let (renamed, metadata) = pairs.split_at(step.renamed.len());

        let step = lq_step {
            name: keep(&step.name),
            inputs: inputs.as_ptr(),
            input_count: inputs.len(),
            outputs: outputs.as_ptr(),
            output_count: outputs.len(),
            removed: removed.as_ptr(),
            removed_count: removed.len(),
            renamed: renamed.as_ptr(),
            renamed_count: renamed.len(),
            metadata: metadata.as_ptr(),
            metadata_count: metadata.len(),
        };
        Self { step, _entries: (exported, entries), _names: (strings, removed, pairs) }
    }
}

/// Decides what to convert, from names, shapes, dtypes and markers. It changes nothing.
/// `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lq_plan_new(
    context: *const lq_context,
    table: *const lq_table,
    options: *const c_char,
    plan: *mut *mut lq_plan,
    error: *mut *mut lq_error,
) -> lq_status {
    // SAFETY: the header's conventions cover every pointer.
    unsafe {
        guard_new(plan, "plan", error, || {
            let (context, table) = (required(context, "context")?, required(table, "table")?);
            let plan = context.0.plan(&table.table, &table.surroundings.fill(parse_options(options)?))?;
            Ok(lq_plan::new(plan, Work::default()))
        })
    }
}

/// Makes a revised plan after a step of `plan` has failed with `LQ_ERROR_INACCURATE`. The inaccurate layer gets another
/// format or is left unchanged, and under a budget other layers make up for the size.
///
/// Every step of `plan` that has succeeded must be committed. `revised` has only the steps that are left, from index 0, and
/// its report covers the whole model. Free both plans. Tensor-parallel ranks must not revise, since their plans would differ.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lq_plan_revise(
    context: *const lq_context,
    plan: *const lq_plan,
    revised: *mut *mut lq_plan,
    error: *mut *mut lq_error,
) -> lq_status {
    // SAFETY: the header's conventions cover every pointer.
    unsafe {
        guard_new(revised, "revised", error, || {
            let (context, plan) = (required(context, "context")?, required(plan, "plan")?);
            let work = lock(&plan.work).clone();
            Ok(lq_plan::new(context.0.revise(&plan.plan)?, work))
        })
    }
}

/// Frees a plan, and the GPU and pinned staging memory that its steps have used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lq_plan_free(plan: *mut lq_plan) {
    // SAFETY: it is null, or came from `lq_plan_new` and is freed once.
    unsafe { free(plan) }
}

/// The number of steps. Commit them in order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lq_plan_step_count(plan: *const lq_plan) -> usize {
    // SAFETY: it is null or a live plan.
    unsafe { plan.as_ref() }.map_or(0, |plan| plan.plan.steps.len())
}

/// The step at `index`, or null past the end. It lives as long as the plan.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lq_plan_step(plan: *const lq_plan, index: usize) -> *const lq_step {
    // SAFETY: it is null or a live plan.
    let plan = unsafe { plan.as_ref() };
    guard_or(null(), || {
        let lq_plan { plan, exported, .. } = plan?;
        Some(&raw const exported.get(index)?.get_or_init(|| Box::new(ExportedStep::new(&plan.steps[index]))).step)
    })
}

/// The plan's report. It also has the error that was measured in the steps that have run so far,
/// with any warning about it, and says where they were encoded.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lq_plan_report(
    plan: *const lq_plan,
    report: *mut *mut lq_report,
    error: *mut *mut lq_error,
) -> lq_status {
    // SAFETY: the header's conventions cover every pointer.
    unsafe {
        guard_new(report, "report", error, || {
            let plan = required(plan, "plan")?;
            let work = lock(&plan.work).clone();
            Ok(lq_report::of_plan(plan.plan.report().clone().with_work(work)))
        })
    }
}

/// Runs step `index` into your buffers, and commits nothing.
///
/// `inputs` and `outputs` are in the order of the step's own lists, with data filled in. A BF16, F16 or F32 weight may
/// have a different one of those dtypes than was planned, for example after a merge. Outputs must be contiguous, and
/// every byte of them is written. They must not overlap each other or an input, except that a weight's codes may use
/// that weight's pointer if it is flagged `LQ_ENTRY_OVERWRITE`. After a failure the inputs are unchanged, and the
/// outputs are unspecified. After `LQ_ERROR_INACCURATE`, continue with `lq_plan_revise`. `hooks` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lq_run_step(
    context: *const lq_context,
    plan: *const lq_plan,
    index: usize,
    inputs: *const lq_entry,
    input_count: usize,
    outputs: *const lq_entry,
    output_count: usize,
    hooks: *const lq_hooks,
    error: *mut *mut lq_error,
) -> lq_status {
    // SAFETY: the same conventions hold.
    unsafe { lq_run_steps(context, plan, index, 1, inputs, input_count, outputs, output_count, hooks, error) }
}

/// Returns how many steps from `first` on can be passed to one call of `lq_run_steps`. The result is 1 unless their
/// inputs and outputs are all on one GPU, and 0 past the end.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lq_plan_batch_len(plan: *const lq_plan, first: usize) -> usize {
    // SAFETY: it is null or a live plan.
    let plan = unsafe { plan.as_ref() };
    guard_or(0, || Some(plan?.plan.batch_len(first)))
}

/// Like `lq_run_step` for `count` steps from `first` on, with a single GPU synchronization. `inputs` and `outputs` are
/// the steps' lists concatenated. After a failure all outputs are unspecified.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lq_run_steps(
    context: *const lq_context,
    plan: *const lq_plan,
    first: usize,
    count: usize,
    inputs: *const lq_entry,
    input_count: usize,
    outputs: *const lq_entry,
    output_count: usize,
    hooks: *const lq_hooks,
    error: *mut *mut lq_error,
) -> lq_status {
    // SAFETY: the header's conventions cover every pointer, and `run_steps` refuses overlapping
    // buffers before it touches them.
    unsafe {
        guard(error, || {
            let (context, plan) = (required(context, "context")?, required(plan, "plan")?);
            let mut inputs = import_all(array(inputs, input_count, "inputs")?, false)?;
            let mut outputs = import_all(array(outputs, output_count, "outputs")?, true)?;
            let (steps, hooks) = (first..first.saturating_add(count), &mut CHooks::new(hooks)?);
            let work = context.0.run_steps(&plan.plan, steps, &mut inputs, &mut outputs, hooks)?;
            lock(&plan.work).add(work);
            Ok(())
        })
    }
}
