//! The one error type.

use std::fmt::Display;

/// What went wrong. The numbers are the C ABI's status codes and never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// A null pointer, or another misuse of a call.
    InvalidArgument = 1,
    /// A tensor or quantized layer is inconsistent.
    InvalidTensor = 2,
    /// An unknown option, or a bad value.
    InvalidOptions = 3,
    /// A recipe cannot be found or read.
    InvalidRecipe = 4,
    /// A weight holds a NaN or an infinity.
    NonFinite = 5,
    /// A buffer could not be allocated, on the host or on a GPU.
    OutOfMemory = 6,
    /// A hook asked to stop.
    Cancelled = 7,
    /// The request is understood, but its result would not load correctly.
    Unsupported = 8,
    /// The CUDA driver is missing or failed.
    Cuda = 9,
    /// Reading or writing a file failed.
    Io = 10,
    /// A file is corrupt or of the wrong kind.
    InvalidFile = 11,
    /// A bug in loadquant.
    Internal = 12,
    /// A step was not run because its format would make a layer too inaccurate.
    Inaccurate = 13,
}

/// A failure, with a message that names the tensor or file and the cause.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    tensor: Option<String>,
}

/// The result of every fallible call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// Makes an error, for a hook to return.
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        let message = printable(&message.to_string());
        Self { kind, message, tensor: None }
    }

    /// The error with which a hook stops the work.
    pub fn cancelled() -> Self {
        Self::new(ErrorKind::Cancelled, "cancelled")
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The tensor at fault, if there is one.
    pub fn tensor(&self) -> Option<&str> {
        self.tensor.as_deref()
    }

    /// Names the tensor at fault, unless one is named already.
    pub(crate) fn in_tensor(mut self, name: &str) -> Self {
        if self.tensor.is_none() && self.kind != ErrorKind::Cancelled {
            self = self.within(format_args!("tensor '{name}'"));
            self.tensor = Some(name.to_owned());
        }
        self
    }

    /// Adds a sentence that says what to do.
    pub(crate) fn with_advice(mut self, advice: &str) -> Self {
        self.message = format!("{}. {advice}", self.message);
        self
    }

    /// Puts the place of the failure, such as a file, before the message.
    pub(crate) fn within(mut self, place: impl Display) -> Self {
        self.message = format!("{}: {}", printable(&place.to_string()), self.message);
        self
    }
}

/// Builds an [`Error`] from a kind and a format string.
macro_rules! error {
    ($kind:ident, $($message:tt)*) => {
        $crate::support::error::Error::new($crate::support::error::ErrorKind::$kind, format_args!($($message)*))
    };
}

/// Returns an [`Error`] built from a kind and a format string.
macro_rules! bail {
    ($($error:tt)*) => { return Err($crate::support::error::error!($($error)*)) };
}

pub(crate) use {bail, error};

/// Escapes control characters, so that a name read from a file cannot inject terminal escape sequences.
pub fn printable(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() {
            escaped.extend(c.escape_default());
        } else {
            escaped.push(c);
        }
    }
    escaped
}
