//! Finds a profile's layers in a table, whatever prefix either has, and refuses a profile of another model.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use indexmap::IndexMap;

use super::{Entry, Profile};
use crate::error::{Error, Result, error};
use crate::text;

/// A name's end that more of the profile's layers have says little about the prefixes.
const MOST_CANDIDATES: usize = 16;
/// No model lies deeper in a file than this many parts of a key.
const MOST_PREFIX_PARTS: usize = 8;
/// A fine-tune's tensors correlate far better than this with its base's, and another training's far worse.
const LEAST_CORRELATION: f64 = 0.7;
/// A model's towers may each have another prefix in its file than in memory.
const MOST_TOWERS: usize = 4;

/// A weight that might be a layer's: its key and its width.
type Matrix = (String, usize);

/// A prefix of the profile's keys, and the one of the table's that stands for it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Prefixes<'k> {
    own: &'k str,
    table: &'k str,
}

/// A profile's entries under the table's keys.
pub(crate) struct Matched(HashMap<String, Arc<Entry>>);

impl Matched {
    /// The inputs of the table's weight `key`.
    pub fn entry(&self, key: &str) -> Option<&Arc<Entry>> {
        self.0.get(key)
    }
}

/// Gives the first values of a tensor of the table, if it has that one in plain floats, with data.
pub(crate) type Glimpse<'g> = &'g dyn Fn(&str) -> Option<Vec<f32>>;

impl Profile {
    pub fn find_in(&self, matrices: &[Matrix], glimpse: Glimpse) -> Result<Matched> {
        let mut left: IndexMap<&str, &Arc<Entry>> = self.entries.iter().map(|(key, entry)| (&**key, entry)).collect();
        let (mut unmatched, mut found): (Vec<_>, _) = (matrices.iter().collect(), HashMap::default());
        for tower in 0..MOST_TOWERS {
            let Some(prefixes) = self.best_prefixes(&left, &unmatched, tower == 0)? else { break };
            self.check_landmarks(prefixes, glimpse)?;
            for ((key, width), own) in pairs(prefixes, &left, &unmatched) {
                if left[own].width() != *width {
                    let cause = format!("'{key}' has {width} columns, but {} in the profile", left[own].width());
                    return Err(self.of_another_model(cause));
                }
                found.insert(key.clone(), self.entries[own].clone());
            }
            for (_, own) in pairs(prefixes, &left, &unmatched) {
                left.swap_remove(own);
            }
            unmatched.retain(|(key, _)| !found.contains_key(key));
        }
        // Either may be a part of the other. But unrelated models have a few names in common too.
        if found.is_empty() || 2 * found.len() < self.layers().min(matrices.len()) {
            let share = if found.is_empty() {
                "none of its".to_owned()
            } else {
                format!("only {} of its {}", found.len(), self.layers())
            };
            let missing = left.keys().min().unwrap_or(&"");
            return Err(
                self.of_another_model(format!("{share} layers are here under their names, and not '{missing}'"))
            );
        }
        Ok(Matched(found))
    }

    /// The prefixes that bring the most layers together. After the first, only a whole stack of blocks counts.
    fn best_prefixes<'k>(
        &self,
        left: &Left<'k>,
        unmatched: &[&'k Matrix],
        is_first: bool,
    ) -> Result<Option<Prefixes<'k>>> {
        let is_sound = |(_, votes): &(_, Votes)| is_first || votes.fitting == votes.named;
        let mut ranked: Vec<_> = votes(left, unmatched, !is_first).into_iter().filter(is_sound).collect();
        ranked.sort_by(|a, b| b.1.cmp(&a.1).then(a.0.cmp(&b.0)));
        let Some(&(best, most)) = ranked.first() else { return Ok(None) };
        let (keys, own_keys): (HashSet<_>, HashSet<_>) = pairs(best, left, unmatched).into_iter().unzip();
        let competes = |other: &Prefixes| {
            pairs(*other, left, unmatched).iter().any(|(key, own)| keys.contains(key) || own_keys.contains(own))
        };
        let equals = ranked[1..].iter().take(MOST_CANDIDATES).filter(|(_, votes)| *votes == most && most.fitting > 0);
        match equals.map(|&(other, _)| other).find(competes) {
            None => Ok(Some(best)),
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
    fn check_landmarks(&self, prefixes: Prefixes, glimpse: Glimpse) -> Result<()> {
        let compare = |(key, recorded): &(String, Vec<f32>)| {
            let key = [prefixes.table, key.strip_prefix(prefixes.own)?].concat();
            Some((correlation(recorded, &glimpse(&key)?)? >= LEAST_CORRELATION, key))
        };
        let (alike, unlike): (Vec<_>, Vec<_>) = self.landmarks.iter().filter_map(compare).partition(|found| found.0);
        match unlike.first().filter(|_| unlike.len() > alike.len()) {
            Some((_, key)) => Err(self.of_another_model(format!("the names agree, but '{key}' has other values"))),
            None => Ok(()),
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
type Left<'k> = IndexMap<&'k str, &'k Arc<Entry>>;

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
            candidates.extend((candidates.len() <= MOST_CANDIDATES).then_some((prefix, entry.width())));
        }
    }
    let mut votes: HashMap<_, Votes> = HashMap::default();
    for (key, width) in unmatched {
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
                *pair = Votes { fitting: pair.fitting + usize::from(own_width == *width), named: pair.named + 1 };
            }
        }
    }
    votes
}

/// Each way to cut `key` into a prefix, which is empty or ends in a dot, and its end. The longest end is first.
fn splits(key: &str) -> impl Iterator<Item = (&str, &str)> {
    let ends = key.match_indices('.').map(|(dot, _)| dot + 1).take(MOST_PREFIX_PARTS);
    [0].into_iter().chain(ends).map(|end| key.split_at(end))
}

/// The number in which a prefix ends.
fn block_of(prefix: &str) -> Option<usize> {
    prefix.rsplit('.').nth(1)?.parse().ok()
}

/// Pearson's, unless one side is constant or not finite.
fn correlation(a: &[f32], b: &[f32]) -> Option<f64> {
    let centred = |values: &[f32]| -> Vec<f64> {
        let mean = values.iter().map(|&value| f64::from(value)).sum::<f64>() / values.len() as f64;
        values.iter().map(|&value| f64::from(value) - mean).collect()
    };
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let (a, b) = (centred(a), centred(b));
    Some(dot(&a, &b) / (dot(&a, &a) * dot(&b, &b)).sqrt()).filter(|value| value.is_finite())
}
