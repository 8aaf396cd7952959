//! What `auto` takes when the caller has timed each format on its machine.

use std::collections::BTreeMap;

use super::request::Request;
use crate::format::Format;
use crate::options::Measurement;

/// Formats that are this close to the fastest count as equally fast, and the most accurate of them wins.
const NEARLY_AS_FAST: f64 = 0.9;

/// Of `candidates`, which have one width and are in the recipe's order, those that `auto` may use. The best is first.
pub(super) fn ranked(
    request: &Request,
    measured: &BTreeMap<Format, Measurement>,
    candidates: impl Iterator<Item = Format>,
) -> Vec<Format> {
    let mut formats: Vec<_> = candidates.filter(|format| measured.contains_key(format)).collect();
    // INT4 has several times the divergence of W4A8, which no speed makes up for.
    if formats.contains(&Format::W4a8) {
        formats
            .retain(|&format| format != Format::Int4Convrot || request.model.recipe.formats.first() == Some(&format));
    }
    if request.avoids_clipping() && request.profile.is_none() {
        formats.retain(|&format| format != Format::Fp8);
    }
    // The timed layer has no outliers, so it hides what the rotation is for: on a real model, plain INT8 has several
    // times the error. It is left for the layers whose width cannot be rotated.
    let prefers_rotation = formats.contains(&Format::Int8Convrot) && !request.model.recipe.has_users_formats();
    let plain_int8 = formats.iter().position(|&format| prefers_rotation && format == Format::Int8);
    let plain_int8 = plain_int8.map(|place| formats.remove(place));
    let mut formats = by_speed_and_error(request, measured, formats);
    if formats.contains(&Format::Int8Convrot) {
        let is_for_speed = measured[&Format::Int8Convrot].is_faster() && !request.gains_memory_only();
        formats.extend(plain_int8.filter(|format| !is_for_speed || measured[format].is_faster()));
    }
    formats
}

fn by_speed_and_error(
    request: &Request,
    measured: &BTreeMap<Format, Measurement>,
    mut formats: Vec<Format>,
) -> Vec<Format> {
    let is_faster = |format: &Format| measured[format].is_faster();
    let is_for_speed = formats.iter().any(is_faster);
    if request.gains_memory_only() {
        return formats;
    }
    if is_for_speed {
        formats.retain(is_faster);
    } else if request.options.budget.is_none() {
        return Vec::new();
    }

    let is_narrow = formats.iter().any(|format| format.bits() < 8);
    let has_first_choice = request.model.recipe.formats.first().is_some_and(|first| formats.first() == Some(first));
    // Below 8 bits the errors differ too much to trade them for speed, and the recipe's order knows them.
    if is_for_speed && (is_narrow || has_first_choice) {
        return formats;
    }
    let fastest = formats.iter().map(|format| measured[format].speed).fold(0.0, f64::max);
    let trails = |format: &Format| is_for_speed && measured[format].speed < NEARLY_AS_FAST * fastest;
    formats.sort_by(|a, b| trails(a).cmp(&trails(b)).then(measured[a].error.total_cmp(&measured[b].error)));
    formats
}
