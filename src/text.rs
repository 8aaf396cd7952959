//! Text as people type and save it: names with loose spelling, and JSON.

use std::hash::Hash;
use std::io::Read;
use std::path::Path;

use indexmap::IndexMap;
use serde::de::{Deserialize, DeserializeOwned, Deserializer};

use crate::error::{Result, bail, error};

/// The largest recipe, index or config file, and the largest safetensors header.
pub(crate) const MAX_JSON_BYTES: usize = 100_000_000;

/// Drops case and separators, so that `INT8_ConvRot` equals `int8-convrot`.
pub(crate) fn fold(name: &str) -> String {
    let letters = name.chars().filter(|c| !matches!(c, '-' | '_' | '.' | ' '));
    letters.flat_map(char::to_lowercase).collect()
}

/// Each way to cut `key` into a prefix, which is empty or ends in a dot, and the rest. The shortest prefix is first.
pub(crate) fn splits(key: &str) -> impl Iterator<Item = (&str, &str)> {
    // No model lies deeper in a file than this many parts of a key.
    const MOST_PREFIX_PARTS: usize = 8;
    let ends = key.bytes().enumerate().filter(|&(_, byte)| byte == b'.').map(|(dot, _)| dot + 1);
    [0].into_iter().chain(ends.take(MOST_PREFIX_PARTS)).map(|end| key.split_at(end))
}

/// Says that `given` is no known `what`, with the nearest choice and the full list.
pub(crate) fn unknown(what: &str, given: &str, choices: &[&str]) -> String {
    let start: String = given.chars().take(80).collect();
    let likeness = |choice: &str| strsim::jaro_winkler(&fold(&start), &fold(choice));
    let nearest = choices.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    let hint = match nearest {
        Some(choice) if likeness(choice) > 0.8 => format!(" Did you mean '{choice}'?"),
        _ => String::new(),
    };
    format!("unknown {what} '{start}'.{hint} Choose from: {}", choices.join(", "))
}

/// Looks a loosely spelled name up in a list of names and values.
pub(crate) fn choose<T: Copy>(what: &str, given: &str, choices: &[(&str, T)]) -> Result<T> {
    let folded = fold(given);
    match choices.iter().find(|(name, _)| fold(name) == folded) {
        Some(&(_, value)) => Ok(value),
        None => {
            let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
            bail!(InvalidOptions, "{}", unknown(what, given, &names))
        }
    }
}

/// Parses JSON. The message of a failure names the key, and suggests one for a misspelled key.
pub(crate) fn parse_json<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    let mut parser = serde_json::Deserializer::from_str(text);
    let value = serde_path_to_error::deserialize(&mut parser).map_err(|failure| {
        let message = failure.inner().to_string();
        // serde words it as: unknown field `a`, expected one of `b`, `c`
        let quoted: Vec<_> = message.split('`').skip(1).step_by(2).collect();
        match quoted.split_first() {
            Some((given, known)) if message.starts_with("unknown field") => unknown("key", given, known),
            _ if failure.path().iter().len() == 0 || !failure.inner().is_data() => message,
            _ => format!("{}: {message}", failure.path()),
        }
    })?;
    parser.end().map_err(|failure| failure.to_string())?;
    Ok(value)
}

/// Reads a text file in UTF-8, or in the encoding that its byte-order mark names.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(MAX_JSON_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(|cause| error!(Io, "{}: cannot read it: {cause}", path.display()))?;
    if bytes.len() > MAX_JSON_BYTES {
        bail!(InvalidFile, "{}: a JSON file may have {MAX_JSON_BYTES} bytes at most", path.display());
    }
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed || text.contains('\0') {
        bail!(InvalidFile, "{}: it is not UTF-8 text; save it as UTF-8", path.display());
    }
    Ok(text.into_owned())
}

/// A size for people, in decimal units.
pub(crate) fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().si().to_string()
}

/// Takes a JSON string as it is, and any other value as its JSON: `12.0` for "12.0".
pub(crate) fn any_as_text<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    Ok(match serde_json::Value::deserialize(from)? {
        serde_json::Value::String(text) => text,
        other => other.to_string(),
    })
}

/// A list of strings, or one alone.
pub(crate) fn one_or_many<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    match serde_json::Value::deserialize(from)? {
        serde_json::Value::String(one) => Ok(vec![one]),
        many => Vec::deserialize(many).map_err(serde::de::Error::custom),
    }
}

/// "1 layer", "2 layers".
pub(crate) fn count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// "'a'", or "'a' and 2 more".
pub(crate) fn first_and_more(first: &str, count: usize) -> String {
    if count > 1 { format!("'{first}' and {} more", count - 1) } else { format!("'{first}'") }
}

/// Gathers layers by what is found about them, to say each thing once.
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

    /// A line for each of the first findings. `say` gets it with the words for its layers.
    pub fn lines(&self, say: impl Fn(&Finding, String) -> String) -> Vec<String> {
        const MOST_LINES: usize = 12;
        let lines = self.0.iter().map(|(finding, &(first, count))| say(finding, first_and_more(first, count)));
        let unsaid: usize = self.0.values().skip(MOST_LINES).map(|(_, count)| count).sum();
        lines
            .take(MOST_LINES)
            .chain((unsaid > 0).then(|| format!("and the like for {}", count(unsaid, "more layer"))))
            .collect()
    }
}

/// Splits a key at its first numbered part: `blocks.`, 3 and `.mlp.weight`.
pub(crate) fn split_block(key: &str) -> Option<(&str, usize, &str)> {
    let mut start = 0;
    for part in key.split('.') {
        if let (Ok(number), true) = (part.parse::<u32>(), part.starts_with(|c: char| c.is_ascii_digit())) {
            return Some((&key[..start], number as usize, &key[start + part.len()..]));
        }
        start += part.len() + 1;
    }
    None
}

/// Joins names for a message.
pub(crate) fn list(items: impl IntoIterator<Item: ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// Lets serde read and write a type through its `FromStr` and `Display`.
macro_rules! serde_as_text {
    ($($type:ty),*) => {$(
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                $crate::text::any_as_text(from)?.parse().map_err(serde::de::Error::custom)
            }
        }
    )*};
}

/// Defines an enum whose variants people choose by name.
macro_rules! named_enum {
    ($(#[$meta:meta])* $type:ident, $what:literal { $($(#[$doc:meta])* $variant:ident = $name:literal,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum $type { $($(#[$doc])* $variant,)* }

        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(match self { $(Self::$variant => $name,)* })
            }
        }

        impl std::str::FromStr for $type {
            type Err = $crate::error::Error;

            fn from_str(text: &str) -> $crate::error::Result<Self> {
                $crate::text::choose($what, text, &[$(($name, Self::$variant),)*])
            }
        }

        $crate::text::serde_as_text!($type);
    };
}

pub(crate) use {named_enum, serde_as_text};
