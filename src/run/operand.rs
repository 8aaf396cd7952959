//! Reads a weight's stored tensors as matrices.

use crate::format::{Element, Planes, Role};
use crate::kernels::matrix::Input;
use crate::kernels::matrix::low_rank::ScaledBranch;
use crate::kernels::matrix::storage::{Sink, Source};
use crate::kernels::matrix::transpose::{Transposer, transposed};
use crate::model::dialect::Cut;
use crate::plan::{Job, Parts};
use crate::support::error::Result;
use crate::support::float_mode::with_ieee_floats;
use crate::support::memory::Device;

/// A step's data, in the order of its inputs and outputs.
pub(crate) struct StepData<'a> {
    pub inputs: Vec<Operand<'a>>,
    pub outputs: Vec<Sink<'a>>,
}

impl StepData<'_> {
    pub(super) fn overwrites(&self, job: &Job) -> bool {
        self.inputs[job.source.codes].is_overwritten()
    }
}

/// One input of a step.
pub(crate) struct Operand<'a> {
    pub data: Data<'a>,
    /// The element type if the input is unquantized. It may differ from the type that was planned.
    pub float: Option<Element>,
}

pub(crate) enum Data<'a> {
    ReadOnly(Source<'a>),
    /// A weight that is overwritten by its own codes. The output for those codes is only a placeholder.
    Overwritten(&'a mut [u8]),
}

impl Operand<'_> {
    pub(super) fn is_overwritten(&self) -> bool {
        matches!(self.data, Data::Overwritten(_))
    }

    pub fn source(&self) -> Source<'_> {
        match &self.data {
            Data::ReadOnly(source) => *source,
            Data::Overwritten(bytes) => Source::of_bytes(bytes),
        }
    }
}

/// The small float inputs of a job, on the host.
pub(crate) struct Factors {
    tensor_scales: Vec<f32>,
    column_scales: Option<Vec<f32>>,
    branch: Option<ScaledBranch>,
    /// The block scales in row-major order, if they are stored transposed.
    block_scales: Option<Vec<f32>>,
}

impl Factors {
    /// Returns the factors of an unquantized weight.
    pub fn none() -> Self {
        Self { tensor_scales: vec![1.0], column_scales: None, branch: None, block_scales: None }
    }

    pub fn read(weight: &Parts, inputs: &[Operand], mut read: impl FnMut(Source) -> Result<Vec<u8>>) -> Result<Self> {
        let mut floats = |index: usize| -> Result<Vec<f32>> {
            Ok(inputs[index].float.unwrap_or(Element::F32).read_all(&read(inputs[index].source())?).collect())
        };
        let mut tensor_scales = weight.place_of(Role::TensorScale).map_or(Ok(vec![1.0]), &mut floats)?;
        if weight.reciprocal {
            with_ieee_floats(|| tensor_scales.iter_mut().for_each(|scale| *scale = scale.recip()));
        }
        let (mut column_scales, mut branch, mut block_scales) = (None, None, None);
        if let Some([smooth, down, up]) = weight.branch {
            let (smooth, down, up) = (floats(smooth)?, floats(down)?, floats(up)?);
            with_ieee_floats(|| {
                branch = Some(ScaledBranch::new(&smooth, &down, up));
                column_scales = Some(smooth.iter().map(|factor| factor.recip()).collect());
            });
        }
        if let Some(index) = weight.place_of(Role::BlockScale).filter(|_| weight.packing.layout.transposes_scales) {
            block_scales = Some(transposed(&floats(index)?, weight.packing.rows));
        }
        for &index in &weight.column_scales {
            // A single factor, or a single row of factors, is broadcast.
            let factors = floats(index)?;
            let all = column_scales.get_or_insert_with(|| vec![1.0; weight.experts * weight.packing.width]);
            with_ieee_floats(|| {
                all.iter_mut().zip(factors.iter().cycle()).for_each(|(scale, factor)| *scale *= factor)
            });
        }
        Ok(Self { tensor_scales, column_scales, branch, block_scales })
    }

    /// Returns the weight as one matrix, or as one per expert.
    pub fn matrices<'a>(&'a self, parts: &Parts, inputs: &'a [Operand]) -> Vec<Input<'a>> {
        let weight = &inputs[parts.codes];
        let whole =
            Planes::from_fn(|role| parts.place_of(role).map_or_else(Source::default, |index| inputs[index].source()));
        let (mut whole, mut packing) = (whole.with(Role::TensorScale, Source::default()), parts.packing);
        if let Some(scales) = &self.block_scales {
            (whole[Role::BlockScale], packing) = (Source::of_bytes(bytemuck::cast_slice(scales)), packing.unplaced());
        }
        packing.scheme.element = weight.float.unwrap_or(packing.scheme.element);
        let matrix = |expert: usize| {
            let share = |all: Source<'a>| all.slice(all.len / parts.experts * expert, all.len / parts.experts);
            Input {
                packing,
                planes: Planes(whole.0.map(share)),
                tensor_scale: self.tensor_scales[expert % self.tensor_scales.len()],
                column_scales: self.column_scales.as_ref().map(|all| &all[expert * packing.width..][..packing.width]),
                added: self.branch.as_ref().map(ScaledBranch::product),
                subtracted: None,
            }
        };
        (0..parts.experts).map(matrix).collect()
    }
}

/// Returns one expert's layers from stacked experts, starting at layer `first`, each as `[out, in]`.
pub(crate) fn expert_layers<'a>(
    stack: &'a Operand,
    cut: Cut,
    first: usize,
    download: impl Fn(Source) -> Result<Vec<u8>>,
    transposer: &'a mut Transposer,
) -> Result<Vec<Operand<'a>>> {
    let (all, count, [rows, width]) = (stack.source(), cut.layers.len(), cut.shape);
    let len = all.len / cut.experts / count;
    let mut expert = all.slice(first * len, count * len);
    if cut.is_transposed {
        expert = Source::of_bytes(transposer.transposed(expert, width, len / rows / width, download)?);
    }
    Ok((0..count)
        .map(|layer| Operand { data: Data::ReadOnly(expert.slice(layer * len, len)), float: stack.float })
        .collect())
}

/// A matrix whose planes are all on the host.
pub(crate) struct Fetched<'a> {
    original: Input<'a>,
    copies: Planes<Option<Vec<u8>>>,
}

impl<'a> Fetched<'a> {
    pub fn new(input: &Input<'a>, download: impl Fn(Source) -> Result<Vec<u8>>) -> Result<Self> {
        let mut copies = Planes::<Option<Vec<u8>>>::default();
        for role in Role::ALL.into_iter().filter(|&role| input.planes[role].device() != Device::Cpu) {
            copies[role] = Some(download(input.planes[role])?);
        }
        Ok(Self { original: *input, copies })
    }

    pub fn input(&self) -> Input<'_> {
        let plane = |role| self.copies[role].as_deref().map_or(self.original.planes[role], Source::of_bytes);
        Input { planes: Planes::from_fn(plane), ..self.original }
    }
}
