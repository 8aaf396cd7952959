//! A plan's inputs and the results of running its steps, which are kept so that the plan can be revised.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::step::Step;
use crate::format::{Format, Scheme};
use crate::options::Options;
use crate::support::error::Result;
use crate::table::{Metadata, TensorInfo};

#[derive(Clone, Default)]
pub(crate) struct History {
    /// For each weight, the schemes that it must not get.
    pub(super) ruled_out: HashMap<Arc<str>, Vec<(Scheme, Inaccuracy)>>,
    /// The names of the steps that earlier plans have run.
    pub(super) steps_done: HashSet<String>,
    /// The tensors that a revision must not change, each with the format that those steps gave it, if any.
    pub(super) finalized: HashMap<String, Option<Format>>,
}

/// A layer for which a scheme was too inaccurate, and the measured error.
#[derive(Clone, Debug)]
pub(super) struct Inaccuracy {
    pub layer: Arc<str>,
    pub error: f64,
}

impl History {
    pub(super) fn inaccuracy(&self, key: &str, scheme: Scheme) -> Option<&Inaccuracy> {
        self.ruled_out.get(key)?.iter().find(|(ruled_out, _)| *ruled_out == scheme).map(|(_, inaccuracy)| inaccuracy)
    }

    /// Whether any scheme is ruled out for the weight `key`.
    pub fn was_inaccurate(&self, key: &str) -> bool {
        self.ruled_out.contains_key(key)
    }

    /// The number of schemes that are ruled out, over all weights.
    pub fn inaccurate_count(&self) -> usize {
        self.ruled_out.values().map(Vec::len).sum()
    }

    pub(super) fn is_done(&self, key: &str) -> bool {
        self.finalized.contains_key(key)
    }

    /// The format that an earlier plan has given the weight `key`.
    pub(super) fn format_of(&self, key: &str) -> Option<Format> {
        *self.finalized.get(key)?
    }

    /// Returns what remains to be done of `step`. If a revised plan leaves a layer unquantized, that layer's key may
    /// still need renaming, even though the step that renames keys has already run.
    pub(super) fn remainder(&self, step: Step) -> Option<Step> {
        if !self.steps_done.contains(&step.name) {
            return Some(step);
        }
        let renamed: Vec<_> = step.renamed.into_iter().filter(|(old, _)| !self.is_done(old)).collect();
        let is_left = step.jobs.is_empty() && !renamed.is_empty();
        is_left.then(|| Step { name: step.name, number: step.number, renamed, ..Step::default() })
    }
}

/// A tensor's name, and the start and length of the bytes that the planner has read.
type PeekKey = (String, usize, usize);

/// The inputs of an in-memory plan. The weights are not included, because they may be gone when the plan is revised.
pub(super) struct Origin {
    pub infos: Vec<TensorInfo>,
    pub metadata: Metadata,
    pub peeks: HashMap<PeekKey, Result<Vec<u8>>>,
    pub options: Options,
}
