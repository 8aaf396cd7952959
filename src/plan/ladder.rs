//! The formats that layers may go to, from the options, the recipe and the target.

use super::reason::Reason;
use super::request::Request;
use crate::engine as consumer;
use crate::format::{Element, Format};
use crate::model::dialect::{self, Dialect};
use crate::model::recipe::Rule;
use crate::options::{Budget, Options};
use crate::support::error::{Result, bail};
use crate::support::text;

/// These fit the widths that the preferred formats do not.
const LAST_RESORTS: [Format; 2] = [Format::Int8Convrot, Format::Int8];

/// What a budget goes down through once `loadable` lists it. W3A8 costs too much accuracy to come unasked.
const FURTHER_FORMATS: [Format; 3] = [Format::W6a8, Format::W5a8, Format::W4a8];

/// No card prefers these, but some software multiplies nothing else quickly.
const IF_MEASURED: [Format; 2] = [Format::Fp8, Format::Int8];

pub(super) struct Ladder {
    /// One for each width, the widest first. There are several only under a budget, and none if no format suits.
    pub rungs: Vec<Rung>,
    /// The rung of the token tables, and how many of the others come before it.
    tables: Option<(usize, Rung)>,
}

#[derive(Clone)]
pub(super) struct Rung {
    pub format: Format,
    /// Whether the caller or the recipe has fixed the format, so that it holds even where it is slow.
    pub is_fixed: bool,
    /// The next formats for a layer that misfits.
    pub others: Vec<Format>,
}

impl Rung {
    pub fn fixed(request: &Request, format: Format) -> Self {
        let is_other = |&other: &Format| other != format && !format.is_float() && !request.has_failed(other);
        let others = last_resorts(request).chain(dialect::next_types(format).iter().copied());
        Self { format, is_fixed: true, others: others.filter(is_other).collect() }
    }

    /// The rung that a rule's layers get in place of this one, if the rule has a say.
    pub fn under(&self, request: &Request, rule: &Rule) -> Result<Option<Self>, Reason<'static>> {
        let own = |format| Ok(Some(Self::fixed(request, format)));
        // A caller written for 0.1.0 reads only FP4 blocks, so ggml's own types are for one that has asked for any.
        let is_expected = |least: Format| {
            !least.is_ggmls() || self.format.is_ggmls() || request.writes_gguf() || request.options.lists(least)
        };
        match (rule.format, rule.at_least) {
            (Some(format), _) => own(format),
            (None, Some(least)) if !is_loadable(request, least) => Err(Reason::NeedsAtLeast(least)),
            (None, Some(least)) if least.bits() > self.format.bits() => {
                if is_expected(least) && !request.dialect.has_config() {
                    own(least)
                } else {
                    Err(Reason::NeedsAtLeast(least))
                }
            }
            (None, _) => Ok(None),
        }
    }
}

impl Ladder {
    pub fn new(request: &Request) -> Self {
        let rungs = match request.format {
            Some(format) => vec![Rung::fixed(request, format)],
            None => automatic_rungs(request),
        };
        // Token tables go to INT8 before any layer goes below 8 bits, which costs more accuracy. But if `loadable` names
        // no release and no grouped format they go last, so that a budget which 0.1.0 met gives the same model.
        let options = request.options;
        let is_newer_caller = options.comfyui.is_some() || FURTHER_FORMATS.iter().any(|&format| options.lists(format));
        let place = rungs.iter().take_while(|rung| rung.format.bits() >= 8 || !is_newer_caller).count();
        let tables =
            request.token_table_format().map(|format| (place, Rung { format, is_fixed: false, others: Vec::new() }));
        Self { rungs, tables }
    }

    pub fn first(&self) -> Option<Format> {
        self.rungs.first().map(|rung| rung.format)
    }

    /// Each rung in the order in which a budget uses them, and whether it is that of the token tables.
    pub fn descent(&self) -> Vec<(&Rung, bool)> {
        let mut rungs: Vec<_> = self.rungs.iter().map(|rung| (rung, false)).collect();
        self.tables.iter().for_each(|(place, rung)| rungs.insert(*place, (rung, true)));
        rungs
    }
}

fn last_resorts(request: &Request) -> impl Iterator<Item = Format> {
    LAST_RESORTS.into_iter().filter(|_| request.dialect == Dialect::Comfy)
}

fn is_loadable(request: &Request, format: Format) -> bool {
    check_loadable(format, request.dialect, request.options).is_ok()
}

