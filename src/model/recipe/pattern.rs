//! Globs over tensor names. They compile to a finite automaton, so matching takes linear time.
//!
//! `*` is any text, dots included; `#` is a number; `{a,b}`, `[0-9]` and `?` are as in a shell.
//! A final `.weight` is optional.

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};
use serde::Deserialize;

use crate::support::error::{Result, bail, error};

const MAX_LEN: usize = 1000;

/// One pattern or a list of them, as written.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(transparent)]
pub(crate) struct Patterns(#[serde(deserialize_with = "crate::support::text::one_or_many")] pub Vec<String>);

impl Patterns {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Matches whole names.
    pub fn compile(&self) -> Result<Matcher> {
        Matcher::new(&self.0, "", "{,.weight}")
    }
}

pub(crate) struct Matcher(GlobSet);

impl Matcher {
    /// Matches any run of whole dot-separated parts, so `mlp` matches `blocks.0.mlp.fc1.weight`.
    pub fn anywhere(patterns: &[String]) -> Result<Self> {
        Self::new(patterns, "{,*.}", "{,.*}")
    }

    fn new(patterns: &[String], before: &str, after: &str) -> Result<Self> {
        let number = format!("{{{}}}", (1..=7).map(|digits| "[0-9]".repeat(digits)).collect::<Vec<_>>().join(","));
        let mut set = GlobSetBuilder::new();
        for pattern in patterns {
            if pattern.len() > MAX_LEN {
                bail!(InvalidOptions, "the pattern is too long: the maximum is {MAX_LEN} bytes");
            }
            let glob = format!("{before}{}{after}", pattern.replace('#', &number));
            let glob = GlobBuilder::new(&glob).empty_alternates(true).backslash_escape(true).build();
            set.add(glob.map_err(|cause| error!(InvalidOptions, "pattern '{pattern}': {}", cause.kind()))?);
        }
        set.build().map(Self).map_err(|cause| error!(InvalidOptions, "the patterns are too complex: {}", cause.kind()))
    }

    pub fn matches(&self, name: &str) -> bool {
        !self.0.is_empty() && self.0.is_match(name)
    }

    /// The indices of the patterns that match.
    pub fn matching(&self, name: &str) -> Vec<usize> {
        if self.0.is_empty() { Vec::new() } else { self.0.matches(name) }
    }
}
