//! A program written against the Rust API of 0.1.0. It names every public item, and is never edited.

use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use loadquant::*;
use serde::Serialize;
use serde::de::DeserializeOwned;

fn is_name<T: Copy + Debug + Display + Eq + FromStr<Err = Error> + Serialize + DeserializeOwned>(_: &[T]) {}
fn is_answer<T: Debug + Display + Serialize + Send + Sync>() {}
fn is_value<T: Copy + Debug + Eq>(_: &[T]) {}
fn is_ordered<T: Ord>() {}
fn is_hashed<T: Hash>() {}
fn is_cloned<T: Clone + Debug>() {}
fn is_shared<T: Send + Sync>() {}

#[test]
fn types_keep_their_variants_and_traits() {
    use {ErrorKind as K, Format as F};
    is_name(&[F::Fp8, F::Fp8E5m2, F::Fp8Channel, F::Fp8Block, F::Mxfp8, F::Mxfp4, F::Nvfp4]);
    is_name(&[F::Int8, F::Int8Convrot, F::Int4Convrot, F::Bf16, F::F16]);
    is_name(&[Dialect::Comfy, Dialect::ComfyLegacy, Dialect::CompressedTensors, Dialect::Modelopt, Dialect::Ggml]);
    is_name(&[Backend::Cpu, Backend::Cuda]);
    is_name(&[Scales::Absmax, Scales::Search]);
    is_name(&[Budget::Bytes(1), Budget::Gpu]);
    is_name(&[Device::Cpu, Device::Cuda(0)]);
    is_value(&[Target::None, Target::Sm(Sm(86)), "sm_120".parse().unwrap()]);
    is_value(&[Speed::Faster, Speed::OnlySmaller]);
    is_value(&[AmaxScope::Tensor, AmaxScope::Rows]);
    let first = [K::InvalidArgument, K::InvalidTensor, K::InvalidOptions, K::InvalidRecipe, K::NonFinite];
    let rest = [K::OutOfMemory, K::Cancelled, K::Unsupported, K::Cuda, K::Io, K::InvalidFile, K::Internal];
    assert!(first.into_iter().chain(rest).map(|kind| kind as i32).eq(1..=12));

    is_answer::<Report>();
    is_answer::<Inspection>();
    is_answer::<Probe>();
    is_answer::<RecipeList>();
    is_answer::<RecipeJson>();
    is_answer::<Sm>();
    is_ordered::<(Format, Sm, Device)>();
    is_hashed::<Format>();
    is_cloned::<(Report, LayerReport, Work, Options, Error, Probe, Gpu, TensorInfo, Stream, Progress)>();
    is_cloned::<(RecipeList, RecipeJson)>();
    is_shared::<(Context, Plan, Step, Options, Error, Work)>();
}

/// It only has to compile.
#[allow(dead_code, clippy::type_complexity)]
fn fields_keep_their_types(o: Options, r: Report, layer: LayerReport, step: Step, probe: Probe, gpu: Gpu) {
    let _: (Option<String>, Option<Format>, Option<Target>, Option<Backend>) =
        (o.recipe, o.format, o.target, o.backend);
    let _: (Option<Scales>, Option<Dialect>, Option<Device>, Option<Budget>) =
        (o.scales, o.dialect, o.device, o.budget);
    let _: ([bool; 2], [Vec<String>; 2], usize) = ([o.requantize, o.overwrite], [o.include, o.exclude], o.threads);
    let _: ([Option<usize>; 2], [Option<Vec<Format>>; 2]) = ([o.keep_first, o.keep_last], [o.native, o.loadable]);
    let _: (Option<serde_json::Value>, Option<PathBuf>) = (o.source_config, o.folder);
    let _: ([String; 2], Dialect, Option<String>, Option<Speed>) = ([r.recipe, r.prefix], r.dialect, r.target, r.speed);
    let _: ([usize; 2], [u64; 2]) = ([r.converted, r.kept_for_width], [r.bytes_before, r.bytes_after]);
    let _: (Option<[usize; 2]>, [Vec<String>; 2], Vec<LayerReport>) = (r.blocks, [r.notes, r.warnings], r.layers);
    let _: (Option<serde_json::Value>, Option<String>) = (r.config, r.work.gpu_failure);
    let _: [usize; 2] = [r.work.cpu_layers, r.work.gpu_layers];
    let _: (String, Option<Format>, String) = (layer.name, layer.format, layer.reason);
    let _: (String, Vec<TensorInfo>, Vec<String>) = (step.name, step.inputs, step.removed);
    let _: (Vec<(String, String)>, Vec<(String, Option<String>)>) = (step.renamed, step.metadata);
    let _: (Vec<Gpu>, Option<String>, Option<String>) = (probe.gpus, probe.driver, probe.reason);
    let _: (u32, String, Sm, u64, Vec<Format>) = (gpu.ordinal, gpu.name, gpu.sm, gpu.memory, gpu.native);
    let _: (Work, Step, Table, Context, Metadata) = Default::default();
    let _: (fn() -> Probe, unsafe fn(*mut std::ffi::c_void) -> Stream) = (loadquant::probe, Stream::from_raw);
}

