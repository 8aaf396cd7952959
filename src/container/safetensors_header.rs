//! Reads and writes the header of one safetensors file.

use std::fmt;
use std::io::{self, Write};
use std::path::Path;

use serde::de::{Deserialize, Deserializer, Error as _, MapAccess, Visitor};
use serde_json::json;

use crate::container::model_file::{MAX_TENSORS, check_places, cut_off, mistaken_for, open_regular};
use crate::support::error::{Result, bail, error};
use crate::support::memory::zeroed;
use crate::support::shared_file::SharedFile;
use crate::support::text::{self, MAX_JSON_BYTES};
use crate::table::{Metadata, TensorInfo};

const METADATA: &str = "__metadata__";

pub(crate) struct Header {
    /// Each tensor, with its position in the file.
    pub tensors: Vec<(TensorInfo, u64)>,
    pub metadata: Metadata,
}

/// Opens a model's `number`th file and validates its header. Trailing bytes and any alignment are allowed.
pub(crate) fn open(path: &Path, number: usize) -> Result<(SharedFile, Header)> {
    let (file, len, start) = open_regular(path, number)?;
    let mut json = zeroed(header_len(&start, len).map_err(|failure| failure.within(path.display()))?)?;
    file.read_at(8, &mut json)?;
    let header = parse(&json, len).map_err(|failure| failure.within(path.display()))?;
    Ok((file, header))
}

/// Returns the length of the JSON header, given the file's first bytes. An error says what kind of file was found.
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
        bail!(InvalidFile, "this is {what}");
    }
    match declared {
        None => Err(cut_off(file_len, 8)),
        Some(len) if opens_json => bail!(InvalidFile, "the header has {len} bytes, but the limit is {MAX_JSON_BYTES}"),
        Some(_) => bail!(InvalidFile, "this is not a safetensors file"),
    }
}

fn parse(json: &[u8], file_len: u64) -> Result<Header> {
    let json = std::str::from_utf8(json).map_err(|cause| error!(InvalidFile, "corrupt header: {cause}"))?;
    let RawHeader { tensors, metadata } =
        text::parse_json(json).map_err(|cause| error!(InvalidFile, "cannot parse the header: {cause}"))?;
    let data_start = 8 + json.len() as u64;
    let mut checked = Vec::with_capacity(tensors.len());
    for (name, raw) in tensors {
        let (begin, end) = raw.data_offsets;
        let info = TensorInfo::new(name, raw.dtype, raw.shape)?;
        if end.checked_sub(begin) != Some(info.byte_len()) {
            let (shape, dtype) = (info.shape(), info.dtype());
            let mismatch = error!(InvalidFile, "data offsets {begin} to {end} do not match shape {shape:?} of {dtype}");
            return Err(mismatch.in_tensor(info.name()));
        }
        checked.push((info, data_start.saturating_add(begin as u64)));
    }
    // Sorting by offset makes reads sequential.
    checked.sort_by_key(|(info, offset)| (*offset, info.byte_len()));
    check_places(checked.iter().map(|(info, offset)| (info, *offset)), file_len)?;
    Ok(Header { tensors: checked, metadata })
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
                return Err(A::Error::custom(format_args!(
                    "the file has more tensors than the limit of {MAX_TENSORS}"
                )));
            } else {
                self.tensors.push((name, map.next_value()?));
            }
        }
        Ok(self)
    }
}

/// Returns the header's size in bytes. `tensors` must follow the header in this order, with no gaps.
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

/// Writes the header. `len` is the size that [`len`] returned.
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

/// Yields the header's JSON one member at a time, because building it whole could dominate memory use.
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
