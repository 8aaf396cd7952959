//! Finds a profile's layers in a table, whatever prefix either has, and refuses a profile of another model.

use std::cmp::Reverse;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use indexmap::IndexMap;

use super::norms::{self, Glimpse, Likeness, correlation};
use super::{InputStats, Profile};
use crate::support::error::{Error, Result, error};
use crate::support::text::{self, splits};

/// A name's end that more of the profile's layers have says little about the prefixes.
const MOST_CANDIDATES: usize = 16;
/// A fine-tune's tensors correlate far better than this with its base's, and another training's far worse.
const LEAST_CORRELATION: f64 = 0.7;
/// A model's towers may each have another prefix in its file than in memory.
const MOST_TOWERS: usize = 4;

/// A weight that might be a layer's: its [`unwrapped`] key, its number of experts or 1, and its width.
type Matrix = (String, [usize; 2]);

/// A prefix of the profile's keys, and the one of the table's that stands for it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Prefixes<'k> {
    own: &'k str,
    table: &'k str,
}

/// How far two prefixes have the same parts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kinship {
    None,
    /// One has all the parts of the other.
    Near,
    Same,
}

impl Prefixes<'_> {
    fn kinship(self) -> Kinship {
        let covers = |a: &str, b: &str| b.split('.').all(|part| a.split('.').any(|other| other == part));
        match self.own == self.table {
            true => Kinship::Same,
            false if covers(self.own, self.table) || covers(self.table, self.own) => Kinship::Near,
            false => Kinship::None,
        }
    }
}

/// The key that a tensor has in its model's file. torch.compile, PEFT and FSDP add a part to it, at any depth.
pub(crate) fn unwrapped(key: &str) -> String {
    const WRAPPERS: [&str; 4] = ["_orig_mod", "base_layer", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"];
    key.split('.').filter(|part| !WRAPPERS.contains(part)).collect::<Vec<_>>().join(".")
}

/// A profile's entries under the table's keys.
pub(crate) struct Matched {
    entries: HashMap<String, Arc<InputStats>>,
    /// Whether the model's values have shown that it is of this very model.
    pub is_confirmed: bool,
    pub is_importance_matrix: bool,
}

impl Matched {
    /// The inputs of the table's weight `key`.
    pub fn entry(&self, key: &str) -> Option<&Arc<InputStats>> {
        self.entries.get(&unwrapped(key))
    }
}

impl Profile {
    pub fn find_in(&self, matrices: &[Matrix], glimpse: Glimpse) -> Result<Matched> {
        let mut left: IndexMap<&str, &Arc<InputStats>> =
            self.entries.iter().map(|(key, entry)| (&**key, entry)).collect();
        let (mut unmatched, mut found): (Vec<_>, _) = (matrices.iter().collect(), HashMap::default());
        let mut is_confirmed = false;
        for tower in 0..MOST_TOWERS {
            let Some((prefixes, is_alike)) = self.best_prefixes(&left, &unmatched, glimpse, tower == 0)? else { break };
            is_confirmed |= is_alike;
            for ((key, [experts, width]), own) in pairs(prefixes, &left, &unmatched) {
                // A model and its compiled twin have one key, so it may have been taken from `left` already.
                let entry = &self.entries[own];
                if !entry.fits(*experts, *width) {
                    let (columns, theirs) = (experts * width, entry.columns());
                    let cause = format!("'{key}' has {columns} columns, but {theirs} in the profile");
                    return Err(self.of_another_model(cause));
                }
                found.insert(key.clone(), entry.clone());
                left.swap_remove(own);
            }
            unmatched.retain(|(key, _)| !found.contains_key(key));
        }
        // Either may be a part of the other. But unrelated models have a few names in common too.
        if found.is_empty() || 2 * found.len() < self.layers().min(matrices.len()) {
            let (count, missing) = (found.len(), left.keys().min().unwrap_or(&""));
            return Err(self.of_another_model(match count {
                0 => format!("none of its layers, such as '{missing}', is in this one. Was this part recorded?"),
                _ => format!("only {count} of its {} layers are in this one, which lacks '{missing}'", self.layers()),
            }));
        }
        if !is_confirmed {
            let likeness =
                norms::likeness(&found, glimpse).map_err(|failure| failure.within(self.file.path.display()))?;
            if let Likeness::Unlike(key) = &likeness {
                return Err(self.of_another_model(format!(
                    "the names agree, but its inputs do not match this model's norms, such as '{key}'. Use one that \
                     was recorded on this model"
                )));
            }
            is_confirmed = likeness == Likeness::Alike;
        }
        Ok(Matched { entries: found, is_confirmed, is_importance_matrix: self.is_diagonal() })
    }

    /// The prefixes that bring the most layers together, and whether landmarks confirm them. After the first, what is
    /// left on each side may have nothing to do with the other, so more than names and widths must speak for them.
    fn best_prefixes<'k>(
        &self,
        left: &Left<'k>,
        unmatched: &[&'k Matrix],
        glimpse: Glimpse,
        is_first: bool,
    ) -> Result<Option<(Prefixes<'k>, bool)>> {
        let mut ranked: Vec<_> = votes(left, unmatched, !is_first).into_iter().collect();
        ranked.sort_by_key(|&(prefixes, votes)| (Reverse(votes), Reverse(prefixes.kinship()), prefixes));
        let judge = |(prefixes, votes): (Prefixes<'k>, _)| {
            ((votes, self.likeness(prefixes, glimpse), prefixes.kinship()), prefixes)
        };
        let mut judged: Vec<_> = ranked.into_iter().take(MOST_CANDIDATES).map(judge).collect();
        judged.retain(|((votes, likeness, kinship), _)| {
            let is_likely =
                *likeness == Likeness::Alike || (*likeness == Likeness::Unknown && *kinship > Kinship::None);
            is_first || (is_likely && votes.fitting == votes.named)
        });
        judged.sort_by(|a, b| b.0.cmp(&a.0));
        let Some(((merit, best), others)) = judged.split_first() else { return Ok(None) };
        if let (_, Likeness::Unlike(key), _) = merit {
            return Err(self.of_another_model(format!("the names agree, but '{key}' has other values")));
        }
        let (keys, own_keys): (HashSet<_>, HashSet<_>) = pairs(*best, left, unmatched).into_iter().unzip();
        let competes = |other: &Prefixes| {
            pairs(*other, left, unmatched).iter().any(|(key, own)| keys.contains(key) || own_keys.contains(own))
        };
        let equals = others.iter().filter(|(other, _)| other == merit && merit.0.fitting > 0);
        match equals.map(|&(_, other)| other).find(competes) {
            None => Ok(Some((*best, merit.1 == Likeness::Alike))),
            Some(_) if !is_first => Ok(None),
            Some(other) => Err(error!(
                InvalidOptions,
                "{}: the profile's layers under '{}' fit those under '{}', and just as well those under '{}' fit those \
                 under '{}'. Convert one model at a time, with a profile of it alone",
                self.file.path.display(),
                best.own,
                best.table,
                other.own,
                other.table
            )),
        }
    }

    /// Tells two models of equal shapes apart, as far as the table has data to look at.
    fn likeness(&self, prefixes: Prefixes, glimpse: Glimpse) -> Likeness {
        let compare = |(key, recorded): &(String, Vec<f32>)| {
            let key = [prefixes.table, key.strip_prefix(prefixes.own)?].concat();
            Some((correlation(recorded, &glimpse(&key)?)? >= LEAST_CORRELATION, key))
        };
        let (alike, mut unlike): (Vec<_>, Vec<_>) =
            self.fingerprints.iter().filter_map(compare).partition(|found| found.0);
        match alike.len() {
            count if count < unlike.len() => Likeness::Unlike(unlike.swap_remove(0).1),
            0 => Likeness::Unknown,
            _ => Likeness::Alike,
        }
    }

    fn of_another_model(&self, cause: String) -> Error {
        error!(InvalidOptions, "{}: it is the profile of another model: {cause}", self.file.path.display())
    }
}

/// The layers that a pair of prefixes brings together: those of equal width, and all.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Votes {
    fitting: usize,
    named: usize,
}

