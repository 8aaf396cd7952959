//! A profile holds recorded statistics of each layer's inputs. `docs/profiles.md` defines the file.
//!
//! The whole file is validated when it is first opened. Each layer's statistics are read again when needed, so that
//! memory use does not grow with the model.

mod checked;
mod entry;
mod imatrix;
mod matching;
mod norms;

use std::collections::BTreeMap;
use std::fmt;
use std::iter::repeat;
use std::path::Path;
use std::sync::Arc;

use indexmap::IndexMap;

use crate::container::safetensors_header::{self, Header};
use crate::format::Element;
use crate::kernels::cpu::{Floats, Kernels};
use crate::support::error::{Error, Result, bail, error};
use crate::support::memory::zeroed;
use crate::support::message::{Code, Message};
use crate::support::shared_file::SharedFile;
use crate::support::text;
use crate::table::{Metadata, TensorInfo};
pub(crate) use entry::InputStats;
pub(crate) use matching::{Matched, unwrapped};

const VERSION_KEY: &str = "loadquant.profile";
const VERSION: &str = "1";
const SHARED_KEY: &str = "loadquant.profile.shared";
const CHECKSUM_KEY: &str = "loadquant.profile.crc32";
const LIMITED_KEY: &str = "loadquant.profile.limited";
const SENSITIVITY_KEY: &str = "loadquant.profile.sensitivity";

/// With fewer tokens than this, calibrated rounding gains noticeably less than it could.
const ENOUGH_TOKENS: u64 = 1024;
/// The number of values in a fingerprint.
pub(crate) const FINGERPRINT: usize = 32;

pub(crate) struct Profile {
    file: Arc<SharedFile>,
    /// By the key of the layer's weight.
    entries: IndexMap<String, Arc<InputStats>>,
    /// The first values of some of the model's own tensors, by their keys.
    fingerprints: Vec<(String, Vec<f32>)>,
    /// How much the model's output changes for a relative error in a weight, by that weight's key. It may be empty.
    sensitivity: Vec<(String, f64)>,
}

/// A tensor of the file, and its position.
#[derive(Clone, Debug)]
struct Stored(TensorInfo, u64);

impl Stored {
    fn bytes(&self, file: &SharedFile) -> Result<Vec<u8>> {
        let mut bytes = zeroed(self.0.byte_len())?;
        file.read_at(self.1, &mut bytes)?;
        Ok(bytes)
    }

    /// Returns part number `index` of a tensor whose rows are divided into `count` equal parts.
    fn part(&self, index: usize, count: usize) -> Option<Self> {
        let mut shape = self.0.shape().to_vec();
        *shape.first_mut()? /= count;
        let info = TensorInfo::new(self.0.name(), self.0.dtype(), shape).ok()?;
        let offset = (index * info.byte_len()) as u64;
        Some(Self(info, self.1 + offset))
    }

    fn floats(&self, file: &SharedFile) -> Result<Vec<f32>> {
        let element = Element::of_float(self.0.dtype()).ok_or_else(|| self.fault("must be F32, F16 or BF16"))?;
        let (kernels, bytes, mut values) = (Kernels::best(), self.bytes(file)?, zeroed(self.0.elements())?);
        if !kernels.amax(Floats { element, bytes: &bytes }).is_finite() {
            return Err(self.fault("contains a NaN or an infinity"));
        }
        kernels.widen(Floats { element, bytes: &bytes }, &mut values);
        Ok(values)
    }

    fn fault(&self, cause: impl fmt::Display) -> Error {
        error!(InvalidFile, "the profile is damaged: its '{}' {cause}. Record it again", self.0.name())
    }
}

/// Some download tools make the file at its full size first, and fill it in later.
fn incomplete(place: impl fmt::Display) -> Error {
    error!(InvalidFile, "the file is probably incomplete: it has only zeros at {place}. Download or copy it again")
}

