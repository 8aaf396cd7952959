//! Chooses formats from the options, the recipe and the target.

use super::Planner;
use crate::error::{Result, bail};
use crate::options::{Options, Target};
use crate::probe::{Probe, Sm};
use crate::recipe::Kind;
use crate::{Dialect, Format, text};

/// The GPU that will run the model.
pub(super) struct Machine {
    pub sm: Option<Sm>,
    /// Why there is none, if the probe found none.
    absence: Option<String>,
}

impl Machine {
    pub fn new<'p>(target: Option<Target>, probe: &dyn Fn() -> &'p Probe) -> Self {
        match target {
            Some(Target::Sm(sm)) => Self { sm: Some(sm), absence: None },
            Some(Target::None) => Self { sm: None, absence: None },
            None => Self { sm: probe().gpus.first().map(|gpu| gpu.sm), absence: probe().reason.clone() },
        }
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

impl Planner<'_> {
    pub(super) fn is_native(&self, format: Format) -> bool {
        // Naming a family, such as int8, allows its variants too.
        let allows = |named: &Format| *named == format || (*named, format) == (Format::Int8, Format::Int8Convrot);
        let is_allowed = self.options.native.as_ref().is_none_or(|native| native.iter().any(allows));
        is_allowed && self.machine.sm.is_some_and(|sm| sm.is_native(format))
    }

    /// Whether the consumer decodes this model's weights for each multiplication on any GPU.
    pub(super) fn gains_memory_only(&self) -> bool {
        self.model.recipe.kind == Kind::TextEncoder && self.dialect.is_comfy()
    }

    /// The formats that layers go to, most precise first. There are two only under a budget.
    pub(super) fn ladder(&self) -> Vec<Format> {
        if let Some(format) = self.format {
            return vec![format];
        }
        let usable = |formats: &[Format]| -> Vec<Format> {
            formats
                .iter()
                .copied()
                .filter(|&format| check_loadable(format, self.dialect, self.options).is_ok())
                .collect()
        };
        let mut preferences = usable(&self.model.recipe.formats);
        if preferences.is_empty() || self.dialect != Dialect::Comfy {
            preferences = usable(self.dialect.preferences());
        }
        let best = |bits: usize| {
            let of_size = || preferences.iter().copied().filter(|format| format.bits() == bits);
            let native = of_size().find(|&format| self.is_native(format));
            match self.gains_memory_only() {
                true if bits == 8 => of_size().next(),
                true => native.or(of_size().next()),
                false => native,
            }
        };
        // Four bits cost ten times the divergence, so they are for a budget, or where there is nothing else.
        let has_only_four_bits = preferences.iter().all(|format| format.bits() == 4);
        let four = best(4).filter(|_| self.options.budget.is_some() || has_only_four_bits);
        best(8).into_iter().chain(four).collect()
    }

    /// Why `auto` has no format to offer.
    pub(super) fn no_format_note(&self) -> String {
        let cause = match (&self.machine.sm, &self.machine.absence) {
            (Some(sm), _) => format!("none of the recipe's formats is native on {sm} with this software"),
            (None, Some(reason)) => format!("no GPU was found ({reason})"),
            (None, None) => "the target has no NVIDIA GPU".to_owned(),
        };
        format!(
            "nothing is converted, because {cause}. Set target to the GPU that will run the model, such as sm_120, or choose a format"
        )
    }
}
