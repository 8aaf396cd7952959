//! A program that uses the Rust API of 0.1.0 for its three jobs: a table, single steps, and files.

use std::path::Path;

use loadquant::*;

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
    assert_eq!((report.converted, report.work.cpu_layers), (1, 1));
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
