//! Chooses a layer's smoothing factors from its weight and its profile.

use super::executor::Executor;
use super::sample::{self, Subject};
use crate::format::smoothing::{self, FACTOR_TYPE};
use crate::format::{Encoding, Moment, magnitude};
use crate::kernels::matrix::Input;
use crate::kernels::matrix::workers::Tick;
use crate::support::error::Result;
use crate::support::float_mode::with_ieee_floats;

/// An engine may decode the smoothed weight to F16, so the weight must stay well within that range.
const LARGEST_WEIGHT: f32 = 32768.0;

pub(super) struct Smoothing {
    /// The factors by which the engine multiplies the inputs.
    pub factors: Vec<f32>,
    /// The factors that turn the source's columns into the smoothed ones. They include the source's own, if it has any.
    pub column_scales: Vec<f32>,
    /// The largest magnitude of the weight before it is smoothed.
    pub source_amax: f32,
    /// The exact largest magnitude after smoothing. It is not known if the source has column scales of its own.
    pub amax: Option<f32>,
}

impl Smoothing {
    /// Returns `None` if the layer is best left as it is.
    pub fn choose(
        executor: &Executor,
        source: Input,
        encoding: Encoding,
        moment: &Moment,
        rounds_inputs: bool,
        tick: Tick,
    ) -> Result<Option<Self>> {
        let fetched = executor.fetch(&source)?;
        let source = fetched.input();
        let columns = executor.host.columns(&source, tick)?;
        Ok(with_ieee_floats(|| {
            let candidates = smoothing::candidates(&columns.squares, moment, encoding.scheme, rounds_inputs);
            candidates.into_iter().find_map(|factors| {
                let own = source.column_scales.into_iter().flatten().chain(std::iter::repeat(&1.0));
                let column_scales: Vec<_> = own.zip(&factors).map(|(own, factor)| own / factor).collect();
                let peaks: Vec<_> = columns.amax.iter().zip(&factors).map(|(amax, factor)| amax / factor).collect();
                let (input, amax) = (Input { column_scales: Some(&column_scales), ..source }, magnitude::amax(&peaks));
                // Smoothing must not make a layer fail the accuracy check, so a weaker candidate is taken instead.
                let is_safe =
                    amax < LARGEST_WEIGHT && sample::is_accurate(executor, &Subject::new(input, encoding, amax));
                let exact = Vec::from_iter(columns.amax.iter().zip(&column_scales).map(|(amax, scale)| amax * scale));
                let amax = source.column_scales.is_none().then(|| magnitude::amax(&exact));
                is_safe.then(|| Self { factors, column_scales, source_amax: magnitude::amax(&columns.amax), amax })
            })
        }))
    }

    /// Returns the bytes of the stored factors. They are ones for a layer that is left as it is.
    pub fn stored(chosen: Option<&Self>, width: usize) -> Vec<u8> {
        let mut bytes = vec![0; FACTOR_TYPE.bytes(width)];
        for column in 0..width {
            let factor = chosen.map_or(1.0, |chosen| chosen.factors[column]);
            FACTOR_TYPE.write(&mut bytes, column, false, FACTOR_TYPE.encode(factor));
        }
        bytes
    }
}
