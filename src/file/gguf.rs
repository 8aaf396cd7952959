//! Converts between a GGUF header and a table. Quantized tensors become U8 tensors with a [`Record`] of their type, and
//! string values become the metadata.

use std::fmt;
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use serde::Serialize;

use super::incomplete::{self, Gap, Sampling};
use crate::container::gguf::{self, Description, Pairs};
use crate::container::model_file::open_regular;
use crate::container::safetensors_header::Header;
use crate::model::dialect::{self, Record};
use crate::options::Preset;
use crate::support::error::{Result, bail, error};
use crate::support::shared_file::SharedFile;
use crate::support::text;
use crate::table::{Metadata, TensorInfo};

pub(super) fn has_gguf_extension(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"))
}

/// Whether `path` is a GGUF file. The magic bytes are checked too, because Ollama's files have no extension.
pub(super) fn is_gguf_file(path: &Path) -> bool {
    let has_magic = || open_regular(path, 0).is_ok_and(|(.., start)| start.starts_with(gguf::MAGIC));
    has_gguf_extension(path) || (!super::destination::names_a_file(path) && has_magic())
}

/// Opens a whole model, given its only file or any of its parts. The first header has all the metadata.
pub(super) fn open(path: &Path) -> Result<(Vec<(SharedFile, Header)>, Pairs)> {
    let (files, mut header) = gguf::open_model(path)?;
    super::gguf_shapes::restore(&mut header)?;
    let gguf::Header { tensors, pairs } = header;
    let texts = pairs.texts().filter(|(key, _)| !dialect::is_reserved(key));
    let mut metadata: Metadata = texts.map(|(key, text)| (key.to_owned(), text.to_owned())).collect();
    let empty = || Header { tensors: Vec::new(), metadata: Metadata::new() };
    let mut parts: Vec<_> = files.into_iter().map(|file| (file, empty())).collect();
    for gguf::Stored { info, file, offset, blocks } in tensors {
        metadata.extend(blocks.map(|(size, shape)| (Record::key(info.name()), Record { size, shape }.text(&info))));
        parts[file].1.tensors.push((info, offset));
    }
    parts[0].1.metadata = metadata;
    Ok((parts, pairs))
}

/// Returns the header for `tensors`, and their alignment. The input's key-value pairs keep their values and order.
pub(super) fn header<'a>(
    of_input: Option<&Pairs>,
    tensors: impl Iterator<Item = &'a TensorInfo>,
    metadata: &Metadata,
    preset: Option<Preset>,
) -> Result<(Vec<u8>, u64)> {
    let mut pairs = of_input.cloned().unwrap_or_default();
    // Readers look for the architecture first.
    let first = metadata.get_key_value(gguf::ARCHITECTURE);
    let is_text = |(key, _): &(&String, _)| !key.is_empty() && !dialect::is_reserved(key) && !gguf::is_numeric(key);
    first.into_iter().chain(metadata).filter(is_text).for_each(|(key, text)| pairs.set_text(key, text));
    let describe = |info: &'a TensorInfo| -> Result<Description<'a>> {
        let record = Record::of(metadata, info).transpose();
        let record = record.map_err(|cause| error!(InvalidTensor, "{cause}").in_tensor(info.name()))?;
        Ok((info, record.map(|record| record.size)))
    };
    let alignment = pairs.alignment();
    Ok((
        gguf::header(&tensors.map(describe).collect::<Result<Vec<_>>>()?, pairs, preset.map(Preset::file_type))?,
        alignment,
    ))
}

/// The locations of a GGUF file's tensors, for a loader that memory-maps the file.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct GgufContents {
    /// The tensors, in file order.
    pub tensors: Vec<GgufTensor>,
    /// The model's string values, and the type of each quantized tensor. A table of these tensors needs this metadata
    /// to be converted.
    pub metadata: Metadata,
}

/// Like [`GgufContents`], for a model that may be split into several files.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct GgufParts {
    /// The files, in order.
    pub parts: Vec<GgufPart>,
    /// As in [`GgufContents`].
    pub metadata: Metadata,
}

/// One file of a model.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct GgufPart {
    /// The file's path.
    pub path: PathBuf,
    /// Its tensors, in file order.
    pub tensors: Vec<GgufTensor>,
}

/// One tensor of a GGUF file.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct GgufTensor {
    /// The tensor's name.
    pub name: String,
    /// The element type, which is U8 for a quantized tensor.
    pub dtype: Dtype,
    /// The shape, outermost dimension first. For a quantized tensor, the last dimension is the bytes per row.
    pub shape: Vec<usize>,
    /// The byte offset of the data in the file.
    pub offset: u64,
    /// For a quantized tensor, the shape after decoding.
    pub decoded_shape: Option<Vec<usize>>,
}

/// Reads and checks the header of a GGUF file that holds a whole model.
pub fn gguf_contents(path: &Path) -> Result<GgufContents> {
    let GgufParts { parts, metadata } = gguf_parts(path)?;
    match <[GgufPart; 1]>::try_from(parts) {
        Ok([GgufPart { tensors, .. }]) => Ok(GgufContents { tensors, metadata }),
        Err(parts) => bail!(
            Unsupported,
            "{}: the model is split into {} files. Read it with lq_gguf_parts or lq_table_open",
            path.display(),
            parts.len()
        ),
    }
}

/// Reads and checks the header of a GGUF file, and those of the other parts if the model is split.
pub fn gguf_parts(path: &Path) -> Result<GgufParts> {
    let (mut parts, _) = open(path)?;
    let metadata = std::mem::take(&mut parts[0].1.metadata);
    let describe = |&(info, offset): &(&TensorInfo, u64)| GgufTensor {
        name: info.name().to_owned(),
        dtype: info.dtype(),
        shape: info.shape().to_vec(),
        offset,
        decoded_shape: Record::of(&metadata, info).and_then(Result::ok).map(|record| record.shape),
    };
    let (mut names, mut described) = (foldhash::HashSet::default(), Vec::new());
    for (file, header) in &parts {
        if let Some((twice, _)) = header.tensors.iter().find(|(info, _)| !names.insert(info.name())) {
            bail!(InvalidFile, "{}: the model contains the tensor '{}' twice", file.path.display(), twice.name());
        }
        let placed: Vec<_> = header.tensors.iter().map(|(info, offset)| (info, *offset)).collect();
        incomplete::find_gap(file, &placed, Sampling::Sparse)?.map(Gap::into_error).map_or(Ok(()), Err)?;
        described.push(GgufPart { path: file.path.clone(), tensors: placed.iter().map(describe).collect() });
    }
    Ok(GgufParts { parts: described, metadata })
}

impl fmt::Display for GgufContents {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&text::count(self.tensors.len(), "tensor"))
    }
}

impl fmt::Display for GgufParts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&text::count(self.parts.iter().map(|part| part.tensors.len()).sum(), "tensor"))
    }
}
