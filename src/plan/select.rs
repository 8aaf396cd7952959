//! Which tensors a recipe takes, and why it leaves each of the others.

use std::borrow::Cow;
use std::collections::HashMap;

use super::Planner;
use crate::dialect::{Quantized, Readable, is_companion, rows_and_width, sibling};
use crate::error::Result;
use crate::format::Element;
use crate::recipe::{Matcher, Patterns, Recipe, Rule, Take, families};
use crate::table::TensorInfo;
use crate::{Format, text};

/// A matrix, or another tensor that the plan may convert.
pub(super) struct Candidate<'a> {
    pub key: &'a str,
    /// Its key in the output.
    pub new_key: Cow<'a, str>,
    pub quantized: Option<&'a Quantized>,
    /// What the recipe would do with it.
    pub taken: Option<Taken<'a>>,
    /// The format that it gets.
    pub format: Option<Format>,
    pub reason: String,
}

pub(super) struct Taken<'a> {
    pub source: Readable,
    /// The rule and its index; none for a layer that is only dequantized.
    pub rule: Option<(usize, &'a Rule)>,
    /// Its block's number, and the number of blocks in that stack.
    pub block: Option<(usize, usize)>,
    pub keeps_columns: bool,
    pub keeps_rows: bool,
    pub overflows_fp8: bool,
}

/// The patterns of `include` or `exclude`, and which of them have matched.
struct Filter {
    matcher: Matcher,
    matched: Vec<bool>,
}

impl Filter {
    fn new(patterns: &[String]) -> Result<Self> {
        Ok(Self { matcher: Matcher::anywhere(patterns)?, matched: vec![false; patterns.len()] })
    }

    fn matches(&mut self, key: &str) -> bool {
        let matching = self.matcher.matching(key);
        matching.iter().for_each(|&index| self.matched[index] = true);
        !matching.is_empty()
    }
}

/// A property of layers that this recipe or the detected family lists, each under its own prefix.
struct Listed<'a>(Vec<(&'a str, Matcher)>);

impl<'a> Listed<'a> {
    fn new(planner: &'a Planner, list: fn(&Recipe) -> &Patterns, from_all_families: bool) -> Result<Self> {
        let model = &planner.model;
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

    /// These lists are facts about ComfyUI.
    fn has(&self, planner: &Planner, key: &str) -> bool {
        let matches =
            |(prefix, matcher): &(&str, Matcher)| key.strip_prefix(prefix).is_some_and(|name| matcher.matches(name));
        planner.dialect.is_comfy() && self.0.iter().any(matches)
    }
}

pub(super) struct Selector<'a> {
    planner: &'a Planner<'a>,
    rules: Vec<(Matcher, Matcher)>,
    pub drop: Matcher,
    pub append_weight: Matcher,
    include: Filter,
    exclude: Filter,
    columns_read: Listed<'a>,
    rows_read: Listed<'a>,
    overflows_fp8: Listed<'a>,
    /// The number of blocks in each stack.
    stacks: HashMap<&'a str, usize>,
}

impl<'a> Selector<'a> {
    pub fn new(planner: &'a Planner<'a>) -> Result<Self> {
        let recipe = &planner.model.recipe;
        let mut stacks = HashMap::new();
        for (stack, number, _) in planner.table.names().filter_map(|key| text::split_block(planner.relative(key)?)) {
            stacks.entry(stack).and_modify(|count: &mut usize| *count = (number + 1).max(*count)).or_insert(number + 1);
        }
        let rules = recipe.layers.iter().map(|rule| Ok((rule.patterns.compile()?, rule.except.compile()?)));
        Ok(Self {
            planner,
            rules: rules.collect::<Result<_>>()?,
            drop: recipe.drop.compile()?,
            append_weight: recipe.append_weight.compile()?,
            include: Filter::new(&planner.options.include)?,
            exclude: Filter::new(&planner.options.exclude)?,
            columns_read: Listed::new(planner, |recipe| &recipe.columns_read, recipe.protect_all_families)?,
            rows_read: Listed::new(planner, |recipe| &recipe.rows_read, recipe.protect_all_families)?,
            overflows_fp8: Listed::new(planner, |recipe| &recipe.fp8_full_precision, false)?,
            stacks,
        })
    }

