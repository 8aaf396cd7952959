//! The formats that layers may go to, from the options, the recipe and the target.

use super::request::Request;
use crate::consumer;
use crate::dialect::Dialect;
use crate::error::{Result, bail};
use crate::format::Format;
use crate::options::Options;
use crate::text;

/// These fit the widths that the preferred formats do not.
const LAST_RESORTS: [Format; 2] = [Format::Int8Convrot, Format::Int8];

/// The most precise rung comes first. There are two only under a budget, and none if no format suits.
pub(super) struct Ladder {
    pub rungs: Vec<Rung>,
}

pub(super) struct Rung {
    pub format: Format,
    /// Whether the caller or the recipe has fixed the format, so that it holds even where it is slow.
    pub is_fixed: bool,
    /// The next formats for a layer that misfits.
    pub others: Vec<Format>,
}

impl Ladder {
    pub fn new(request: &Request) -> Self {
        let resorts = if request.dialect == Dialect::Comfy { &LAST_RESORTS[..] } else { &[] };
        if let Some(format) = request.format {
            let others = resorts.iter().copied().filter(|&other| other != format && !format.is_float()).collect();
            return Self { rungs: vec![Rung { format, is_fixed: true, others }] };
        }
        let is_loadable = |format: &Format| check_loadable(*format, request.dialect, request.options).is_ok();
        let mut preferences = request.model.recipe.formats.as_slice();
        if !preferences.iter().any(is_loadable) || request.dialect != Dialect::Comfy {
            preferences = request.dialect.preferences();
        }
        let runs = |format: &Format| {
            request.software_allows(*format) && request.sm.is_some_and(|sm| consumer::has_kernel(sm, *format))
        };
        let rung = |bits: usize| {
            let of_size = || preferences.iter().copied().filter(|format| format.bits() == bits);
            let (any, running) = (of_size().find(is_loadable), of_size().filter(is_loadable).find(runs));
            let format = match request.gains_memory_only() {
                true if bits == 8 => any,
                true => running.or(any),
                false => running,
            }?;
            let suits = |other: &Format| {
                let is_written = request.dialect.mixes_formats() && request.dialect.formats().contains(other);
                is_written && *other != format && other.bits() == bits && (request.gains_memory_only() || runs(other))
            };
            Some(Rung {
                format,
                is_fixed: false,
                others: of_size().chain(resorts.iter().copied()).filter(suits).collect(),
            })
        };
        // Four bits cost ten times the divergence, so they are for a budget, or where there is nothing else.
        let has_only_four_bits =
            preferences.iter().filter(|format| is_loadable(format)).all(|format| format.bits() == 4);
        let four = rung(4).filter(|_| request.options.budget.is_some() || has_only_four_bits);
        Self { rungs: rung(8).into_iter().chain(four).collect() }
    }

    pub fn first(&self) -> Option<Format> {
        self.rungs.first().map(|rung| rung.format)
    }
}

/// Refuses a format that its consumer would not load.
pub(super) fn check_loadable(format: Format, dialect: Dialect, options: &Options) -> Result<()> {
    if format.is_float() {
        return Ok(());
    }
    if !dialect.formats().contains(&format) {
        let works = text::list(dialect.formats());
        bail!(Unsupported, "no consumer loads {format} in the {dialect} dialect. The formats that work there: {works}");
    }
    match &options.loadable {
        Some(loadable) if !loadable.contains(&format) => {
            bail!(Unsupported, "this loader cannot load {format}. It loads: {}", text::list(loadable))
        }
        _ => Ok(()),
    }
}
