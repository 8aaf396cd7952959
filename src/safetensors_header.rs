//! Reads and writes the header of one safetensors file.

use std::fmt;
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use serde::de::{Deserialize, Deserializer, Error as _, MapAccess, Visitor};
use serde_json::json;

use crate::error::{Result, bail, error};
use crate::matrix::shared_file::SharedFile;
use crate::memory::zeroed;
use crate::table::{Metadata, TensorInfo};
use crate::text::{self, MAX_JSON_BYTES};

/// The largest real models have a few hundred thousand tensors, over all their shards.
pub(crate) const MAX_TENSORS: usize = 1_000_000;

const METADATA: &str = "__metadata__";

pub(crate) struct Header {
    /// Each tensor, with its position in the file.
    pub tensors: Vec<(TensorInfo, u64)>,
    pub metadata: Metadata,
}

/// Opens a model's `number`th file, of any kind. Gives its length and its first bytes too.
pub(crate) fn open_regular(path: &Path, number: usize) -> Result<(SharedFile, u64, Vec<u8>)> {
    let unreadable = |cause| error!(Io, "{}: cannot read it: {cause}", path.display());
    // Opening a pipe could wait for ever.
    let status = path.metadata().map_err(unreadable)?;
    if !status.is_file() {
        bail!(InvalidFile, "{}: it is not a regular file", path.display());
    }
    let file =
        SharedFile::open(path.to_owned(), File::options().read(true), path.to_owned(), number).map_err(unreadable)?;
    let mut start = vec![0; status.len().min(512) as usize];
    file.read_at(0, &mut start)?;
    Ok((file, status.len(), start))
}

/// Opens a model's `number`th file, and checks its header. Bytes after the last tensor are allowed, as is any alignment.
pub(crate) fn open(path: &Path, number: usize) -> Result<(SharedFile, Header)> {
    let (file, len, start) = open_regular(path, number)?;
    let mut json = zeroed(header_len(&start, len).map_err(|failure| failure.within(path.display()))?)?;
    file.read_at(8, &mut json)?;
    let header = parse(&json, len).map_err(|failure| failure.within(path.display()))?;
    Ok((file, header))
}

pub(crate) fn cut_off(len: u64, needed: u64) -> crate::error::Error {
    error!(
        InvalidFile,
        "it is cut off: it has {len} bytes and needs at least {needed}. The download is incomplete; get it again"
    )
}

/// The length of the JSON, from the first bytes of a file; or what the file is instead.
fn header_len(start: &[u8], file_len: u64) -> Result<usize> {
    let declared = start.first_chunk().map(|bytes| u64::from_le_bytes(*bytes));
    let opens_json = start.get(8..).is_some_and(|json| json.trim_ascii_start().starts_with(b"{"));
    match declared {
        Some(len) if len <= MAX_JSON_BYTES as u64 && (opens_json || start.len() == 8) => {
            return if 8 + len <= file_len { Ok(len as usize) } else { Err(cut_off(file_len, 8 + len)) };
        }
        _ => {}
    }
    if let Some(what) = mistaken_for(start, "safetensors") {
        bail!(InvalidFile, "it is {what}");
    }
    match declared {
        None => Err(cut_off(file_len, 8)),
        Some(len) if opens_json => bail!(InvalidFile, "its header has {len} bytes, and the limit is {MAX_JSON_BYTES}"),
        Some(_) => bail!(InvalidFile, "it is not a safetensors file"),
    }
}

/// What a file with these first bytes is, if it is one that people often have in place of the `expected` kind.
pub(crate) fn mistaken_for(start: &[u8], expected: &str) -> Option<String> {
    Some(match start.strip_prefix(b"\xef\xbb\xbf").unwrap_or(start).trim_ascii_start() {
        _ if start.is_empty() => "empty; the download is incomplete, so get it again".to_owned(),
        _ if start.iter().all(|&byte| byte == 0) => {
            "zeros where its header should be; the download is incomplete, so get it again".to_owned()
        }
        text if text.starts_with(b"version https://git-lfs") => {
            "a Git LFS pointer, not the weights; run `git lfs pull`".to_owned()
        }
        [b'G', b'G', b'U', b'F', ..] => format!("a GGUF file, not {expected}; give it the ending .gguf"),
        [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, ..] => {
            format!("a PyTorch pickle, not {expected}; save it again with the safetensors package")
        }
        [b'<', b'!' | b'?' | b'a'..=b'z' | b'A'..=b'Z', ..] => {
            "an HTML page, probably a download's error or login page; get the file again".to_owned()
        }
        [b'{', b'"' | b' ' | b'\n' | b'\r', ..] => format!("JSON text, not {expected}; an index must be named *.json"),
        _ => return None,
    })
}

