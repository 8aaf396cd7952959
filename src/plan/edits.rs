//! The keys that a recipe drops or renames.

use std::borrow::Cow;

use super::request::Request;
use crate::model::recipe::Matcher;
use crate::support::error::Result;

pub(super) struct Edits<'a> {
    request: &'a Request<'a>,
    drop: Matcher,
    append_weight: Matcher,
}

impl<'a> Edits<'a> {
    pub fn new(request: &'a Request<'a>) -> Result<Self> {
        let recipe = &request.model.recipe;
        Ok(Self { request, drop: recipe.drop.compile()?, append_weight: recipe.append_weight.compile()? })
    }

    /// What stands beside a weight that is not understood goes with that weight, or not at all.
    pub fn is_dropped(&self, key: &'a str) -> bool {
        let matches = |key| self.request.relative(key).is_some_and(|name| self.drop.matches(name));
        matches(key) && self.request.survey.doubtful_weight(key).is_none_or(matches)
    }

    /// The key that `key` has once it is converted or renamed.
    pub fn new_key(&self, key: &'a str) -> Cow<'a, str> {
        let key = self.request.survey.model_key(key);
        match self.request.relative(&key) {
            Some(name) if !key.ends_with(".weight") && self.append_weight.matches(name) => {
                format!("{key}.weight").into()
            }
            _ => key,
        }
    }
}
