//! Matches a profile's layers to a table's, even if their prefixes differ, and refuses a different model's profile.

use std::cmp::Reverse;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use indexmap::IndexMap;

use super::norms::{self, FirstValues, Similarity, correlation};
use super::{InputStats, Profile};
use crate::model::dialect::ExpertLayer;
use crate::support::error::{Error, Result, error};
use crate::support::text::{self, splits};

/// A name suffix shared by more of the profile's layers than this is too common to identify the prefixes.
const MAX_CANDIDATES: usize = 16;
/// A fine-tune correlates with its base model far above this, and a separately trained model far below.
const MIN_CORRELATION: f64 = 0.7;
/// A model's towers may each have another prefix in its file than in memory.
const MAX_TOWERS: usize = 4;

/// A tensor that a profile entry could describe: its [`unwrapped`] key, its number of experts or 1, and its width.
type Matrix = (String, [usize; 2]);

/// A prefix of the profile's keys, and the corresponding prefix of the table's keys.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Prefixes<'k> {
    own: &'k str,
    table: &'k str,
}

/// How many name components two prefixes share.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum PrefixOverlap {
    None,
    /// One has all the parts of the other.
    Near,
    Same,
}

impl Prefixes<'_> {
    fn overlap(self) -> PrefixOverlap {
        let covers = |a: &str, b: &str| b.split('.').all(|part| a.split('.').any(|other| other == part));
        match self.own == self.table {
            true => PrefixOverlap::Same,
            false if covers(self.own, self.table) || covers(self.table, self.own) => PrefixOverlap::Near,
            false => PrefixOverlap::None,
        }
    }
}

