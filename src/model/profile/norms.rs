//! Tells whether an importance matrix is of a model, although it holds none of the model's values.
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
const FEWEST_BLOCKS: usize = 4;
/// The logarithms of the two ratios correlate by 0.97 in SmolLM2 and in its base model, and by 0.12 in SmolLM.
const ALIKE: f64 = 0.7;
const UNLIKE: f64 = 0.4;
/// Norms that hardly vary give a low correlation too. But they leave the logarithms closer together than this.
const LEAST_SPREAD: f64 = 0.3;

type Entries = HashMap<String, Arc<InputStats>>;

/// For the first columns: the logarithms of the energies, and of the squares of the norm's weights.
struct Logarithms {
    energies: Vec<f32>,
    weights: Vec<f32>,
}

pub(super) fn likeness(entries: &Entries, glimpse: Glimpse) -> Result<Likeness> {
    let (mut correlations, mut spreads, mut first) = (Vec::new(), Vec::new(), None);
    // A block has at least one entry.
    for block in 0..entries.len() {
        let Some(attention) = logarithms(block, ATTENTION, entries, glimpse)? else { continue };
        let Some(feed_forward) = logarithms(block, FEED_FORWARD, entries, glimpse)? else { continue };
        let recorded = difference(&feed_forward.energies, &attention.energies);
        let expected = difference(&feed_forward.weights, &attention.weights);
        if let Some(value) = correlation(&recorded, &expected) {
            correlations.push(value);
            spreads.push(standard_deviation(&difference(&recorded, &expected)));
            first.get_or_insert(block);
        }
    }
    let Some(block) = first.filter(|_| correlations.len() >= FEWEST_BLOCKS) else { return Ok(Likeness::Unknown) };
    Ok(match median(correlations) {
        value if value >= ALIKE => Likeness::Alike,
        value if value < UNLIKE && median(spreads) > LEAST_SPREAD => Likeness::Unlike(key(block, ATTENTION.0)),
        _ => Likeness::Unknown,
    })
}

fn key(block: usize, name: &str) -> String {
    format!("blk.{block}.{name}.weight")
}

fn logarithms(
    block: usize,
    (norm, layers): (&str, [&str; 2]),
    entries: &Entries,
    glimpse: Glimpse,
) -> Result<Option<Logarithms>> {
    let entry = layers.iter().find_map(|layer| entries.get(&key(block, layer)));
    let Some(entry) = entry.filter(|entry| entry.columns() >= FINGERPRINT) else { return Ok(None) };
    // A bias adds energy that the weights do not explain.
    let has_bias = || glimpse(&format!("blk.{block}.{norm}.bias")).is_some();
    let Some(weights) = glimpse(&key(block, norm)).filter(|_| !has_bias()) else { return Ok(None) };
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

/// What the model's own values say of a profile.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Likeness {
    /// With the key of one that differs.
    Unlike(String),
    Unknown,
    Alike,
}

/// Gives the first values of a tensor of the table, if it has that one in floats, with data.
pub(crate) type Glimpse<'g> = &'g dyn Fn(&str) -> Option<Vec<f32>>;

/// Pearson's, unless one side is constant or not finite.
pub(super) fn correlation(a: &[f32], b: &[f32]) -> Option<f64> {
    let centred = |values: &[f32]| -> Vec<f64> {
        let mean = values.iter().map(|&value| f64::from(value)).sum::<f64>() / values.len() as f64;
        values.iter().map(|&value| f64::from(value) - mean).collect()
    };
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let (a, b) = (centred(a), centred(b));
    Some(dot(&a, &b) / (dot(&a, &a) * dot(&b, &b)).sqrt()).filter(|value| value.is_finite())
}
