//! Writes metadata values as JSON, for callers whose metadata is only text.

use serde_json::{Value, json};

use super::{ARRAY, Pairs, STRING};

impl Pairs {
    /// The pairs whose values are numbers, booleans or arrays, with each value as JSON.
    pub fn others_as_json(&self) -> impl Iterator<Item = (&str, String)> {
        self.0.iter().filter_map(|(key, value)| {
            let (mut bytes, mut json) = (&value[..], String::new());
            let value_type = take(&mut bytes).map(u32::from_le_bytes).filter(|&found| found != STRING)?;
            write_value(value_type, &mut bytes, &mut json).map(|()| (key.as_str(), json))
        })
    }
}

fn take<const LEN: usize>(bytes: &mut &[u8]) -> Option<[u8; LEN]> {
    bytes.split_off(..LEN)?.try_into().ok()
}

/// The reader has already limited the depth of arrays. Text is appended directly, since a tree of a vocabulary is
/// large.
fn write_value(value_type: u32, bytes: &mut &[u8], json: &mut String) -> Option<()> {
    let value: Value = match value_type {
        0 => u8::from_le_bytes(take(bytes)?).into(),
        1 => i8::from_le_bytes(take(bytes)?).into(),
        2 => u16::from_le_bytes(take(bytes)?).into(),
        3 => i16::from_le_bytes(take(bytes)?).into(),
        4 => u32::from_le_bytes(take(bytes)?).into(),
        5 => i32::from_le_bytes(take(bytes)?).into(),
        6 => f32::from_le_bytes(take(bytes)?).into(),
        7 => (take(bytes)? != [0]).into(),
        10 => u64::from_le_bytes(take(bytes)?).into(),
        11 => i64::from_le_bytes(take(bytes)?).into(),
        12 => f64::from_le_bytes(take(bytes)?).into(),
        STRING => {
            let len = u64::from_le_bytes(take(bytes)?) as usize;
            json!(String::from_utf8_lossy(bytes.split_off(..len)?))
        }
        ARRAY => {
            let (item_type, len) = (u32::from_le_bytes(take(bytes)?), u64::from_le_bytes(take(bytes)?));
            json.push('[');
            for index in 0..len {
                json.extend((index > 0).then_some(','));
                write_value(item_type, bytes, json)?;
            }
            json.push(']');
            return Some(());
        }
        _ => return None,
    };
    json.push_str(&value.to_string());
    Some(())
}
