//! Reads llama.cpp's importance matrices, as profiles that have only the diagonal. stable-diffusion.cpp writes the
//! legacy format.

use std::path::Path;
use std::sync::Arc;

use foldhash::HashMap;
use indexmap::IndexMap;
use safetensors::Dtype;

use super::{InputStats, Profile, Stored, incomplete};
use crate::container::gguf;
use crate::container::model_file::{MAX_TENSORS, check_places, cut_off, open_regular};
use crate::support::error::{Result, bail, error};
use crate::support::shared_file::SharedFile;
use crate::table::TensorInfo;

/// Reads the file, or returns `None` if its first bytes rule out an importance matrix.
pub(super) fn open(path: &Path) -> Result<Option<Profile>> {
    let (file, len, start) = open_regular(path, 0)?;
    let (file, sums) = match start.starts_with(gguf::MAGIC) {
        true => from_gguf(path)?,
        false if is_legacy_format(&start) => {
            let sums = from_legacy_format(&file, len).map_err(|failure| failure.within(path.display()))?;
            (file, sums)
        }
        false => return Ok(None),
    };
    let file = Arc::new(file);
    let entry = |(key, sums, tokens)| Ok((key, Arc::new(InputStats::diagonal(&file, sums, tokens)?)));
    let entries: Result<IndexMap<_, _>> = sums.into_iter().map(entry).collect();
    Ok(Some(Profile {
        entries: entries.map_err(|failure| failure.within(path.display()))?,
        file,
        fingerprints: Vec::new(),
        sensitivity: Vec::new(),
    }))
}

/// A weight's key, the sums of the squares of its inputs, and their number, or 0 if that is not known.
type Sums = (String, Stored, u64);

fn from_gguf(path: &Path) -> Result<(SharedFile, Vec<Sums>)> {
    let (files, header) = gguf::open_model(path)?;
    let Ok([file]) = <[_; 1]>::try_from(files) else {
        bail!(InvalidFile, "{}: this is a part of a split model, not an importance matrix", path.display());
    };
    let tensors: HashMap<_, _> =
        header.tensors.iter().map(|it| (it.info.name(), Stored(it.info.clone(), it.offset))).collect();
    let (mut all, mut blank) = (Vec::new(), Vec::new());
    for key in header.tensors.iter().filter_map(|tensor| tensor.info.name().strip_suffix(".in_sum2")) {
        let counts = tensors.get(&*format!("{key}.counts")).map_or(Ok(Vec::new()), |counts| counts.floats(&file));
        let counts = counts.map_err(|failure| failure.within(path.display()))?;
        let tokens = counts.iter().copied().fold(0.0, f32::max);
        if !counts.is_empty() && tokens == 0.0 {
            blank.push(key);
        }
        all.push((key.to_owned(), tensors[&*format!("{key}.in_sum2")].clone(), tokens as u64));
    }
    // llama.cpp creates an entry only when tokens reach its layer, so very few entries should have a count of zero.
    let last = all.iter().max_by_key(|(_, sums, _)| sums.1).map(|(key, ..)| key.as_str());
    if let Some(first) = blank.first().filter(|_| blank.len() > all.len() / 20 || blank.last().copied() == last) {
        return Err(incomplete(format_args!("'{first}'")).within(path.display()));
    }
    if all.is_empty() {
        bail!(
            InvalidFile,
            "{}: this GGUF file is not an importance matrix. Create one with llama-imatrix",
            path.display()
        );
    }
    Ok((file, all))
}

const MAX_NAME_BYTES: u32 = 4096;

/// Detects the legacy format, which starts with an entry count and a name length. At the name length's position, a
/// safetensors file has the upper half of its header length, which is zero.
fn is_legacy_format(start: &[u8]) -> bool {
    let words = start.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).take(2).collect::<Vec<_>>();
    matches!(words[..], [count, 1..=MAX_NAME_BYTES] if (1..=MAX_TENSORS).contains(&(count as usize)))
}

/// Each entry is a name, a count of calls, and a vector of floats. Names and vectors have their length before them.
fn from_legacy_format(file: &SharedFile, file_len: u64) -> Result<Vec<Sums>> {
    let bytes_at = |position: u64, len: u32| {
        let mut bytes = vec![0; len as usize];
        match position + u64::from(len) {
            end if end > file_len => Err(cut_off(file_len, end)),
            _ => file.read_at(position, &mut bytes).map(|()| bytes),
        }
    };
    let word_at = |position: u64| bytes_at(position, 4).map(|bytes| bytemuck::pod_read_unaligned::<u32>(&bytes));
    let (mut all, mut position) = (Vec::new(), 4);
    for _ in 0..word_at(0)? {
        let name_len = word_at(position)?;
        let name = (name_len <= MAX_NAME_BYTES).then(|| bytes_at(position + 4, name_len)).transpose()?;
        if name.as_ref().is_some_and(|name| matches!(name.last(), None | Some(0))) {
            return Err(incomplete(format_args!("byte {position}")));
        }
        let key = name.and_then(|name| String::from_utf8(name).ok());
        let key = key.ok_or_else(|| error!(InvalidFile, "the importance matrix is damaged at byte {position}"))?;
        position += 12 + u64::from(name_len);
        let sums = Stored(TensorInfo::new(&key, Dtype::F32, [word_at(position - 4)? as usize])?, position);
        if sums.0.elements() == 0 {
            return Err(incomplete(format_args!("'{key}'")));
        }
        check_places([(&sums.0, position)].into_iter(), file_len)?;
        position += sums.0.byte_len() as u64;
        all.push((key, sums, 0));
    }
    Ok(all)
}
