//! Replays the fuzzers' seeds and findings. `scripts/fuzz` runs the fuzzers themselves.

#[path = "fuzz/checks.rs"]
mod checks;

fn replay(target: &str, check: fn(&[u8])) {
    let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fuzz/findings").join(target);
    let inputs: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(!inputs.is_empty(), "there is nothing to replay for {target}");
    for path in inputs {
        println!("{}", path.display());
        check(&std::fs::read(path).unwrap());
    }
}

#[test]
fn findings_stay_fixed() {
    replay("table", checks::table);
    replay("recipe", checks::recipe);
    replay("markers", checks::markers);
    replay("file", checks::file);
}
