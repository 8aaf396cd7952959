//! The scalar encoder and decoder: a rotation plus the family's codec. All back ends must match their output.

use super::family::Rows;
use super::magnitude::amax;
use super::rotate::rotate;
use super::{Encoding, ErrorFeedback, NonFinite, Planes};

/// Encodes whole rows. `row_amax`, when given, replaces each row's own amax.
pub(crate) fn encode(
    encoding: &Encoding,
    mut values: Vec<f32>,
    row_amax: Option<&[f32]>,
    feedback: Option<&ErrorFeedback>,
    planes: Planes<&mut [u8]>,
) -> Result<(), NonFinite> {
    let scheme = encoding.scheme;
    rotate(&mut values, scheme.rotation);
    let amax = scheme.check_amax(amax(&values))?;
    feedback.map_or(Ok(amax), |_| ErrorFeedback::check_amax(amax))?;
    scheme.family.codec().encode(encoding, Rows { values: &values, amax: row_amax, feedback }, planes);
    Ok(())
}

/// Decodes whole rows.
pub(crate) fn decode(encoding: &Encoding, planes: Planes<&[u8]>, values: &mut [f32]) {
    encoding.scheme.family.codec().decode(encoding, planes, values);
    rotate(values, encoding.scheme.rotation);
}
