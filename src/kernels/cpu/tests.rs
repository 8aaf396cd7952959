//! The vector kernels against the scalar reference.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::format::{Format, Layout, Packing};

const SCALAR: Kernels = Kernels(InstructionSet::Scalar);
const SOURCES: [Element; 3] = [Element::Bf16, Element::F16, Element::F32];

/// Debug builds run only the first third of the cases, to keep the edit-test cycle short.
fn config(seed: u64, cases: u32) -> ProptestConfig {
    let cases = if cfg!(debug_assertions) { cases / 3 } else { cases };
    ProptestConfig { rng_seed: RngSeed::Fixed(seed), failure_persistence: None, ..ProptestConfig::with_cases(cases) }
}

/// Encodes and decodes with every instruction set's kernels, in every format that fits, and compares all bytes.
fn assert_same(element: Element, values: &[f32], width: usize) {
    assert_same_under(None, element, values, width);
}

fn assert_same_under(moment: Option<&Moment>, element: Element, values: &[f32], width: usize) {
    let all = Kernels::available();
    assert!(all.len() > 1, "this CPU lacks the vector instructions that the test is for");
    // Offset the data by one byte, so that nothing is aligned.
    let mut bytes = vec![0; 1 + element.bytes(values.len())];
    values.iter().enumerate().for_each(|(i, &value)| element.write(&mut bytes[1..], i, false, element.encode(value)));
    let source = Floats { element, bytes: &bytes[1..] };
    let amax = SCALAR.amax(source);
    assert!(all.iter().all(|kernels| kernels.amax(source).to_bits() == amax.to_bits()));

    for format in Format::all().filter(|format| width.is_multiple_of(format.traits().width_multiple)) {
        let scheme = format.scheme(width);
        if scheme.family.has_tensor_scale() && !amax.is_finite() {
            continue;
        }
        for variant in [false, true].into_iter().take(if format.bits() < 8 { 2 } else { 1 }) {
            let mut encoding = Encoding { search: variant, even_high: variant, ..Encoding::new(scheme, width) };
            if scheme.family.has_tensor_scale() {
                encoding.tensor_scale = encoding.scale_for(amax);
            }
            let lens = Packing { scheme, layout: Layout::PLAIN, rows: values.len() / width, width }.lens();
            let result = |kernels: Kernels| {
                let feedback = moment.filter(|_| !format.is_float()).map(|moment| kernels.feedback(moment, scheme));
                let (mut bytes, feedback) = (vec![0xff; lens.total()], feedback.as_ref());
                let scratch = &mut vec![f32::NAN; Run::scratch_len(scheme, width, feedback.is_some())];
                let planes = lens.carve(&mut bytes);
                kernels
                    .encode(Run { encoding: &encoding, values: source, row_amax: None, feedback, scratch, planes })
                    .ok()?;
                let mut decoded = vec![0.0; values.len()];
                kernels.decode(&encoding, lens.carve(&mut bytes).freeze(), &mut decoded);
                let bits = |value: &f32| if value.is_nan() { u32::MAX } else { value.to_bits() };
                Some((bytes, decoded.iter().map(bits).collect::<Vec<_>>()))
            };
            let reference = result(SCALAR);
            for &kernels in &all[1..] {
                assert!(
                    result(kernels) == reference,
                    "{kernels:?}: {format} from {element:?}, width {width}, variant {variant}"
                );
            }
            assert!(amax.is_finite() || reference.is_none(), "{format} accepted a non-finite value");
        }
    }
}

#[test]
fn every_16_bit_value() {
    for element in [Element::Bf16, Element::F16] {
        let (finite, other): (Vec<f32>, _) = (0..65536).map(|code| element.decode(code)).partition(|v| v.is_finite());
        // In order, each value meets scales near its own; shuffled, it meets those of others.
        for stride in [1, 7, 4099] {
            let shuffled: Vec<_> = (0..65536).map(|index| finite[index * stride % finite.len()]).collect();
            assert_same(element, &shuffled, 512);
            // The largest BF16 values overflow a rotation, so try the rest without them.
            assert_same(element, &shuffled.iter().map(|v| v.clamp(-3.0, 3.0)).collect::<Vec<_>>(), 512);
        }
        for (index, value) in other.into_iter().enumerate() {
            let mut row = [1.0; 256];
            row[index % 256] = value;
            assert_same(element, &row, 256);
        }
    }
}

#[test]
fn zeros_of_both_signs() {
    for element in SOURCES {
        assert_same(element, &[0.0, -0.0].repeat(256), 256);
    }
}

