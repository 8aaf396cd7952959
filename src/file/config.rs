//! A model's `config.json`. All but its `quantization_config` is written back as it was spelled.

use std::path::Path;

use jiter::{Jiter, JiterError};
use serde_json::Value;

use crate::error::{Result, error};
use crate::text;

pub(super) const CONFIG: &str = "config.json";
pub(super) const MODELOPT_CONFIG: &str = "hf_quant_config.json";
const QUANTIZATION: &str = "quantization_config";
/// Where a multimodal model's config has its language model's, in which loaders also look for [`QUANTIZATION`].
const TEXT_CONFIG: &str = "text_config";

pub(super) struct Config {
    json: String,
    /// With null for each `Infinity` and `NaN`.
    pub value: Value,
}

impl Config {
    /// Reads the file, if it is there.
    pub fn read(path: &Path) -> Result<Option<Self>> {
        if !path.is_file() {
            return Ok(None);
        }
        let json = text::read_text(path)?;
        match text::parse_python_json(&json) {
            Ok(object) => Ok(Some(Self { json, value: Value::Object(object) })),
            Err(cause) => Err(error!(InvalidFile, "{}: {cause}", path.display())),
        }
    }

    pub fn model_type(&self) -> Option<&str> {
        self.value["model_type"].as_str()
    }

    pub fn quantization(&self) -> Option<&Value> {
        [&self.value[QUANTIZATION], &self.value[TEXT_CONFIG][QUANTIZATION]].into_iter().find(|config| !config.is_null())
    }

    /// Its text, with `quantization` in place of what it says about that.
    pub fn with(&self, quantization: Option<&Value>) -> Result<String> {
        let rewrite = || {
            let mut members = other_members(&self.json)?;
            for (key, json) in &mut members {
                if key == TEXT_CONFIG && self.value[TEXT_CONFIG].get(QUANTIZATION).is_some() {
                    *json = object_of(&other_members(json)?, "  ");
                }
            }
            let indented = |config: &Value| format!("{config:#}").replace('\n', "\n  ");
            members.extend(quantization.map(|config| (QUANTIZATION.to_owned(), indented(config))));
            Ok(object_of(&members, "") + "\n")
        };
        rewrite().map_err(|cause: JiterError| error!(Internal, "{CONFIG}: {cause}"))
    }
}

/// The keys of an object other than [`QUANTIZATION`], each with the text of its value.
fn other_members(object: &str) -> Result<Vec<(String, String)>, JiterError> {
    let (mut parser, mut members) = (Jiter::new(object.as_bytes()).with_allow_inf_nan(), Vec::new());
    let mut next = parser.next_object()?.map(str::to_owned);
    while let Some(key) = next {
        let start = parser.current_index();
        parser.next_skip()?;
        if key != QUANTIZATION {
            members.push((key, object[start..parser.current_index()].trim().replace("\r\n", "\n")));
        }
        next = parser.next_key()?.map(str::to_owned);
    }
    Ok(members)
}

fn object_of(members: &[(String, String)], indent: &str) -> String {
    let lines: Vec<_> =
        members.iter().map(|(key, json)| format!("{indent}  {}: {json}", Value::from(&**key))).collect();
    format!("{{\n{}\n{indent}}}", lines.join(",\n"))
}
