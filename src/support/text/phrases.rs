//! Words for messages and reports.

use std::hash::Hash;

use indexmap::IndexMap;

use crate::support::message::{Code, Message};

/// A size for people, in decimal units.
pub(crate) fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().si().to_string()
}

/// A share for people, such as "7.1%".
pub(crate) fn percent(share: f64) -> String {
    format!("{:.*}%", if share < 0.001 { 2 } else { 1 }, 100.0 * share)
}

/// Joins names as in a sentence: "a, b and c".
pub(crate) fn list_with_and(items: impl IntoIterator<Item: ToString>) -> String {
    let mut items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    match items.pop() {
        Some(last) if !items.is_empty() => format!("{} and {last}", items.join(", ")),
        last => last.unwrap_or_default(),
    }
}

/// Joins names for a message.
pub(crate) fn list(items: impl IntoIterator<Item: ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// "1 layer", "2 layers".
pub(crate) fn count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// "'a'", or "'a' and 2 more".
fn first_and_more(first: &str, count: usize) -> String {
    if count > 1 { format!("'{first}' and {} more", count - 1) } else { format!("'{first}'") }
}

/// Formats `keys` as "'a' and 2 more", or returns `None` if there are none.
pub(crate) fn name_layers<'a>(mut keys: impl Iterator<Item = &'a str>) -> Option<String> {
    Some(first_and_more(keys.next()?, 1 + keys.count()))
}

/// Groups layers by finding, so that each finding is reported once.
pub(crate) struct Findings<'a, Finding>(IndexMap<Finding, (&'a str, usize)>);

impl<Finding> Default for Findings<'_, Finding> {
    fn default() -> Self {
        Self(IndexMap::new())
    }
}

impl<'a, Finding: Hash + Eq> Extend<(Finding, &'a str)> for Findings<'a, Finding> {
    fn extend<T: IntoIterator<Item = (Finding, &'a str)>>(&mut self, found: T) {
        found.into_iter().for_each(|(finding, layer)| self.0.entry(finding).or_insert((layer, 0)).1 += 1);
    }
}

impl<Finding> Findings<'_, Finding> {
    pub fn sorted(mut self) -> Self
    where
        Finding: Ord,
    {
        self.0.sort_keys();
        self
    }

    /// Returns one message per finding, up to a limit. `say` receives the finding and a phrase that names its layers.
    pub fn lines(&self, say: impl Fn(&Finding, String) -> Message) -> Vec<Message> {
        const MAX_LINES: usize = 12;
        let lines = self.0.iter().map(|(finding, &(first, count))| say(finding, first_and_more(first, count)));
        let omitted: usize = self.0.values().skip(MAX_LINES).map(|(_, count)| count).sum();
        lines
            .take(MAX_LINES)
            .chain((omitted > 0).then(|| {
                Code::More.message(format!("There are further findings for {}.", count(omitted, "more layer")))
            }))
            .collect()
    }
}
