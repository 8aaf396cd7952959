//! Finds which model a table holds, and under which prefix.

use super::{Kind, Recipe, families};
use crate::support::error::Result;
use crate::table::{Names, Table};

/// Where a full checkpoint keeps its diffusion model.
const CHECKPOINT_PREFIX: &str = "model.diffusion_model.";

pub(crate) struct Model {
    pub recipe: Recipe,
    /// The recipe's patterns apply below this prefix, and no layer outside it is quantized.
    pub prefix: String,
    /// The family whose signature is present, with its prefix, whichever recipe was asked for.
    pub family: Option<(&'static Recipe, String)>,
}

/// Loads the recipe that was asked for, or else picks the detected family's or `generic`.
pub(crate) fn identify(names: &Names, asked: Option<&str>) -> Result<Model> {
    let is_checkpoint = names.iter().any(|name| name.starts_with(CHECKPOINT_PREFIX));
    // A checkpoint is identified by its diffusion model. Otherwise the longer signature wins, because it is more
    // specific: Flux.2 has all of Flux.1's keys and one more.
    let family = families()
        .filter(|recipe| recipe.kind == Kind::Diffusion || !is_checkpoint)
        .filter_map(|recipe| Some((recipe, names.find_signature(&recipe.detect)?)))
        .max_by_key(|(recipe, (_, keys))| (recipe.kind == Kind::Diffusion, *keys))
        .map(|(recipe, (prefix, _))| (recipe, prefix));

    let recipe = match (asked, &family) {
        (Some(asked), _) => Recipe::load(asked)?,
        (None, Some((recipe, _))) => (*recipe).clone(),
        (None, None) => Recipe::load("generic")?,
    };
    let scope = match &family {
        _ if recipe.kind != Kind::Diffusion => "",
        Some((family, prefix)) if family.kind == Kind::Diffusion => prefix,
        _ if is_checkpoint => CHECKPOINT_PREFIX,
        _ => "",
    };
    let prefix = match names.find_signature(&recipe.detect) {
        Some((prefix, _)) => prefix,
        None => shortest_prefix(names, &recipe, scope)?,
    };
    Ok(Model { recipe, prefix, family })
}

/// Whether most of the table's bytes are the factors of a LoRA, LoHa or LoKr.
pub(crate) fn is_lora(table: &Table) -> bool {
    let is_factor = |part: &str| {
        ["lora_", "hada_w", "lokr_w"].iter().any(|start| part.starts_with(start))
            || part == "lora"
            || part.ends_with("_lora")
    };
    let factors = table.infos().filter(|info| info.name().split('.').any(is_factor));
    factors.fold(0u64, |sum, info| sum.saturating_add(info.byte_len() as u64)) > table.byte_len() / 2
}

/// For a model without the recipe's signature: the shortest prefix, from `scope` on, under which
/// one of the recipe's rules matches a key.
fn shortest_prefix(names: &Names, recipe: &Recipe, scope: &str) -> Result<String> {
    const MAX_PARTS: usize = 8;
    let rules = recipe.compile_rules()?.into_iter().zip(&recipe.layers);
    let rules: Vec<_> = rules.filter(|(_, rule)| !rule.last_resort).map(|(matchers, _)| matchers).collect();
    for parts in 0..=MAX_PARTS {
        let prefix_of = |name: &'_ str| {
            let name = name.strip_prefix(scope)?;
            let rest = name.splitn(parts + 1, '.').nth(parts)?;
            // `except` is matched against the whole name, so that an excluded component cannot become the prefix.
            let matches = rules.iter().any(|(patterns, except)| patterns.matches(rest) && !except.matches(name));
            matches.then(|| format!("{scope}{}", &name[..name.len() - rest.len()]))
        };
        if let Some(prefix) = names.iter().find_map(prefix_of) {
            return Ok(prefix);
        }
    }
    Ok(scope.to_owned())
}
