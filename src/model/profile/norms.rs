//! Checks whether an importance matrix belongs to a model, even though it has no fingerprints.
//!
//! A block's attention and its feed-forward network read nearly the same hidden state, each through a norm of its own.
//! So in each column, the ratio of their inputs' energies is about the squared ratio of the two norms' weights.

use std::sync::Arc;

use foldhash::HashMap;

use super::{FINGERPRINT, InputStats};
use crate::support::error::Result;

/// llama.cpp's names for each norm, and for the layers that may read its output.
const ATTENTION: (&str, [&str; 2]) = ("attn_norm", ["attn_q", "attn_qkv"]);
const FEED_FORWARD: (&str, [&str; 2]) = ("ffn_norm", ["ffn_up", "ffn_gate_inp"]);
/// A single block can mislead, so the median of at least this many decides.
const MIN_BLOCKS: usize = 4;
/// The logarithms of the two ratios correlate by 0.97 in SmolLM2 and in its base model, and by 0.12 in SmolLM.
const SIMILAR: f64 = 0.7;
const DIFFERENT: f64 = 0.4;
/// A norm whose weights hardly vary also gives a low correlation, which proves nothing. So a mismatch counts only if the
/// logarithms differ by at least this much.
const MIN_SPREAD: f64 = 0.3;

type Entries = HashMap<String, Arc<InputStats>>;

/// For the first columns: the logarithms of the energies, and of the squares of the norm's weights.
struct Logarithms {
    energies: Vec<f32>,
    weights: Vec<f32>,
}

pub(super) fn similarity(entries: &Entries, first_values: FirstValues) -> Result<Similarity> {
    let (mut correlations, mut spreads, mut first) = (Vec::new(), Vec::new(), None);
    // A block has at least one entry.
    for block in 0..entries.len() {
        let Some(attention) = logarithms(block, ATTENTION, entries, first_values)? else { continue };
        let Some(feed_forward) = logarithms(block, FEED_FORWARD, entries, first_values)? else { continue };
        let recorded = difference(&feed_forward.energies, &attention.energies);
        let expected = difference(&feed_forward.weights, &attention.weights);
        if let Some(value) = correlation(&recorded, &expected) {
            correlations.push(value);
            spreads.push(standard_deviation(&difference(&recorded, &expected)));
            first.get_or_insert(block);
        }
    }
    let Some(block) = first.filter(|_| correlations.len() >= MIN_BLOCKS) else { return Ok(Similarity::Unknown) };
    Ok(match median(correlations) {
        value if value >= SIMILAR => Similarity::Similar,
        value if value < DIFFERENT && median(spreads) > MIN_SPREAD => Similarity::Different(key(block, ATTENTION.0)),
        _ => Similarity::Unknown,
    })
}

fn key(block: usize, name: &str) -> String {
    format!("blk.{block}.{name}.weight")
}

fn logarithms(
    block: usize,
    (norm, layers): (&str, [&str; 2]),
    entries: &Entries,
    first_values: FirstValues,
) -> Result<Option<Logarithms>> {
    let entry = layers.iter().find_map(|layer| entries.get(&key(block, layer)));
    let Some(entry) = entry.filter(|entry| entry.columns() >= FINGERPRINT) else { return Ok(None) };
    // A bias adds energy that the weights do not explain.
    let has_bias = || first_values(&format!("blk.{block}.{norm}.bias")).is_some();
    let Some(weights) = first_values(&key(block, norm)).filter(|_| !has_bias()) else { return Ok(None) };
    Ok(Some(Logarithms {
        energies: entry.read_energy()?.iter().take(FINGERPRINT).map(|energy| energy.ln()).collect(),
        weights: weights.iter().map(|weight| 2.0 * weight.abs().ln()).collect(),
    }))
}

fn difference(a: &[f32], b: &[f32]) -> Vec<f32> {
    a.iter().zip(b).map(|(a, b)| a - b).collect()
}

fn standard_deviation(values: &[f32]) -> f64 {
    let (count, values) = (values.len() as f64, values.iter().copied().map(f64::from));
    let mean = values.clone().sum::<f64>() / count;
    (values.map(|value| (value - mean).powi(2)).sum::<f64>() / count).sqrt()
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The result of comparing a profile with the model's values.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Similarity {
    /// Holds the key of a tensor that differs.
    Different(String),
    Unknown,
    Similar,
}

/// Returns the first values of a tensor, if the table has it as floats with data.
pub(crate) type FirstValues<'g> = &'g dyn Fn(&str) -> Option<Vec<f32>>;

/// Returns the Pearson correlation, or `None` if either side is constant or not finite.
pub(super) fn correlation(a: &[f32], b: &[f32]) -> Option<f64> {
    let centred = |values: &[f32]| -> Vec<f64> {
        let mean = values.iter().map(|&value| f64::from(value)).sum::<f64>() / values.len() as f64;
        values.iter().map(|&value| f64::from(value) - mean).collect()
    };
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let (a, b) = (centred(a), centred(b));
    Some(dot(&a, &b) / (dot(&a, &a) * dot(&b, &b)).sqrt()).filter(|value| value.is_finite())
}
