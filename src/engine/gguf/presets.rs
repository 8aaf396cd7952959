//! The sizes of llama.cpp's mixes. Each mix has a main type, and gives a wider one to some layers of some roles. Only
//! the share of those layers matters here, because the budget chooses the layers itself.

use super::llama_cpp::Role;
use crate::format::Format::{self, Q2K, Q3K, Q4K, Q5K, Q6K};
use crate::options::Preset;

/// The share of the weights that each role has in a typical transformer. It is used where the names show no roles.
const TYPICAL_ROLES: [(Role, f64); 4] =
    [(Role::Value, 0.04), (Role::AttentionOutput, 0.08), (Role::Down, 0.26), (Role::Other, 0.62)];

/// Returns the types that a layer may have in a mix, each with its probability.
pub(super) fn types(preset: Preset, role: Option<Role>) -> Vec<(Format, f64)> {
    let roles = role.map_or(TYPICAL_ROLES.to_vec(), |role| vec![(role, 1.0)]);
    let of_role = |(role, weight)| {
        let (usual, wider, share) = mix(preset, role);
        [(usual, weight * (1.0 - share)), (wider, weight * share)]
    };
    roles.into_iter().flat_map(of_role).collect()
}

/// Returns a role's usual type, a wider one, and the share of its layers that have the wider one.
fn mix(preset: Preset, role: Role) -> (Format, Format, f64) {
    use Role::{AttentionOutput, Down, Head, Value};
    let only = |format| (format, format, 0.0);
    match (preset, role) {
        (_, Head) => only(Q6K),
        (Preset::Q5KM, Value | Down) => (Q5K, Q6K, 0.5),
        (Preset::Q5KM | Preset::Q5KS, _) => only(Q5K),
        (Preset::Q4KM, Value | Down) => (Q4K, Q6K, 0.5),
        (Preset::Q4KS, Value | Down) => (Q4K, Q5K, 0.125),
        (Preset::Q4KM | Preset::Q4KS, _) => only(Q4K),
        (Preset::Q3KL, Value | Down | AttentionOutput) => only(Q5K),
        (Preset::Q3KM, Value | Down) => (Q4K, Q5K, 0.05),
        (Preset::Q3KM, AttentionOutput) => only(Q4K),
        (Preset::Q3KL | Preset::Q3KM | Preset::Q3KS, _) => only(Q3K),
        (Preset::Q2K, Value | Down | AttentionOutput) => only(Q3K),
        (Preset::Q2KS, Down) => (Q2K, Q4K, 0.125),
        (Preset::Q2K | Preset::Q2KS, _) => only(Q2K),
    }
}