fn parse(json: &[u8], file_len: u64) -> Result<Header> {
    let json = std::str::from_utf8(json).map_err(|cause| error!(InvalidFile, "its header is damaged: {cause}"))?;
    let RawHeader { tensors, metadata } =
        text::parse_json(json).map_err(|cause| error!(InvalidFile, "its header cannot be read: {cause}"))?;
    let data_start = 8 + json.len() as u64;
    let mut checked = Vec::with_capacity(tensors.len());
    for (name, raw) in tensors {
        let (begin, end) = raw.data_offsets;
        let info = TensorInfo::new(name, raw.dtype, raw.shape)?;
        if end.checked_sub(begin) != Some(info.byte_len()) {
            let (shape, dtype) = (info.shape(), info.dtype());
            let misfit = error!(InvalidFile, "its offsets {begin} to {end} do not fit its shape {shape:?} of {dtype}");
            return Err(misfit.in_tensor(info.name()));
        }
        checked.push((info, data_start.saturating_add(begin as u64)));
    }
    // In the file's order, reading is sequential.
    checked.sort_by_key(|(info, offset)| (*offset, info.byte_len()));
    check_places(checked.iter().map(|(info, offset)| (info, *offset)), file_len)?;
    Ok(Header { tensors: checked, metadata })
}

/// Refuses tensors that overlap or end past the file. They come in the order of their positions.
pub(crate) fn check_places<'a>(
    tensors: impl Iterator<Item = (&'a TensorInfo, u64)> + Clone,
    file_len: u64,
) -> Result<()> {
    let end_of = |(info, offset): (&TensorInfo, u64)| offset.saturating_add(info.byte_len() as u64);
    if let Some(needed) = tensors.clone().map(end_of).max().filter(|&needed| needed > file_len) {
        return Err(cut_off(file_len, needed));
    }
    let filled = tensors.filter(|(info, _)| info.byte_len() > 0);
    match filled.clone().zip(filled.skip(1)).find(|&(first, (_, next))| end_of(first) > next) {
        Some(((first, _), (next, _))) => {
            Err(error!(InvalidFile, "its bytes overlap those of '{}'", first.name()).in_tensor(next.name()))
        }
        None => Ok(()),
    }
}

/// The header as a list, because a map would hide a repeated name.
struct RawHeader {
    tensors: Vec<(String, safetensors::tensor::TensorInfo)>,
    metadata: Metadata,
}

impl<'de> Deserialize<'de> for RawHeader {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_map(RawHeader { tensors: Vec::new(), metadata: Metadata::new() })
    }
}

impl<'de> Visitor<'de> for RawHeader {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            if name == METADATA {
                self.metadata = map.next_value::<Option<_>>()?.unwrap_or_default();
            } else if self.tensors.len() == MAX_TENSORS {
                return Err(A::Error::custom(format_args!("it has more tensors than the limit of {MAX_TENSORS}")));
            } else {
                self.tensors.push((name, map.next_value()?));
            }
        }
        Ok(self)
    }
}

/// The number of bytes that come before `tensors`, which follow in this order with no gaps.
pub(crate) fn len<'a>(tensors: impl Iterator<Item = &'a TensorInfo>, metadata: &Metadata) -> Result<u64> {
    let len = (8 + pieces(tensors, metadata).map(|piece| piece.len()).sum::<usize>()).next_multiple_of(64);
    if len - 8 > MAX_JSON_BYTES {
        bail!(
            Unsupported,
            "the output's header would exceed the {MAX_JSON_BYTES} bytes that safetensors readers accept"
        );
    }
    Ok(len as u64)
}

/// Writes those `len` bytes.
pub(crate) fn write<'a>(
    out: &mut dyn Write,
    len: u64,
    tensors: impl Iterator<Item = &'a TensorInfo>,
    metadata: &Metadata,
) -> io::Result<()> {
    let mut padding = len as usize - 8;
    out.write_all(&(len - 8).to_le_bytes())?;
    for piece in pieces(tensors, metadata) {
        out.write_all(piece.as_bytes())?;
        padding -= piece.len();
    }
    out.write_all(&vec![b' '; padding])
}

/// The header's JSON, a member at a time. Whole, it could take more memory than all else.
fn pieces<'a>(tensors: impl Iterator<Item = &'a TensorInfo>, metadata: &Metadata) -> impl Iterator<Item = String> {
    let first = (!metadata.is_empty()).then(|| format!("{}:{}", json!(METADATA), json!(metadata)));
    let described = tensors.scan(0, |end, info| {
        let (start, [name, dtype, shape]) = (*end, [json!(info.name()), json!(info.dtype()), json!(info.shape())]);
        *end += info.byte_len();
        Some(format!(r#"{name}:{{"dtype":{dtype},"shape":{shape},"data_offsets":[{start},{end}]}}"#))
    });
    let members = first.into_iter().chain(described).enumerate();
    let members = members.map(|(number, member)| if number == 0 { member } else { format!(",{member}") });
    ["{".to_owned()].into_iter().chain(members).chain(["}".to_owned()])
}
