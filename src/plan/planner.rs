//! The state that all phases of planning share.

use std::borrow::Cow;

use super::history::History;
use crate::engine::{Engine, Request};
use crate::model::recipe::Matcher;
use crate::support::error::Result;

pub(super) struct Planner<'a> {
    pub request: &'a Request<'a>,
    pub engine: &'a dyn Engine,
    pub history: &'a History,
    drop: Matcher,
    append_weight: Matcher,
}

impl<'a> Planner<'a> {
    pub fn new(request: &'a Request<'a>, engine: &'a dyn Engine, history: &'a History) -> Result<Self> {
        let recipe = &request.model.recipe;
        Ok(Self {
            request,
            engine,
            history,
            drop: recipe.drop.compile()?,
            append_weight: recipe.append_weight.compile()?,
        })
    }

    /// Whether the recipe removes `key`. A tensor that may belong to a weight in an unknown layout is removed only with
    /// that weight.
    pub fn is_dropped(&self, key: &'a str) -> bool {
        let matches = |key| self.request.relative(key).is_some_and(|name| self.drop.matches(name));
        matches(key) && self.request.survey.ambiguous_weight(key).is_none_or(matches)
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
