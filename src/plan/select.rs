//! Which tensors a recipe takes, and why it leaves each of the others.

use foldhash::{HashMap, HashMapExt};

use super::decision::{Selected, Taken, Weight};
use super::edits::Edits;
use super::reason::Reason;
use super::request::Request;
use crate::engine::{Loading, ShapeRead, transformers};
use crate::format::Element;
use crate::model::dialect::{Cut, Evidence, Readable, State, rows_and_width};
use crate::model::recipe::{Matcher, Patterns, Recipe, Rule, Take, families};
use crate::support::error::{Result, error};
use crate::support::text;
use crate::table::TensorInfo;

/// Every matrix, and every other tensor that is taken or not understood. With them comes a
/// complaint for each `include` or `exclude` pattern that matches none.
pub(super) fn select<'a>(request: &'a Request<'a>, edits: &Edits<'a>) -> Result<(Vec<Selected<'a>>, Vec<String>)> {
    let judge = Judge::new(request)?;
    let mut include = Filter::new("include", &request.options.include)?;
    let mut exclude = Filter::new("exclude", &request.options.exclude)?;
    let mut selected = Vec::with_capacity(request.table.len());
    for info in request.table.infos().filter(|info| request.survey.stands_alone(info.name())) {
        let key = info.name();
        let weight = Weight { key, new_key: edits.new_key(key), state: request.survey.state(key) };
        let mut verdict = if edits.is_dropped(key) { Err(Reason::Dropped) } else { judge.judge(info, &weight) };
        let is_bank = info.shape().len() == 3 && (!weight.state.is_plain() || key.contains("expert"));
        // GGUF has no FP8, and safetensors none of ggml's blocks, so even a norm in those needs a decision.
        let changes_container = request.enters_gguf() || request.leaves_gguf();
        let can_stay = weight.state.is_understood() && (weight.state.is_plain() || !changes_container);
        if verdict.is_err() && info.shape().len() != 2 && !is_bank && can_stay {
            continue;
        }
        let is_included = include.matches(&weight.new_key) || include.patterns.is_empty();
        if exclude.matches(&weight.new_key) {
            verdict = verdict.and(Err(Reason::Excluded));
        } else if !is_included {
            verdict = verdict.and(Err(Reason::NotIncluded));
        }
        if let (Ok(_), State::Unexplained(evidence)) = (&verdict, weight.state) {
            return Err(error!(
                Unsupported,
                "{evidence}; if so remove that scale, and if not multiply it in first; or exclude the layer"
            )
            .in_tensor(key));
        }
        selected.push(Selected { weight, verdict });
    }
    Ok((selected, include.complaints().chain(exclude.complaints()).collect()))
}

/// The patterns of `include` or `exclude`, and which of them have matched.
struct Filter<'a> {
    option: &'static str,
    patterns: &'a [String],
    matcher: Matcher,
    matched: Vec<bool>,
}

impl<'a> Filter<'a> {
    fn new(option: &'static str, patterns: &'a [String]) -> Result<Self> {
        Ok(Self { option, patterns, matcher: Matcher::anywhere(patterns)?, matched: vec![false; patterns.len()] })
    }

    fn matches(&mut self, key: &str) -> bool {
        let matching = self.matcher.matching(key);
        matching.iter().for_each(|&index| self.matched[index] = true);
        !matching.is_empty()
    }

    fn complaints(&self) -> impl Iterator<Item = String> {
        let unmatched = self.patterns.iter().zip(&self.matched).filter(|&(_, &matched)| !matched);
        unmatched.map(|(pattern, _)| {
            format!("{} pattern '{pattern}' matches no layer; patterns are globs, such as blocks.*.mlp", self.option)
        })
    }
}

/// A fact about ComfyUI that this recipe or the detected family lists, each under its own prefix.
struct Listed<'a>(Vec<(&'a str, Matcher)>);