proptest! {
    #![proptest_config(config(1, 300))]

    #[test]
    fn any_shape_and_scale(
        element in prop::sample::select(&SOURCES),
        width in prop::sample::select(&[1, 8, 12, 16, 48, 60, 64, 96, 128, 320, 768]),
        exponent in -149..120,
        spread in 1..24,
        noise in prop::collection::vec((-1.0f32..1.0, 0..1000), 768..4000),
    ) {
        let value = |&(unit, pick): &(f32, i32)| (f64::from(unit) * 2f64.powi(exponent - pick % spread)) as f32;
        let values: Vec<_> = noise.iter().map(value).take((noise.len() / width).min(128) * width).collect();
        assert_same(element, &values, width);
    }
}

proptest! {
    #![proptest_config(config(2, 120))]

    #[test]
    fn any_feedback(
        element in prop::sample::select(&SOURCES),
        width in prop::sample::select(&[12, 16, 48, 64, 96, 128, 256, 512]),
        exponent in prop_oneof![-149..56, -12..4],
        spread in 1..24,
        noise in prop::collection::vec((-1.0f32..1.0, 0..1000), 512..5000),
        // At 1 the directions explain nearly all, and the shifts are at their largest.
        strength in prop::sample::select(&[0.0, 0.5, 0.999, 1.0]),
    ) {
        let value = |&(unit, pick): &(f32, i32)| (f64::from(unit) * 2f64.powi(exponent - pick % spread)) as f32;
        let value = |draw: &(f32, i32)| if draw.1 % 50 == 0 { 0.0 } else { value(draw) };
        let values: Vec<_> = noise.iter().map(value).take((noise.len() / width).min(128) * width).collect();
        let energy: Vec<_> = noise[..width].iter().map(|&(_, pick)| ((pick % 40) as f32).powi(4)).collect();
        let direction = |column: usize| {
            let parts = std::array::from_fn(|number| noise[(column * 31 + number * 7) % noise.len()].0);
            parts.map(|part| part * strength / Moment::share(&parts).sqrt())
        };
        let moment = Moment::new(&energy, (0..width).map(direction).collect(), 1u64 << spread);
        assert_same_under(Some(&moment), element, &values, width);
        assert_same_under(Some(&Moment::diagonal(&energy)), element, &values, width);
    }
}

proptest! {
    #![proptest_config(config(3, 200))]

    /// On a coarse lattice, two scales often have nearly the same error, and quotients land on midpoints. The estimates
    /// and thresholds must decide these cases as the reference does.
    #[test]
    fn near_ties(
        element in prop::sample::select(&SOURCES),
        steps in 1..64,
        unit in prop_oneof![Just(1.0f32), Just(0.75), Just(21.0 / 64.0), 1e-3f32..1.0],
        outlier in prop_oneof![Just(1.0f32), Just(7.0), Just(21.0), 1.0f32..30_000.0],
        nudge in prop::sample::select(&[0.0, 2e-7, 1e-5]),
        noise in prop::collection::vec((-1.0f32..1.0, -1.0f32..1.0), 4096),
    ) {
        let value = |&(place, off): &(f32, f32)| (place * steps as f32).round() * unit * (1.0 + off * nudge);
        let mut values: Vec<_> = noise.iter().map(value).collect();
        values[0] = (steps as f32 * unit * outlier).min(60_000.0);
        assert_same(element, &values, 64);
    }
}

#[test]
fn the_nvfp4_search_under_a_tensor_scale_that_is_too_small() {
    let (scheme, values) = (Format::Nvfp4.scheme(4096), (0..4096).map(|i| (i as f32).sin()).collect::<Vec<_>>());
    let mut encoding = Encoding { search: true, ..Encoding::new(scheme, 4096) };
    encoding.tensor_scale = encoding.scale_for(0.25);
    let lens = Packing { scheme, layout: Layout::PLAIN, rows: 1, width: 4096 }.lens();
    let encode = |kernels: Kernels| {
        let (mut bytes, values) =
            (vec![0; lens.total()], Floats { element: Element::F32, bytes: bytemuck::cast_slice(&values) });
        let planes = lens.carve(&mut bytes);
        kernels
            .encode(Run { encoding: &encoding, values, row_amax: None, feedback: None, scratch: &mut [], planes })
            .unwrap();
        bytes
    };
    assert!(Kernels::available().into_iter().all(|kernels| encode(kernels) == encode(SCALAR)));
}
