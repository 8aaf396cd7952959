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
}
