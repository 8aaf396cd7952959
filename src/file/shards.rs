//! Finds the files of a model that is given as a file, an index or a folder.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;

use crate::error::{Result, bail, error};
use crate::text;

const EXTENSION: &str = ".safetensors";

#[derive(Default)]
pub(super) struct Shards {
    pub files: Vec<PathBuf>,
    /// The index, if there is one, and the file that it names for each tensor.
    pub index: Option<(PathBuf, BTreeMap<String, String>)>,
    /// Whether the input stands for a whole model folder, whose config then applies.
    pub is_folder: bool,
}

/// The folder that holds `path`; "." for a bare name.
pub(super) fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// The names in a folder, sorted, without hidden ones.
pub(super) fn list(folder: &Path) -> Result<Vec<String>> {
    let names = folder
        .read_dir()
        .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect::<Result<Vec<_>, _>>());
    let names = names.map_err(|cause| error!(Io, "{}: cannot list it: {cause}", folder.display()))?;
    let visible: BTreeSet<_> =
        names.into_iter().filter_map(|name| name.into_string().ok()).filter(|name| !name.starts_with('.')).collect();
    Ok(visible.into_iter().collect())
}

pub(super) fn find(input: &Path) -> Result<Shards> {
    if input.is_dir() {
        in_folder(input)
    } else if input.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) {
        from_index(input)
    } else {
        Ok(Shards { files: vec![input.to_owned()], ..Shards::default() })
    }
}

fn from_index(path: &Path) -> Result<Shards> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let Index { weight_map } = text::parse_json(&text::read_text(path)?)
        .map_err(|cause| error!(InvalidFile, "{}: it is not a shard index: {cause}", path.display()))?;
    let names: BTreeSet<_> = weight_map.values().collect();
    let mut files = Vec::new();
    for name in names {
        // Symbolic links may lead anywhere, because a Hugging Face snapshot is made of them.
        let stays_inside =
            Path::new(name).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        if !stays_inside || name.contains("..\\") {
            bail!(InvalidFile, "{}: it names '{name}', which is outside its folder", path.display());
        }
        files.push(require_shard(parent(path), name)?);
    }
    if files.is_empty() {
        bail!(InvalidFile, "{}: it names no shard", path.display());
    }
    Ok(Shards { files, index: Some((path.to_owned(), weight_map)), is_folder: true })
}

fn in_folder(folder: &Path) -> Result<Shards> {
    let names = list(folder)?;
    let ending = |end: &str| names.iter().filter(|name| name.ends_with(end)).collect::<Vec<_>>();
    let (indexes, weights) = (ending(".safetensors.index.json"), ending(EXTENSION));
    let several = |what: String| {
        error!(InvalidFile, "{}: it holds several models ({what}); name one file or index", folder.display())
    };
    match indexes[..] {
        [] => {}
        [index] => return from_index(&folder.join(index)),
        _ => {
            let standard = indexes.iter().find(|name| name.starts_with("model.safetensors"));
            return from_index(&folder.join(standard.ok_or_else(|| several(text::list(&indexes)))?));
        }
    }

    let series: BTreeSet<_> = weights.iter().filter_map(|name| split_series(name)).collect();
    let files = match series.first() {
        Some(_) if series.len() > 1 => return Err(several(text::list(&weights))),
        Some(&(stem, digits, count)) => {
            let total: usize = count.parse().unwrap_or(0);
            let name = |number: usize| format!("{stem}-{number:0digits$}-of-{count}{EXTENSION}");
            // A few publishers count from zero, and then may or may not go up to the total.
            let (first, last) = if names.contains(&name(0)) {
                (0, total - usize::from(!names.contains(&name(total))))
            } else {
                (1, total)
            };
            (first..=last).map(|number| require_shard(folder, &name(number))).collect::<Result<_>>()?
        }
        None if weights.iter().any(|name| *name == "model.safetensors") => vec![folder.join("model.safetensors")],
        None => weights.iter().map(|name| folder.join(name)).collect(),
    };
    if files.is_empty() {
        bail!(InvalidFile, "{}: it holds no {EXTENSION} file", folder.display());
    }
    Ok(Shards { files, index: None, is_folder: true })
}

/// Splits `model-00001-of-00003.safetensors` into `model`, 5 digits and `00003`.
fn split_series(name: &str) -> Option<(&str, usize, &str)> {
    let (front, count) = name.strip_suffix(EXTENSION)?.rsplit_once("-of-")?;
    let (stem, number) = front.rsplit_once('-')?;
    (number.parse::<u32>().is_ok() && count.parse::<u32>().is_ok()).then_some((stem, number.len(), count))
}

fn require_shard(folder: &Path, name: &str) -> Result<PathBuf> {
    let path = folder.join(name);
    if !path.exists() {
        bail!(InvalidFile, "{}: this shard is missing; download it", path.display());
    }
    Ok(path)
}
