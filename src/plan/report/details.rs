//! The lists of layers, which a report shows on request.

use indexmap::IndexMap;

use super::{OutputError, Report};
use crate::support::text;

impl Report {
    /// Returns three paragraphs of lines: the recipe, the decision on each layer, and the measured errors.
    pub(super) fn details(&self) -> [Vec<String>; 3] {
        let mut general = vec![format!("Recipe: {}. Dialect: {}.", self.recipe, self.dialect)];
        general.extend(self.error.iter().map(|error| {
            format!("The largest weight error is {}, in {}.", text::percent(error.worst), error.worst_layer)
        }));
        [general, self.layer_lists(), self.output_errors()]
    }

    /// The expected errors of the calibrated layers, the largest first.
    fn output_errors(&self) -> Vec<String> {
        let mut layers: Vec<_> =
            self.layers.iter().filter_map(|layer| Some((layer.output_error?, &layer.name))).collect();
        layers.sort_by(|a, b| b.0.guided.total_cmp(&a.0.guided));
        let heading = (!layers.is_empty()).then(|| {
            "Expected output error of each layer on the recorded inputs, without and with calibration:".to_owned()
        });
        let row = |(OutputError { plain, guided }, name)| format!("    {plain:.4}  {guided:.4}  {name}");
        heading.into_iter().chain(layers.into_iter().map(row)).collect()
    }

    /// The layers, by what becomes of them and why.
    fn layer_lists(&self) -> Vec<String> {
        let mut decisions: IndexMap<_, Vec<&str>> = IndexMap::new();
        for layer in &self.layers {
            decisions.entry((layer.format, layer.reason.as_str())).or_default().push(&layer.name);
        }
        decisions.sort_by(|a, _, b, _| a.0.is_none().cmp(&b.0.is_none()));
        let mut lines = Vec::new();
        for ((format, reason), names) in decisions {
            let outcome = format.map_or("unchanged".to_owned(), |format| format!("converted to {format}"));
            lines.push(format!("{} {outcome}: {reason}", text::count(names.len(), "layer")));
            lines.extend(abbreviate(&names).into_iter().map(|name| format!("    {name}")));
        }
        lines
    }
}

/// Merges names that differ in their block number: `blocks.{0-1,47-49}.mlp.fc1.weight`.
fn abbreviate(names: &[&str]) -> Vec<String> {
    const MAX_LINES: usize = 40;
    let mut families: IndexMap<_, Vec<usize>> = IndexMap::new();
    for &name in names {
        match text::split_block(name) {
            Some((stack, number, rest)) => families.entry((stack, rest)).or_default().push(number),
            None => drop(families.entry((name, "")).or_default()),
        }
    }
    let more = families.len().checked_sub(MAX_LINES + 1).map(|more| format!("... and {} more", more + 1));
    let line = |((stack, rest), mut numbers): ((&str, &str), Vec<usize>)| {
        numbers.sort_unstable();
        let span = |run: &[usize]| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => text::list(run),
        };
        let spans = numbers.chunk_by(|a, b| a + 1 == *b).map(span).collect::<Vec<_>>().join(",");
        if numbers.len() > 1 { format!("{stack}{{{spans}}}{rest}") } else { format!("{stack}{spans}{rest}") }
    };
    families.into_iter().take(MAX_LINES).map(line).chain(more).collect()
}
