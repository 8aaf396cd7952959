//! GGUF headers. Existing crates are not used because they neither limit sizes nor preserve metadata byte for byte.

mod read;
mod split;
mod values;
mod write;

use indexmap::IndexMap;
use safetensors::Dtype;

use crate::format::BlockSize;
use crate::table::TensorInfo;
pub(crate) use split::{is_part, open_model};
pub(crate) use write::{Description, header};

pub(crate) const MAGIC: &[u8; 4] = b"GGUF";
pub(crate) const ARCHITECTURE: &str = "general.architecture";
const ALIGNMENT: &str = "general.alignment";
const QUANTIZATION_VERSION: &str = "general.quantization_version";

/// The `ggml_type` IDs of the unquantized types.
const PLAIN_TYPES: [(u32, Dtype); 8] = [
    (0, Dtype::F32),
    (1, Dtype::F16),
    (24, Dtype::I8),
    (25, Dtype::I16),
    (26, Dtype::I32),
    (27, Dtype::I64),
    (28, Dtype::F64),
    (30, Dtype::BF16),
];

/// The type IDs of metadata values.
const U16: u32 = 2;
const U32: u32 = 4;
const I32: u32 = 5;
const STRING: u32 = 8;
const ARRAY: u32 = 9;

pub(crate) struct Header {
    pub tensors: Vec<Stored>,
    pub pairs: Pairs,
}

pub(crate) struct Stored {
    /// A quantized tensor is described as U8, with the bytes per row as its last dimension.
    pub info: TensorInfo,
    /// The index of the file that has the data, which is 0 unless the model is split.
    pub file: usize,
    /// The offset of the data in that file.
    pub offset: u64,
    /// The block type and logical shape, if the tensor is quantized.
    pub blocks: Option<(BlockSize, Vec<usize>)>,
}

/// The metadata. Each value is its type's number and its bytes, as in the file.
#[derive(Clone, Default)]
pub(crate) struct Pairs(IndexMap<String, Vec<u8>>);

impl Pairs {
    fn bytes(&self, key: &str, value_type: u32) -> Option<&[u8]> {
        self.0.get(key)?.strip_prefix(&value_type.to_le_bytes())
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        std::str::from_utf8(&self.bytes(key, STRING)?[8..]).ok()
    }

    /// The pairs whose values are text.
    pub fn texts(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.keys().filter_map(|key| Some((key.as_str(), self.text(key)?)))
    }

    pub fn count(&self, key: &str) -> Option<u32> {
        let short = || Some(u16::from_le_bytes(self.bytes(key, U16)?.try_into().ok()?).into());
        let signed = || i32::from_le_bytes(self.bytes(key, I32)?.try_into().ok()?).try_into().ok();
        let unsigned = self.bytes(key, U32).and_then(|bytes| Some(u32::from_le_bytes(bytes.try_into().ok()?)));
        unsigned.or_else(short).or_else(signed)
    }

    /// Returns the true shape of a tensor that ComfyUI-GGUF's converter has reshaped into rows of 256.
    fn original_shape(&self, tensor: &str) -> Option<Vec<usize>> {
        let array = self.bytes(&format!("comfy.gguf.orig_shape.{tensor}"), ARRAY)?.strip_prefix(&I32.to_le_bytes())?;
        Some(array[8..].as_chunks().0.iter().map(|&size| u32::from_le_bytes(size) as usize).collect())
    }

    /// Returns whether the file has the `general.*` keys. llama.cpp and loadquant write them; stable-diffusion.cpp does
    /// not.
    pub fn has_general_keys(&self) -> bool {
        [ARCHITECTURE, QUANTIZATION_VERSION].iter().any(|&key| self.0.contains_key(key))
    }

    pub fn alignment(&self) -> u64 {
        self.count(ALIGNMENT).unwrap_or(32).into()
    }

    pub fn set_text(&mut self, key: &str, text: &str) {
        let value = [&STRING.to_le_bytes()[..], &(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
        self.0.insert(key.to_owned(), value);
    }

    pub fn set_count(&mut self, key: &str, count: u32) {
        self.0.insert(key.to_owned(), [U32.to_le_bytes(), count.to_le_bytes()].concat());
    }
}

/// Returns whether readers expect a number at `key`, in which case it must not be set to a string.
pub(crate) fn is_numeric(key: &str) -> bool {
    [ALIGNMENT, "general.file_type", QUANTIZATION_VERSION].contains(&key) || key.starts_with("split.")
}

/// Returns the `ggml_type` ID of an unquantized type.
pub(crate) fn plain_type(dtype: Dtype) -> Option<u32> {
    PLAIN_TYPES.iter().find(|&&(_, known)| known == dtype).map(|&(number, _)| number)
}