/// Whether a file with this metadata is a profile, or an importance matrix in a GGUF file.
pub(crate) fn is_profile(metadata: &Metadata) -> bool {
    metadata.contains_key(VERSION_KEY) || metadata.get("general.type").is_some_and(|kind| kind == "imatrix")
}

/// Whether `path` is a profile. A profile may be stored in its model's folder, but is not part of the model.
pub(crate) fn is_profile_file(path: &Path) -> bool {
    safetensors_header::open(path, 0).is_ok_and(|(_, header)| is_profile(&header.metadata))
        || matches!(imatrix::open(path), Ok(Some(_)))
}

impl Profile {
    /// Opens the file that the `profile` option names. An error about an unreadable file names that option.
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_with(path, |failure| failure.within("profile"))
    }

    /// Opens a profile. `add_context` is applied to an error about an unreadable file.
    pub fn open_with(path: &Path, add_context: fn(Error) -> Error) -> Result<Self> {
        if let Some(profile) = imatrix::open(path).map_err(add_context)? {
            return Ok(profile);
        }
        let (file, header) = safetensors_header::open(path, 0).map_err(add_context)?;
        Self::read(Arc::new(file), header).map_err(|failure| failure.within(path.display()))
    }

    fn read(file: Arc<SharedFile>, Header { tensors, metadata }: Header) -> Result<Self> {
        match metadata.get(VERSION_KEY).map(String::as_str) {
            Some(VERSION) => {}
            Some(other) => {
                bail!(
                    Unsupported,
                    "this profile has version '{other:.20}', but this loadquant reads only version {VERSION}. \
                     Upgrade loadquant, or record it again"
                )
            }
            None => {
                bail!(
                    InvalidFile,
                    "this file is not a profile: its metadata has no {VERSION_KEY}. Create one with \
                     loadquant.record"
                )
            }
        }
        let mut stored = IndexMap::new();
        for (info, position) in tensors {
            if let Some(twice) = stored.insert(info.name().to_owned(), Stored(info, position)) {
                return Err(twice.fault("appears twice"));
            }
        }
        stored.sort_keys();
        let version = checked::Version::of(&file, &metadata);
        let known = version.as_ref().and_then(checked::Version::findings);
        if known.is_none() {
            check_sum(&file, &metadata, stored.values())?;
        }

        let is_limited = metadata.get(LIMITED_KEY).is_some_and(|value| value == "1");
        let (mut entries, mut fingerprints) = (IndexMap::new(), Vec::new());
        for (name, tensor) in &stored {
            match name.split_once('/') {
                Some(("energy", key)) => {
                    let findings = known.as_ref().and_then(|known| known.get(key).copied());
                    entries
                        .insert(key.to_owned(), Arc::new(InputStats::read(&file, &stored, key, is_limited, findings)?));
                }
                Some(("landmark", key)) if tensor.0.shape() == [FINGERPRINT] => {
                    fingerprints.push((unwrapped(key), tensor.floats(&file)?));
                }
                Some((kind, key)) if entry::PARTS.contains(&kind) && stored.contains_key(&format!("energy/{key}")) => {}
                _ => return Err(tensor.fault("is neither part of a complete entry nor a fingerprint")),
            }
        }
        if entries.is_empty() {
            bail!(InvalidFile, "the profile has no layers. Run the model while recording");
        }
        if let Some(version) = version {
            version.remember(entries.iter().map(|(key, entry)| (key.clone(), entry.findings)).collect());
        }
        add_shared(&mut entries, &metadata)?;
        let entries = entries.into_iter().map(|(key, entry)| (unwrapped(&key), entry)).collect();
        Ok(Self { file, entries, fingerprints, sensitivity: read_sensitivity(&metadata)? })
    }

    /// Renames the layers and fingerprints for which `other_names` returns another program's names. That program may
    /// split a weight by rows, and each part then gets an equal share of the sensitivity.
    pub fn rename(&mut self, other_names: impl Fn(&str) -> Vec<String>) {
        let names =
            |key: String| Some(other_names(&key)).filter(|names| !names.is_empty()).unwrap_or_else(|| vec![key]);
        let (entries, fingerprints) = (self.entries.drain(..), self.fingerprints.drain(..));
        let entries = entries.flat_map(|(key, entry)| names(key).into_iter().zip(repeat(entry))).collect();
        let fingerprints = fingerprints.flat_map(|(key, values)| names(key).into_iter().zip(repeat(values))).collect();
        let shares = |(key, value): (String, f64)| {
            let names = names(key);
            let share = value / names.len() as f64;
            names.into_iter().zip(repeat(share))
        };
        let sensitivity = self.sensitivity.drain(..).flat_map(shares).collect();
        (self.entries, self.fingerprints, self.sensitivity) = (entries, fingerprints, sensitivity);
    }

    /// Whether this is an importance matrix.
    pub fn is_diagonal(&self) -> bool {
        self.entries.values().all(|entry| entry.reach().is_none())
    }

    pub fn layers(&self) -> usize {
        self.entries.len()
    }

    pub fn tokens(&self) -> u64 {
        median_tokens(self.entries.values())
    }
}

