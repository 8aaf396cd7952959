//! Tests each kernel before its first use on a GPU, by comparing a small result with the CPU's.
//!
//! This is needed because the driver compiles the kernels for each GPU, and some drivers only emulate NVIDIA's.

use super::operand::Fetched;
use crate::format::feedback::{Block, Column};
use crate::format::layout::BAND;
use crate::format::{Element, Encoding, ErrorFeedback, Packing, Planes, Role};
use crate::kernels::cpu::host::{Converters, Host};
use crate::kernels::cuda::{Card, Kernel, Operation, Pass};
use crate::kernels::matrix::storage::{Origin, Sink, Source};
use crate::kernels::matrix::{Input, Output, Task};
use crate::support::error::Result;
use crate::support::float_mode::with_ieee_floats;
use crate::support::memory::{Device, zeroed};

/// The approximate number of values in a self-test.
const VALUES: usize = 1 << 18;

pub(super) struct SelfTest<'a> {
    pub host: Host,
    pub converters: &'a Converters,
    pub card: &'a Card,
    pub pass: Pass<'a>,
}

impl SelfTest<'_> {
    /// Returns the name of a kernel needed for `operation` whose result differs from the CPU's, if there is one.
    pub fn wrong_kernel(&self, input: &Input, operation: Operation) -> Result<Option<String>> {
        let is_gathered = |plane: &Source| {
            plane.device() != Device::Cpu && matches!(plane.origin, Origin::Tensor(tensor) if tensor.strides.is_some())
        };
        if input.planes.0.iter().any(is_gathered) && !self.card.can_gather(self.pass.stream.unwrap_or_default())? {
            return Ok(Some("gather".to_owned()));
        }
        // A generic kernel runs different code for each source and target format, so each pair is tested.
        let (name, kind) = (Kernel::of(input, operation).name, |packing: Packing| (packing.scheme, packing.layout));
        let target = match operation {
            Operation::Amax { per_row } => (None, per_row),
            Operation::Encode { packing, encoding, has_row_amax, .. } => {
                (Some((kind(packing), encoding.search)), has_row_amax)
            }
        };
        let key = format!(
            "{:?}",
            (&name, kind(input.packing), input.is_plain(), input.packing.width.is_multiple_of(8), target)
        );
        Ok((!self.card.passes(key, || self.agrees(input, operation))?).then_some(name))
    }

    fn agrees(&self, input: &Input, operation: Operation) -> Result<bool> {
        if !input.is_plain() {
            // Made-up bytes may not be valid in a quantized source's format, so its own first rows are used.
            let first_rows = input.rows(0, input.packing.rows.min((VALUES / input.packing.width).clamp(2, BAND)));
            let first_rows = Fetched::new(&first_rows, |source| self.card.download(source, self.pass.stream))?;
            return self.agrees_on(first_rows.input(), operation);
        }
        // A narrow matrix gets more rows than one band, because the layout of the scales changes at a band boundary.
        let packing = input.packing.with_rows((VALUES / input.packing.width).clamp(2, BAND + 2));
        let bytes = with_ieee_floats(|| awkward_values(packing.scheme.element, packing.rows * packing.width))?;
        let planes = Planes::default().with(Role::Codes, Source::of_bytes(&bytes));
        self.agrees_on(Input { packing, planes, ..*input }, operation)
    }

    /// `sample` must be on the host.
    fn agrees_on(&self, sample: Input, operation: Operation) -> Result<bool> {
        let (host, pass) = (self.host, Pass { stream: None, ..self.pass });
        let host_amax = |per_row| host.amax(&[sample], per_row, &mut |_| Ok(()));
        let (packing, encoding, has_row_amax) = match operation {
            Operation::Amax { per_row } => {
                let is_same = |(ours, hosts): (&f32, f32)| *ours == hosts || !(ours.is_finite() || hosts.is_finite());
                let found = self.card.amax(&[sample], per_row, pass, &mut |_| Ok(()))?;
                return Ok(found.iter().zip(host_amax(per_row)?).all(is_same));
            }
            Operation::Encode { packing, encoding, has_row_amax, .. } => {
                (packing.with_rows(sample.packing.rows), encoding, has_row_amax)
            }
        };
        let amax = host_amax(has_row_amax)?;
        let tensor_scale = match encoding.scheme.family.has_tensor_scale() {
            true => with_ieee_floats(|| encoding.scheme.check_amax(amax[0]).map(|amax| encoding.scale_for(amax)))?,
            false => 1.0,
        };
        let lens = Planes::from_fn(|role: Role| if role.is_banded() { packing.lens()[role] } else { 0 });
        let feedback = operation.is_calibrated().then(|| made_up_feedback(&packing));
        let encoded_by = |encode: &dyn Fn(&mut [Task]) -> Result<()>| -> Result<Vec<u8>> {
            let mut bytes = zeroed(lens.total())?;
            let output = Output {
                packing,
                encoding: Encoding { tensor_scale, ..encoding },
                planes: Planes(lens.carve(&mut bytes).0.map(Sink::Bytes)),
                row_amax: has_row_amax.then_some(&amax[..]),
                feedback: feedback.as_ref(),
            };
            encode(&mut [Task { input: sample, output }])?;
            Ok(bytes)
        };
        let expected = encoded_by(&|tasks| host.encode(self.converters, tasks, &mut |_| Ok(())))?;
        match encoded_by(&|tasks| self.card.encode(tasks, pass, &mut |_| Ok(()))) {
            // The CPU has found the values finite, so the kernel is wrong.
            Err(failure) if failure.kind() == crate::support::error::ErrorKind::NonFinite => Ok(false),
            found => Ok(found? == expected),
        }
    }
}

/// Returns weight-like noise in runs of 64 values. Some runs are zero, some are tiny, and some are ties between two
/// codes.
fn awkward_values(element: Element, count: usize) -> Result<Vec<u8>> {
    let mut bytes = zeroed(element.bytes(count))?;
    for index in 0..count {
        let noise = noise_at(index);
        let value = match index / 64 % 13 {
            3 => noise * 0.0,
            6 => noise * 1e-38,
            9 => noise * 1e-4,
            12 => (noise * 24.0).round() / 32.0,
            _ => noise * noise.abs(),
        };
        element.write(&mut bytes, index, false, element.encode(value));
    }
    Ok(bytes)
}

/// Returns factors that use every part of a kernel, which a layer's own may not: the blocks are in reverse order, and
/// two in three of them compensate, with their columns shuffled.
fn made_up_feedback(packing: &Packing) -> ErrorFeedback {
    let size = ErrorFeedback::block_size(packing.scheme);
    let block = |number: usize| {
        let (start, compensates) = (number * size, number % 3 != 1);
        let column = |position: usize| Column {
            offset: if compensates { (5 * position + number) % size } else { position },
            cost: 1.5 + noise_at(start + position),
        };
        let factors = (0..Block::factors_len(size, compensates)).map(|index| noise_at(start + index) / 16.0).collect();
        Block { start, columns: (0..size).map(column).collect(), factors }
    };
    ErrorFeedback { blocks: (0..packing.width / size).rev().map(block).collect(), importance: Vec::new() }
}

/// A pseudo-random value from -1 to 1.
fn noise_at(index: usize) -> f32 {
    let hash = (index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (hash ^ hash >> 29).wrapping_mul(hash | 1).cast_signed() as f32 / i64::MAX as f32
}
