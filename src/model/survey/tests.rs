use safetensors::Dtype::{self, BF16, F8_E4M3, F32, I8, I32, U8};

use super::*;
use crate::model::dialect::{Convention, Evidence, Tool};
use crate::table::Tensor;

/// Names under `fc.`, with their dtypes and shapes.
fn table(tensors: &[(&str, Dtype, &[usize])]) -> Table<'static> {
    let mut table = Table::new();
    for &(name, dtype, shape) in tensors {
        table.insert(Tensor::described(TensorInfo::new(format!("fc.{name}"), dtype, shape).unwrap())).unwrap();
    }
    table
}

/// A survey in which each marker says FP8, and each other byte is `byte`.
fn survey<'a>(table: &'a Table, byte: u8) -> Survey<'a> {
    let peek = |name: &str, _, len| Ok(if name.ends_with("comfy_quant") { FP8_MARKER.into() } else { vec![byte; len] });
    Survey::of(table, &peek, None).unwrap()
}

const FP8_MARKER: &str = r#"{"format": "float8_e4m3fn"}"#;
const MARKER: (&str, Dtype, &[usize]) = ("comfy_quant", U8, &[FP8_MARKER.len()]);
const CODES: (&str, Dtype, &[usize]) = ("weight", F8_E4M3, &[256, 256]);
/// In E4M3, 1/64 and 64.
const SMALL: u8 = 0x08;
const LARGE: u8 = 0x68;

fn evidence(survey: &Survey, key: &str) -> Option<Evidence> {
    match survey.state(key) {
        State::Unexplained(evidence) => Some(evidence.clone()),
        State::Plain | State::Quantized(_) | State::Foreign(_) => None,
    }
}

#[test]
fn a_float_layer_is_plain_and_owns_only_its_input_scale() {
    let table = table(&[("weight", BF16, &[8, 8]), ("bias", BF16, &[8]), ("input_scale", F32, &[])]);
    let survey = survey(&table, SMALL);
    assert!(survey.state("fc.weight").is_plain() && survey.stands_alone("fc.bias"));
    assert_eq!(survey.companions("fc.weight"), ["fc.input_scale"]);
    assert_eq!(survey.input_scale("fc.weight"), Some("fc.input_scale"));
}

#[test]
fn a_marked_layer_accounts_for_its_scale_and_marker() {
    let table = table(&[CODES, ("weight_scale", F32, &[]), MARKER]);
    let survey = survey(&table, LARGE);
    assert_eq!(survey.state("fc.weight").dialect(), Some(Dialect::Comfy));
    assert_eq!(table.names().filter(|key| survey.stands_alone(key)).collect::<Vec<_>>(), ["fc.weight"]);
    assert!(survey.faults.is_empty());
}

#[test]
fn an_unexplained_tensor_makes_a_marked_layer_ambiguous() {
    let table = table(&[CODES, ("weight_scale", F32, &[]), MARKER, ("weight_correction", F32, &[256])]);
    let survey = survey(&table, LARGE);
    assert_eq!(evidence(&survey, "fc.weight"), Some(Evidence::BesideMarked("weight_correction".into())));
    assert!(table.names().all(|key| survey.ambiguous_weight(key) == Some("fc.weight")));
}

#[test]
fn fp8_is_a_cast_only_if_it_is_alone_and_of_a_weights_size() {
    let (alone, accompanied) = (table(&[CODES, ("bias", F32, &[256])]), table(&[CODES, ("anything", F32, &[])]));
    let cast = survey(&alone, SMALL);
    assert!(matches!(cast.state("fc.weight").quantized().unwrap().convention, Convention::Cast));
    assert_eq!(evidence(&survey(&alone, LARGE), "fc.weight"), Some(Evidence::TooLarge));
    assert_eq!(evidence(&survey(&accompanied, SMALL), "fc.weight"), Some(Evidence::Beside("anything".into())));
}

#[test]
fn a_tools_layer_has_the_models_key() {
    let table = table(&[("weight._data", F8_E4M3, &[8, 8]), ("weight._scale", F32, &[8, 1])]);
    let survey = survey(&table, LARGE);
    assert_eq!(survey.state("fc.weight._data").label(), "fp8-channel (quanto)");
    assert_eq!(survey.model_key("fc.weight._data"), "fc.weight");
}

#[test]
fn integers_are_codes_only_as_a_weight_or_beside_a_scale() {
    let table = table(&[("position_ids", I32, &[1, 77]), ("mask", U8, &[8, 8])]);
    assert_eq!(survey(&table, SMALL).layers().count(), 0);
    let table = self::table(&[("weight", I8, &[8, 8]), ("SCB", F32, &[8])]);
    assert!(matches!(survey(&table, SMALL).state("fc.weight"), State::Foreign(Tool::Bitsandbytes8)));
}

#[test]
fn a_marker_without_its_scale_is_fatal() {
    let table = table(&[CODES, MARKER]);
    assert!(survey(&table, LARGE).faults.iter().any(|fault| fault.is_fatal && fault.name == "fc.weight"));
}
