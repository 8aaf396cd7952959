//! Determines which tensors a recipe selects, and why it skips each of the others.

use foldhash::{HashMap, HashMapExt};

use super::planner::Planner;
use crate::engine::{Engine, Layer, Purpose, Reason, Request, Selection, Weight};
use crate::format::{Element, Packing};
use crate::model::dialect::{Evidence, Readable, State, rows_and_width};
use crate::model::recipe::{Matcher, Rule, Take};
use crate::options::LayerKind;
use crate::support::error::{Result, error};
use crate::support::text;
use crate::table::TensorInfo;

/// Returns every matrix, and every other tensor that is selected or has an unknown layout. Also returns a message for
/// each `include` or `exclude` pattern that matches none of them.
pub(super) fn select<'a>(planner: &Planner<'a>) -> Result<(Vec<Layer<'a>>, Vec<String>)> {
    let (request, selector) = (planner.request, Selector::new(planner)?);
    let mut include = Filter::new("include", &request.options.include)?;
    let mut exclude = Filter::new("exclude", &request.options.exclude)?;
    let mut selected = Vec::with_capacity(request.table.len());
    for info in request.table.infos().filter(|info| request.survey.stands_alone(info.name())) {
        let key = info.name();
        let mut weight = Weight { key, new_key: planner.new_key(key), state: request.survey.state(key) };
        let mut selection =
            if planner.is_dropped(key) { Err(Reason::Dropped) } else { selector.select(info, &mut weight) };
        let is_stacked = info.shape().len() == 3 && (!weight.state.is_plain() || key.contains("expert"));
        // If the output is another kind of file, it cannot store the input's layouts, so even a quantized norm needs a
        // decision.
        let can_be_unchanged =
            weight.state.is_understood() && (weight.state.is_plain() || !request.changes_container());
        let is_for_budget = matches!(selection, Err(Reason::NeedsBudget));
        if selection.is_err() && info.shape().len() != 2 && !is_stacked && !is_for_budget && can_be_unchanged {
            continue;
        }
        let names = || [&*weight.new_key].into_iter().chain(request.aliases(key).iter().map(String::as_str));
        let is_included = include.matches(names()) || include.patterns.is_empty();
        if exclude.matches(names()) {
            selection = selection.and(Err(Reason::Excluded));
        } else if !is_included {
            selection = selection.and(Err(Reason::NotIncluded));
        }
        if let (Ok(_), State::Unexplained(evidence)) = (&selection, weight.state) {
            return Err(error!(
                Unsupported,
                "{evidence}. Remove the scale if it is already applied, and otherwise multiply it in first. Or exclude the layer"
            )
            .in_tensor(key));
        }
        selected.push(Layer { weight, selection });
    }
    Ok((selected, include.unmatched_messages().chain(exclude.unmatched_messages()).collect()))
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

    fn matches<'k>(&mut self, keys: impl Iterator<Item = &'k str>) -> bool {
        let matching: Vec<_> = keys.flat_map(|key| self.matcher.matching(key)).collect();
        matching.iter().for_each(|&index| self.matched[index] = true);
        !matching.is_empty()
    }

    fn unmatched_messages(&self) -> impl Iterator<Item = String> {
        let unmatched = self.patterns.iter().zip(&self.matched).filter(|&(_, &matched)| !matched);
        unmatched.map(|(pattern, _)| {
            format!(
                "The {} pattern '{pattern}' matches no layer. Patterns are globs, such as blocks.*.mlp.",
                self.option
            )
        })
    }
}

/// The recipe with its patterns compiled.
struct Selector<'a> {
    request: &'a Request<'a>,
    engine: &'a dyn Engine,
    /// Each rule's `match` and `except`.
    rules: Vec<(Matcher, Matcher)>,
    /// The number of blocks in each stack.
    stacks: HashMap<&'a str, usize>,
}

impl<'a> Selector<'a> {
    fn new(&Planner { request, engine, .. }: &Planner<'a>) -> Result<Self> {
        let mut stacks = HashMap::new();
        for (stack, number, _) in request.table.names().filter_map(|key| text::split_block(request.relative(key)?)) {
            stacks.entry(stack).and_modify(|count: &mut usize| *count = (number + 1).max(*count)).or_insert(number + 1);
        }
        Ok(Self { request, engine, rules: request.model.recipe.compile_rules()?, stacks })
    }

    fn select(&self, info: &TensorInfo, weight: &mut Weight<'a>) -> Result<Selection<'a>, Reason<'a>> {
        let request = self.request;
        if let Some(reason) = request.options.held.get(weight.key) {
            return Err(Reason::Held(reason));
        }
        let mut selection = Selection::without_rule(self.source(info, weight.state)?);
        if request.dequantizes() {
            return Ok(selection);
        }
        if let Some(view) = self.engine.view(info).filter(|_| weight.state.is_plain()) {
            let (rows, width) = rows_and_width(&view.shape);
            let source = Readable::new(Packing { rows, width, ..selection.source.packing }, &view.shape);
            let is_stacked = view.kind == LayerKind::Experts && view.shape.len() == 3;
            (selection.kind, selection.source) = (view.kind, if is_stacked { source.into_stacked() } else { source });
            if !weight.new_key.ends_with(".weight") {
                weight.new_key += ".weight";
            }
        }
        let key = &*weight.new_key;
        let name = request.relative(key).ok_or(Reason::OutsidePrefix(&request.model.prefix))?;
        let rule = if selection.kind.needs_budget() {
            Err(Reason::NeedsBudget)
        } else {
            self.rule(name, weight, &selection.source)
        };
        match rule {
            Ok((index, rule)) => {
                if rule.take == Take::Experts && !selection.source.is_stacked {
                    selection.source = selection.source.into_stacked();
                }
                selection.rule = Some((index, rule));
            }
            Err(skip_reason) => selection.kind = self.kind_for_budget(key, &selection, skip_reason)?,
        }
        selection.full_precision_in = request.options.full_precision.get(weight.key).copied();
        self.engine.select(weight, &mut selection)?;
        Ok(Selection { block: self.block(name, selection.rule)?, ..selection })
    }