/// The profile's entries that no matrix has yet.
type Left<'k> = IndexMap<&'k str, &'k Arc<InputStats>>;

/// The matrices that have an entry under these prefixes, each with the entry's key.
fn pairs<'k>(prefixes: Prefixes, left: &Left<'k>, unmatched: &[&'k Matrix]) -> Vec<(&'k Matrix, &'k str)> {
    let own_key = |key: &str| left.get_key_value(&*[prefixes.own, key.strip_prefix(prefixes.table)?].concat());
    unmatched.iter().filter_map(|&matrix| Some((matrix, *own_key(&matrix.0)?.0))).collect()
}

/// Each matrix votes for the prefixes that the longest common end of a key leaves.
fn votes<'k>(left: &Left<'k>, unmatched: &[&'k Matrix], needs_block: bool) -> HashMap<Prefixes<'k>, Votes> {
    let mut by_end: HashMap<&str, Vec<(&str, usize)>> = HashMap::default();
    for (key, entry) in left {
        for (prefix, end) in splits(key).filter(|(_, end)| !needs_block || text::split_block(end).is_some()) {
            let candidates = by_end.entry(end).or_default();
            candidates.extend((candidates.len() <= MOST_CANDIDATES).then_some((prefix, entry.columns())));
        }
    }
    let mut votes: HashMap<_, Votes> = HashMap::default();
    for (key, [experts, width]) in unmatched {
        let Some((table, end, candidates)) =
            splits(key).find_map(|(prefix, end)| Some((prefix, end, by_end.get(end)?)))
        else {
            continue;
        };
        for &(own, own_width) in candidates.iter().filter(|_| candidates.len() <= MOST_CANDIDATES) {
            // One block is not another, and `weight` alone names nothing.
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

/// The number in which a prefix ends.
fn block_of(prefix: &str) -> Option<usize> {
    prefix.rsplit('.').nth(1)?.parse().ok()
}
