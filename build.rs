//! Lists the built-in recipes, checks that the PTX is fresh, and sets how the shared library is linked.

use std::path::{Path, PathBuf};
use std::{env, fs};

use sha2::{Digest, Sha256};

/// The ABI is only ever extended, so this version never changes. scripts/install reads this line.
const SONAME: &str = "libloadquant.so.0";

fn main() {
    let root = PathBuf::from(env::var_os("CARGO_MANIFEST_DIR").unwrap());
    list_recipes(&root.join("src/model/recipe/builtin"));
    check_ptx(&root.join("kernels"));
    if env::var("CARGO_CFG_TARGET_OS").unwrap() == "linux" {
        // Rust's runtime registers thread-exit destructors, and the CUDA driver stays open, so
        // the code must stay mapped: with `nodelete`, dlclose is safe at any time.
        println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
        println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,{SONAME}");
        #[cfg(unix)]
        link_soname();
    }
}

/// Creates a symlink named after the soname, so that programs linked against `target/release` find the library.
#[cfg(unix)]
fn link_soname() {
    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap());
    if let Some(build) = out.ancestors().find(|folder| folder.ends_with("build")) {
        // The link may already exist, and it is only a convenience, so errors are ignored.
        let _ = std::os::unix::fs::symlink("libloadquant.so", build.with_file_name(SONAME));
    }
}

/// Generates the list of built-in recipes, so that adding a model needs only a JSON file.
fn list_recipes(folder: &Path) {
    println!("cargo::rerun-if-changed={}", folder.display());
    let items: Vec<_> = files_in(folder, "json").iter().map(|path| format!("include_str!({path:?})")).collect();
    fs::write(Path::new(&env::var_os("OUT_DIR").unwrap()).join("recipes.rs"), format!("[{}]", items.join(",")))
        .unwrap();
}

/// Checks that each PTX file starts with the hash of its sources. PTX is committed so that builds need no CUDA toolkit.
fn check_ptx(folder: &Path) {
    println!("cargo::rerun-if-changed={}", folder.display());
    let files_of = |kind: &str| files_in(folder, kind).into_iter();
    // Git on Windows may have changed the line ends.
    let read = |path: &Path| fs::read_to_string(path).unwrap().replace("\r\n", "\n");
    let digest = Sha256::digest(files_of("cuh").chain(files_of("cu")).map(|path| read(&path)).collect::<String>());
    let hash: String = digest.iter().map(|byte| format!("{byte:02x}")).collect();
    for stale in files_of("ptx").filter(|path| !read(path).starts_with(&format!("// Sources: {hash}\n"))) {
        println!("cargo::error={} is older than its sources; run scripts/build_ptx.py", stale.display());
    }
}

/// Returns the files in `folder` with the extension `kind`, sorted by name.
fn files_in(folder: &Path, kind: &str) -> Vec<PathBuf> {
    let mut files: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.retain(|path| path.extension().is_some_and(|extension| extension == kind));
    files.sort_by_key(|path| path.file_stem().map(ToOwned::to_owned));
    files
}
