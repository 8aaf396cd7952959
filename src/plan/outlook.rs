//! The speed and the quality to expect from a plan.

use super::planner::Planner;
use crate::engine::{Decision, Purpose, Reason, Speed, quantizations};
use crate::format::Format;
use crate::options::is_faster;

impl Planner<'_> {
    /// How many times as fast the quantized layers run together, by the caller's measurements.
    pub fn speedup(&self, decisions: &[Decision], speed: Speed) -> Option<f64> {
        let measured = self.request.options.measured.as_ref().filter(|_| self.engine.purpose() == Purpose::Speed)?;
        let (mut before, mut after) = (0.0, 0.0);
        for layer in quantizations(decisions).filter(|layer| layer.selection.matrix().is_some()) {
            // A layer that is multiplied in floats does not use the kernel that was timed.
            let speed = if layer.is_full_precision() { 1.0 } else { measured.get(&layer.format)?.speed };
            before += layer.selection.values() as f64;
            after += layer.selection.values() as f64 / speed;
        }
        // Drop a speedup that contradicts the engine, which knows whether most layers can use their kernel.
        Some(before / after).filter(|&speedup| speedup.is_finite() && is_faster(speedup) == (speed == Speed::Faster))
    }

    /// Returns a measured format of the same bit width that would run at least twice as fast as `speedup`.
    pub fn faster_format(&self, decisions: &[Decision], speedup: f64) -> Option<Format> {
        let bits = quantizations(decisions).map(|layer| layer.format.bits()).min()?;
        let measured = self.request.options.measured.as_ref()?;
        let faster = self.engine.formats(&[]).into_iter().filter(|format| {
            format.bits() == bits && measured.get(format).is_some_and(|result| result.speed >= 2.0 * speedup)
        });
        faster.min_by(|a, b| a.traits().typical_error.total_cmp(&b.traits().typical_error)).filter(|_| speedup < 0.9)
    }

    /// Returns the root mean square of the formats' typical errors, if any layer gets quantized.
    ///
    /// The mean covers the layers that could be quantized. It is taken with and without the embeddings, and the larger
    /// counts, so that a large 8-bit embedding does not flatter the result. A layer that was quantized in the input
    /// keeps that error too.
    pub fn expected_error(&self, decisions: &[Decision]) -> Option<f64> {
        quantizations(decisions).next()?;
        let is_embedding = |layer: &&Decision| layer.to(Format::Bf16).is_some_and(|it| !it.has_inputs());
        Some(
            self.mean_error(decisions.iter())
                .max(self.mean_error(decisions.iter().filter(|layer| !is_embedding(layer)))),
        )
    }

    fn mean_error<'d>(&self, decisions: impl Iterator<Item = &'d Decision<'d>>) -> f64 {
        let squared = |format: Option<Format>| format.map_or(0.0, |format| format.traits().typical_error.powi(2));
        let (mut total, mut all_values) = (0.0, 0.0);
        for layer in decisions {
            let stored = layer.weight.state.quantized();
            let values = match (&layer.selection, stored, &layer.reason) {
                (Some(selection), ..) => selection.values(),
                (None, Some(stored), _) => stored.readable.shape.iter().product(),
                (None, None, Reason::Excluded | Reason::NotIncluded) => {
                    self.request.table.info(layer.weight.key).map_or(0, |info| info.elements())
                }
                (None, None, _) => 0,
            };
            total += values as f64 * (squared(layer.format) + squared(stored.and_then(|stored| stored.format())));
            all_values += values as f64;
        }
        (total / f64::max(all_values, 1.0)).sqrt()
    }
}