impl<'a> Listed<'a> {
    fn new(request: &'a Request, list: fn(&Recipe) -> &Patterns, from_all_families: bool) -> Result<Self> {
        let model = &request.model;
        let mut lists = vec![(model.prefix.as_str(), list(&model.recipe).compile()?)];
        if let Some((family, prefix)) = &model.family {
            lists.push((prefix, list(family).compile()?));
        }
        if from_all_families {
            let all: Vec<_> = families().flat_map(|family| list(family).0.clone()).collect();
            lists.push(("", Matcher::anywhere(&all)?));
        }
        lists.retain(|_| request.is_for_comfyui());
        Ok(Self(lists))
    }

    fn has(&self, key: &str) -> bool {
        self.0.iter().any(|(prefix, matcher)| key.strip_prefix(prefix).is_some_and(|name| matcher.matches(name)))
    }
}

/// The recipe, ready to be asked about each weight.
struct Judge<'a> {
    request: &'a Request<'a>,
    /// Each rule's `match` and `except`.
    rules: Vec<(Matcher, Matcher)>,
    columns_read: Listed<'a>,
    rows_read: Listed<'a>,
    overflows_fp8: Listed<'a>,
    /// The number of blocks in each stack.
    stacks: HashMap<&'a str, usize>,
}

impl<'a> Judge<'a> {
    fn new(request: &'a Request<'a>) -> Result<Self> {
        let recipe = &request.model.recipe;
        let mut stacks = HashMap::new();
        for (stack, number, _) in request.table.names().filter_map(|key| text::split_block(request.relative(key)?)) {
            stacks.entry(stack).and_modify(|count: &mut usize| *count = (number + 1).max(*count)).or_insert(number + 1);
        }
        Ok(Self {
            request,
            rules: recipe.compile_rules()?,
            columns_read: Listed::new(request, |recipe| &recipe.columns_read, recipe.protect_all_families)?,
            rows_read: Listed::new(request, |recipe| &recipe.rows_read, recipe.protect_all_families)?,
            overflows_fp8: Listed::new(request, |recipe| &recipe.fp8_full_precision, false)?,
            stacks,
        })
    }

    fn judge(&self, info: &TensorInfo, weight: &Weight<'a>) -> Result<Taken<'a>, Reason<'a>> {
        let (request, key) = (self.request, &*weight.new_key);
        if let Some(reason) = request.options.held.get(weight.key) {
            return Err(Reason::Held(reason));
        }
        let mut source = self.source(info, weight.state)?;
        if request.dequantizes() {
            return Ok(Taken::without_rule(source));
        }
        let name = request.relative(key).ok_or(Reason::OutsidePrefix(&request.model.prefix))?;
        let (index, rule) = match self.rule(name, weight, &source) {
            Err(refusal) if self.takes_as_token_table(key, &source, &refusal) => {
                return Ok(Taken { is_token_table: true, ..Taken::without_rule(source) });
            }
            verdict => verdict?,
        };
        if rule.take == Take::Experts && !source.is_bank {
            source = source.into_bank();
        }
        // A recipe that is named is obeyed, under a warning.
        if request.options.recipe.is_none() && request.loading(key) == Loading::Plain {
            return Err(Reason::LoadedPlain);
        }
        if request.options.recipe.is_none() && request.is_rebuilt_on_load(key) {
            return Err(Reason::RebuiltOnLoad);
        }
        let read = if request.is_for_comfyui() { request.comfyui.shape_read(key) } else { ShapeRead::default() };
        let is_cut = request.dialect.has_config() && source.is_bank && weight.state.is_plain();
        let is_cut = is_cut && request.model_type.is_some_and(transformers::loads_experts_one_by_one);
        Ok(Taken {
            cut: is_cut.then(|| Cut::of(request.table, info)).flatten().map(Box::new),
            source,
            rule: Some((index, rule)),
            block: self.block(name)?,
            shape_read: ShapeRead {
                columns: read.columns || self.columns_read.has(key),
                rows: read.rows || self.rows_read.has(key),
            },
            overflows_fp8: self.overflows_fp8.has(key),
            is_token_table: false,
        })
    }