/// Removes the components that torch.compile, PEFT and FSDP insert into a key, giving the key in the model's file.
pub(crate) fn unwrapped(key: &str) -> String {
    const WRAPPERS: [&str; 4] = ["_orig_mod", "base_layer", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"];
    key.split('.').filter(|part| !WRAPPERS.contains(part)).collect::<Vec<_>>().join(".")
}

/// A profile's entries under the table's keys.
pub(crate) struct Matched {
    entries: HashMap<String, Arc<InputStats>>,
    sensitivity: HashMap<String, f64>,
    /// The entries of stacked experts with their sensitivity, by [`ExpertLayer::stack`].
    stacks: HashMap<String, (Arc<InputStats>, Option<f64>)>,
    /// Whether the model's values confirm that the profile was recorded on this model.
    pub is_confirmed: bool,
    pub is_importance_matrix: bool,
}

impl Matched {
    /// The inputs of the table's weight `key`.
    pub fn entry(&self, key: &str) -> Option<&Arc<InputStats>> {
        self.entries.get(&unwrapped(key))
    }

    /// The measured sensitivity of the table's weight `key`.
    pub fn sensitivity(&self, key: &str) -> Option<f64> {
        self.sensitivity.get(&unwrapped(key)).copied()
    }

    /// Gives the weight `key` its part of the entry for its block's stacked experts. A model stacks its experts as it
    /// loads, and may rename them, so a profile does not have them under the keys of the checkpoint.
    pub fn add_experts(&mut self, key: &str, width: usize) {
        let Some(ExpertLayer { stack, expert, layers }) = ExpertLayer::of(key) else { return };
        let Some((all, sensitivity)) = self.stacks.get(&stack).filter(|_| !self.entries.contains_key(key)) else {
            return;
        };
        let (entry, parts) = match expert {
            Some(expert) => (all.of_expert(expert).map(Arc::new), layers * all.columns() / width.max(1)),
            None => (Some(all.clone()), 1),
        };
        self.entries.extend(entry.map(|entry| (key.to_owned(), entry)));
        self.sensitivity.extend(sensitivity.map(|of_stack| (key.to_owned(), of_stack / parts as f64)));
    }
}

impl Profile {
    /// `held` is how many of `matrices` cannot be quantized, such as routers. The profile is not expected to have
    /// those.
    pub fn find_in(&self, matrices: &[Matrix], held: usize, first_values: FirstValues) -> Result<Matched> {
        let mut left: IndexMap<&str, &Arc<InputStats>> =
            self.entries.iter().map(|(key, entry)| (&**key, entry)).collect();
        let (mut unmatched, mut found): (Vec<_>, _) = (matrices.iter().collect(), HashMap::default());
        let (mut is_confirmed, mut sensitivity) = (false, HashMap::default());
        let mut stacks = HashMap::default();
        for tower in 0..MAX_TOWERS {
            let Some((prefixes, is_similar)) = self.best_prefixes(&left, &unmatched, first_values, tower == 0)? else {
                break;
            };
            is_confirmed |= is_similar;
            for (own, value) in &self.sensitivity {
                let Some(name) = own.strip_prefix(prefixes.own) else { continue };
                sensitivity.entry([prefixes.table, name].concat()).or_insert(*value);
            }
            for (own, entry) in self.entries.iter().filter(|(_, entry)| entry.is_stacked()) {
                let Some(key) = own.strip_prefix(prefixes.own).map(|name| [prefixes.table, name].concat()) else {
                    continue;
                };
                if let Some(layer) = ExpertLayer::of(key.trim_end_matches(".weight")) {
                    stacks.entry(layer.stack).or_insert((entry.clone(), sensitivity.get(&key).copied()));
                }
            }
            for ((key, [experts, width]), own) in pairs(prefixes, &left, &unmatched) {
                // A model and its compiled copy share a key, so the entry may already have been removed from `left`.
                let entry = &self.entries[own];
                if !entry.fits(*experts, *width) {
                    let (columns, theirs) = (experts * width, entry.columns());
                    let cause = format!("'{key}' has {columns} columns, but {theirs} in the profile");
                    return Err(self.wrong_model(cause));
                }
                found.insert(key.clone(), entry.clone());
                left.swap_remove(own);
            }
            unmatched.retain(|(key, _)| !found.contains_key(key));
        }
        // The profile and the model may each be a subset of the other, but unrelated models share a few names too.
        // Stacked experts are not counted, because a checkpoint may store them one by one.
        let layers = self.entries.values().filter(|entry| !entry.is_stacked()).count();
        if found.is_empty() || 2 * found.len() < layers.min(matrices.len() - held) {
            let (count, missing) = (found.len(), left.keys().min().unwrap_or(&""));
            return Err(self.wrong_model(match count {
                0 => format!(
                    "None of its layers, such as '{missing}', are in this one, so check that you recorded \
                     this part"
                ),
                _ => format!("Only {count} of its {} layers are in this one, and '{missing}' is not", self.layers()),
            }));
        }
        if !is_confirmed {
            let similarity =
                norms::similarity(&found, first_values).map_err(|failure| failure.within(self.file.path.display()))?;
            if let Similarity::Different(key) = &similarity {
                return Err(self.wrong_model(format!(
                    "The layer names match, but the statistics do not fit this model's norms, such as \
                         '{key}'"
                )));
            }
            is_confirmed = similarity == Similarity::Similar;
        }
        Ok(Matched { entries: found, sensitivity, stacks, is_confirmed, is_importance_matrix: self.is_diagonal() })
    }

    /// Returns the prefixes that match the most layers, and whether fingerprints confirm them. A profile may cover
    /// several sub-models (towers). Once one has matched, a further match needs more evidence than equal names and
    /// widths.
    fn best_prefixes<'k>(
        &self,
        left: &Left<'k>,
        unmatched: &[&'k Matrix],
        first_values: FirstValues,
        is_first: bool,
    ) -> Result<Option<(Prefixes<'k>, bool)>> {
        let mut ranked: Vec<_> = votes(left, unmatched, !is_first).into_iter().collect();
        ranked.sort_by_key(|&(prefixes, votes)| (Reverse(votes), Reverse(prefixes.overlap()), prefixes));
        let judge = |(prefixes, votes): (Prefixes<'k>, _)| {
            ((votes, self.similarity(prefixes, first_values), prefixes.overlap()), prefixes)
        };
        let mut judged: Vec<_> = ranked.into_iter().take(MAX_CANDIDATES).map(judge).collect();
        judged.retain(|((votes, similarity, overlap), _)| {
            let is_likely = *similarity == Similarity::Similar
                || (*similarity == Similarity::Unknown && *overlap > PrefixOverlap::None);
            is_first || (is_likely && votes.fitting == votes.named)
        });
        judged.sort_by(|a, b| b.0.cmp(&a.0));
        let Some(((score, best), others)) = judged.split_first() else { return Ok(None) };
        if let (_, Similarity::Different(key), _) = score {
            return Err(self.wrong_model(format!("The layer names match, but '{key}' has different values")));
        }
        let (keys, own_keys): (HashSet<_>, HashSet<_>) = pairs(*best, left, unmatched).into_iter().unzip();
        let competes = |other: &Prefixes| {
            pairs(*other, left, unmatched).iter().any(|(key, own)| keys.contains(key) || own_keys.contains(own))
        };
        let equals = others.iter().filter(|(other, _)| other == score && score.0.fitting > 0);
        match equals.map(|&(_, other)| other).find(competes) {
            None => Ok(Some((*best, score.1 == Similarity::Similar))),
            Some(_) if !is_first => Ok(None),
            Some(other) => Err(error!(
                InvalidOptions,
                "{}: cannot tell which part of the model this profile was recorded on. It matches both \
                     '{}' to '{}' and '{}' to '{}'. Convert one model at a time, each with its own profile",
                self.file.path.display(),
                best.own,
                best.table,
                other.own,
                other.table
            )),
        }
    }

    /// Compares the fingerprints with the table's data, to distinguish two models that have the same shapes.
    fn similarity(&self, prefixes: Prefixes, first_values: FirstValues) -> Similarity {
        let compare = |(key, recorded): &(String, Vec<f32>)| {
            let key = [prefixes.table, key.strip_prefix(prefixes.own)?].concat();
            Some((correlation(recorded, &first_values(&key)?)? >= MIN_CORRELATION, key))
        };
        let (alike, mut unlike): (Vec<_>, Vec<_>) =
            self.fingerprints.iter().filter_map(compare).partition(|found| found.0);
        match alike.len() {
            count if count < unlike.len() => Similarity::Different(unlike.swap_remove(0).1),
            0 => Similarity::Unknown,
            _ => Similarity::Similar,
        }
    }

    fn wrong_model(&self, cause: String) -> Error {
        error!(
            InvalidOptions,
            "{}: this profile was recorded on a different model. {cause}. Use a profile of this model",
            self.file.path.display()
        )
    }
}

/// The number of layers that a pair of prefixes matches by name and width (`fitting`), and by name alone (`named`).
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Votes {
    fitting: usize,
    named: usize,
}

/// The profile's entries that are not yet matched to a matrix.
type Left<'k> = IndexMap<&'k str, &'k Arc<InputStats>>;

/// The matrices that have an entry under these prefixes, each with the entry's key.
fn pairs<'k>(prefixes: Prefixes, left: &Left<'k>, unmatched: &[&'k Matrix]) -> Vec<(&'k Matrix, &'k str)> {
    let own_key = |key: &str| left.get_key_value(&*[prefixes.own, key.strip_prefix(prefixes.table)?].concat());
    unmatched.iter().filter_map(|&matrix| Some((matrix, *own_key(&matrix.0)?.0))).collect()
}

/// Counts the votes for each pair of prefixes. A matrix votes for the prefixes that remain after removing the longest
/// suffix that it shares with an entry.
fn votes<'k>(left: &Left<'k>, unmatched: &[&'k Matrix], needs_block: bool) -> HashMap<Prefixes<'k>, Votes> {
    let mut by_end: HashMap<&str, Vec<(&str, usize)>> = HashMap::default();
    for (key, entry) in left {
        for (prefix, end) in splits(key).filter(|(_, end)| !needs_block || text::split_block(end).is_some()) {
            let candidates = by_end.entry(end).or_default();
            candidates.extend((candidates.len() <= MAX_CANDIDATES).then_some((prefix, entry.columns())));
        }
    }
    let mut votes: HashMap<_, Votes> = HashMap::default();
    for (key, [experts, width]) in unmatched {
        let Some((table, end, candidates)) =
            splits(key).find_map(|(prefix, end)| Some((prefix, end, by_end.get(end)?)))
        else {
            continue;
        };
        for &(own, own_width) in candidates.iter().filter(|_| candidates.len() <= MAX_CANDIDATES) {
            // Different block numbers never match, and the suffix `weight` alone does not identify a layer.
            let is_other_block = block_of(own).zip(block_of(table)).is_some_and(|(a, b)| a != b);
            if !is_other_block && (end.contains('.') || own.is_empty() || table.is_empty()) {
                let pair = votes.entry(Prefixes { own, table }).or_default();
                *pair =
                    Votes { fitting: pair.fitting + usize::from(own_width == experts * width), named: pair.named + 1 };
            }
        }
    }
    votes
}

/// Returns the block number at the end of a prefix, such as 3 for `layers.3.`.
fn block_of(prefix: &str) -> Option<usize> {
    prefix.rsplit('.').nth(1)?.parse().ok()
}
