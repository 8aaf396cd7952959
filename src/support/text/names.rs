//! Names as people type them: with any case and separators.

use crate::support::error::{Result, bail};

/// Drops case and separators, so that `INT8_ConvRot` equals `int8-convrot`.
pub(crate) fn fold(name: &str) -> String {
    let letters = name.chars().filter(|c| !matches!(c, '-' | '_' | '.' | ' '));
    letters.flat_map(char::to_lowercase).collect()
}

/// Builds the error for an unknown name, with the closest match and the list of choices.
pub(crate) fn unknown(what: &str, given: &str, choices: &[&str]) -> String {
    let start: String = given.chars().take(80).collect();
    let likeness = |choice: &str| strsim::jaro_winkler(&fold(&start), &fold(choice));
    let nearest = choices.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    let hint = match nearest {
        Some(choice) if likeness(choice) > 0.8 => format!(" Did you mean '{choice}'?"),
        _ => String::new(),
    };
    format!("unknown {what} '{start}'.{hint} Choose from: {}", choices.join(", "))
}

/// Looks a loosely spelled name up in a list of names and values.
pub(crate) fn choose<T: Copy>(what: &str, given: &str, choices: &[(&str, T)]) -> Result<T> {
    let folded = fold(given);
    match choices.iter().find(|(name, _)| fold(name) == folded) {
        Some(&(_, value)) => Ok(value),
        None => {
            let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
            bail!(InvalidOptions, "{}", unknown(what, given, &names))
        }
    }
}

/// Whether an environment variable is set to anything but 0.
pub(crate) fn is_switched_on(variable: &str) -> bool {
    std::env::var_os(variable).is_some_and(|value| !value.is_empty() && value != "0")
}

/// Lets serde read and write a type through its `FromStr` and `Display`.
macro_rules! serde_as_text {
    ($($type:ty),*) => {$(
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                $crate::support::text::any_as_text(from)?.parse().map_err(serde::de::Error::custom)
            }
        }
    )*};
}

/// Defines an enum whose variants people choose by name.
macro_rules! named_enum {
    ($(#[$meta:meta])* $type:ident, $what:literal { $($(#[$doc:meta])* $variant:ident = $name:literal,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum $type { $($(#[$doc])* $variant,)* }

        impl $type {
            /// Every value.
            pub const ALL: &[Self] = &[$(Self::$variant,)*];
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(match self { $(Self::$variant => $name,)* })
            }
        }

        impl std::str::FromStr for $type {
            type Err = $crate::support::error::Error;

            fn from_str(text: &str) -> $crate::support::error::Result<Self> {
                $crate::support::text::choose($what, text, &[$(($name, Self::$variant),)*])
            }
        }

        $crate::support::text::serde_as_text!($type);
    };
}

pub(crate) use {named_enum, serde_as_text};