/// Adds the layers that share their input, and therefore their entry, with another layer.
fn add_shared(entries: &mut IndexMap<String, Arc<InputStats>>, metadata: &Metadata) -> Result<()> {
    let damaged = |cause: String| error!(InvalidFile, "the profile is damaged: {SHARED_KEY}: {cause}");
    let shared: Metadata =
        metadata.get(SHARED_KEY).map_or(Ok(Metadata::new()), |json| text::parse_json(json)).map_err(damaged)?;
    for (key, owner) in shared {
        let entry = entries.get(&owner).cloned().ok_or_else(|| damaged(format!("there is no entry '{owner}'")))?;
        entries.entry(key).or_insert(entry);
    }
    Ok(())
}

fn read_sensitivity(metadata: &Metadata) -> Result<Vec<(String, f64)>> {
    let damaged = |cause: String| error!(InvalidFile, "the profile is damaged: {SENSITIVITY_KEY}: {cause}");
    let Some(json) = metadata.get(SENSITIVITY_KEY) else { return Ok(Vec::new()) };
    let values: BTreeMap<String, f64> = text::parse_json(json).map_err(damaged)?;
    let checked = |(key, value): (String, f64)| match (0.0..=f64::from(f32::MAX)).contains(&value) {
        true => Ok((unwrapped(&key), value)),
        false => Err(damaged(format!("'{key}' is negative or too large"))),
    };
    values.into_iter().map(checked).collect()
}

fn check_sum<'s>(file: &SharedFile, metadata: &Metadata, by_name: impl Iterator<Item = &'s Stored>) -> Result<()> {
    let Some(expected) = metadata.get(CHECKSUM_KEY) else { return Ok(()) };
    let mut sum = crc32fast::Hasher::new();
    sum.update(metadata.get(SHARED_KEY).map_or(&[], String::as_bytes));
    for tensor in by_name {
        sum.update(&tensor.bytes(file)?);
    }
    if expected.trim().parse() != Ok(sum.finalize()) {
        bail!(
            InvalidFile,
            "the profile is incomplete or damaged: its checksum ({CHECKSUM_KEY}) does not match. \
                 Download, copy or record it again"
        );
    }
    Ok(())
}

/// Returns the median token count of `entries`. The minimum would mislead, because some layers see one token per step.
pub(crate) fn median_tokens<'e>(entries: impl Iterator<Item = &'e Arc<InputStats>>) -> u64 {
    let mut tokens: Vec<_> = entries.map(|entry| entry.tokens).collect();
    tokens.sort_unstable();
    tokens.get(tokens.len() / 2).copied().unwrap_or(0)
}

pub(crate) fn too_few(tokens: u64) -> Option<Message> {
    (1..ENOUGH_TOKENS).contains(&tokens).then(|| {
        Code::TooFewTokens.message(format!(
            "The profile has too few tokens: {tokens} for a typical layer, and {ENOUGH_TOKENS} or more \
                 are recommended. Record a few more runs with different inputs to improve it."
        ))
    })
}