/// The formats that `auto` may use. Of those with one width, the earlier is the better.
fn preferences(request: &Request) -> Vec<Format> {
    let mut formats = request.model.recipe.formats.clone();
    if !formats.iter().any(|&format| is_loadable(request, format)) || request.dialect != Dialect::Comfy {
        formats = request.dialect.preferences().to_vec();
    }
    // A recipe that stops at 8 bits means to.
    let narrowest = formats.iter().map(|format| format.bits()).min().unwrap_or(8);
    if request.options.measured.is_some()
        && !request.model.recipe.has_users_formats()
        && formats.iter().any(|format| format.bits() == 8)
    {
        let more =
            IF_MEASURED.into_iter().filter(|format| request.dialect == Dialect::Comfy && !formats.contains(format));
        formats.extend(more.collect::<Vec<_>>());
    }
    for format in FURTHER_FORMATS {
        if request.options.lists(format) && format.bits() >= narrowest && !formats.contains(&format) {
            // INT4 rounds the activations to 4 bits too, and has several times the divergence of W4A8.
            let before = formats.iter().position(|&other| other == Format::Int4Convrot);
            formats.insert(before.unwrap_or(formats.len()), format);
        }
    }
    formats
}

fn automatic_rungs(request: &Request) -> Vec<Rung> {
    let mut preferences = preferences(request);
    let rungs = rungs_of(request, &preferences, request.gains_memory_only());
    let has_budget = request.options.budget.is_some_and(|budget| budget != Budget::Gpu || request.sm.is_some());
    if !rungs.is_empty() || !has_budget {
        return rungs;
    }
    // No format has a kernel on the target, but a budget asks only for a size. The integer formats are decoded on any
    // device, and are the most accurate at each width.
    preferences.sort_by_key(|format| format.traits().element != Element::I8);
    rungs_of(request, &preferences, true)
}

/// With `is_for_size`, a format needs no kernel on the target.
fn rungs_of(request: &Request, preferences: &[Format], is_for_size: bool) -> Vec<Rung> {
    let is_loadable = |format: &Format| is_loadable(request, *format);
    let runs = |format: &Format| {
        request.software_allows(*format) && request.sm.is_some_and(|sm| consumer::has_kernel(sm, *format))
    };
    let rung = |bits: usize| {
        let of_size = || preferences.iter().copied().filter(|format| format.bits() == bits);
        if let Some(measured) = &request.options.measured {
            let ranked = super::measured::ranked(request, measured, of_size().filter(is_loadable));
            let (&format, others) = ranked.split_first()?;
            let others = others.iter().copied().filter(|_| request.dialect.mixes_formats()).collect();
            return Some(Rung { format, is_fixed: false, others });
        }
        let (any, running) = (of_size().find(is_loadable), of_size().filter(is_loadable).find(runs));
        let format = match is_for_size {
            true if bits == 8 => any,
            true => running.or(any),
            false => running,
        }?;
        let suits = |other: &Format| {
            let is_written = request.dialect.mixes_formats() && request.dialect.formats().contains(other);
            is_written && *other != format && other.bits() == bits && (is_for_size || runs(other))
        };
        Some(Rung { format, is_fixed: false, others: of_size().chain(last_resorts(request)).filter(suits).collect() })
    };
    // Each bit less doubles the error, so the narrow formats are for a budget, or where there is nothing else.
    let widest = preferences.iter().copied().filter(is_loadable).map(Format::bits).max().unwrap_or(8).min(8);
    let narrowest = if request.options.budget.is_some() { 1 } else { widest };
    (narrowest..=widest).rev().filter_map(rung).collect()
}

/// Refuses a format that its consumer would not load.
pub(super) fn check_loadable(format: Format, dialect: Dialect, options: &Options) -> Result<()> {
    if format.is_float() {
        return Ok(());
    }
    let can_be_calibrated = dialect.has_calibrated(format) && options.profile.is_some();
    if !dialect.formats().contains(&format) && !can_be_calibrated {
        let works = text::list(dialect.formats());
        if dialect.has_calibrated(format) {
            bail!(
                Unsupported,
                "in the {dialect} dialect, {format} needs a profile for its input scales. The formats that work without: {works}"
            );
        }
        let caveat = if dialect == Dialect::Ggml { " (nvfp4 in memory only)" } else { "" };
        bail!(
            Unsupported,
            "no consumer loads {format} in the {dialect} dialect. The formats that work there{caveat}: {works}"
        );
    }
    match &options.loadable {
        Some(loadable) if !loadable.contains(&format) => {
            bail!(Unsupported, "this loader cannot load {format}. It loads: {}", text::list(loadable))
        }
        _ => Ok(()),
    }
}
