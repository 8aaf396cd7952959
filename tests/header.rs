//! The committed C header is what cbindgen generates. `UPDATE_HEADER=1` rewrites it.

use std::path::Path;

#[test]
fn the_header_is_current() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(root.join("include/cbindgen.toml")).unwrap();
    let bindings = cbindgen::Builder::new().with_config(config).with_src(root.join("src/ffi/mod.rs")).generate();
    let mut generated = Vec::new();
    bindings.unwrap().write(&mut generated);

    let header = root.join("include/loadquant.h");
    if std::env::var_os("UPDATE_HEADER").is_some() {
        std::fs::write(&header, &generated).unwrap();
    }
    let committed = std::fs::read_to_string(header).unwrap().replace("\r\n", "\n");
    assert!(committed.as_bytes() == generated, "run: UPDATE_HEADER=1 cargo test --test header");
}
