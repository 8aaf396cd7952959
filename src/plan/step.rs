//! A step is a group of changes to the table that is committed atomically.

use std::sync::Arc;

use foldhash::HashSet;

use crate::engine::Changes;
use crate::format::family::svdquant::Branch;
use crate::format::{Element, Encoding, Packing, Role};
use crate::model::dialect::{Cut, Entries, Entry, Readable};
use crate::model::profile;
use crate::model::survey::pre_quant_scale;
use crate::support::error::{Result, error};
use crate::support::memory::Device;
use crate::table::{Metadata, Table, Tensor, TensorInfo, set_metadata};

/// One step of a plan. To commit it: delete `removed`, apply `renamed`, insert the outputs, and
/// apply `metadata`.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Step {
    /// The key of the first weight that it converts, or a description.
    pub name: String,
    /// The entries that it reads.
    pub inputs: Vec<TensorInfo>,
    /// The keys to remove from the table, including those of the inputs.
    pub removed: Vec<String>,
    /// Entries that keep their data: the old name and the new.
    pub renamed: Vec<(String, String)>,
    /// Metadata to set; `None` deletes its key.
    pub metadata: Vec<(String, Option<String>)>,
    pub(crate) outputs: Vec<StepOutput>,
    pub(crate) jobs: Vec<Job>,
    /// Whether its jobs get one tensor scale.
    pub(crate) shares_amax: bool,
    /// The step's index in the plan.
    pub(crate) number: usize,
    /// The source bytes of all earlier steps.
    pub(crate) bytes_before: u64,
}

#[derive(Debug)]
pub(crate) struct StepOutput {
    pub info: TensorInfo,
    /// The output's bytes, unless a job writes them.
    pub constant: Option<Arc<[u8]>>,
}

/// The conversion of one weight.
#[derive(Clone, Debug)]
pub(crate) struct Job {
    pub name: Arc<str>,
    pub source: Arc<Parts>,
    pub target: Arc<Parts>,
    pub encoding: Encoding,
    /// The profile's statistics for calibrated rounding.
    pub input_stats: Option<Arc<profile::InputStats>>,
    /// The rank of the target's branch, if it has one.
    pub rank: Option<usize>,
    /// The index of the output that receives the smoothing factors, if the layer has them.
    pub smoothing_factors: Option<usize>,
    /// Whether the engine may round the layer's inputs too, which smoothing takes into account.
    pub rounds_inputs: bool,
    /// If the source is stacked experts that are split: how they are split, and the index of this job's layer.
    pub piece: Option<Box<(Cut, usize)>>,
    /// Whether the source's codes and scales are copied, instead of being decoded and encoded.
    pub keeps_codes: bool,
    /// Whether each decoded matrix is written transposed. The source must then be on the host.
    pub transposes: bool,
}

/// The indices of a stored weight's parts among a step's inputs or outputs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Parts {
    pub packing: Packing,
    /// The number of stacked matrices, which is 1 except for stacked experts.
    pub experts: usize,
    pub codes: usize,
    pub side_planes: Vec<(Role, usize)>,
    pub branch: Option<Branch<usize>>,
    /// The inputs whose factors are folded into the columns.
    pub column_scales: Vec<usize>,
    pub reciprocal: bool,
}

impl Parts {
    pub fn place_of(&self, role: Role) -> Option<usize> {
        let places = [(Role::Codes, self.codes)].into_iter().chain(self.side_planes.iter().copied());
        places.filter(|&(own, _)| own == role).map(|(_, place)| place).next()
    }
}

/// Interns the values that many steps have in common, so that a plan stores each only once.
#[derive(Default)]
pub(super) struct Shared {
    parts: HashSet<Arc<Parts>>,
    constants: HashSet<Arc<[u8]>>,
}

impl Shared {
    /// Minimizes the memory that `step` uses.
    pub fn compact(&mut self, mut step: Step) -> Step {
        fn share<T: Eq + std::hash::Hash + ?Sized>(known: &mut HashSet<Arc<T>>, value: &mut Arc<T>) {
            match known.get(value) {
                Some(same) => *value = same.clone(),
                None => drop(known.insert(value.clone())),
            }
        }
        let parts = step.jobs.iter_mut().flat_map(|job| [&mut job.source, &mut job.target]);
        parts.for_each(|parts| share(&mut self.parts, parts));
        let constants = step.outputs.iter_mut().filter_map(|output| output.constant.as_mut());
        constants.for_each(|constant| share(&mut self.constants, constant));
        step.inputs.shrink_to_fit();
        step.removed.shrink_to_fit();
        step.outputs.shrink_to_fit();
        step.jobs.shrink_to_fit();
        step
    }
}

