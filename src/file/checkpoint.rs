//! A model on disk, under one index over all its shards. Data is read by position, never mapped.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::header::{self, MAX_TENSORS};
use super::shards::{self, Shards};
use crate::dialect::HEADER_MARKERS;
use crate::error::{Result, bail, error};
use crate::format::Element;
use crate::run::step::{Data, Operand};
use crate::run::storage::{Origin, SharedFile, Source};
use crate::table::{Table, Tensor, TensorInfo};
use crate::text;

pub(super) struct Checkpoint {
    /// The tensors' descriptions, with no data.
    pub table: Table<'static>,
    pub files: Vec<SharedFile>,
    pub index: Option<PathBuf>,
    /// Each tensor's file and position.
    places: HashMap<String, (usize, u64)>,
    pub folder: PathBuf,
    /// The config that says how an engine dialect's layers are laid out.
    pub quantization_config: Option<Value>,
}

impl Checkpoint {
    pub fn open(input: &Path) -> Result<Self> {
        let Shards { files, index, is_folder } = shards::find(input)?;
        let folder = if input.is_dir() { input } else { shards::parent(input) }.to_owned();
        let mut this = Self {
            table: Table::new(),
            files: Vec::new(),
            index: index.as_ref().map(|(path, _)| path.clone()),
            places: HashMap::new(),
            folder,
            quantization_config: None,
        };
        files.iter().try_for_each(|path| this.add_file(path))?;
        if let Some((path, weight_map)) = index
            && let Some((name, file)) = weight_map.iter().find(|(name, _)| !this.places.contains_key(*name))
        {
            return Err(error!(InvalidFile, "it is not in {file}, where the index puts it")
                .in_tensor(name)
                .within(path.display()));
        }
        // A config beside some other single file may well be another model's.
        if is_folder || input.file_name().is_some_and(|name| name == "model.safetensors") {
            let in_config = this.json("config.json")?.and_then(|config| config.get("quantization_config").cloned());
            this.quantization_config = this.json("hf_quant_config.json")?.or(in_config);
        }
        Ok(this)
    }

    fn add_file(&mut self, path: &Path) -> Result<()> {
        let (file, header) = header::open(path)?;
        self.files.push(file);
        if self.table.len() + header.tensors.len() > MAX_TENSORS {
            bail!(InvalidFile, "{}: the model has more tensors than the limit of {MAX_TENSORS}", path.display());
        }
        for (info, offset) in header.tensors {
            if let Some((earlier, _)) = self.places.insert(info.name().to_owned(), (self.files.len() - 1, offset)) {
                let twice = error!(InvalidFile, "duplicate name: it is also in {}", self.files[earlier].path.display());
                return Err(twice.in_tensor(info.name()).within(path.display()));
            }
            self.table.replace(Tensor::described(info));
        }
        for (key, value) in header.metadata {
            let is_markers = key == HEADER_MARKERS;
            let kept = self.table.metadata.entry(key).or_insert_with(|| value.clone());
            if is_markers && *kept != value {
                let joined = join_markers(kept, &value);
                *kept = joined
                    .ok_or_else(|| error!(InvalidFile, "{}: its {HEADER_MARKERS} cannot be read", path.display()))?;
            }
        }
        Ok(())
    }

    /// A JSON file of the model's folder, if it is there.
    pub fn json(&self, name: &str) -> Result<Option<Value>> {
        let path = self.folder.join(name);
        let read = || {
            text::parse_json(&text::read_text(&path)?)
                .map_err(|cause| error!(InvalidFile, "{}: {cause}", path.display()))
        };
        path.is_file().then(read).transpose()
    }

    pub fn source(&self, name: &str) -> Result<Source<'_>> {
        match (self.places.get(name), self.table.info(name)) {
            (Some(&(file, offset)), Some(info)) => {
                Ok(Source { origin: Origin::File(&self.files[file]), offset: offset as usize, len: info.byte_len() })
            }
            _ => bail!(Internal, "'{name}' is not in the input"),
        }
    }

    pub fn peek(&self, name: &str, start: usize, len: usize) -> Result<Vec<u8>> {
        self.source(name)?.slice(start, len).to_vec()
    }

    /// The inputs of a step.
    pub fn operands(&self, inputs: &[TensorInfo]) -> Result<Vec<Operand<'_>>> {
        let operand = |info: &TensorInfo| {
            Ok(Operand { data: Data::ReadOnly(self.source(info.name())?), float: Element::of_float(info.dtype()) })
        };
        inputs.iter().map(operand).collect()
    }

    /// Names the file of the tensor that an error is about.
    pub fn locate(&self, failure: crate::Error) -> crate::Error {
        let file = failure.tensor().map(|name| self.places.get(name).map_or(0, |&(file, _)| file));
        match file {
            Some(file) if failure.kind() != crate::ErrorKind::Io => failure.within(self.files[file].path.display()),
            _ => failure,
        }
    }
}

/// Each shard may list only its own layers.
fn join_markers(first: &str, second: &str) -> Option<String> {
    let (mut first, second): (Value, Value) = (serde_json::from_str(first).ok()?, serde_json::from_str(second).ok()?);
    first.get_mut("layers")?.as_object_mut()?.extend(second["layers"].as_object()?.clone());
    Some(first.to_string())
}
