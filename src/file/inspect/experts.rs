//! Compares a source's stacked experts with the separate layers, or the transposed stack, that a conversion made.

use super::Surveyed;
use super::compare::{Comparison, differences};
use super::decode::{self, Opened};
use crate::format::accuracy::ErrorHistogram;
use crate::kernels::matrix::transpose::Transposer;
use crate::model::dialect::{self, Cut, Fault};
use crate::options::Options;
use crate::run::Meter;
use crate::run::operand::expert_layers;
use crate::support::error::Result;
use crate::support::message::Code;

pub(super) fn compare<'a>(
    (file, survey): Surveyed<'a>,
    (source, source_survey): Surveyed<'a>,
    found: &mut Comparison<'a>,
    meter: &mut Meter,
) -> Result<()> {
    let (names, mut transposer) = (survey.stored_names(), Transposer::new(Options::default().thread_count()));
    for stacked in source.table.infos().filter(|info| info.shape().len() == 3 && file.table.get(info.name()).is_none())
    {
        let is_plain = source_survey.state(stacked.name()).is_plain() && stacked.elements() > 0;
        if let Some(cut) = Cut::restacked(&source.table, stacked).filter(|_| is_plain)
            && let Some((key, ours)) = dialect::read_gpt_oss(&file.table, stacked.name())
            && ours.shape[..] == cut.output_shape()
        {
            let (opened, operands) = (Opened::new(file, key, &ours)?, source.operands(std::slice::from_ref(stacked))?);
            let mut tally = ErrorHistogram::default();
            for expert in 0..cut.experts {
                for layer in expert_layers(&operands[0], cut, expert, |part| part.to_vec(), &mut transposer)? {
                    let (theirs, rows) = (Opened::of_floats(layer, cut.shape)?, cut.shape[0]);
                    tally.merge(&differences(key, opened.expert_bands(expert, rows), theirs.bands(rows), meter)?);
                }
            }
            found.record(key, survey.state(key), tally.accuracy());
            found.matched.insert(stacked.name());
            found.cut_out.insert(key);
        }
        let Some(cut) = Cut::of(&source.table, stacked).filter(|_| is_plain) else { continue };
        let keys: Vec<_> = cut.keys(stacked.name()).collect();
        if keys.iter().all(|key| names.get("", key).is_none()) {
            continue;
        }
        found.matched.insert(stacked.name());
        let operands = source.operands(std::slice::from_ref(stacked))?;
        for (expert, keys) in keys.chunks(cut.layers.len()).enumerate() {
            let layers = expert_layers(&operands[0], cut, expert * keys.len(), |part| part.to_vec(), &mut transposer)?;
            for (key, theirs) in keys.iter().zip(layers) {
                let ours = names.get("", key).map(|info| (info, survey.state(info.name())));
                match ours.and_then(|(info, state)| Some((info.name(), state, decode::readable(info, state)?))) {
                    Some((key, state, ours)) if ours.shape[..] == cut.shape => {
                        let sides = [Opened::new(file, key, &ours)?, Opened::of_floats(theirs, cut.shape)?];
                        found.measure(key, state, &sides, cut.shape[0], meter)?;
                        found.cut_out.insert(key);
                    }
                    _ => found.faults.push(Fault::new(
                        key,
                        Code::MissingTensor.message("this expert is in the source, but missing from the file"),
                    )),
                }
            }
        }
    }
    Ok(())
}
