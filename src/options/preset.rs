//! llama.cpp's names for mixes of GGUF types, which are accepted as budgets.

use crate::support::text::named_enum;

named_enum! {
    /// One of `llama-quantize`'s mixes. As a budget, it stands for the size that the model would have in that mix.
    Preset, "preset" {
        /// About 5.7 bits per weight.
        Q5KM = "Q5_K_M",
        /// About 5.6 bits per weight.
        Q5KS = "Q5_K_S",
        /// About 4.9 bits per weight.
        Q4KM = "Q4_K_M",
        /// About 4.7 bits per weight.
        Q4KS = "Q4_K_S",
        /// About 4.3 bits per weight.
        Q3KL = "Q3_K_L",
        /// About 4.0 bits per weight.
        Q3KM = "Q3_K_M",
        /// About 3.6 bits per weight.
        Q3KS = "Q3_K_S",
        /// About 3.2 bits per weight. As a format, this name means the single type `q2_k`.
        Q2K = "Q2_K",
        /// About 3.0 bits per weight.
        Q2KS = "Q2_K_S",
    }
}

impl Preset {
    /// The value of `general.file_type` in a GGUF file, from which other programs show the mix's name.
    pub(crate) fn file_type(self) -> u32 {
        match self {
            Self::Q2K => 10,
            Self::Q3KS => 11,
            Self::Q3KM => 12,
            Self::Q3KL => 13,
            Self::Q4KS => 14,
            Self::Q4KM => 15,
            Self::Q5KS => 16,
            Self::Q5KM => 17,
            Self::Q2KS => 21,
        }
    }
}
