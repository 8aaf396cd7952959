//! Between a GGUF file and a table: its blocks are U8 tensors with a record, and its texts are the metadata.

use std::fmt;
use std::path::Path;

use safetensors::Dtype;
use serde::Serialize;

use super::incomplete::{self, Sampling};
use crate::container::gguf::{self, Description, Pairs};
use crate::container::model_file::open_regular;
use crate::container::safetensors_header::Header;
use crate::model::dialect::{self, Record};
use crate::support::error::{Result, bail, error};
use crate::support::shared_file::SharedFile;
use crate::support::text;
use crate::table::{Metadata, TensorInfo};

pub(super) fn is_named_so(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"))
}

/// Ollama's files have no ending.
pub(super) fn offset(path: &Path) -> bool {
    let starts_so = || open_regular(path, 0).is_ok_and(|(.., start)| start.starts_with(gguf::MAGIC));
    is_named_so(path) || (!super::destination::names_a_file(path) && starts_so())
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

/// The header for `tensors`, and their alignment. The input's own pairs stay as they were, in their order.
pub(super) fn header<'a>(
    of_input: Option<&Pairs>,
    tensors: impl Iterator<Item = &'a TensorInfo>,
    metadata: &Metadata,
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
    Ok((gguf::header(&tensors.map(describe).collect::<Result<Vec<_>>>()?, pairs)?, alignment))
}

/// Where the tensors of a GGUF file lie, for a loader that maps it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct GgufContents {
    /// In the file's order.
    pub tensors: Vec<GgufTensor>,
    /// Its texts, and the type of each tensor of blocks. With this, a table of those tensors can be converted.
    pub metadata: Metadata,
}

/// One tensor of a GGUF file.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct GgufTensor {
    /// Its key.
    pub name: String,
    /// U8 for blocks.
    pub dtype: Dtype,
    /// Outermost first. For blocks, the last size is a row's bytes.
    pub shape: Vec<usize>,
    /// Its position in the file.
    pub offset: u64,
    /// For blocks, the shape of their values.
    pub decoded_shape: Option<Vec<usize>>,
}

/// Reads and checks the header of a GGUF file.
pub fn gguf_contents(path: &Path) -> Result<GgufContents> {
    let (file, Header { tensors, metadata }, _) = open(path)?;
    let mut names = foldhash::HashSet::default();
    if let Some((twice, _)) = tensors.iter().find(|(info, _)| !names.insert(info.name())) {
        bail!(InvalidFile, "{}: it has the tensor '{}' twice", path.display(), twice.name());
    }
    let placed: Vec<_> = tensors.iter().map(|(info, offset)| (info, *offset)).collect();
    incomplete::find_gap(&file, &placed, Sampling::Sparse)?.map_or(Ok(()), Err)?;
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