    /// Every matrix and every tensor that is taken, with no format yet.
    pub fn candidates(&mut self) -> Vec<Candidate<'a>> {
        let table = self.planner.table;
        let mut candidates = Vec::with_capacity(table.len());
        candidates.extend(
            table.infos().filter(|info| !is_companion(table, info.name())).filter_map(|info| self.consider(info)),
        );
        candidates
    }

    /// A warning for each `include` or `exclude` pattern that matched no matrix.
    pub fn unmatched(&self) -> Vec<String> {
        let options = self.planner.options;
        let filters = [("include", &options.include, &self.include), ("exclude", &options.exclude, &self.exclude)];
        let mut warnings = Vec::new();
        for (option, patterns, filter) in filters {
            for (pattern, _) in patterns.iter().zip(&filter.matched).filter(|&(_, &matched)| !matched) {
                warnings.push(format!(
                    "{option} pattern '{pattern}' matches no layer; patterns are globs, such as blocks.*.mlp"
                ));
            }
        }
        warnings
    }

    /// The key that `key` has in the output.
    pub fn new_key(&self, key: &'a str) -> Cow<'a, str> {
        match self.planner.relative(key) {
            _ if key.ends_with(".weight_packed") => sibling(key, "weight").into(),
            Some(name) if !key.ends_with(".weight") && self.append_weight.matches(name) => {
                format!("{key}.weight").into()
            }
            _ => key.into(),
        }
    }

    pub fn is_dropped(&self, key: &str) -> bool {
        self.planner.relative(key).is_some_and(|name| self.drop.matches(name))
    }

    fn consider(&mut self, info: &'a TensorInfo) -> Option<Candidate<'a>> {
        let (key, new_key) = (info.name(), self.new_key(info.name()));
        let quantized = self.planner.survey.quantized.get(key);
        let mut verdict = self.judge(info, &new_key, quantized);
        if verdict.is_err()
            && info.shape().len() != 2
            && !(info.shape().len() == 3 && (quantized.is_some() || key.contains("expert")))
        {
            return None;
        }
        let included = self.include.matches(&new_key) || self.include.matched.is_empty();
        if self.exclude.matches(&new_key) && verdict.is_ok() {
            verdict = Err("it matches exclude".to_owned());
        } else if !included && verdict.is_ok() {
            verdict = Err("it does not match include".to_owned());
        }
        let (taken, reason) = verdict.map_or_else(|reason| (None, reason), |taken| (Some(taken), String::new()));
        Some(Candidate { key, new_key, quantized, taken, format: None, reason })
    }

    fn judge(&self, info: &TensorInfo, key: &str, quantized: Option<&Quantized>) -> Result<Taken<'a>, String> {
        let planner = self.planner;
        if self.is_dropped(info.name()) {
            return Err("the recipe drops it".into());
        }
        let source = match (quantized, Element::of_float(info.dtype())) {
            (Some(Quantized { readable: None, label, .. }), _) => {
                return Err(format!("it is in {label}, which loadquant cannot read"));
            }
            (Some(layer), _) if !planner.requantize && !planner.dequantizes() => {
                return Err(format!("it is already {}; requantize converts it", layer.label));
            }
            (Some(Quantized { readable: Some(readable), .. }), _) => readable.clone(),
            (None, Some(_)) if planner.dequantizes() => return Err("it is not quantized".into()),
            (None, Some(element)) => Readable::plain(info, element),
            (None, None) => return Err(format!("it is {}, not BF16, F16 or F32", info.dtype())),
        };
        if info.elements() == 0 {
            return Err("it is empty".into());
        }
        let mut taken = Taken::dequantized(source);
        if planner.dequantizes() {
            return Ok(taken);
        }

        let name = planner
            .relative(key)
            .ok_or_else(|| format!("it lies outside the model's prefix, {}", planner.model.prefix))?;
        let mut refusal = Cow::from("it is not among the recipe's layers");
        for (index, (rule, (patterns, except))) in planner.model.recipe.layers.iter().zip(&self.rules).enumerate() {
            if patterns.matches(name) {
                match check_rule(rule, key, &taken.source, quantized) {
                    Err(reason) => refusal = reason,
                    Ok(()) if except.matches(name) => refusal = "the recipe excepts it by name".into(),
                    Ok(()) => {
                        taken.rule = Some((index, rule));
                        break;
                    }
                }
            }
        }
        if taken.rule.ok_or(refusal)?.1.take == Take::Experts && quantized.is_none() {
            taken.source.is_bank = true;
            taken.source.packing.rows = taken.source.shape[1];
        }

        taken.block = text::split_block(name)
            .map(|(stack, number, _)| (number, self.stacks.get(stack).copied().unwrap_or(number + 1)));
        let keep_first = planner.options.keep_first.unwrap_or(planner.model.recipe.keep_first);
        let keep_last = planner.options.keep_last.unwrap_or(planner.model.recipe.keep_last);
        match taken.block {
            Some((number, _)) if number < keep_first => {
                Err(format!("it is in the first {}", text::count(keep_first, "block")))
            }
            Some((number, count)) if count - number <= keep_last => {
                Err(format!("it is in the last {}", text::count(keep_last, "block")))
            }
            _ => Ok(Taken {
                keeps_columns: self.columns_read.has(planner, key),
                keeps_rows: self.rows_read.has(planner, key),
                overflows_fp8: self.overflows_fp8.has(planner, key),
                ..taken
            }),
        }
    }
}

impl Taken<'_> {
    /// A layer that no rule governs, because it only goes back to floats.
    pub fn dequantized(source: Readable) -> Self {
        Self { source, rule: None, block: None, keeps_columns: false, keeps_rows: false, overflows_fp8: false }
    }
}

/// Checks all of a rule but its patterns.
fn check_rule(
    rule: &Rule,
    key: &str,
    source: &Readable,
    quantized: Option<&Quantized>,
) -> Result<(), Cow<'static, str>> {
    let shape = &source.shape;
    let (rows, width) = rows_and_width(&shape[shape.len().saturating_sub(2)..]);
    let dimensions_fit = match rule.take {
        Take::Matrix => shape.len() == 2 || source.is_bank,
        Take::Experts => shape.len() == 3 && (source.is_bank || quantized.is_none()),
        Take::Tensor => true,
    };
    let marked = quantized.and_then(|layer| layer.marked.as_ref());
    Err(match &rule.marked {
        _ if !rule.bare && !key.ends_with(".weight") => "it is a bare parameter, not a layer's weight".into(),
        _ if !dimensions_fit || shape.len() < rule.min_dimensions => {
            format!("it has {} dimensions", shape.len()).into()
        }
        Some(wanted) if marked != Some(wanted) => match marked {
            Some(marked) => format!("it is marked {marked}, not {wanted}").into(),
            None => format!("it is not marked {wanted}").into(),
        },
        _ if shape.iter().product::<usize>() < rule.min_elements => {
            format!("it has fewer than {} elements", rule.min_elements).into()
        }
        _ if rows.min(width) < rule.min_short_side => format!("it has a side under {}", rule.min_short_side).into(),
        _ if rows.max(width) < rule.min_long_side => format!("both its sides are under {}", rule.min_long_side).into(),
        _ => return Ok(()),
    })
}
