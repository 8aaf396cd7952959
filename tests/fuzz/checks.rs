//! What each fuzz target does with its input. Any error is fine except a panic, and what succeeds
//! must agree with its own report. `tests/fuzz_replay.rs` runs these on `findings/`.

use std::ffi::CString;
use std::path::Path;
use std::ptr::{null, null_mut};

use arbitrary::Unstructured;
use loadquant::ffi::*;
use loadquant::{Backend, Context, Dtype, ErrorKind, Format, Options, Result, Sm, Table, Target, Tensor, TensorInfo};

const LAYERS: [&str; 4] = ["blocks.0.q_proj", "blocks.0.k_proj", "blocks.1.experts", ""];
const PARTS: [&str; 11] = [
    "weight",
    "weight",
    "bias",
    "weight_scale",
    "weight_scale_2",
    "scale_weight",
    "comfy_quant",
    "pre_quant_scale",
    "weight_packed",
    "weight_global_scale",
    "scaled_fp8",
];
const DIALECTS: [&str; 6] = ["comfy", "comfy", "comfy-legacy", "compressed-tensors", "modelopt", "ggml"];
const MARKERS: [&str; 6] = [
    r#"{"format":"float8_e4m3fn"}"#,
    r#"{"format":"mxfp8"}"#,
    r#"{"format":"nvfp4"}"#,
    r#"{"format":"int8_tensorwise"}"#,
    r#"{"convrot":true,"convrot_groupsize":4}"#,
    r#"{"format":"convrot_w4a4","convrot_groupsize":16}"#,
];
const RULES: &str = r#"[{"match":"*experts*","take":"experts"},{"match":"*","take":"tensor"}]"#;

