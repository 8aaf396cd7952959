//! The headers of safetensors and GGUF files.

pub(crate) mod gguf;
pub(crate) mod model_file;
pub(crate) mod safetensors_header;
