//! Imports run one way: a module of `src` uses only those before it in [`ORDER`], so there is no cycle.

use std::fs;
use std::path::Path;

use walkdir::WalkDir;

const ORDER: &[&str] =
    &["support", "format", "table", "container", "kernels", "model", "options", "engine", "plan", "run", "file", "ffi"];

/// Returns the crate-root modules that `code` refers to, for a file that is `depth` modules deep.
fn roots_in(code: &str, depth: usize) -> Vec<String> {
    let mut roots = Vec::new();
    // In a module of tests, `super` is the file itself.
    let (body, tests) = code.split_once("mod tests {").unwrap_or((code, ""));
    for (part, depth) in [(body, depth), (tests, depth + 1)] {
        for way_up in ["crate::".to_owned(), "super::".repeat(depth)] {
            let paths = part.split(&way_up).skip(1);
            roots.extend(paths.map(|path| path.chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect()));
        }
    }
    roots
}

/// Returns the imports that break [`ORDER`]. Re-exports and braced groups hide the module, so they are rejected too.
fn forbidden(module: &str, depth: usize, code: &str) -> Vec<String> {
    let rank = ORDER.iter().position(|&name| name == module).unwrap_or_else(|| panic!("add {module} to ORDER"));
    roots_in(code, depth).into_iter().filter(|root| !ORDER[..=rank].contains(&root.as_str())).collect()
}

#[test]
fn no_module_uses_a_later_one() {
    let (src, mut files) = (Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), 0);
    for entry in WalkDir::new(&src) {
        let path = entry.unwrap().into_path();
        let stem = path.strip_prefix(&src).unwrap().with_extension("");
        let parts: Vec<_> = stem.iter().map(|part| part.to_str().unwrap()).filter(|&part| part != "mod").collect();
        if path.extension().is_some_and(|extension| extension == "rs") && !["lib", "bin"].contains(&parts[0]) {
            let found = forbidden(parts[0], parts.len(), &fs::read_to_string(&path).unwrap());
            assert!(found.is_empty(), "{} uses {found:?}: name a module that comes before it", path.display());
            files += 1;
        }
    }
    assert!(files >= ORDER.len());
}

#[test]
fn a_cycle_is_seen_however_it_is_spelled() {
    for code in
        ["use crate::run::Meter;", "use crate::Context;", "use crate::{support, run};", "super::super::run::f()"]
    {
        assert_eq!(forbidden("kernels", 2, code).len(), 1, "{code}");
    }
    assert!(forbidden("kernels", 2, "use crate::table::Tensor; use super::slot::Slot;").is_empty());
}

#[test]
fn the_planner_names_no_engine_and_no_dialect() {
    const NAMES: [&str; 11] = [
        "comfy",
        "kitchen",
        "torch",
        "transformers",
        "vllm",
        "sglang",
        "llama",
        "gguf",
        "ggml",
        "modelopt",
        "compressed",
    ];
    let files = WalkDir::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("src/plan")).into_iter().map(Result::unwrap);
    for file in files.filter(|entry| entry.file_type().is_file()) {
        let code = fs::read_to_string(file.path()).unwrap().to_lowercase();
        assert_eq!(NAMES.iter().find(|name| code.contains(*name)), None, "in {}", file.path().display());
    }
}