fn options_json(format: Format, dialect: &str) -> String {
    let recipe = format!(r#"{{"version":1,"layers":{RULES}}}"#);
    let fixed = r#""target":"sm_120","backend":"cpu","threads":1,"requantize":true,"overwrite":true"#;
    format!(r#"{{"recipe":{recipe},"format":"{format}","dialect":"{dialect}",{fixed}}}"#)
}

fn options(format: Format) -> Options {
    Options::from_json(&options_json(format, "comfy")).unwrap()
}

fn format_for(byte: u8) -> Format {
    Format::all().nth(usize::from(byte) % Format::all().count()).unwrap()
}

fn no_bug<T>(outcome: Result<T>) -> Option<T> {
    outcome.inspect_err(|error| assert_ne!(error.kind(), ErrorKind::Internal, "{error}")).ok()
}

fn quantize(table: &mut Table, options: &Options) {
    if let Some(report) = no_bug(Context::new().quantize(table, options, &mut ())) {
        assert_eq!(report.bytes_after, table.byte_len());
        assert!(!report.to_string().is_empty());
    }
}

/// Small BF16 weights, with room to spare.
static WEIGHTS: [u8; 1 << 14] = [0x3c; 1 << 14];

fn small_model() -> Table<'static> {
    let mut table = Table::new();
    for (layer, shape) in LAYERS.iter().zip([&[17, 64][..], &[32, 128], &[2, 16, 64], &[64]]) {
        let info = TensorInfo::new(format!("{layer}.weight"), Dtype::BF16, shape).unwrap();
        table.insert(Tensor::new(info.clone(), &WEIGHTS[..info.byte_len()]).unwrap()).unwrap();
    }
    table
}

/// What an `lq_entry` points to.
struct Backing {
    name: CString,
    shape: Vec<i64>,
    strides: Option<Vec<i64>>,
    dtype: lq_dtype,
    flags: u64,
    /// The data starts in the middle, so that strides may go either way.
    memory: Vec<u8>,
}

fn backing(input: &mut Unstructured) -> arbitrary::Result<Backing> {
    let (layer, part) = (input.choose(&LAYERS)?, *input.choose(&PARTS)?);
    let name = CString::new(format!("{layer}.{part}")).unwrap();
    if part == "comfy_quant" {
        let json = input.choose(&MARKERS)?.as_bytes();
        return Ok(Backing {
            name,
            shape: vec![json.len() as i64],
            strides: None,
            dtype: LQ_DTYPE_U8,
            flags: 0,
            memory: json.repeat(2),
        });
    }
    let ndim = input.int_in_range(0..=3)?;
    let sizes = [1, 2, 3, 4, 8, 16, 17, 32, 64, 128, 0, -1, 1 << 62, i64::MAX];
    let shape = (0..ndim).map(|_| input.choose(&sizes).copied()).collect::<arbitrary::Result<Vec<_>>>()?;
    let count = shape
        .iter()
        .try_fold(1i64, |count, &size| count.checked_mul(size))
        .filter(|count| (0..=1 << 14).contains(count));
    let steps = (0..ndim)
        .map(|_| input.choose(&[1, 0, -1, 2, 16, -64, i64::MIN]).copied())
        .collect::<arbitrary::Result<_>>()?;
    let strides = (count.is_some() && input.ratio(1, 4)?).then_some(steps);
    let (dtype, size) = *input.choose(&[
        (LQ_DTYPE_BF16, 2),
        (LQ_DTYPE_F16, 2),
        (LQ_DTYPE_F32, 4),
        (LQ_DTYPE_F8_E4M3, 1),
        (LQ_DTYPE_F8_E5M2, 1),
        (LQ_DTYPE_U8, 1),
        (LQ_DTYPE_I8, 1),
        (LQ_DTYPE_I64, 8),
        (LQ_DTYPE_F4, 1),
        (99, 1),
    ])?;
    let len = count.unwrap_or(8) as usize * size + usize::from(input.ratio(1, 30)?);
    let memory = input.arbitrary::<[u8; 3]>()?.into_iter().cycle().take(2 * len).collect();
    Ok(Backing { name, shape, strides, dtype, flags: input.ratio(1, 4)?.into(), memory })
}

/// Entries of any shape, stride and dtype, through the C ABI.
pub fn table(input: &[u8]) {
    let [format, dialect, rest @ ..] = input else { return };
    let options =
        CString::new(options_json(format_for(*format), DIALECTS[usize::from(*dialect) % DIALECTS.len()])).unwrap();
    let mut rest = Unstructured::new(rest);
    let mut backings: Vec<_> = (0..8).map_while(|_| (!rest.is_empty()).then(|| backing(&mut rest).ok())?).collect();
    let describe = |backing: &mut Backing| lq_entry {
        name: backing.name.as_ptr(),
        byte_len: backing.memory.len() as u64 / 2,
        data: backing.memory.as_mut_ptr().wrapping_add(backing.memory.len() / 2).cast(),
        shape: backing.shape.as_ptr(),
        strides: backing.strides.as_ref().map_or(null(), Vec::as_ptr),
        ndim: backing.shape.len() as u32,
        dtype: backing.dtype,
        device: LQ_DEVICE_CPU,
        ordinal: 0,
        flags: backing.flags,
        owner: null_mut(),
    };
    let entries: Vec<_> = backings.iter_mut().map(describe).collect();
    let (mut context, mut table) = (null_mut(), null_mut());
    // SAFETY: each entry has `byte_len` bytes on both sides of its pointer, which is as far as its
    // strides are allowed to reach, and they outlive the table.
    unsafe {
        assert_eq!(lq_context_new(&mut context, null_mut()), LQ_OK);
        assert_ne!(lq_table_new(entries.as_ptr(), entries.len(), &mut table, null_mut()), LQ_ERROR_INTERNAL);
        for options in [options.as_c_str(), cr#"{"format":"bf16","backend":"cpu","threads":1}"#] {
            assert_ne!(
                lq_quantize(context, table, options.as_ptr(), null(), null_mut(), null_mut()),
                LQ_ERROR_INTERNAL
            );
            for index in 0..lq_table_count(table) {
                let entry = &*lq_table_entry(table, index);
                assert!(!entry.data.is_null(), "an entry lost its data");
            }
        }
        lq_table_free(table);
        lq_context_free(context);
    }
}

/// The options' JSON, which may hold a recipe.
pub fn recipe(input: &[u8]) {
    let Some(mut options) = str::from_utf8(input).ok().and_then(|json| no_bug(Options::from_json(json))) else {
        return;
    };
    // Stay away from this machine's files and GPUs.
    if options.recipe.as_ref().is_some_and(|recipe| !recipe.starts_with('{') && recipe.contains(['/', '\\', '.'])) {
        return;
    }
    (options.folder, options.device, options.backend, options.threads) = (None, None, Some(Backend::Cpu), 1);
    options.target.get_or_insert(Target::Sm(Sm(120)));
    let mut table = small_model();
    quantize(&mut table, &options);
    quantize(&mut table, &options);
}

/// A quantized model whose marker, or header, is replaced.
pub fn markers(input: &[u8]) {
    let [from, to, place, json @ ..] = input else { return };
    let mut quantized = small_model();
    quantize(&mut quantized, &options(format_for(*from)));
    let mut table = Table::new();
    let marker = format!("{}.comfy_quant", LAYERS[usize::from(place % 4)]);
    for tensor in quantized.tensors().filter(|tensor| tensor.info().name() != marker) {
        table.insert(Tensor::new(tensor.info().clone(), tensor.bytes().unwrap()).unwrap()).unwrap();
    }
    if place & 4 == 0 {
        table.insert(Tensor::new(TensorInfo::new(marker, Dtype::U8, [json.len()]).unwrap(), json).unwrap()).unwrap();
    } else {
        let keys = ["_quantization_metadata", "loadquant.layouts", "loadquant.ggml.blocks.0.k_proj.weight"];
        let key = keys[usize::from(place >> 3) % keys.len()];
        table.metadata.insert(key.to_owned(), String::from_utf8_lossy(json).into_owned());
    }
    quantize(&mut table, &options(format_for(*to)));
}

/// A GGUF file from its counts on, as a model for either container and as an importance matrix.
fn gguf(format: Format, header: &[u8]) {
    let folder = tempfile::tempdir().unwrap();
    let model = folder.path().join("model.gguf");
    std::fs::write(&model, [b"GGUF\x03\0\0\0", header, &WEIGHTS].concat()).unwrap();
    no_bug(loadquant::gguf_contents(&model));
    no_bug(loadquant::inspect_file(&model, None, &mut ()));
    for (name, dialect) in [("out.gguf", "ggml"), ("out.safetensors", "comfy")] {
        let (output, options) = (folder.path().join(name), Options::from_json(&options_json(format, dialect)).unwrap());
        if no_bug(Context::new().convert_file(&model, &output, &options, &mut ())).is_some() {
            loadquant::inspect_file(&output, None, &mut ()).expect("what convert writes can be read");
            no_bug(loadquant::inspect_file(&output, Some(&model), &mut ()));
        }
    }
    guide_with(&model, format);
}

fn guide_with(profile: &Path, format: Format) {
    let mut options = Options::from_json(&options_json(format, "ggml")).unwrap();
    options.profile = Some(profile.to_owned());
    quantize(&mut small_model(), &options);
}

/// A file, a header, an index, a config, a GGUF file or a profile, by the first byte.
pub fn file(input: &[u8]) {
    let [kind, format, rest @ ..] = input else { return };
    if *kind == b'g' {
        return gguf(format_for(*format), rest);
    }
    let with_data = |header: &[u8]| [&(header.len() as u64).to_le_bytes(), header, &WEIGHTS].concat();
    let valid = with_data(br#"{"a.weight":{"dtype":"F8_E4M3","shape":[2,32],"data_offsets":[0,64]},"a.weight_scale":{"dtype":"F32","shape":[2],"data_offsets":[64,72]}}"#);
    let folder = tempfile::tempdir().unwrap();
    let (model, output) = (folder.path().join("model"), folder.path().join("out.safetensors"));
    std::fs::create_dir(&model).unwrap();
    let write = |name: &str, bytes: &[u8]| std::fs::write(model.join(name), bytes).unwrap();
    write(
        "model.safetensors",
        &match kind {
            b'h' => with_data(rest),
            b'i' | b'c' => valid,
            _ => rest.to_vec(),
        },
    );
    match kind {
        b'i' => write("model.safetensors.index.json", rest),
        b'c' => write("config.json", rest),
        b'p' => return guide_with(&model.join("model.safetensors"), format_for(*format)),
        _ => {}
    }
    if no_bug(loadquant::inspect_file(&model, None, &mut ())).is_some()
        && no_bug(Context::new().convert_file(&model, &output, &options(format_for(*format)), &mut ())).is_some()
    {
        loadquant::inspect_file(&output, None, &mut ()).expect("what convert writes can be read");
        no_bug(loadquant::inspect_file(&output, Some(&model), &mut ()));
    }
}
