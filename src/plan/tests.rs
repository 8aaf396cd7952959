//! Each phase on its own, on tables without data.

use safetensors::Dtype::{self, BF16, F8_E4M3, F32};
use serde_json::{Value, json};

use super::budget::Fit;
use super::decision::Decision;
use super::reason::{Reason, Remedy};
use super::*;
use crate::format::Format::{self, Bf16, Int4Convrot, Int8, Int8Convrot, Mxfp8, Nvfp4, W4a8, W6a8};
use crate::table::{Tensor, TensorInfo};

type Tensors<'a> = &'a [(&'a str, Dtype, &'a [usize])];

const BLOCKS: Tensors = &[
    ("blocks.0.fc.weight", BF16, &[256, 256]),
    ("blocks.1.fc.weight", BF16, &[256, 256]),
    ("blocks.2.fc.weight", BF16, &[256, 256]),
];
const QUANTO: Tensors = &[("old.weight._data", F8_E4M3, &[256, 256]), ("old.weight._scale", F32, &[])];

/// Gives `check` the request for these tensors, under the recipe that takes every matrix.
fn with_request(tensors: Tensors, mut options: Value, check: impl for<'a> FnOnce(&'a Request<'a>)) {
    let mut table = Table::new();
    for &(name, dtype, shape) in tensors {
        table.insert(Tensor::described(TensorInfo::new(name, dtype, shape).unwrap())).unwrap();
    }
    options["recipe"] = "all-linear".into();
    let options = Options::from_json(&options.to_string()).unwrap();
    let peek = |_: &str, _, len| Ok(vec![0; len]);
    check(
        &Request::new(
            &table,
            &peek,
            &options,
            &History::default(),
            &|| unreachable!("each test names its target"),
            Medium::Memory,
        )
        .unwrap(),
    );
}

fn assigned<'a>(request: &'a Request<'a>) -> Vec<Decision<'a>> {
    let (selected, _) = select::select(request, &Edits::new(request).unwrap()).unwrap();
    assign::assign(request, &Ladder::new(request), selected)
}

fn formats(decisions: &[Decision]) -> Vec<Option<Format>> {
    decisions.iter().map(Decision::format).collect()
}

#[test]
fn select_gives_every_matrix_a_verdict_and_finds_idle_patterns() {
    let tensors = [BLOCKS, QUANTO, &[("norm.weight", BF16, &[256])]].concat();
    let options = json!({"target": "sm_86", "keep_first": 1, "exclude": ["blocks.2", "nothing"]});
    with_request(&tensors, options, |request| {
        let (selected, complaints) = select::select(request, &Edits::new(request).unwrap()).unwrap();
        let verdicts: Vec<_> = selected.iter().map(|layer| layer.verdict.as_ref().err()).collect();
        assert!(matches!(verdicts[..], [Some(Reason::FirstBlocks(1)), None, Some(Reason::Excluded), None]));
        assert!(matches!(assigned(request)[3].reason, Reason::Stored(_)));
        assert!(matches!(&complaints[..], [complaint] if complaint.contains("'nothing'")));
    });
}

#[test]
fn the_ladder_reaches_four_bits_only_under_a_budget() {
    let cases: [(Value, &[Format]); 5] = [
        (json!({"target": "sm_120"}), &[Mxfp8]),
        (json!({"target": "sm_120", "budget": "1B"}), &[Mxfp8, Nvfp4]),
        (json!({"target": "sm_90", "budget": "1B"}), &[Int8Convrot, Int4Convrot]),
        (json!({"target": "sm_90", "budget": "1B", "loadable": "comfyui-0.38"}), &[Int8Convrot, W6a8, W4a8]),
        (json!({"target": "sm_61"}), &[]),
    ];
    for (options, expected) in cases {
        with_request(BLOCKS, options, |request| {
            assert_eq!(Ladder::new(request).rungs.iter().map(|rung| rung.format).collect::<Vec<_>>(), expected);
        });
    }
}

#[test]
fn assign_falls_back_only_on_a_listed_format() {
    let odd: Tensors = &[("fc.weight", BF16, &[256, 2520])];
    with_request(odd, json!({"target": "sm_86"}), |request| {
        assert!(matches!(assigned(request)[0].reason, Reason::Remediable(_, Remedy::List(Int8))));
    });
    with_request(odd, json!({"target": "sm_86", "loadable": ["int8-convrot", "int8"]}), |request| {
        assert_eq!(formats(&assigned(request)), [Some(Int8)]);
    });
}

#[test]
fn a_budget_lowers_the_middle_first_and_no_more_than_it_must() {
    with_request(BLOCKS, json!({"target": "sm_120", "budget": "1B"}), |request| {
        let edits = Edits::new(request).unwrap();
        let fit = |budget| budget::fit(request, &edits, &Ladder::new(request), assigned(request), budget);
        assert_eq!(formats(&fit(393_216).0), [None; 3]);
        assert_eq!(formats(&fit(393_215).0), [None, Some(Mxfp8), None]);
        assert_eq!(formats(&fit(190_000).0), [Some(Mxfp8), Some(Nvfp4), Some(Mxfp8)]);
        assert!(matches!(fit(1).1, Fit::Over { smallest: 110_000..112_000, .. }));
    });
}

#[test]
fn reconcile_decodes_a_leftover_that_the_consumer_would_misread() {
    let options = json!({"target": "sm_86", "requantize": true, "exclude": "old"});
    with_request(&[&BLOCKS[..1], QUANTO].concat(), options, |request| {
        let before = assigned(request);
        assert_eq!(formats(&before), [Some(Int8Convrot), None]);
        let after = reconcile::reconcile(request, Some(Int8Convrot), before).unwrap();
        assert_eq!(formats(&after), [Some(Int8Convrot), Some(Bf16)]);
    });
}

#[test]
fn assemble_retires_a_layers_companions_in_its_own_step() {
    with_request(QUANTO, json!({"format": "bf16"}), |request| {
        let edits = Edits::new(request).unwrap();
        let (mut steps, mut walk) = (Vec::new(), Walk::new(request.table));
        let mut keep = |mut step| walk.take(&mut step).map(|()| steps.push(step));
        assemble::assemble(request, &edits, &assigned(request), &mut keep).unwrap();
        assert_eq!((steps.len(), walk.bytes), (1, 2 * 256 * 256));
        assert_eq!(steps[0].removed, ["old.weight._data", "old.weight._scale"]);
        assert_eq!(steps[0].outputs[0].info.name(), "old.weight");
    });
}

#[test]
fn refuse_stops_a_budget_in_a_dialect_with_one_format() {
    with_request(BLOCKS, json!({"target": "sm_120", "budget": "1B", "dialect": "modelopt"}), |request| {
        assert!(refuse::check_input(request).is_err());
    });
    with_request(BLOCKS, json!({"target": "sm_120", "budget": "1B"}), |request| refuse::check_input(request).unwrap());
}