#[derive(Default)]
struct Watcher {
    done: u64,
    released: usize,
    reduced: usize,
}

impl Hooks for Watcher {
    fn progress(&mut self, progress: &Progress) -> Result<()> {
        assert!(!progress.name.is_empty() && progress.bytes_done <= progress.bytes_total);
        self.done = progress.bytes_done;
        Ok(())
    }

    fn allocate(&mut self, _: &TensorInfo) -> Result<Option<Tensor<'static>>> {
        Ok(None)
    }

    fn release(&mut self, _: &Tensor) {
        self.released += 1;
    }

    fn stream(&mut self, _: u32) -> Stream {
        Stream::default()
    }

    fn reduces_amax(&self) -> bool {
        true
    }

    fn reduce_amax(&mut self, _: &str, _: AmaxScope, amax: &mut [f32]) -> Result<()> {
        self.reduced += amax.len();
        Ok(())
    }
}

const OPTIONS: &str = r#"{"recipe": "all-linear", "format": "int8", "target": "sm_86", "backend": "cpu"}"#;

#[test]
fn a_table_is_quantized() -> Result<()> {
    let ones = 0x3f80u16.to_le_bytes().repeat(32 * 64);
    let mut table = Table::new();
    table.insert(Tensor::new(TensorInfo::new("fc.weight", Dtype::BF16, [32, 64])?, &ones)?)?;
    table.metadata.insert("kept".into(), "yes".into());
    assert_eq!((table.len(), table.is_empty(), table.byte_len(), table.tensors().len()), (1, false, 4096, 1));

    let mut watcher = Watcher::default();
    let report = Context::new().quantize(&mut table, &Options::from_json(OPTIONS)?, &mut watcher)?;
    assert_eq!((report.converted, report.speed, report.work.cpu_layers), (1, Some(Speed::Faster), 1));
    assert_eq!((watcher.done, watcher.released, watcher.reduced), (4096, 1, 32));
    let codes = table.get("fc.weight").unwrap();
    let info = codes.info();
    assert_eq!((info.name(), info.dtype(), info.shape()), ("fc.weight", Dtype::I8, &[32, 64][..]));
    assert_eq!((info.device(), info.elements(), info.byte_len()), (Device::Cpu, 2048, 2048));
    assert_eq!(codes.bytes(), Some(&[127; 2048][..]));
    Ok(())
}

#[test]
fn a_step_runs_into_the_callers_buffers() -> Result<()> {
    let (context, info) = (Context::new(), TensorInfo::new("fc.weight", Dtype::BF16, vec![32, 64])?);
    let mut table = Table::new();
    table.insert(Tensor::described(info.clone()))?;
    let plan = context.plan(&table, &Options::from_json(OPTIONS)?)?;
    assert_eq!(plan.report().layers[0].format, Some(Format::Int8));

    let (step, ones) = (&plan.steps()[0], 0x3f80u16.to_le_bytes().repeat(32 * 64));
    let mut buffers: Vec<_> = step.outputs().map(|info| vec![0; info.byte_len()]).collect();
    let outputs = step.outputs().zip(&mut buffers).map(|(info, bytes)| Tensor::writable(info.clone(), bytes));
    let mut outputs = outputs.collect::<Result<Vec<_>>>()?;
    let work = context.run_step(&plan, 0, &mut [Tensor::new(info, &ones)?], &mut outputs, &mut ())?;
    drop(outputs);
    assert_eq!((work.cpu_layers, step.outputs().len(), &buffers[0][..]), (1, 3, &[127; 2048][..]));
    Ok(())
}

#[test]
fn files_are_planned_converted_and_inspected() -> Result<()> {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/released/0.1.0/files/source/model.safetensors");
    let (context, options, folder) = (Context::new(), Options::from_json(OPTIONS)?, tempfile::tempdir().unwrap());
    let output = folder.path().join("out.safetensors");
    assert_eq!(context.plan_file(&source, &options)?.converted, 1);
    assert_eq!(context.convert_file(&source, &output, &options, &mut ())?.converted, 1);
    assert!(!inspect_file(&output, Some(&source), &mut ())?.has_faults());
    Ok(())
}

#[test]
fn the_small_functions_answer() -> Result<()> {
    assert!(Format::all().any(|format| (format.name(), format.bits(), format.is_float()) == ("nvfp4", 4, false)));
    assert!(Dialect::Ggml.formats().contains(&Format::Mxfp4) && "sm_120".parse::<Sm>()?.is_native(Format::Mxfp8));
    assert!(recipes().to_string().contains("flux1") && recipe_json("wan")?.to_string().contains("layers"));
    assert!(!cpu_kernels().is_empty() && printable("\n") == "\\n");
    let error: &dyn std::error::Error = &Error::new(ErrorKind::Io, "cause");
    assert_eq!(error.to_string(), "cause");
    assert_eq!((Error::cancelled().kind(), Error::cancelled().tensor()), (ErrorKind::Cancelled, None));
    Ok(())
}
