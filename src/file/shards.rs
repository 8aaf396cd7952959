//! Finds the files of a model that is given as a file, an index or a folder.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;

use crate::model::profile;
use crate::support::error::{Result, bail, error};
use crate::support::text;

const EXTENSION: &str = ".safetensors";
pub(super) const INDEX_ENDING: &str = ".safetensors.index.json";
const PIPELINE_INDEX: &str = "model_index.json";

#[derive(Default)]
pub(super) struct Shards {
    pub files: Vec<PathBuf>,
    /// The index, if there is one, and the file that it names for each tensor.
    pub index: Option<(PathBuf, BTreeMap<String, String>)>,
    /// Whether the input represents a whole model folder, in which case the folder's config applies.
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
    let names = names.map_err(|cause| error!(Io, "{}: cannot list the folder: {cause}", folder.display()))?;
    let visible: BTreeSet<_> =
        names.into_iter().filter_map(|name| name.into_string().ok()).filter(|name| !name.starts_with('.')).collect();
    Ok(visible.into_iter().collect())
}

pub(super) fn find(input: &Path) -> Result<Shards> {
    if input.is_dir() {
        in_folder(input)
    } else if input.file_name().is_some_and(|name| name == PIPELINE_INDEX) && input.is_file() {
        Err(no_weights(parent(input), &list(parent(input))?))
    } else if input.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) {
        from_index(input)
    } else if input.is_relative() && input.iter().count() == 2 && !parent(input).exists() && !input.exists() {
        bail!(
            Io,
            "{}: there is no such file or folder. If it is a model on Hugging Face, download it first with: hf download NAME --local-dir FOLDER",
            input.display()
        )
    } else {
        Ok(Shards { files: vec![input.to_owned()], ..Shards::default() })
    }
}

fn weight_map(path: &Path) -> Result<BTreeMap<String, String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let Index { weight_map } = text::parse_json(&text::read_text(path)?)
        .map_err(|cause| error!(InvalidFile, "{}: this is not a shard index: {cause}", path.display()))?;
    Ok(weight_map)
}

fn from_index(path: &Path) -> Result<Shards> {
    let weight_map = weight_map(path)?;
    let names: BTreeSet<_> = weight_map.values().collect();
    let mut files = Vec::new();
    for name in names {
        // Symbolic links may lead anywhere, because a Hugging Face snapshot is made of them.
        let stays_inside =
            Path::new(name).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        if !stays_inside || name.contains("..\\") {
            bail!(InvalidFile, "{}: the index lists '{name}', which is outside its folder", path.display());
        }
        files.push(require_shard(parent(path), name)?);
    }
    if files.is_empty() {
        bail!(InvalidFile, "{}: the index lists no shards", path.display());
    }
    Ok(Shards { files, index: Some((path.to_owned(), weight_map)), is_folder: true })
}

fn in_folder(folder: &Path) -> Result<Shards> {
    let names = list(folder)?;
    let ending = |end: &str| names.iter().filter(|name| name.ends_with(end)).collect::<Vec<_>>();
    let (indexes, weights) = (ending(INDEX_ENDING), ending(EXTENSION));
    let several = |what: String| {
        error!(InvalidFile, "{}: the folder contains several models ({what}). Name one file or index", folder.display())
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
        Some(&series) => series_files(folder, &names, series, "")?,
        None if weights.iter().any(|name| *name == "model.safetensors") => vec![folder.join("model.safetensors")],
        None => weights.iter().map(|name| folder.join(name)).filter(|path| !profile::is_profile_file(path)).collect(),
    };
    if files.is_empty() {
        return Err(no_weights(folder, &names));
    }
    Ok(Shards { files, index: None, is_folder: true })
}

