//! The fast encoders and decoders. Every back end writes the same bytes as the codecs in `format`.

#[allow(unsafe_code)]
pub(crate) mod cpu;
#[allow(unsafe_code)]
pub(crate) mod cuda;
pub(crate) mod gpu;
pub(crate) mod matrix;
