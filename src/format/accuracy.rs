//! Measures the error between source values and their decoded copies.
//!
//! Relative L2 error alone hides the worst case: one outlier can hold nearly all of a layer's norm
//! and be encoded exactly, while its scale rounds every other value to zero. So the sums are kept
//! for each binary exponent, and the error is also taken without the largest values.

use super::{Element, Family, Scheme};

/// At most one value in this many counts as an outlier.
const VALUES_PER_OUTLIER: u64 = 100;

/// The relative errors above which a layer is too inaccurate to use.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    whole: f64,
    /// For the values that are not outliers.
    ordinary: f64,
}

impl Limits {
    /// 4-bit formats have errors up to about 0.2. An error above this limit is unacceptable in any format.
    const ANY_FORMAT: Self = Self { whole: f64::INFINITY, ordinary: 0.3 };

    /// Returns about three times the scheme's error on normally distributed weights. The limit for non-outliers is
    /// looser, because real layers often have a few large values that cost their neighbours some precision.
    pub fn of(scheme: Scheme) -> Self {
        let (whole, ordinary) = match (scheme.bits(), scheme.element) {
            (8, _) if scheme.family.is_ggml() => (0.02, 0.1),
            (8, Element::E5m2) | (5, _) => (0.15, 0.3),
            // INT8 usually has a lower error, but that error grows with each row's largest value.
            (6.., _) => (0.08, 0.2),
            (4, Element::I4) if matches!(scheme.family, Family::Rows | Family::Svdquant) => (0.4, 0.4),
            (4, _) => (0.25, 0.3),
            (3, _) => (0.45, 0.45),
            _ => (0.6, 0.6),
        };
        Self { whole, ordinary }
    }
}

#[derive(Clone, Copy, Default)]
struct Sums {
    count: u64,
    /// The sum of the squared source values.
    signal: f64,
    /// The sum of the squared errors.
    noise: f64,
}

impl Sums {
    fn plus(self, more: &Self) -> Self {
        Self { count: self.count + more.count, signal: self.signal + more.signal, noise: self.noise + more.noise }
    }

    fn error(self) -> f64 {
        if self.noise == 0.0 { 0.0 } else { (self.noise / self.signal).sqrt() }
    }
}

/// Error sums, bucketed by the exponent of the source value. Bucket 0 holds the zeros.
pub(crate) struct ErrorHistogram([Sums; 256]);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Accuracy {
    /// The relative L2 error. Outliers are excluded if they would hide an excessive error in the other values.
    pub error: f64,
    /// The relative L2 error of all values, including outliers.
    pub whole_error: f64,
    pub is_inaccurate: bool,
}

impl Default for ErrorHistogram {
    fn default() -> Self {
        Self([Sums::default(); 256])
    }
}

impl ErrorHistogram {
    pub fn add(&mut self, source: &[f32], decoded: &[f32]) {
        for (&value, &result) in source.iter().zip(decoded) {
            let sums = &mut self.0[usize::from((value.to_bits() >> 23) as u8)];
            // Attention masks contain infinities, and subtracting those would give NaN.
            let difference = if value == result { 0.0 } else { f64::from(value) - f64::from(result) };
            *sums = sums.plus(&Sums { count: 1, signal: f64::from(value).powi(2), noise: difference.powi(2) });
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.0.iter_mut().zip(&other.0).for_each(|(sums, more)| *sums = sums.plus(more));
    }

    /// Returns `None` if all values were zero, because such a sample says nothing about the rest of the layer.
    pub fn accuracy_unless_blank(&self, limits: Limits) -> Option<Accuracy> {
        self.0[1..].iter().any(|sums| sums.count > 0).then(|| self.accuracy_within(limits))
    }

    pub fn accuracy(&self) -> Accuracy {
        self.accuracy_within(Limits::ANY_FORMAT)
    }

    fn accuracy_within(&self, limits: Limits) -> Accuracy {
        let filled = || self.0.iter().filter(|sums| sums.count > 0);
        let all = filled().fold(Sums::default(), Sums::plus);
        // Drop buckets from the largest exponent down, as long as they hold few enough values to count as outliers.
        let mut outliers = (all.count - self.0[0].count).div_ceil(VALUES_PER_OUTLIER);
        let mut from_the_top = filled().rev().peekable();
        while let Some(sums) = from_the_top.next_if(|sums| sums.count <= outliers) {
            outliers -= sums.count;
        }
        let ordinary = from_the_top.fold(Sums::default(), Sums::plus);
        let loses_ordinary = ordinary.signal > 0.0 && ordinary.error() > limits.ordinary;
        let whole_error = all.error();
        let is_inaccurate = loses_ordinary || whole_error > limits.whole;
        Accuracy {
            error: if loses_ordinary { ordinary.error().max(whole_error) } else { whole_error },
            whole_error,
            is_inaccurate,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn accuracy(source: &[f32], decode: impl Fn(f32) -> f32) -> Accuracy {
        let mut histogram = ErrorHistogram::default();
        histogram.add(source, &source.iter().copied().map(decode).collect::<Vec<_>>());
        histogram.accuracy()
    }

    #[test]
    fn the_error_is_relative_l2() {
        let Accuracy { error, is_inaccurate, .. } = accuracy(&[3.0, -4.0, 0.0], |value| value * 1.125);
        assert_eq!((error, is_inaccurate), (0.125, false));
    }

    #[test]
    fn an_exact_outlier_does_not_hide_the_loss_of_the_rest() {
        let source = [[0.02; 999].as_slice(), &[1e5]].concat();
        let Accuracy { error, is_inaccurate, .. } = accuracy(&source, |value| if value > 1.0 { value } else { 0.0 });
        assert_eq!((error, is_inaccurate), (1.0, true));
    }

    #[test]
    fn dead_rows_that_round_to_zero_are_not_inaccurate() {
        let source = [[1e-9; 900].as_slice(), &[0.02; 100]].concat();
        assert!(!accuracy(&source, |value| if value > 1e-3 { value } else { 0.0 }).is_inaccurate);
    }
}
