//! Compares weights that the file and its source arrange differently: stacked or split experts, and transposed or
//! flattened matrices.

use std::borrow::Cow;

use super::Surveyed;
use super::compare::{Comparison, differences};
use super::decode::{self, Opened};
use crate::format::Element;
use crate::format::accuracy::ErrorHistogram;
use crate::kernels::matrix::storage::Source;
use crate::kernels::matrix::transpose::Transposer;
use crate::model::dialect::{self, Cut, Fault, Readable, last_part, sibling};
use crate::options::Options;
use crate::run::Meter;
use crate::run::operand::{Data, Operand, expert_layers};
use crate::support::error::Result;
use crate::support::message::Code;
use crate::table::TensorInfo;

/// Where the source has the values of a weight.
enum Original<'a> {
    Whole {
        info: &'a TensorInfo,
        is_transposed: bool,
    },
    /// The layers of each expert in turn. Those of one expert are concatenated.
    Split(Vec<&'a TensorInfo>),
}

/// `source_key` returns the source's name for one of the file's keys.
pub(super) fn compare<'a>(
    model: Surveyed<'a>,
    source: Surveyed<'a>,
    source_key: &dyn Fn(&'a str) -> Cow<'a, str>,
    found: &mut Comparison<'a>,
    meter: &mut Meter,
) -> Result<()> {
    let (file, survey) = model;
    for info in source.0.table.infos().filter(|info| is_floats(source, info)) {
        if let Some(cut) = Cut::restacked(&source.0.table, info)
            && let Some((key, ours)) = dialect::read_gpt_oss(&file.table, info.name())
            && ours.shape[..] == cut.output_shape()
        {
            compare_rearranged(
                model,
                source,
                (key, &ours),
                Original::Whole { info, is_transposed: true },
                found,
                meter,
            )?;
        }
    }
    for info in file.table.infos().filter(|_| file.is_saved_modules) {
        let (key, state) = (info.name(), survey.state(info.name()));
        let ours = match decode::readable(info, state) {
            Some(ours) if state.has_module_view() => ours,
            // transformers stacks unquantized experts too.
            Some(ours) if ours.shape.len() == 3 && dialect::expert_stack_of(key).is_some() => ours.into_stacked(),
            _ => continue,
        };
        if let Some(original) = original_of_module(source, &source_key(key), &ours) {
            compare_rearranged(model, source, (key, &ours), original, found, meter)?;
        }
    }
    compare_split(model, source, found, meter)
}

fn is_floats((_, survey): Surveyed, info: &TensorInfo) -> bool {
    survey.state(info.name()).is_plain() && info.elements() > 0 && Element::of_float(info.dtype()).is_some()
}

/// Finds the source of a saved module's weight. `key` is its name in the source.
fn original_of_module<'a>(source: Surveyed<'a>, key: &str, ours: &Readable) -> Option<Original<'a>> {
    let find = |key: &str| source.0.table.info(key).filter(|it| is_floats(source, it));
    let (shape, is_transposed) =
        ours.view.as_ref().map_or((&ours.shape[..], false), |it| (&it.shape, it.is_transposed));
    if let Some(info) = find(key) {
        // transformers transposes some stacks as it loads them.
        let is_swapped = matches!((info.shape(), shape), (&[e, a, b], own) if a != b && own == [e, b, a]);
        let is_transposed = is_transposed != is_swapped;
        return (is_swapped || info.shape() == shape).then_some(Original::Whole { info, is_transposed });
    }
    let namings: &[&[&str]] = match last_part(key) {
        "gate_up_proj" => &[&["gate_proj", "up_proj"], &["w1", "w3"]],
        "up_proj" => &[&["up_proj"]],
        "down_proj" => &[&["down_proj"], &["w2"]],
        _ => &[],
    };
    namings.iter().find_map(|layers| {
        let (rows, width) = (ours.packing.rows / layers.len(), ours.packing.width);
        let keys = (0..ours.experts()).flat_map(|expert| layers.iter().map(move |it| format!("{expert}.{it}.weight")));
        let infos = keys.map(|name| find(&sibling(key, &name)).filter(|info| info.shape() == [rows, width]));
        let infos: Vec<_> = infos.collect::<Option<_>>()?;
        let fits = rows * layers.len() == ours.packing.rows && infos.iter().all(|it| it.dtype() == infos[0].dtype());
        fits.then_some(Original::Split(infos))
    })
}

/// Compares the file's weight `key` with `original`, one expert at a time.
fn compare_rearranged<'a>(
    (file, survey): Surveyed<'a>,
    (source, _): Surveyed<'a>,
    (key, ours): (&'a str, &Readable),
    original: Original<'a>,
    found: &mut Comparison<'a>,
    meter: &mut Meter,
) -> Result<()> {
    let (experts, shape @ [rows, width]) = (ours.experts(), [ours.packing.rows, ours.packing.width]);
    let (opened, mut tally) = (Opened::new(file, key, ours)?, ErrorHistogram::default());
    let mut transposer = Transposer::new(Options::default().thread_count());
    let (infos, is_transposed) = match original {
        Original::Whole { info, is_transposed } => (vec![info], is_transposed),
        Original::Split(infos) => (infos, false),
    };
    let float = Element::of_float(infos[0].dtype());
    for expert in 0..experts {
        let joined;
        let mut values = if let [whole] = infos[..] {
            let len = whole.byte_len() / experts;
            source.source(whole.name())?.slice(expert * len, len)
        } else {
            let layers = infos.chunks(infos.len() / experts).nth(expert).unwrap_or_default();
            let layers = layers.iter().map(|info| source.source(info.name())?.to_vec());
            joined = layers.collect::<Result<Vec<_>>>()?.concat();
            Source::of_bytes(&joined)
        };
        if is_transposed {
            let size = values.len / rows / width;
            values = Source::of_bytes(transposer.transposed(values, width, size, |part| part.to_vec())?);
        }
        let theirs = Opened::of_floats(Operand { data: Data::ReadOnly(values), float }, shape)?;
        tally.merge(&differences(key, opened.expert_bands(expert, rows), theirs.bands(rows), meter)?);
    }
    found.record(key, survey.state(key), tally.accuracy());
    found.matched.extend(infos.iter().map(|info| info.name()));
    found.cut_out.insert(key);
    Ok(())
}

/// Compares the source's stacked experts with the separate layers that a conversion split them into.
fn compare_split<'a>(
    (file, survey): Surveyed<'a>,
    (source, source_survey): Surveyed<'a>,
    found: &mut Comparison<'a>,
    meter: &mut Meter,
) -> Result<()> {
    let (names, mut transposer) = (survey.stored_names(), Transposer::new(Options::default().thread_count()));
    for stacked in source.table.infos().filter(|info| info.shape().len() == 3 && file.table.get(info.name()).is_none())
    {
        let is_plain = source_survey.state(stacked.name()).is_plain() && stacked.elements() > 0;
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
