//! Rust's structs have the layout of the first ABI. `tests/c/test_frozen_abi.py` holds C and ctypes to the same list.

use std::mem::offset_of;

use loadquant::ffi::{lq_entry, lq_hooks, lq_pair, lq_progress, lq_step};

fn field_size<Struct, Field>(_: fn(&Struct) -> &Field) -> usize {
    size_of::<Field>()
}

/// A struct's lines, as `layout.txt` has them.
macro_rules! layout {
    ($name:ident: $($field:ident)*) => {
        vec![
            format!("{} {}", stringify!($name), size_of::<$name>()),
            $(format!(
                "{}.{} {} {}",
                stringify!($name),
                stringify!($field),
                offset_of!($name, $field),
                field_size::<$name, _>(|value| &value.$field),
            ),)*
        ]
    };
}

#[test]
fn structs_have_the_frozen_layout() {
    let structs = [
        layout!(lq_entry: name data byte_len shape strides ndim dtype device ordinal flags owner),
        layout!(lq_hooks: struct_size user progress allocate release stream reduce_amax),
        layout!(lq_pair: key value),
        layout!(lq_progress: name bytes_done bytes_total),
        layout!(lq_step: name inputs input_count outputs output_count
            removed removed_count renamed renamed_count metadata metadata_count),
    ];
    let actual: Vec<&str> = structs.iter().flatten().map(String::as_str).collect();
    let frozen: Vec<&str> = include_str!("abi/v1/layout.txt").lines().filter(|line| !line.starts_with('#')).collect();
    assert_eq!(actual, frozen);
}
