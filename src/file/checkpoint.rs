//! A model on disk, with one table of the tensors in all its shards. Data is read by offset, never memory-mapped.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::config::{self, CONFIG, Config, MODELOPT_CONFIG};
use super::gguf;
use super::incomplete::{self, Gap, Sampling};
use super::saved_modules::{self, Slice};
use super::shards::{self, Shards};
use crate::container::gguf::Pairs;
use crate::container::model_file::MAX_TENSORS;
use crate::container::safetensors_header as header;
use crate::format::Element;
use crate::kernels::matrix::storage::{Origin, Source};
use crate::model::dialect::HEADER_MARKERS;
use crate::options::Options;
use crate::run::operand::{Data, Operand};
use crate::support::error::{Error, Result, bail, error};
use crate::support::message::{Code, Message};
use crate::support::shared_file::SharedFile;
use crate::table::{Table, Tensor, TensorInfo};

pub(super) struct Checkpoint {
    /// The tensors' descriptions, with no data.
    pub table: Table<'static>,
    files: Vec<SharedFile>,
    index: Option<PathBuf>,
    /// Each tensor's file and position, in the table's order.
    places: Vec<(usize, u64)>,
    pub folder: PathBuf,
    /// Whether the input represents the whole folder. The config next to a single file may belong to another model.
    pub is_folder: bool,
    pub config: Option<Config>,
    /// The config that says how an engine dialect's layers are laid out.
    pub quantization_config: Option<Value>,
    /// All the metadata of a GGUF file.
    pub gguf: Option<Pairs>,
    /// Whether the model was saved from loadquant's PyTorch modules. The table then has their unpacked tensors.
    pub is_saved_modules: bool,
}

/// What a model's folder says about it, beyond its tensors. Each field is the default for the option of that name.
#[derive(Default)]
pub(crate) struct Surroundings {
    pub source_config: Option<Value>,
    model_type: Option<String>,
    folder: Option<PathBuf>,
}

impl Surroundings {
    pub fn fill(&self, mut options: Options) -> Options {
        options.source_config = options.source_config.or_else(|| self.source_config.clone());
        options.model_type = options.model_type.or_else(|| self.model_type.clone());
        options.folder = options.folder.or_else(|| self.folder.clone());
        options
    }
}

impl Checkpoint {
    pub fn open(input: &Path) -> Result<Self> {
        Self::with_config(input, shards::find(input)?)
    }

    pub fn with_config(input: &Path, shards: Shards) -> Result<Self> {
        let mut this = Self::of_shards(input, shards)?;
        if this.is_folder {
            this.read_config()?;
        }
        if let Some(slices) = saved_modules::unpack(&this).map_err(|failure| this.locate(failure))? {
            this.replace_tensors(slices)?;
            this.is_saved_modules = true;
        }
        Ok(this)
    }

    fn replace_tensors(&mut self, slices: Vec<Slice>) -> Result<()> {
        let place = |slice: &Slice| (self.places[slice.within].0, self.places[slice.within].1 + slice.start as u64);
        let mut tensors: Vec<_> = slices.into_iter().map(|slice| (place(&slice), slice.info)).collect();
        tensors.sort_by_key(|&(place, _)| place);
        let (mut table, places) = (Table::new(), tensors.iter().map(|&(place, _)| place).collect());
        tensors.into_iter().try_for_each(|(_, info)| table.insert(Tensor::described(info)))?;
        table.metadata = std::mem::take(&mut self.table.metadata);
        (self.table, self.places) = (table, places);
        Ok(())
    }

    /// Reads the headers, and no config.
    pub fn of_shards(input: &Path, Shards { files, index, is_folder }: Shards) -> Result<Self> {
        let mut this = Self {
            table: Table::new(),
            files: Vec::new(),
            index: index.as_ref().map(|(path, _)| path.clone()),
            places: Vec::new(),
            folder: if input.is_dir() { input } else { shards::parent(input) }.to_owned(),
            is_folder: is_folder || input.file_name().is_some_and(|name| name == "model.safetensors"),
            config: None,
            quantization_config: None,
            gguf: None,
            is_saved_modules: false,
        };
        files.iter().try_for_each(|path| this.add_file(path))?;
        if let Some((path, weight_map)) = index
            && let Some((name, file)) = weight_map.iter().find(|(name, _)| this.table.get(name).is_none())
        {
            return Err(error!(InvalidFile, "the index lists it in {file}, but that shard does not contain it")
                .in_tensor(name)
                .within(path.display()));
        }
        Ok(this)
    }

    /// Fails if any file looks like an unfinished download.
    pub fn complete(self) -> Result<Self> {
        self.find_gap(Sampling::Sparse)?.map(Gap::into_error).map_or(Ok(self), Err)
    }

    /// Like [`Self::complete`], but `allow_inaccurate` turns the error into a warning.
    pub fn check_download(&self, sampling: Sampling, allow_inaccurate: bool) -> Result<Option<Message>> {
        match self.find_gap(sampling)?.map(Gap::into_error) {
            Some(gap) if !allow_inaccurate => {
                Err(gap.with_advice("If the model really has these zeros, set allow_inaccurate"))
            }
            gap => Ok(gap.map(|gap| Code::IncompleteFile.message(format!("{gap}.")))),
        }
    }

