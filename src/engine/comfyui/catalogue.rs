//! The catalogue of ComfyUI's models: how each is detected, which of its layers can be loaded quantized, and which
//! tensor shapes the detection reads. `scripts/comfyui_catalogue` generates `catalogue.json`.

use foldhash::{HashMap, HashMapExt};
use once_cell::sync::Lazy;
use serde::Deserialize;

use crate::options::Release;
use crate::support::error::{Result, bail};
use crate::support::text::splits;
use crate::table::Names;

type Text = &'static str;
/// Maps a parent module's name to the names of its layers.
type Layers = HashMap<Text, Vec<Text>>;

#[derive(Deserialize)]
#[serde(bound = "'de: 'static")]
struct Catalogue {
    version: Text,
    /// The formats that a marker may name.
    algorithms: Vec<Text>,
    /// The first model whose conditions hold under a prefix is the one that is detected there.
    models: Vec<Architecture>,
    families: HashMap<Text, Facts>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound = "'de: 'static")]
struct Architecture {
    kind: Text,
    family: Text,
    /// At least one key from each list must be present.
    has: Vec<Vec<Text>>,
    lacks: Vec<Text>,
    /// A key, a dimension and its size.
    sizes: Vec<(Text, usize, usize)>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound = "'de: 'static")]
struct Facts {
    /// Whether the family's loader ignores all scales.
    is_all_plain: bool,
    quantized: Layers,
    plain: Layers,
    /// The embeddings that can be loaded in INT8. In any other format their scales are ignored.
    tables: Vec<Text>,
    columns_read: Vec<Text>,
    rows_read: Vec<Text>,
}

static CATALOGUE: Lazy<Catalogue> =
    Lazy::new(|| serde_json::from_str(include_str!("catalogue.json")).expect("the built-in catalogue is valid"));

/// The version of ComfyUI that the catalogue describes.
pub(crate) fn version() -> &'static str {
    CATALOGUE.version
}

pub(crate) fn release() -> Release {
    static RELEASE: Lazy<Release> = Lazy::new(|| version().parse().expect("the catalogue has a version"));
    *RELEASE
}

/// Whether the catalogue's version of ComfyUI loads the format that a marker names.
pub(crate) fn loads(marker_format: &str) -> bool {
    CATALOGUE.algorithms.contains(&marker_format)
}

/// Whether ComfyUI renames the model as it loads, and fuses its layers.
pub(crate) fn has_diffusers_names(names: &Names) -> bool {
    let signatures: Vec<Vec<String>> =
        serde_json::from_str(include_str!("diffusers_names.json")).expect("the built-in list is valid");
    names.find_signature(&signatures).is_some()
}

/// Rejects a model with diffusers names, because ComfyUI loses the scales when it renames the tensors.
pub(crate) fn refuse_diffusers_names(names: &Names) -> Result<()> {
    if has_diffusers_names(names) {
        bail!(
            Unsupported,
            "this model has diffusers tensor names. ComfyUI renames them and fuses q, k and v when loading, which \
             would lose the scales. Use a file made for ComfyUI, or use loadquant's ComfyUI nodes"
        );
    }
    Ok(())
}

/// What ComfyUI does with a layer's marker and scales.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Loading {
    Quantized,
    /// ComfyUI ignores the scales, and uses the quantized values as if they were the weights.
    Plain,
    /// The model is known, but not this layer.
    UnknownLayer,
    UnknownModel,
}

/// Which of a matrix's stored sizes ComfyUI reads to detect the model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct ShapeRead {
    pub columns: bool,
    pub rows: bool,
}

