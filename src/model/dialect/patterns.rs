//! The patterns by which a config tells the quantized layers from the others.
//!
//! A config targets the class `Linear`, because engines rename layers freely, leave some unnamed, and sometimes look
//! for exactly that target. The ignore list therefore carries all the information. Each pattern is as loose as
//! possible, so that it still matches an unquantized layer after renaming, and is checked to match no quantized layer.
//! A second format gets a group that targets its layers by the same kind of patterns, which take precedence over a
//! class.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::{HashMap, HashSet};
use once_cell::unsync::Lazy;

use super::fused::is_fused_name;
use super::last_part;
use super::layer_names::{ANY_EXPERT, HEAD, LayerNames, Place, last_two_parts};

/// The prefixes that engines add to a name or remove from it.
const WRAPPERS: [&str; 4] = ["model", "language_model", "transformer", "backbone"];
/// Any number of whole parts.
const ANY_PARTS: &str = r"(.*\.)?";

/// A way to single out a float layer, from the loosest to the strictest.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Pattern<'a> {
    /// Any name with this part.
    Word(&'a str),
    /// All of this block, in any tower.
    Block(&'a str, u32),
    /// In this block of any tower.
    InBlock(Ending<'a>, u32),
    /// This name, after any wrappers.
    Unwrapped(&'a str),
    Exact(&'a str),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Ending<'a> {
    stack: &'a str,
    text: &'a str,
    /// Whether other name components may come between the block's number and the text.
    is_loose: bool,
}

/// Matches every name outside the quantized layers' blocks. It covers what the file does not hold, such as a tied head.
fn everything_else(names: &LayerNames) -> String {
    let (mut blocks, mut places) = (BTreeMap::<_, BTreeSet<_>>::new(), BTreeSet::new());
    for name in &names.quantized {
        match Place::of(name) {
            Some(place) => blocks.entry(place.stack).or_default().insert(place.number),
            None => places.insert(regex(last_two_parts(name))),
        };
    }
    places.extend(blocks.iter().map(|(stack, numbers)| format!(r"{}\.({})", regex(stack), numbers_regex(numbers))));
    format!(r"re:(?!{ANY_PARTS}({})(\.|$)).+", Vec::from_iter(places).join("|"))
}

/// compressed-tensors' `ignore`.
pub(super) fn ignore(names: &LayerNames) -> Vec<String> {
    let mut patterns = regexes(names);
    patterns.insert(everything_else(names));
    // Some readers look for the head by its plain name.
    patterns
        .extend(names.float.get(HEAD).filter(|_| !names.quantized.iter().any(|name| name.ends_with(HEAD))).cloned());
    patterns.into_iter().collect()
}

/// The `targets` of a config group.
pub(super) fn targets(names: &LayerNames) -> Vec<String> {
    // transformers takes any group with this word in a target for that of the stacked experts, even for shared experts.
    let word = if names.float.iter().any(|name| name.contains(ANY_EXPERT)) { "experts" } else { "expert[s]" };
    regexes(names).iter().map(|pattern| pattern.replace("experts", word)).collect()
}

/// Matches the float layers. The result is sorted, since the order of a table changes as it is converted, and the
/// config should not.
fn regexes(names: &LayerNames) -> BTreeSet<String> {
    let (mut in_blocks, mut others) = (HashMap::<_, BTreeSet<_>>::default(), BTreeSet::new());
    let mut whole_blocks: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
    for_each_float(names, true, |_, pattern| match pattern {
        Pattern::Block(stack, number) => drop(whole_blocks.entry(stack).or_default().insert(number)),
        Pattern::InBlock(ending, number) => drop(in_blocks.entry(ending).or_default().insert(number)),
        Pattern::Word(word) => drop(others.insert(format!(r"re:{ANY_PARTS}{}(\..*)?$", regex(word)))),
        Pattern::Unwrapped(name) => drop(others.insert(format!(r"re:(({})\.)*{}$", WRAPPERS.join("|"), regex(name)))),
        Pattern::Exact(name) => drop(others.insert(format!("re:{}$", regex(name)))),
    });
    let whole = |(stack, numbers)| format!(r"re:{ANY_PARTS}{}\.({})\..*", regex(stack), numbers_regex(&numbers));
    others.extend(whole_blocks.into_iter().map(whole).chain(ending_regexes(&in_blocks)));
    others
}

/// Returns ModelOpt's `exclude_modules`, as globs. ModelOpt has no targets, so every other layer counts as quantized.
pub(super) fn excluded_modules(names: &LayerNames) -> Vec<String> {
    /// SGLang excludes a layer whose glob ends in one of these from every block.
    const MATCHED_ANYWHERE: [&str; 4] = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"];
    let mut globs = BTreeSet::new();
    for_each_float(names, false, |name, pattern| {
        let end = if MATCHED_ANYWHERE.contains(&last_part(name)) { "*" } else { "" };
        let in_any_tower = |ending: String| {
            let has_no_tower = Place::of(name).is_some_and(|place| place.tower.is_empty());
            [format!("*.{ending}")].into_iter().chain(has_no_tower.then_some(ending))
        };
        match pattern {
            Pattern::Word(word) if word == last_part(name) => globs.extend([format!("*.{}", glob(word))]),
            Pattern::Word(word) => globs.extend([format!("{}.*", glob(word)), format!("*.{}.*", glob(word))]),
            Pattern::Block(stack, number) => globs.extend(in_any_tower(format!("{}.{number}.*", glob(stack)))),
            Pattern::InBlock(Ending { stack, text, .. }, number) => {
                globs.extend(in_any_tower(glob(&format!("{stack}.{number}.{text}")) + end));
            }
            Pattern::Unwrapped(_) | Pattern::Exact(_) => globs.extend([glob(name) + end]),
        }
        // ModelOpt's own export names these in full.
        globs.extend(Place::of(name).is_none().then(|| glob(name)));
    });
    globs.into_iter().collect()
}

/// Calls `visit` with each unquantized layer and the loosest patterns for it that match no quantized layer.
fn for_each_float<'a>(names: &'a LayerNames, may_be_loose: bool, mut visit: impl FnMut(&'a str, Pattern<'a>)) {
    let words: HashSet<&str> = names.quantized.iter().flat_map(|name| name.split('.')).filter(is_word).collect();
    let is_foreign = |word: &&str| is_word(word) && !words.contains(word) && !WRAPPERS.contains(word);
    let taken = Lazy::new(|| names.quantized.iter().flat_map(|name| patterns_matching(name)).collect::<HashSet<_>>());
    for name in &names.float {
        let place = Place::of(name);
        let in_block = || {
            let nested = place.and_then(|place| place.with_parent(name)).filter(|_| may_be_loose);
            let choices = place.into_iter().chain(nested).flat_map(|place @ Place { stack, number, rest, .. }| {
                let ending = |text, is_loose| Pattern::InBlock(Ending { stack, text, is_loose }, number);
                let [leaf, whole] = [place.leaf(), rest].map(|text| may_be_loose.then(|| ending(text, true)));
                [Some(Pattern::Block(stack, number)), leaf, whole, Some(ending(rest, false))]
            });
            choices.flatten().find(|pattern| !taken.contains(pattern))
        };
        let Some(first) = name.split('.').find(is_foreign) else {
            let unwrapped = || Some(Pattern::Unwrapped(unwrapped(name))).filter(|pattern| !taken.contains(pattern));
            visit(name, in_block().or_else(unwrapped).unwrap_or(Pattern::Exact(name)));
            continue;
        };
        // An engine may rename one component of a tower's name, but is unlikely to rename all of them.
        let of_tower = place.into_iter().flat_map(|place| place.tower.split('.')).filter(is_foreign);
        // A fused layer may have a different parent than its parts.
        let fused = Some(last_part(name)).filter(|word| is_fused_name(word) && is_foreign(word));
        of_tower.chain([first]).chain(fused).for_each(|word| visit(name, Pattern::Word(word)));
        // It may also rename a layer's parent within a block, as vLLM does with LFM2's `conv`.
        let is_parent =
            place.is_some_and(|place| place.rest.split_once('.').is_some_and(|(parent, _)| parent == first));
        (may_be_loose && is_parent).then(in_block).flatten().into_iter().for_each(|pattern| visit(name, pattern));
    }
}

/// Returns every pattern, except `Word`, that could be chosen for another layer and would also match this one.
fn patterns_matching(name: &str) -> impl Iterator<Item = Pattern<'_>> {
    const MAX_PARTS: usize = 16;
    let places = Place::all(name).flat_map(|place| [Some(place), place.with_parent(name)]).flatten();
    let in_blocks = places.flat_map(|place @ Place { stack, number, rest, .. }| {
        let suffixes = rest.rmatch_indices('.').take(MAX_PARTS).map(|(dot, _)| &rest[dot + 1..]);
        let endings = suffixes.chain([place.leaf(), rest]).map(|text| (text, true)).chain([(rest, false)]);
        let in_block = endings.map(move |(text, is_loose)| Pattern::InBlock(Ending { stack, text, is_loose }, number));
        in_block.chain([Pattern::Block(stack, number)])
    });
    in_blocks.chain([Pattern::Unwrapped(unwrapped(name))])
}

fn is_word(part: &&str) -> bool {
    *part != ANY_EXPERT && !part.bytes().all(|byte| byte.is_ascii_digit())
}

fn unwrapped(mut name: &str) -> &str {
    while let Some((_, rest)) = name.split_once('.').filter(|(first, _)| WRAPPERS.contains(first)) {
        name = rest;
    }
    name
}

/// Builds one regex for each set of endings that occur in the same blocks.
fn ending_regexes(blocks: &HashMap<Ending, BTreeSet<u32>>) -> impl Iterator<Item = String> {
    let mut by_blocks: BTreeMap<_, BTreeSet<String>> = BTreeMap::new();
    for (ending, numbers) in blocks {
        by_blocks.entry((ending.stack, numbers, ending.is_loose)).or_default().insert(regex(ending.text));
    }
    by_blocks.into_iter().map(|((stack, numbers, is_loose), texts)| {
        let (between, texts) = (if is_loose { ANY_PARTS } else { "" }, Vec::from_iter(texts).join("|"));
        format!(r"re:{ANY_PARTS}{}\.({})\.{between}({texts})$", regex(stack), numbers_regex(numbers))
    })
}

/// `[0-9]|1[0-9]|2[0-3]` for 0 to 23.
fn numbers_regex(numbers: &BTreeSet<u32>) -> String {
    let decade = |numbers: &[u32]| {
        let tens = if numbers[0] < 10 { String::new() } else { (numbers[0] / 10).to_string() };
        let (first, last) = (numbers[0] % 10, numbers[numbers.len() - 1] % 10);
        match numbers.len() {
            1 => format!("{tens}{first}"),
            count if count as u32 == last - first + 1 => format!("{tens}[{first}-{last}]"),
            _ => format!("{tens}[{}]", numbers.iter().map(|number| (number % 10).to_string()).collect::<String>()),
        }
    };
    Vec::from_iter(numbers.iter().copied()).chunk_by(|a, b| a / 10 == b / 10).map(decade).collect::<Vec<_>>().join("|")
}

fn regex(text: &str) -> String {
    regex_syntax::escape(text).replace(ANY_EXPERT, r"\d+")
}

fn glob(text: &str) -> String {
    globset::escape(text).replace(ANY_EXPERT, "*")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(quantized: &[&str], float: &[&str]) -> LayerNames {
        let mut names = LayerNames::default();
        for (layers, is_quantized) in [(quantized, true), (float, false)] {
            layers.iter().for_each(|layer| assert!(names.add(&format!("{layer}.weight"), is_quantized)));
        }
        names.add_tied_head();
        names.with_aliases(|_, _| None)
    }

    #[test]
    fn block_numbers_are_listed_by_tens() {
        assert_eq!(numbers_regex(&(0..24).collect()), "[0-9]|1[0-9]|2[0-3]");
        assert_eq!(numbers_regex(&[1, 3, 4, 10, 107, 108].into()), "[134]|10|10[7-8]");
    }

    /// Returns the ignore list without the patterns for the head and for everything outside the quantized blocks.
    fn ignored_by_name(names: &LayerNames) -> Vec<String> {
        ignore(names)
            .into_iter()
            .filter(|pattern| !pattern.contains(HEAD) && *pattern != everything_else(names))
            .collect()
    }

    #[test]
    fn a_tower_is_ignored_by_its_own_words() {
        let names = names(&["model.layers.0.mlp.fc2"], &["model.vision.encoder.layers.0.mlp.fc2"]);
        assert_eq!(everything_else(&names), r"re:(?!(.*\.)?(layers\.(0))(\.|$)).+");
        assert_eq!(ignored_by_name(&names), [r"re:(.*\.)?encoder(\..*)?$", r"re:(.*\.)?vision(\..*)?$"]);
    }

    #[test]
    fn a_block_is_told_from_its_namesake_by_its_tower() {
        let quantized = ["model.encoder.layers.0.fc1", "model.decoder.layers.0.fc2"];
        let names = names(&quantized, &["model.decoder.layers.0.fc1"]);
        assert_eq!(ignored_by_name(&names), [r"re:(.*\.)?decoder\.layers\.(0)\.(.*\.)?(fc1|fc13)$"]);
    }

    #[test]
    fn a_layer_that_ends_like_a_quantized_one_is_named_in_full() {
        let names = names(&["layer.0.attention.output.dense"], &["layer.0.output.dense"]);
        assert_eq!(ignored_by_name(&names), [r"re:(.*\.)?layer\.(0)\.(output\.dense)$"]);
    }
}
