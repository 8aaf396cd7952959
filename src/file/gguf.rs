//! Converts between a GGUF header and a table. Quantized tensors become U8 tensors with a [`Record`] of their type, and
//! string values become the metadata.

use std::fmt;
use std::path::Path;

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

pub(super) fn open(path: &Path) -> Result<(SharedFile, Header, Pairs)> {
    let (file, mut header) = gguf::open(path)?;
    super::gguf_shapes::restore(&mut header)?;
    let gguf::Header { tensors, pairs } = header;
    let texts = pairs.texts().filter(|(key, _)| !dialect::is_reserved(key));
    let mut metadata: Metadata = texts.map(|(key, text)| (key.to_owned(), text.to_owned())).collect();
    let mut placed = Vec::with_capacity(tensors.len());
    for gguf::Stored { info, offset, blocks } in tensors {
        metadata.extend(blocks.map(|(size, shape)| (Record::key(info.name()), Record { size, shape }.text(&info))));
        placed.push((info, offset));
    }
    Ok((file, Header { tensors: placed, metadata }, pairs))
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
    /// The file's string values, and the type of each quantized tensor. A table of these tensors needs this metadata to
    /// be converted.
    pub metadata: Metadata,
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

/// Reads and checks the header of a GGUF file.
pub fn gguf_contents(path: &Path) -> Result<GgufContents> {
    let (file, Header { tensors, metadata }, _) = open(path)?;
    let mut names = foldhash::HashSet::default();
    if let Some((twice, _)) = tensors.iter().find(|(info, _)| !names.insert(info.name())) {
        bail!(InvalidFile, "{}: the file contains the tensor '{}' twice", path.display(), twice.name());
    }
    let placed: Vec<_> = tensors.iter().map(|(info, offset)| (info, *offset)).collect();
    incomplete::find_gap(&file, &placed, Sampling::Sparse)?.map(Gap::into_error).map_or(Ok(()), Err)?;
    let describe = |(info, offset): &(TensorInfo, u64)| GgufTensor {
        name: info.name().to_owned(),
        dtype: info.dtype(),
        shape: info.shape().to_vec(),
        offset: *offset,
        decoded_shape: Record::of(&metadata, info).and_then(Result::ok).map(|record| record.shape),
    };
    Ok(GgufContents { tensors: tensors.iter().map(describe).collect(), metadata })
}

impl fmt::Display for GgufContents {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&text::count(self.tensors.len(), "tensor"))
    }
}
