//! The facts about ComfyUI that recipes list as patterns.

use crate::model::recipe::{Matcher, Model, Patterns, Recipe, families};
use crate::support::error::Result;

/// A pattern list from the model's recipe and from its detected family, each applied under its own prefix.
pub(crate) struct Listed<'a>(Vec<(&'a str, Matcher)>);

impl<'a> Listed<'a> {
    pub fn new(model: &'a Model, list: fn(&Recipe) -> &Patterns, from_all_families: bool) -> Result<Self> {
        let mut lists = vec![(model.prefix.as_str(), list(&model.recipe).compile()?)];
        if let Some((family, prefix)) = &model.family {
            lists.push((prefix, list(family).compile()?));
        }
        if from_all_families {
            let all: Vec<_> = families().flat_map(|family| list(family).0.clone()).collect();
            lists.push(("", Matcher::anywhere(&all)?));
        }
        Ok(Self(lists))
    }

    pub fn has(&self, key: &str) -> bool {
        self.0.iter().any(|(prefix, matcher)| key.strip_prefix(prefix).is_some_and(|name| matcher.matches(name)))
    }
}