    /// A recipe that is named is obeyed, unless it is for a text encoder and says nothing of the table.
    fn takes_as_token_table(&self, key: &str, source: &Readable, refusal: &Reason) -> bool {
        let request = self.request;
        let is_open =
            request.options.recipe.is_none() || (request.gains_memory_only() && matches!(refusal, Reason::NotListed));
        request.token_table_format().is_some()
            && is_open
            && source.shape.len() == 2
            && request.comfyui.is_token_table(key)
    }

    /// How to read a weight, if what it is lets it be converted.
    fn source(&self, info: &TensorInfo, state: &'a State) -> Result<Readable, Reason<'a>> {
        let dequantizes = self.request.dequantizes();
        let source = match (state, Element::of_float(info.dtype())) {
            (State::Quantized(layer), _) => layer.readable.clone(),
            (State::Plain, None) => return Err(Reason::NotFloat(info.dtype())),
            (State::Plain, Some(_)) if dequantizes => return Err(Reason::NotQuantized),
            (State::Plain, Some(element)) => Readable::plain(info, element),
            // The user must settle this doubt, but only if the recipe turns out to take the layer.
            (State::Unexplained(Evidence::ScaledFloats(_)), Some(element)) if !dequantizes => {
                Readable::plain(info, element)
            }
            (State::Foreign(_) | State::Unexplained(_), _) => return Err(Reason::Stored(state)),
        };
        if info.elements() == 0 { Err(Reason::Empty) } else { Ok(source) }
    }

    /// The first rule that takes the weight, or else the last refusal.
    fn rule(&self, name: &str, weight: &Weight, source: &Readable) -> Result<(usize, &'a Rule), Reason<'a>> {
        let mut refusal = Reason::NotListed;
        for (index, (rule, (patterns, except))) in self.request.model.recipe.layers.iter().zip(&self.rules).enumerate()
        {
            if patterns.matches(name) {
                refusal = match check_rule(rule, weight, source) {
                    Err(reason) => reason,
                    Ok(()) if except.matches(name) => Reason::Excepted,
                    Ok(()) => return Ok((index, rule)),
                };
            }
        }
        Err(refusal)
    }

    /// The weight's block and the size of its stack, unless that block is to stay.
    fn block(&self, name: &str) -> Result<Option<(usize, usize)>, Reason<'a>> {
        let Some((stack, number, _)) = text::split_block(name) else { return Ok(None) };
        let count = self.stacks.get(stack).copied().unwrap_or(number + 1);
        let (options, recipe) = (self.request.options, &self.request.model.recipe);
        match (options.keep_first.unwrap_or(recipe.keep_first), options.keep_last.unwrap_or(recipe.keep_last)) {
            (first, _) if number < first => Err(Reason::FirstBlocks(first)),
            (_, last) if count - number <= last => Err(Reason::LastBlocks(last)),
            _ => Ok(Some((number, count))),
        }
    }
}

/// Checks all of a rule but its patterns.
fn check_rule<'a>(rule: &'a Rule, weight: &Weight, source: &Readable) -> Result<(), Reason<'a>> {
    let shape = &source.shape;
    let (rows, width) = rows_and_width(&shape[shape.len().saturating_sub(2)..]);
    let quantized = weight.state.quantized();
    let dimensions_fit = match rule.take {
        Take::Matrix => shape.len() == 2 || source.is_bank,
        Take::Experts => shape.len() == 3 && (source.is_bank || quantized.is_none() || source.has_whole_ggml_rows()),
        Take::Tensor => true,
    };
    let marked = quantized.and_then(|layer| layer.marker_name());
    Err(match rule.marked.as_deref() {
        _ if !rule.bare && !weight.new_key.ends_with(".weight") => Reason::Bare,
        _ if !dimensions_fit || shape.len() < rule.min_dimensions => Reason::Dimensions(shape.len()),
        Some(wanted) if marked != Some(wanted) => Reason::NotMarked { wanted, marked },
        _ if shape.iter().product::<usize>() < rule.min_elements => Reason::FewElements(rule.min_elements),
        _ if rows.min(width) < rule.min_short_side => Reason::OneSideUnder(rule.min_short_side),
        _ if rows.max(width) < rule.min_long_side => Reason::BothSidesUnder(rule.min_long_side),
        _ => return Ok(()),
    })
}