    /// Returns the kind of a layer that no rule selects, if a budget may quantize it. A requested recipe prevents that,
    /// unless the model is quantized only for size and the recipe does not mention `key`.
    fn kind_for_budget(
        &self,
        key: &str,
        selection: &Selection,
        skip_reason: Reason<'a>,
    ) -> Result<LayerKind, Reason<'a>> {
        let is_open = !self.request.obeys_recipe()
            || (self.engine.purpose() == Purpose::Size && matches!(skip_reason, Reason::NotListed));
        let has_budget = self.request.options.budget.is_some();
        match skip_reason {
            Reason::NeedsBudget if !is_open => Err(Reason::NotListed),
            Reason::NeedsBudget => {
                let kind = self.engine.kind_for_budget(key, selection).ok_or(Reason::NotListed)?;
                if has_budget { Ok(kind) } else { Err(skip_reason) }
            }
            _ if is_open && has_budget => self.engine.kind_for_budget(key, selection).ok_or(skip_reason),
            _ => Err(skip_reason),
        }
    }

    /// Returns how to read a weight, or why its dtype or layout prevents converting it.
    fn source(&self, info: &TensorInfo, state: &'a State) -> Result<Readable, Reason<'a>> {
        let dequantizes = self.request.dequantizes();
        let source = match (state, Element::of_float(info.dtype())) {
            (State::Quantized(layer), _) => layer.readable.clone(),
            (State::Plain, None) => return Err(Reason::NotFloat(info.dtype())),
            (State::Plain, Some(_)) if dequantizes => return Err(Reason::NotQuantized),
            (State::Plain, Some(element)) => Readable::plain(info, element),
            // This ambiguity is an error, but only if the recipe turns out to select the layer.
            (State::Unexplained(Evidence::ScaledFloats(_)), Some(element)) if !dequantizes => {
                Readable::plain(info, element)
            }
            (State::Foreign(_) | State::Unexplained(_), _) => return Err(Reason::Stored(state)),
        };
        if info.elements() == 0 { Err(Reason::Empty) } else { Ok(source) }
    }

    /// Returns the first rule that selects the weight, or else the reason from the last rule that matched its name.
    fn rule(&self, name: &str, weight: &Weight, source: &Readable) -> Result<(usize, &'a Rule), Reason<'a>> {
        let mut skip_reason = Reason::NotListed;
        for (index, (rule, (patterns, except))) in self.request.model.recipe.layers.iter().zip(&self.rules).enumerate()
        {
            if patterns.matches(name) && (!rule.last_resort || self.request.options.budget.is_some()) {
                skip_reason = match check_rule(rule, weight, source) {
                    Err(reason) => reason,
                    Ok(()) if except.matches(name) => Reason::SkippedByRecipe,
                    Ok(()) => match self.block(name, Some((index, rule))) {
                        Ok(_) => return Ok((index, rule)),
                        Err(reason) => reason,
                    },
                };
            }
        }
        Err(skip_reason)
    }

    /// Returns the weight's block number and the size of its stack, or a reason if that block is skipped.
    fn block(&self, name: &str, rule: Option<(usize, &Rule)>) -> Result<Option<(usize, usize)>, Reason<'a>> {
        let Some((stack, number, _)) = text::split_block(name) else { return Ok(None) };
        let count = self.stacks.get(stack).copied().unwrap_or(number + 1);
        let (options, recipe) = (self.request.options, &self.request.model.recipe);
        let (first, last) =
            if rule.is_some_and(|(_, rule)| rule.last_resort) { (0, 0) } else { (recipe.keep_first, recipe.keep_last) };
        match (options.keep_first.unwrap_or(first), options.keep_last.unwrap_or(last)) {
            (first, _) if number < first => Err(Reason::FirstBlocks(first)),
            (_, last) if count - number <= last => Err(Reason::LastBlocks(last)),
            _ => Ok(Some((number, count))),
        }
    }
}

/// Checks all of a rule's conditions except its name patterns.
fn check_rule<'a>(rule: &'a Rule, weight: &Weight, source: &Readable) -> Result<(), Reason<'a>> {
    let shape = &source.shape;
    let (rows, width) = rows_and_width(&shape[shape.len().saturating_sub(2)..]);
    let quantized = weight.state.quantized();
    let dimensions_fit = match rule.take {
        Take::Matrix => shape.len() == 2 || source.is_stacked,
        Take::Experts => {
            shape.len() == 3 && (source.is_stacked || quantized.is_none() || source.has_whole_rows_of_blocks())
        }
        Take::Tensor => true,
    };
    let marked = quantized.and_then(|layer| layer.marker_name());
    Err(match rule.marked.as_deref() {
        _ if !rule.bare && !weight.new_key.ends_with(".weight") => Reason::NotALayer,
        _ if !dimensions_fit || shape.len() < rule.min_dimensions => Reason::Dimensions(shape.len()),
        Some(wanted) if marked != Some(wanted) => Reason::NotMarked { wanted, marked },
        _ if shape.iter().product::<usize>() < rule.min_elements => Reason::FewElements(rule.min_elements),
        _ if rows.min(width) < rule.min_short_side => Reason::OneSideUnder(rule.min_short_side),
        _ if rows.max(width) < rule.min_long_side => Reason::BothSidesUnder(rule.min_long_side),
        _ => return Ok(()),
    })
}