    /// Returns the gap in the first file that looks like an unfinished download.
    pub fn find_gap(&self, sampling: Sampling) -> Result<Option<Gap>> {
        let mut infos = self.table.infos();
        for places in self.places.chunk_by(|a, b| a.0 == b.0) {
            let tensors: Vec<_> = places.iter().zip(&mut infos).map(|(&(_, offset), info)| (info, offset)).collect();
            if let Some(gap) = incomplete::find_gap(&self.files[places[0].0], &tensors, sampling)? {
                return Ok(Some(gap));
            }
        }
        Ok(None)
    }

    pub fn read_config(&mut self) -> Result<()> {
        self.config = Config::read(&self.folder.join(CONFIG))?;
        let modelopt = config::read_with(&self.folder.join(MODELOPT_CONFIG), crate::support::text::parse_json)?;
        self.quantization_config = modelopt.or_else(|| self.config.as_ref()?.quantization.clone());
        Ok(())
    }

    fn add_file(&mut self, path: &Path) -> Result<()> {
        if self.index.is_some() || !gguf::is_gguf_file(path) {
            let (file, header) = header::open(path, self.files.len())?;
            return self.add_header(file, header);
        }
        let (parts, pairs) = gguf::open(path)?;
        self.gguf = Some(pairs);
        parts.into_iter().try_for_each(|(file, header)| self.add_header(file, header))
    }

    fn add_header(&mut self, file: SharedFile, header: header::Header) -> Result<()> {
        let path = file.path.clone();
        self.files.push(file);
        if self.table.len() + header.tensors.len() > MAX_TENSORS {
            bail!(InvalidFile, "{}: the model has more tensors than the limit of {MAX_TENSORS}", path.display());
        }
        self.table.reserve(header.tensors.len());
        for (info, offset) in header.tensors {
            if let Some((earlier, _)) = self.place(info.name()) {
                let twice = error!(InvalidFile, "duplicate name: it is also in {}", earlier.path.display());
                return Err(twice.in_tensor(info.name()).within(path.display()));
            }
            self.places.push((self.files.len() - 1, offset));
            self.table.replace(Tensor::described(info));
        }
        for (key, value) in header.metadata {
            let is_markers = key == HEADER_MARKERS;
            let kept = self.table.metadata.entry(key).or_insert_with(|| value.clone());
            if is_markers && *kept != value {
                let joined = join_markers(kept, &value);
                *kept = joined.ok_or_else(|| {
                    error!(InvalidFile, "{}: cannot parse its {HEADER_MARKERS} metadata", path.display())
                })?;
            }
        }
        Ok(())
    }

    pub fn model_type(&self) -> Option<&str> {
        self.config.as_ref()?.model_type.as_deref()
    }

    pub fn surroundings(&self) -> Surroundings {
        Surroundings {
            source_config: self.quantization_config.clone(),
            model_type: self.model_type().map(str::to_owned),
            folder: Some(self.folder.clone()),
        }
    }

    /// Returns the paths of the shards and their index.
    pub fn weight_files(&self) -> impl Iterator<Item = &Path> {
        self.files.iter().map(|file| &file.path).chain(&self.index).map(PathBuf::as_path)
    }

    pub fn config_files(&self) -> [PathBuf; 2] {
        [CONFIG, MODELOPT_CONFIG].map(|name| self.folder.join(name))
    }

    /// Whether `path` is a safetensors file with one of this model's tensor names, as a copy or conversion would be.
    pub fn shares_a_tensor_with(&self, path: &Path) -> bool {
        let is_ours = |(info, _): &(TensorInfo, u64)| {
            self.table.get(info.name().strip_suffix("_packed").unwrap_or(info.name())).is_some()
        };
        header::open(path, 0).is_ok_and(|(_, header)| header.tensors.iter().any(is_ours))
    }

    fn place(&self, name: &str) -> Option<(&SharedFile, u64)> {
        let (file, offset) = self.places[self.table.position(name)?];
        Some((&self.files[file], offset))
    }

    /// Returns the data of the tensor with this index in the table.
    pub fn source_at(&self, place: usize) -> Source<'_> {
        let ((file, offset), len) = (self.places[place], self.table.info_at(place).byte_len());
        Source { origin: Origin::File(&self.files[file]), offset: offset as usize, len }
    }

    pub fn source(&self, name: &str) -> Result<Source<'_>> {
        let place = self.table.position(name).ok_or_else(|| error!(Internal, "'{name}' is not in the input"))?;
        Ok(self.source_at(place))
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

    /// Adds the path of the file that contains the tensor named in an error.
    pub fn locate(&self, failure: Error) -> Error {
        let file = failure.tensor().map(|name| self.place(name).map_or(&self.files[0], |(file, _)| file));
        match file {
            Some(file) if failure.kind() != crate::support::error::ErrorKind::Io => failure.within(file.path.display()),
            _ => failure,
        }
    }
}

/// Merges the header markers of two shards, because each may list only its own layers.
fn join_markers(first: &str, second: &str) -> Option<String> {
    let (mut first, second): (Value, Value) = (serde_json::from_str(first).ok()?, serde_json::from_str(second).ok()?);
    first.get_mut("layers")?.as_object_mut()?.extend(second["layers"].as_object()?.clone());
    Some(first.to_string())
}
