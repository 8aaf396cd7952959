//! Finds a profile's layers in a table, whatever prefix either has, and refuses a profile of another model.

use std::sync::Arc;

use foldhash::HashMap;

use super::{Entry, LANDMARK, Profile};
use crate::dialect::Peek;
use crate::error::{Error, Result, error};
use crate::format::Element;
use crate::table::Table;

/// A name's end that more of the profile's layers have says little about the prefixes.
const MOST_CANDIDATES: usize = 16;
/// No model lies deeper in a file than this many parts of a key.
const MOST_PREFIX_PARTS: usize = 8;
/// A fine-tune's tensors correlate far better than this with its base's, and another training's far worse.
const LEAST_CORRELATION: f64 = 0.7;

/// A profile, and how its keys become the table's.
pub(crate) struct Matched {
    profile: Profile,
    own_prefix: String,
    table_prefix: String,
}

impl Matched {
    /// `matrices` has the key and the width of each weight that might be a layer's.
    pub fn find(profile: Profile, matrices: &[(String, usize)]) -> Result<Self> {
        let mut ranked: Vec<_> = votes(&profile, matrices).into_iter().collect();
        ranked.sort_by(|a, b| b.1.cmp(&a.1).then(a.0.cmp(&b.0)));
        let Some(&((own_prefix, table_prefix), best)) = ranked.first() else {
            let first = profile.entries.keys().next().map_or("", String::as_str);
            return Err(profile.of_another_model(format!("none of its layers, such as '{first}', is in this one")));
        };
        if let Some(((other_own, other), _)) = ranked.get(1).filter(|(_, second)| *second == best && best.fitting > 0) {
            return Err(error!(
                InvalidOptions,
                "{}: the profile's layers under '{own_prefix}' fit those under '{table_prefix}', and just as well those \
                 under '{other_own}' fit those under '{other}'. Convert one model at a time, with a profile of it alone",
                profile.file.path.display()
            ));
        }
        let matched = Self { own_prefix: own_prefix.to_owned(), table_prefix: table_prefix.to_owned(), profile };
        let mut found = 0;
        for (key, width, entry) in matrices.iter().filter_map(|(key, width)| Some((key, *width, matched.entry(key)?))) {
            found += 1;
            if entry.width() != width {
                let cause = format!("'{key}' has {width} columns, but {} in the profile", entry.width());
                return Err(matched.profile.of_another_model(cause));
            }
        }
        // Either may be a part of the other. But unrelated models have a few names in common too.
        let layers = matched.profile.layers();
        if 2 * found < layers.min(matrices.len()) {
            return Err(matched
                .profile
                .of_another_model(format!("only {found} of its {layers} layers are in this one")));
        }
        Ok(matched)
    }

    /// The inputs of the table's weight `key`.
    pub fn entry(&self, key: &str) -> Option<&Arc<Entry>> {
        self.profile.entries.get(&[&self.own_prefix, key.strip_prefix(&self.table_prefix)?].concat())
    }

    /// Tells two models of equal shapes apart, as far as the table has data to look at.
    pub fn check_landmarks(&self, table: &Table, peek: Peek, is_plain: impl Fn(&str) -> bool) -> Result<()> {
        let compare = |(key, recorded): &(String, Vec<f32>)| {
            let key = [&self.table_prefix, key.strip_prefix(&self.own_prefix)?].concat();
            let info = table.info(&key).filter(|info| info.elements() >= LANDMARK && is_plain(&key))?;
            let element = Element::of_float(info.dtype())?;
            let values: Vec<_> = element.read_all(&peek(&key, 0, element.bytes(LANDMARK)).ok()?).collect();
            Some((correlation(recorded, &values)? >= LEAST_CORRELATION, key))
        };
        let (alike, unlike): (Vec<_>, Vec<_>) =
            self.profile.landmarks.iter().filter_map(compare).partition(|found| found.0);
        match unlike.first().filter(|_| unlike.len() > alike.len()) {
            Some((_, key)) => {
                Err(self.profile.of_another_model(format!("the shapes agree, but '{key}' has other values")))
            }
            None => Ok(()),
        }
    }
}

impl Profile {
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

/// Each matrix votes for the prefixes, the profile's and the table's, that the longest common end of a key leaves.
fn votes<'k>(profile: &'k Profile, matrices: &'k [(String, usize)]) -> HashMap<(&'k str, &'k str), Votes> {
    let mut by_end: HashMap<&str, Vec<(&str, usize)>> = HashMap::default();
    for (key, entry) in &profile.entries {
        for (prefix, end) in splits(key) {
            let candidates = by_end.entry(end).or_default();
            candidates.extend((candidates.len() <= MOST_CANDIDATES).then_some((prefix, entry.width())));
        }
    }
    let mut votes: HashMap<_, Votes> = HashMap::default();
    for (key, width) in matrices {
        let Some((prefix, end, candidates)) =
            splits(key).find_map(|(prefix, end)| Some((prefix, end, by_end.get(end)?)))
        else {
            continue;
        };
        for &(own, own_width) in candidates.iter().filter(|_| candidates.len() <= MOST_CANDIDATES) {
            // One block is not another, and `weight` alone names nothing.
            let is_other_block = ends_in_number(own) && ends_in_number(prefix);
            if !is_other_block && (end.contains('.') || own.is_empty() || prefix.is_empty()) {
                let pair = votes.entry((own, prefix)).or_default();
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

fn ends_in_number(prefix: &str) -> bool {
    prefix.rsplit('.').nth(1).is_some_and(|part| part.parse::<usize>().is_ok())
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
