//! Reads user-written JSON, with helpful errors.

use std::io::Read;
use std::path::Path;

use serde::de::{Deserialize, DeserializeOwned, Deserializer};

use super::unknown;
use crate::support::error::{Result, bail, error};

/// The largest recipe, index or config file, and the largest safetensors header.
pub(crate) const MAX_JSON_BYTES: usize = 100_000_000;

/// Parses JSON. The message of a failure names the key, and suggests one for a misspelled key.
pub(crate) fn parse_json<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    let mut parser = serde_json::Deserializer::from_str(text);
    let value = serde_path_to_error::deserialize(&mut parser).map_err(|failure| {
        let plain_types = [("u64", "a whole number"), ("usize", "a whole number"), ("a sequence", "a list")];
        let message = plain_types.iter().fold(failure.inner().to_string(), |message, (rust, plain)| {
            message.replace(&format!("expected {rust}"), &format!("expected {plain}"))
        });
        // serde words it as: unknown field `a`, expected one of `b`, `c`
        let quoted: Vec<_> = message.split('`').skip(1).step_by(2).collect();
        match quoted.split_first() {
            Some((given, known)) if message.starts_with("unknown field") => unknown("key", given, known),
            _ if failure.path().iter().len() == 0 || !failure.inner().is_data() => message,
            _ => format!("{}: {message}", failure.path()),
        }
    })?;
    parser.end().map_err(|failure| failure.to_string())?;
    Ok(value)
}

/// Reads a text file in UTF-8, or in the encoding that its byte-order mark names.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(MAX_JSON_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(|cause| error!(Io, "{}: cannot read the file: {cause}", path.display()))?;
    if bytes.len() > MAX_JSON_BYTES {
        bail!(InvalidFile, "{}: the file exceeds the JSON size limit of {MAX_JSON_BYTES} bytes", path.display());
    }
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed || text.contains('\0') {
        bail!(InvalidFile, "{}: the file is not UTF-8 text. Save it as UTF-8", path.display());
    }
    Ok(text.into_owned())
}

/// Takes a JSON string as it is, and any other value as its JSON: `12.0` for "12.0".
pub(crate) fn any_as_text<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    Ok(match serde_json::Value::deserialize(from)? {
        serde_json::Value::String(text) => text,
        other => other.to_string(),
    })
}

/// A list of strings, or one alone.
pub(crate) fn one_or_many<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    match serde_json::Value::deserialize(from)? {
        serde_json::Value::String(one) => Ok(vec![one]),
        many => Vec::deserialize(many).map_err(serde::de::Error::custom),
    }
}
