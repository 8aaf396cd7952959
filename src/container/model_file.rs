//! Opening and validation that safetensors and GGUF files share.

use std::fs::File;
use std::path::Path;

use crate::support::error::{Error, Result, bail, error};
use crate::support::shared_file::SharedFile;
use crate::table::TensorInfo;

/// The largest real models have a few hundred thousand tensors, over all their shards.
pub(crate) const MAX_TENSORS: usize = 1_000_000;

/// Opens a model's `number`th file, in any container format. Also returns the file's length and first bytes.
pub(crate) fn open_regular(path: &Path, number: usize) -> Result<(SharedFile, u64, Vec<u8>)> {
    let unreadable = |cause| error!(Io, "{}: cannot read the file: {cause}", path.display());
    // Opening a pipe could wait for ever.
    let status = path.metadata().map_err(unreadable)?;
    if !status.is_file() {
        bail!(InvalidFile, "{}: not a regular file", path.display());
    }
    let file =
        SharedFile::open(path.to_owned(), File::options().read(true), path.to_owned(), number).map_err(unreadable)?;
    let mut start = vec![0; status.len().min(512) as usize];
    file.read_at(0, &mut start)?;
    Ok((file, status.len(), start))
}

pub(crate) fn cut_off(len: u64, needed: u64) -> Error {
    error!(InvalidFile, "the file is truncated: it has {len} bytes but needs at least {needed}. Download it again")
}

/// Recognizes files that are often mistaken for the `expected` kind. The result completes the sentence "this is ...".
pub(crate) fn mistaken_for(start: &[u8], expected: &str) -> Option<String> {
    Some(match start.strip_prefix(b"\xef\xbb\xbf").unwrap_or(start).trim_ascii_start() {
        _ if start.is_empty() => "an empty file. Download it again".to_owned(),
        _ if start.iter().all(|&byte| byte == 0) => {
            "an incomplete download, with zeros in place of the header. Download it again".to_owned()
        }
        text if text.starts_with(b"version https://git-lfs") => {
            "a Git LFS pointer, not the weights. Run `git lfs pull`".to_owned()
        }
        [b'G', b'G', b'U', b'F', ..] => format!("a GGUF file, not {expected}. Rename it to *.gguf"),
        [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, ..] => {
            format!("a PyTorch pickle, not {expected}. Save it again with the safetensors package")
        }
        [b'<', b'!' | b'?' | b'a'..=b'z' | b'A'..=b'Z', ..] => {
            "an HTML page, probably an error or login page. Download the file again".to_owned()
        }
        [b'{', b'"' | b' ' | b'\n' | b'\r', ..] => {
            format!("JSON text, not {expected}. If it is a shard index, rename it to *.json")
        }
        _ => return None,
    })
}

/// Rejects tensors that overlap or extend past the end of the file. `tensors` must be sorted by offset.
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
            Err(error!(InvalidFile, "the data overlaps tensor '{}'", first.name()).in_tensor(next.name()))
        }
        None => Ok(()),
    }
}