/// Builds the error for a folder with no weights, naming what the folder contains instead.
fn no_weights(folder: &Path, names: &[String]) -> crate::support::error::Error {
    let has_weights =
        |name: &&String| list(&folder.join(name)).is_ok_and(|names| names.iter().any(|name| name.ends_with(EXTENSION)));
    let (shown, parts) = (folder.display(), names.iter().filter(has_weights).collect::<Vec<_>>());
    let is_gguf = |name: &&String| super::gguf::has_gguf_extension(Path::new(name));
    let is_pickle = |name: &&String| [".bin", ".pt", ".pth", ".ckpt"].iter().any(|end| name.ends_with(end));
    let advice = match (names.iter().find(is_gguf), names.iter().find(is_pickle)) {
        _ if !parts.is_empty() => format!(". Name one of these subfolders: {}", text::list(&parts)),
        (Some(gguf), _) => format!(". Name the GGUF file itself, such as {gguf}"),
        (None, Some(pickle)) => format!(". Convert {pickle} with the safetensors package first"),
        (None, None) => String::new(),
    };
    if !parts.is_empty() && names.iter().any(|name| name == PIPELINE_INDEX) {
        return error!(InvalidFile, "{shown}: this is a diffusers pipeline, which contains several models{advice}");
    }
    error!(InvalidFile, "{shown}: the folder has no {EXTENSION} file{advice}")
}

/// Finds all files of the model that `input` names or is one shard of.
pub(super) fn with_siblings(input: &Path) -> Result<Shards> {
    // Tools zero-pad shard numbers. A hand-written name such as `wan-1-of-2` may be a whole model.
    siblings(input, |numbering| numbering.starts_with("-0")).unwrap_or_else(|| find(input))
}

pub(super) fn is_one_shard(path: &Path) -> bool {
    siblings(path, |_| true).is_some()
}

/// Returns all the shards if an index next to the file, or the file's name, shows that it is one of several.
fn siblings(path: &Path, is_series: fn(&str) -> bool) -> Option<Result<Shards>> {
    let (folder, name) = (parent(path), path.file_name()?.to_str().filter(|name| name.ends_with(EXTENSION))?);
    let is_among_others = |index: &PathBuf| {
        let is_this = |file: &String| file.trim_start_matches("./") == name;
        weight_map(index).is_ok_and(|map| map.values().any(is_this) && !map.values().all(is_this))
    };
    let names = list(folder).unwrap_or_default();
    // diffusers writes a variant as in `NAME.safetensors.index.fp16.json`.
    let indexes = names.iter().filter(|name| name.contains(".index.") && name.ends_with(".json"));
    if let Some(index) = indexes.map(|name| folder.join(name)).find(is_among_others) {
        return Some(from_index(&index));
    }
    // Older diffusers releases put the variant after the count: `NAME-00001-of-00002.fp16.safetensors`.
    let count_at = name.rfind("-of-")?;
    let (front, variant) = name.strip_suffix(EXTENSION)?.split_at(count_at + name[count_at..].find('.')?);
    let plain_name = format!("{front}{EXTENSION}");
    let series = split_series(&plain_name).filter(|(.., count)| count.parse().is_ok_and(|count: u32| count > 1))?;
    if !is_series(&name[series.0.len()..]) {
        return None;
    }
    let files = series_files(folder, &names, series, variant);
    let is_outside = files.as_ref().is_ok_and(|files| !files.contains(&folder.join(name)));
    (!is_outside).then(|| files.map(|files| Shards { files, ..Shards::default() }))
}

fn series_files(folder: &Path, names: &[String], series: (&str, usize, &str), variant: &str) -> Result<Vec<PathBuf>> {
    let (stem, digits, count) = series;
    let total: usize = count.parse().unwrap_or(0);
    let name = |number: usize| format!("{stem}-{number:0digits$}-of-{count}{variant}{EXTENSION}");
    // A few publishers count from zero, and then may or may not go up to the total.
    let (first, last) =
        if names.contains(&name(0)) { (0, total - usize::from(!names.contains(&name(total)))) } else { (1, total) };
    (first..=last).map(|number| require_shard(folder, &name(number))).collect()
}

/// Splits `model-00001-of-00003.safetensors` into `model`, 5 digits and `00003`.
pub(super) fn split_series(name: &str) -> Option<(&str, usize, &str)> {
    let (front, count) = name.strip_suffix(EXTENSION)?.rsplit_once("-of-")?;
    let (stem, number) = front.rsplit_once('-')?;
    (number.parse::<u32>().is_ok() && count.parse::<u32>().is_ok()).then_some((stem, number.len(), count))
}

fn require_shard(folder: &Path, name: &str) -> Result<PathBuf> {
    let path = folder.join(name);
    if !path.exists() {
        bail!(InvalidFile, "{}: this shard is missing. Download it and try again", path.display());
    }
    Ok(path)
}