impl Step {
    /// The entries that it writes, each with the device where it belongs.
    pub fn outputs(&self) -> impl ExactSizeIterator<Item = &TensorInfo> {
        self.outputs.iter().map(|output| &output.info)
    }

    pub(crate) fn named(name: &str) -> Self {
        // Most steps have one job, and a plan can have very many steps.
        Self {
            name: name.to_owned(),
            jobs: Vec::with_capacity(1),
            inputs: Vec::with_capacity(1),
            removed: Vec::with_capacity(1),
            outputs: Vec::with_capacity(3),
            ..Self::default()
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.removed.is_empty() && self.renamed.is_empty() && self.outputs.is_empty() && self.metadata.is_empty()
    }

    pub(crate) fn source_bytes(&self) -> u64 {
        self.jobs
            .iter()
            .map(|job| (job.source.experts * job.source.packing.rows * job.source.packing.row_bytes()) as u64)
            .sum()
    }

    fn add_input(&mut self, table: &Table, key: &str) -> Result<usize> {
        self.inputs.push(table.info(key).ok_or_else(|| error!(Internal, "'{key}' is not in the table"))?.clone());
        // A key may be listed twice. The simulation of the finished step removes the duplicate.
        self.removed.push(key.to_owned());
        Ok(self.inputs.len() - 1)
    }

    pub(crate) fn apply(&mut self, changes: Changes) -> Result<()> {
        self.removed.extend(changes.removed);
        self.renamed.extend(changes.renamed);
        self.metadata.extend(changes.metadata);
        changes.added.into_iter().try_for_each(|entry| self.add_output(entry, Device::Cpu).map(drop))
    }

    pub(crate) fn add_output(&mut self, entry: Entry, device: Device) -> Result<usize> {
        let info = TensorInfo::new(entry.key, entry.dtype, entry.shape)?.on(device);
        self.outputs.push(StepOutput { info, constant: entry.constant.map(Into::into) });
        Ok(self.outputs.len() - 1)
    }

    /// Adds the inputs of the weight `key`, and returns their indices.
    pub(crate) fn read_weight(&mut self, table: &Table, key: &str, source: &Readable) -> Result<Parts> {
        // Only some formats' loaders apply AWQ's factors to the activations, so they are folded in.
        let factors = pre_quant_scale(table, key);
        if let Some(factors) = factors
            && (factors.elements() != source.packing.width || Element::of_float(factors.dtype()).is_none())
        {
            return Err(
                error!(InvalidTensor, "it must hold one float for each column of its layer").in_tensor(factors.name())
            );
        }
        let mut add = |key: &str| self.add_input(table, key);
        let codes = add(key)?;
        let side_planes = source.side_planes.iter().map(|(role, key)| Ok((*role, add(key)?))).collect::<Result<_>>()?;
        let branch = match source.branch.as_deref() {
            Some([smooth, down, up]) => Some([add(smooth)?, add(down)?, add(up)?]),
            None => None,
        };
        let column_scales = source.column_scales.as_deref().into_iter().chain(factors.map(TensorInfo::name));
        Ok(Parts {
            packing: source.packing,
            experts: source.experts(),
            codes,
            side_planes,
            branch,
            column_scales: column_scales.map(add).collect::<Result<_>>()?,
            reciprocal: source.reciprocal,
        })
    }

    /// Adds the conversion of the weight `key` to `target`.
    pub(crate) fn add_job(
        &mut self,
        table: &Table,
        key: &str,
        source: &Readable,
        target: Entries,
        encoding: Encoding,
        device: Option<Device>,
    ) -> Result<()> {
        let parts = self.read_weight(table, key, source)?;
        self.add_encoding(parts, target, encoding, device)
    }

    /// Adds a job for each layer in the stacked experts `key`, each with its own target.
    #[expect(clippy::too_many_arguments)]
    pub(crate) fn add_stack(
        &mut self,
        table: &Table,
        key: &str,
        source: &Readable,
        cut: Cut,
        targets: impl Iterator<Item = Result<Entries>>,
        encoding: Encoding,
        device: Option<Device>,
    ) -> Result<()> {
        let stack = self.read_weight(table, key, source)?;
        let [rows, width] = cut.shape;
        let layer = Parts { packing: Packing { rows, width, ..stack.packing }, experts: 1, ..stack };
        for (number, target) in targets.enumerate() {
            self.add_encoding(layer.clone(), target?, encoding, device)?;
            self.jobs.last_mut().into_iter().for_each(|job| job.piece = Some(Box::new((cut, number))));
        }
        if let Some(first) = self.jobs.last().filter(|_| cut.is_restacked).cloned() {
            // All experts write to the same outputs.
            let job = |expert| Job { piece: Some(Box::new((cut, expert))), ..first.clone() };
            self.jobs.extend((1..cut.experts).map(job));
        }
        Ok(())
    }

    fn add_encoding(
        &mut self,
        parts: Parts,
        target: Entries,
        encoding: Encoding,
        device: Option<Device>,
    ) -> Result<()> {
        let experts = parts.experts;
        let device = device.unwrap_or(self.inputs[parts.codes].device());
        let codes = self.add_output(target.codes, device)?;
        self.outputs[codes].info.share_name(&self.inputs[parts.codes]);
        let add = |(role, entry)| Ok((role, self.add_output(entry, device)?));
        let side_planes = target.side_planes.into_iter().map(add).collect::<Result<_>>()?;
        let mut add = |entry| self.add_output(entry, device);
        let rank = target.branch.as_ref().map(|[.., up]| up.shape[1]);
        let branch = match target.branch {
            Some([smooth, down, up]) => Some([add(smooth)?, add(down)?, add(up)?]),
            None => None,
        };
        let smoothing_factors = target.smoothing_factors.map(|entry| self.add_output(entry, device)).transpose()?;
        // Stacked experts in one module share a marker. Markers are stored on the host, where the engine reads them.
        let is_new = |new: &Entry| self.outputs().all(|output| output.name() != new.key);
        if let Some(marker) = target.marker.filter(is_new) {
            self.add_output(marker, Device::Cpu)?;
        }
        target.shape.map(|shape| self.add_output(shape, device)).transpose()?;
        if let Some(scale) = target.input_scale {
            self.add_output(scale, if target.input_scale_is_on_host { Device::Cpu } else { device })?;
        }
        self.jobs.push(Job {
            name: self.inputs[parts.codes].shared_name(),
            source: Arc::new(parts),
            target: Arc::new(Parts {
                packing: target.packing,
                experts,
                codes,
                side_planes,
                branch,
                column_scales: Vec::new(),
                reciprocal: target.reciprocal,
            }),
            encoding,
            input_stats: None,
            rank,
            smoothing_factors,
            rounds_inputs: false,
            piece: None,
            keeps_codes: false,
            transposes: false,
        });
        Ok(())
    }

    /// Returns the removed keys that no output replaces. A replaced tensor keeps its position in the table.
    pub(crate) fn gone(&self) -> impl Iterator<Item = &str> {
        let replaced: HashSet<_> = self.outputs().map(TensorInfo::name).collect();
        self.removed.iter().map(String::as_str).filter(move |key| !replaced.contains(key))
    }

    pub(crate) fn edit_metadata(&self, metadata: &mut Metadata) {
        self.metadata.iter().for_each(|(key, value)| set_metadata(metadata, key, value.as_deref()));
    }

    /// Applies the step to `table`, and returns the tensors that were removed or replaced.
    pub(crate) fn commit<'a>(&self, table: &mut Table<'a>, outputs: Vec<Tensor<'a>>) -> Vec<Tensor<'a>> {
        let mut left: Vec<_> = self.gone().filter_map(|key| table.remove(key)).collect();
        for (old, new) in &self.renamed {
            if let Some(mut tensor) = table.remove(old) {
                tensor.info.rename(new);
                left.extend(table.replace(tensor));
            }
        }
        for mut output in outputs {
            if let Some(region) = &mut output.region {
                region.freeze(output.info.byte_len());
            }
            left.extend(table.replace(output));
        }
        self.edit_metadata(&mut table.metadata);
        left
    }
}
