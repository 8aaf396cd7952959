//! The recipes that ship with the library: every file in `builtin/`, as listed by `build.rs`.

use std::fmt;

use once_cell::sync::Lazy;
use serde::Serialize;

use super::Recipe;
use crate::support::error::{Result, error};
use crate::support::text;

pub(super) struct Builtin {
    pub recipe: Recipe,
    json: &'static str,
}

static BUILTIN: Lazy<Vec<Builtin>> = Lazy::new(|| {
    let files: &[&str] = &include!(concat!(env!("OUT_DIR"), "/recipes.rs"));
    let parse = |&json| Builtin { recipe: Recipe::parse(json, "").expect("a built-in recipe is valid"), json };
    files.iter().map(parse).collect()
});

pub(super) fn find(name: &str) -> Result<&'static Builtin> {
    BUILTIN.iter().find(|builtin| text::fold(&builtin.recipe.name) == text::fold(name)).ok_or_else(|| {
        let names: Vec<_> = BUILTIN.iter().map(|builtin| builtin.recipe.name.as_str()).collect();
        error!(InvalidRecipe, "{}, or the path of a JSON recipe", text::unknown("recipe", name, &names))
    })
}

/// The built-in recipes that detect a model.
pub(crate) fn families() -> impl Iterator<Item = &'static Recipe> {
    BUILTIN.iter().map(|builtin| &builtin.recipe).filter(|recipe| !recipe.detect.is_empty())
}

/// The names and descriptions of the built-in recipes.
#[derive(Clone, Debug, Serialize)]
pub struct RecipeList(Vec<Summary>);

#[derive(Clone, Debug, Serialize)]
struct Summary {
    name: &'static str,
    description: &'static str,
}

/// Lists the built-in recipes.
pub fn recipes() -> RecipeList {
    let summary =
        |Builtin { recipe, .. }: &'static Builtin| Summary { name: &recipe.name, description: &recipe.description };
    RecipeList(BUILTIN.iter().map(summary).collect())
}

impl fmt::Display for RecipeList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines: Vec<_> = self.0.iter().map(|recipe| format!("{:<18}{}", recipe.name, recipe.description)).collect();
        f.write_str(&lines.join("\n"))
    }
}

/// A built-in recipe's file.
#[derive(Clone, Debug, Serialize)]
pub struct RecipeJson(&'static serde_json::value::RawValue);

/// Returns a built-in recipe's JSON, as a starting point for a custom recipe.
pub fn recipe_json(name: &str) -> Result<RecipeJson> {
    serde_json::from_str(find(name)?.json).map(RecipeJson).map_err(|cause| error!(Internal, "{cause}"))
}

impl fmt::Display for RecipeJson {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
