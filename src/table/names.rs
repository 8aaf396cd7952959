//! Looks a model's keys up in a table, where a quantizer may have given its weights other names.

use indexmap::IndexMap;

use super::{Table, TensorInfo};

pub(crate) struct Names<'a> {
    table: &'a Table<'a>,
    aliases: IndexMap<String, &'a TensorInfo>,
}

impl<'a> Names<'a> {
    pub fn new(table: &'a Table<'a>, aliases: impl Iterator<Item = (String, &'a TensorInfo)>) -> Self {
        Self { table, aliases: aliases.collect() }
    }

    pub fn get(&self, prefix: &str, name: &str) -> Option<&'a TensorInfo> {
        let key = [prefix, name].concat();
        self.table.info(&key).or_else(|| self.aliases.get(&key).copied())
    }

    pub fn iter(&self) -> impl Iterator<Item = &str> {
        self.table.names().chain(self.aliases.keys().map(String::as_str))
    }

    /// Returns the shortest prefix under which a signature matches, and the number of keys that signature requires. A
    /// signature lists keys that must be present, or absent if they start with `!`.
    pub fn find_signature(&self, signatures: &[Vec<String>]) -> Option<(String, usize)> {
        let find = |signature: &Vec<String>| {
            let needed = || signature.iter().filter(|key| !key.starts_with('!'));
            let first = needed().next()?;
            let holds = |prefix: &&str| {
                let has = |key: &str| self.get(prefix, key).is_some();
                signature.iter().all(|key| key.strip_prefix('!').map_or_else(|| has(key), |absent| !has(absent)))
            };
            let prefixes = self.iter().filter_map(|name| name.strip_suffix(first.as_str()));
            let prefix = prefixes
                .filter(|prefix| prefix.is_empty() || prefix.ends_with('.'))
                .filter(holds)
                .min_by_key(|p| p.len())?;
            Some((prefix.to_owned(), needed().count()))
        };
        signatures.iter().filter_map(find).min_by_key(|(prefix, _)| prefix.len())
    }
}
