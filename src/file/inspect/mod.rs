//! Summarizes a file's contents, and finds the faults that would make it load incorrectly.

mod compare;
mod decode;
mod experts;
mod loading;
mod renamed;
mod values;

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use foldhash::HashSet;
use serde::Serialize;

use super::checkpoint::Checkpoint;
use super::incomplete::{Gap, Sampling};
use crate::format::Format;
use crate::model::dialect::Fault;
use crate::model::profile::{self, Profile};
use crate::model::survey::Survey;
use crate::run::{Hooks, Meter};
use crate::support::error::{Result, printable};
use crate::support::message::{self, Code};
use crate::support::text;
use compare::{LayerError, compare};

type Surveyed<'a> = (&'a Checkpoint, &'a Survey<'a>);

/// What a file holds, and what is wrong with it.
#[derive(Debug, Serialize)]
pub struct Inspection {
    tensors: usize,
    bytes: u64,
    /// The number of quantized layers in each format.
    formats: BTreeMap<String, usize>,
    dtypes: BTreeMap<String, DtypeTotal>,
    faults: Vec<Fault>,
    /// What could not be checked, and what is wrong for some loaders only.
    warnings: Vec<String>,
    /// The code of each warning, in the same order.
    warning_codes: Vec<Code>,
    /// With a source: each layer's relative L2 error, worst first.
    errors: Vec<LayerError>,
    /// Set if the file is a valid profile rather than a model.
    #[serde(skip_serializing_if = "Option::is_none")]
    profile: Option<ProfileSize>,
}

#[derive(Debug, Serialize)]
struct ProfileSize {
    layers: usize,
    /// The median number of tokens per layer.
    tokens: u64,
}

#[derive(Debug, Default, Serialize)]
struct DtypeTotal {
    tensors: usize,
    bytes: u64,
}

/// Inspects a safetensors file, a shard index, or a folder of shards. With `against`, the model
/// that it was made from, it also measures each quantized layer's error.
pub fn inspect_file(input: &Path, against: Option<&Path>, hooks: &mut dyn Hooks) -> Result<Inspection> {
    let file = Checkpoint::open(input)?;
    let source = against.map(|path| Checkpoint::open(path)?.complete()).transpose()?;
    let (mut formats, mut dtypes) = (BTreeMap::new(), BTreeMap::new());
    for info in file.table.infos() {
        let total: &mut DtypeTotal = dtypes.entry(info.dtype().to_string()).or_default();
        (total.tensors, total.bytes) = (total.tensors + 1, total.bytes + info.byte_len() as u64);
    }
    let (tensors, bytes) = (file.table.len(), file.table.byte_len());
    if let Some(path) = file.weight_files().next().filter(|_| profile::is_profile(&file.table.metadata)) {
        let profile = Profile::open_with(path, std::convert::identity)
            .map(|profile| ProfileSize { layers: profile.layers(), tokens: profile.tokens() });
        let faults = Vec::from_iter(
            profile.as_ref().err().map(|failure| Fault::new("profile", Code::InvalidProfile.message(failure))),
        );
        let (warning_codes, warnings) = message::split(profile.iter().filter_map(|size| profile::too_few(size.tokens)));
        return Ok(Inspection {
            tensors,
            bytes,
            formats,
            dtypes,
            faults,
            warnings,
            warning_codes,
            errors: Vec::new(),
            profile: profile.ok(),
        });
    }
    let survey = survey_of(&file)?;
    survey.layers().for_each(|(_, state)| *formats.entry(state.label()).or_default() += 1);

    let model = (&file, &survey);
    let mut meter = Meter { hooks, done: 0, total: if source.is_some() { 2 * bytes } else { bytes } };
    let mut of_values = values::faults(model, source.is_some(), &mut meter)?;
    let errors = match &source {
        Some(source) => compare(model, (source, &survey_of(source)?), &mut of_values, &mut meter)?,
        None => Vec::new(),
    };
    let compared: HashSet<&str> = errors.iter().map(|layer| layer.name.as_str()).collect();
    let (of_loading, mut warnings) = loading::check(model, |key| compared.contains(key))?;
    if file.is_saved_modules {
        let is_unmatched = |fault: &mut Fault| matches!(fault.code, Code::NotInSource | Code::MissingTensor);
        let unmatched: Vec<_> = of_values.extract_if(.., is_unmatched).collect();
        warnings.extend(text::name_layers(unmatched.iter().map(|fault| fault.name.as_str())).map(|names| {
            Code::NotInSource.message(format!(
                "The comparison left out {names}, which only the file or only the source has. This is normal if \
                 transformers splits, joins or drops such tensors as it loads the model."
            ))
        }));
    }
    let gap = file.find_gap(Sampling::Dense)?.map(Gap::into_fault);
    let faults = gap.into_iter().chain(of_loading).chain(of_values).collect();
    let (warning_codes, warnings) = message::split(warnings);
    Ok(Inspection { tensors, bytes, formats, dtypes, faults, warnings, warning_codes, errors, profile: None })
}

fn survey_of(file: &Checkpoint) -> Result<Survey<'_>> {
    Survey::of(&file.table, &|name, start, len| file.peek(name, start, len), file.quantization_config.as_ref())
}

impl Inspection {
    /// Whether anything would load wrongly.
    pub fn has_faults(&self) -> bool {
        !self.faults.is_empty()
    }
}

impl fmt::Display for Inspection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines = vec![match (self.faults.len(), self.warnings.len()) {
            (0, 0) => "No faults found. The file is fine.".to_owned(),
            (0, warnings) => format!(
                "No faults found, but there {} {}.",
                if warnings == 1 { "is" } else { "are" },
                text::count(warnings, "warning")
            ),
            (faults, _) => {
                format!("{} found. The file may fail to load or give wrong results.", text::count(faults, "fault"))
            }
        }];
        lines.extend(self.faults.iter().map(|fault| format!("  {}: {}", fault.name, fault.message)));
        lines.extend(self.warnings.iter().map(|warning| format!("Warning: {warning}")));
        lines.push(format!("{}, {}", text::count(self.tensors, "tensor"), text::size(self.bytes)));
        let dtype = |(dtype, total): (&String, &DtypeTotal)| {
            format!("  {dtype:<14}{:>8}{:>12}", total.tensors, text::size(total.bytes))
        };
        lines.extend(self.dtypes.iter().map(dtype));
        lines.push(match self.profile {
            Some(ProfileSize { layers, tokens }) => {
                format!(
                    "This is a profile of {}, with {tokens} tokens for a typical layer",
                    text::count(layers, "layer")
                )
            }
            None => text::count(self.formats.values().sum(), "quantized layer"),
        });
        lines.extend(self.formats.iter().map(|(format, layers)| format!("  {format:<14}{layers:>8}")));
        if let Some(median) = self.errors.get(self.errors.len() / 2) {
            const SHOWN: usize = 5;
            let usual = median.format.parse::<Format>().ok().filter(|format| !format.is_float());
            let usual = usual.map(|it| format!(" ({} is usual for {it})", text::percent(it.traits().typical_error)));
            lines.push(format!(
                "A typical layer differs from the source by {}{}. The largest differences:",
                text::percent(median.error),
                usual.unwrap_or_default()
            ));
            let shown = self.errors.iter().take(if f.alternate() { usize::MAX } else { SHOWN });
            lines.extend(shown.map(|it| format!("  {:>6}  {:<14}{}", text::percent(it.error), it.format, it.name)));
        }
        f.write_str(&lines.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n"))
    }
}
