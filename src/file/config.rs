//! A model's `config.json`. Everything except `quantization_config` and the dtype is written back verbatim.

use std::path::Path;

use indexmap::IndexMap;
use jiter::{Jiter, JiterError};
use serde_json::Value;

use crate::support::error::{Result, error};
use crate::support::text;

pub(super) const CONFIG: &str = "config.json";
pub(super) const MODELOPT_CONFIG: &str = "hf_quant_config.json";
const QUANTIZATION: &str = "quantization_config";
/// The language model's section of a multimodal config. Loaders also look for [`QUANTIZATION`] there.
const TEXT_CONFIG: &str = "text_config";

pub(super) struct Config {
    members: Members,
    /// The members of [`TEXT_CONFIG`].
    text_members: Members,
    pub model_type: Option<String>,
    pub quantization: Option<Value>,
}

/// An object's keys and their unparsed values. Parsing could lose data, because Python writes `Infinity` and integers
/// of any size.
type Members = IndexMap<String, String>;

impl Config {
    /// Reads the file. Returns `None` if it is missing or is not a JSON object.
    pub fn read(path: &Path) -> Result<Option<Self>> {
        let parse = |json: &str| -> Result<Option<Self>, String> {
            if !json.trim_start().starts_with('{') {
                return text::parse_json(json).map(|_: Value| None);
            }
            let members = members_of(json)?;
            let text_config = members.get(TEXT_CONFIG).filter(|json| json.starts_with('{'));
            let text_members = text_config.map_or(Ok(Members::new()), |json| members_of(json))?;
            let declared =
                |of: &Members| of.get(QUANTIZATION).filter(|json| *json != "null").map(|json| text::parse_json(json));
            let quantization = declared(&members).or_else(|| declared(&text_members)).transpose()?;
            let model_type = members.get("model_type").and_then(|json| text::parse_json(json).ok());
            Ok(Some(Self { members, text_members, model_type, quantization }))
        };
        Ok(read_with(path, parse)?.flatten())
    }

    /// Returns the config's text with its `quantization_config` replaced by `quantization`, or removed, and with
    /// `dtype` if there is one.
    pub fn with(&self, quantization: Option<&Value>, dtype: Option<&str>) -> String {
        let (mut members, mut text_members) = (self.members.clone(), self.text_members.clone());
        if text_members.shift_remove(QUANTIZATION).is_some() {
            members.insert(TEXT_CONFIG.to_owned(), object_of(&text_members, "  "));
        }
        if let Some(dtype) = dtype.map(|dtype| Value::from(dtype).to_string()) {
            // transformers 4 has the longer name.
            members.extend(["dtype", "torch_dtype"].map(|key| (key.to_owned(), dtype.clone())));
        }
        match quantization {
            Some(config) => members.insert(QUANTIZATION.to_owned(), format!("{config:#}").replace('\n', "\n  ")),
            None => members.shift_remove(QUANTIZATION),
        };
        object_of(&members, "") + "\n"
    }
}

/// Parses a text file. Returns `None` if it does not exist.
pub(super) fn read_with<T>(path: &Path, parse: impl Fn(&str) -> Result<T, String>) -> Result<Option<T>> {
    let read = || parse(&text::read_text(path)?).map_err(|cause| error!(InvalidFile, "{}: {cause}", path.display()));
    path.is_file().then(read).transpose()
}

fn members_of(object: &str) -> Result<Members, String> {
    let (mut parser, mut members) = (Jiter::new(object.as_bytes()).with_allow_inf_nan(), Members::new());
    let mut read = || -> Result<(), JiterError> {
        let mut next = parser.next_object()?.map(str::to_owned);
        while let Some(key) = next {
            let start = parser.current_index();
            parser.next_skip()?;
            members.insert(key, object[start..parser.current_index()].trim().replace("\r\n", "\n"));
            next = parser.next_key()?.map(str::to_owned);
        }
        parser.finish()
    };
    read().map(|()| members).map_err(|failure| failure.description(&parser))
}

fn object_of(members: &Members, indent: &str) -> String {
    let line = |(key, json): (&String, &String)| format!("{indent}  {}: {json}", Value::from(key.as_str()));
    format!("{{\n{}\n{indent}}}", members.iter().map(line).collect::<Vec<_>>().join(",\n"))
}
