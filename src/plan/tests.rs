//! Tests the planner with a mock engine, on tables without data.

use safetensors::Dtype::BF16;
use serde_json::json;

use super::*;
use crate::engine::{Decision, Engine, Layer, Purpose, Summary};
use crate::format::Format::{self, Int8Convrot, W4a8, W6a8};
use crate::options::EngineName;
use crate::table::{Tensor, TensorInfo};

/// An engine that loads three bit widths, and fuses the layers `a` and `b` of each block.
struct Example {
    mixes_formats: bool,
}

impl Engine for Example {
    fn names(&self) -> Vec<EngineName> {
        Vec::new()
    }

    fn formats(&self, _: &[Layer]) -> Vec<Format> {
        vec![Int8Convrot, W6a8, W4a8]
    }

    fn purpose(&self) -> Purpose {
        Purpose::Size
    }

    fn mixes_formats(&self) -> bool {
        self.mixes_formats
    }

    fn fused_group(&self, key: &str) -> Option<String> {
        key.strip_suffix("a.weight").or(key.strip_suffix("b.weight")).map(str::to_owned)
    }

    fn summary(&self, _: &[Decision]) -> Result<Summary> {
        Ok(Summary::default())
    }
}

/// Returns the formats of a model's three blocks under a budget of `percent` of its size.
fn blocks(percent: u64, mixes_formats: bool) -> Vec<Option<Format>> {
    let mut table = Table::new();
    for name in (0..3).flat_map(|block| ["a", "b"].map(|layer| format!("blocks.{block}.{layer}.weight"))) {
        table.insert(Tensor::described(TensorInfo::new(name, BF16, [1024, 1024]).unwrap())).unwrap();
    }
    let options = json!({"recipe": "all-linear", "target": "none", "budget": format!("{percent}%")});
    let (options, history) = (Options::from_json(&options.to_string()).unwrap(), History::default());
    let (peek, probe) = (|_: &str, _, len| Ok(vec![0; len]), || unreachable!("the target is named"));
    let request = engine::request(&table, &peek, &options, Route::MEMORY, &probe).unwrap();
    let engine = Example { mixes_formats };
    let planner = Planner::new(&request, &engine, &history).unwrap();
    let (layers, _) = select::select(&planner).unwrap();
    let candidates = planner.candidates(&layers);
    let budget = planner.budget_in_bytes(options.budget.unwrap(), &[], &probe).unwrap();
    let decisions = planner.allocate(layers, &candidates, Some(budget)).unwrap().decisions;
    assert!(decisions.chunks(2).all(|fused| fused[0].format == fused[1].format));
    decisions.iter().step_by(2).map(|layer| layer.format).collect()
}

#[test]
fn a_budget_lowers_the_middle_first_and_no_more_than_it_must() {
    assert_eq!(blocks(100, true), [None; 3]);
    assert_eq!(blocks(99, true), [None, Some(Int8Convrot), None]);
    assert_eq!(blocks(49, true), [Int8Convrot, W6a8, Int8Convrot].map(Some));
    assert_eq!(blocks(38, true), [W6a8, W4a8, W6a8].map(Some));
    assert_eq!(blocks(1, true), [Some(W4a8); 3]);
}

#[test]
fn an_engine_with_one_format_gets_the_widest_that_fits() {
    assert_eq!(blocks(70, false), [Some(Int8Convrot), Some(Int8Convrot), None]);
    assert_eq!(blocks(49, false), [Some(W6a8); 3]);
    assert_eq!(blocks(38, false), [Some(W4a8); 3]);
}
