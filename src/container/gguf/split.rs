//! Reads a model that `llama-gguf-split` has cut into parts. The first part has the metadata, and each part says which
//! one it is. The other parts are found by name.

use std::path::{Path, PathBuf};

use super::{Header, Pairs, read};
use crate::support::error::{Result, bail};
use crate::support::shared_file::SharedFile;

const INDEX: &str = "split.no";
const COUNT: &str = "split.count";
const TENSORS: &str = "split.tensors.count";

/// Opens a whole model, given its only file or any of its parts. The header has the tensors of all the files, in order,
/// and none of the keys that describe the split.
pub(crate) fn open_model(path: &Path) -> Result<(Vec<SharedFile>, Header)> {
    let (file, header) = read::open(path, 0, None)?;
    // `llama-gguf-split --merge` leaves the keys in place, with a count of 0.
    let (files, mut header) = match header.pairs.count(COUNT) {
        Some(count @ 2..) => join(&part_paths(path, &header.pairs, count)?)?,
        _ => (vec![file], header),
    };
    header.pairs.0.retain(|key, _| ![INDEX, COUNT, TENSORS].contains(&key.as_str()));
    Ok((files, header))
}

/// Whether the file's header says that it is one of several parts.
pub(crate) fn is_part(path: &Path) -> bool {
    read::open(path, 0, None).is_ok_and(|(_, header)| header.pairs.count(COUNT).is_some_and(|count| count > 1))
}

fn part_paths(given: &Path, pairs: &Pairs, count: u32) -> Result<Vec<PathBuf>> {
    let (shown, ending) = (given.display(), |index: u32| format!("-{:05}-of-{count:05}.gguf", index + 1));
    let Some(own) = pairs.count(INDEX).filter(|&index| index < count) else {
        bail!(InvalidFile, "{shown}: the model is split into {count} files, but {INDEX} does not say which this is");
    };
    let Some(stem) = given.file_name().and_then(|name| name.to_str()?.strip_suffix(&ending(own))) else {
        bail!(
            InvalidFile,
            "{shown}: this is part {} of {count} of a split model, and the other parts are found by name. Rename it \
             to end in {}",
            own + 1,
            ending(own)
        );
    };
    let find = |index| match given.with_file_name([stem, &ending(index)].concat()) {
        path if path.exists() => Ok(path),
        path => bail!(InvalidFile, "{}: this part of the model is missing. Download it and try again", path.display()),
    };
    (0..count).map(find).collect()
}

fn join(paths: &[PathBuf]) -> Result<(Vec<SharedFile>, Header)> {
    const ADVICE: &str = "The parts are not all from the same split. Download them again";
    let (mut files, mut tensors, mut first) = (Vec::new(), Vec::new(), None::<Pairs>);
    for (index, path) in paths.iter().enumerate() {
        let (file, mut part) = read::open(path, index, first.as_ref())?;
        let total = first.as_ref().unwrap_or(&part.pairs).count(TENSORS);
        for (key, expected) in [(INDEX, Some(index as u32)), (COUNT, Some(paths.len() as u32)), (TENSORS, total)] {
            if part.pairs.count(key) != expected {
                let [found, expected] =
                    [part.pairs.count(key), expected].map(|it| it.map_or("missing".to_owned(), |it| it.to_string()));
                bail!(InvalidFile, "{}: {key} is {found}, but should be {expected}. {ADVICE}", path.display());
            }
        }
        files.push(file);
        tensors.append(&mut part.tensors);
        first.get_or_insert(part.pairs);
    }
    let pairs = first.unwrap_or_default();
    if let Some(total) = pairs.count(TENSORS).filter(|&total| total as usize != tensors.len()) {
        let (shown, found) = (paths[0].display(), tensors.len());
        bail!(InvalidFile, "{shown}: the model should have {total} tensors, but its parts have {found}. {ADVICE}");
    }
    Ok((files, Header { tensors, pairs }))
}