/// The models that ComfyUI would find in a table, by their prefixes.
#[derive(Default)]
pub(crate) struct Models(HashMap<String, &'static Architecture>);

impl Models {
    pub fn find(names: &Names) -> Self {
        let mut by_first_key: HashMap<Text, Vec<usize>> = HashMap::new();
        for (index, model) in CATALOGUE.models.iter().enumerate() {
            model.has[0].iter().for_each(|key| by_first_key.entry(key).or_default().push(index));
        }
        let mut first: HashMap<&str, usize> = HashMap::new();
        for (prefix, rest) in names.iter().flat_map(splits) {
            let holds = |&&index: &&usize| CATALOGUE.models[index].is_in(names, prefix);
            if let Some(&index) = by_first_key.get(rest).and_then(|indices| indices.iter().find(holds)) {
                first.entry(prefix).and_modify(|earlier| *earlier = index.min(*earlier)).or_insert(index);
            }
        }
        Self(first.into_iter().map(|(prefix, index)| (prefix.to_owned(), &CATALOGUE.models[index])).collect())
    }

    /// Returns the prefix and family of a diffusion model that ComfyUI loads without renaming its tensors.
    pub fn diffusion_model(&self) -> Option<(&str, &'static str)> {
        let all = self.0.iter().filter(|(_, model)| model.kind == "diffusion");
        all.map(|(prefix, model)| (prefix.as_str(), model.family)).min_by_key(|&(prefix, _)| (prefix.len(), prefix))
    }

    pub fn has_text_encoder(&self) -> bool {
        self.0.values().any(|model| model.is_text_encoder())
    }

    /// Returns the models that contain the weight `key`, outermost first, with the weight's name in each.
    fn around<'k>(&self, key: &'k str) -> impl Iterator<Item = (&'static Architecture, &'k str)> {
        splits(key).take_while(|_| !self.0.is_empty()).filter_map(|(prefix, rest)| Some((*self.0.get(prefix)?, rest)))
    }

    pub fn loading(&self, key: &str) -> Loading {
        match self.around(key).next() {
            Some(_) => {
                self.around(key).find_map(|(model, name)| model.facts().loading(name)).unwrap_or(Loading::UnknownLayer)
            }
            None => Loading::UnknownModel,
        }
    }

    pub fn shape_read(&self, key: &str) -> ShapeRead {
        let is_in =
            |list: fn(&Facts) -> &[Text]| self.around(key).any(|(model, name)| list(model.facts()).contains(&name));
        ShapeRead { columns: is_in(|family| &family.columns_read), rows: is_in(|family| &family.rows_read) }
    }

    /// Whether the weight `key` is a text encoder's embedding, and ComfyUI loads it in INT8.
    pub fn is_embedding(&self, key: &str) -> bool {
        self.around(key).any(|(model, name)| model.is_text_encoder() && model.facts().tables.contains(&name))
    }

    /// Whether the weight `key` is a text encoder's, which ComfyUI multiplies at full precision.
    pub fn is_in_text_encoder(&self, key: &str) -> bool {
        self.around(key).next().is_some_and(|(model, _)| model.is_text_encoder())
    }
}

impl Architecture {
    fn is_in(&self, names: &Names, prefix: &str) -> bool {
        let has = |key: &Text| names.get(prefix, key).is_some();
        let fits = |&(key, dimension, size): &(Text, usize, usize)| {
            names.get(prefix, key).is_some_and(|info| info.shape().get(dimension) == Some(&size))
        };
        self.has.iter().all(|keys| keys.iter().any(has)) && !self.lacks.iter().any(has) && self.sizes.iter().all(fits)
    }

    fn is_text_encoder(&self) -> bool {
        self.kind == "text-encoder"
    }

    fn facts(&self) -> &'static Facts {
        &CATALOGUE.families[self.family]
    }
}

impl Facts {
    fn loading(&self, key: &str) -> Option<Loading> {
        let lists = |layers: &Layers, name: &str| {
            let (parent, leaf) = name.rsplit_once('.').unwrap_or(("", name));
            layers.get(parent).is_some_and(|leaves| leaves.contains(&leaf))
        };
        let name = key.strip_suffix(".weight").unwrap_or(key);
        let pattern = without_numbers(name);
        // A file may hold more than the model that was detected, such as CLIP's vision tower beside its text encoder.
        // If that model has no layer that loads quantized, its companions are assumed to have none either.
        if self.is_all_plain || self.quantized.is_empty() || lists(&self.plain, name) || lists(&self.plain, &pattern) {
            return Some(Loading::Plain);
        }
        lists(&self.quantized, &pattern).then_some(Loading::Quantized)
    }
}

/// `blocks.#.fc#` for `blocks.12.fc1`.
fn without_numbers(name: &str) -> String {
    let mut pattern = String::with_capacity(name.len());
    for letter in name.chars() {
        if !letter.is_ascii_digit() {
            pattern.push(letter);
        } else if !pattern.ends_with('#') {
            pattern.push('#');
        }
    }
    pattern
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_model_has_a_first_key_and_a_family() {
        assert!(!CATALOGUE.models.is_empty());
        for model in &CATALOGUE.models {
            assert!(!model.has[0].is_empty() && CATALOGUE.families.contains_key(model.family), "{}", model.family);
        }
    }

    #[test]
    fn an_exact_name_overrides_its_pattern() {
        let family = Facts {
            quantized: Layers::from_iter([("blocks.#", vec!["fc#"])]),
            plain: Layers::from_iter([("blocks.0", vec!["fc2"])]),
            ..Facts::default()
        };
        assert_eq!(family.loading("blocks.12.fc2.weight"), Some(Loading::Quantized));
        assert_eq!(family.loading("blocks.0.fc2.weight"), Some(Loading::Plain));
        assert_eq!(family.loading("blocks.0.gate.weight"), None);
    }
}
