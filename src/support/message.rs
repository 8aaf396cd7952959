//! Notes, warnings and faults. Each has a stable code for programs, and text for people, which may change.

use serde::Serialize;

/// What a note, warning or fault is about. In JSON it is in kebab case, such as `over-budget`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Code {
    // The choice of layers and formats.
    /// No format suits the GPU or the software, so nothing is converted.
    NoFormat,
    /// Every layer is kept as it is.
    NothingToConvert,
    /// The model belongs to no known family, so the generic recipe applies.
    GenericRecipe,
    /// The recipe is written for other tensor names than the model has.
    RecipeMismatch,
    /// A pattern in `include` or `exclude` matches no layer.
    UnmatchedPattern,
    /// The result fits the budget.
    WithinBudget,
    /// Even the smallest result exceeds the budget.
    OverBudget,
    /// Some layers are not quantized because the format does not support their shape.
    UnsupportedShape,
    /// Most of the model's bytes are not quantized.
    MostlyUnquantized,
    /// Some layers are multiplied at full precision, so they are no faster.
    FullPrecision,
    /// A less accurate format was measured to be much faster on this machine.
    FasterFormat,
    /// The CPU converts some layers although the GPU was requested.
    CpuOnly,
    /// An outlier has destroyed the precision of a layer's other values.
    Outlier,
    /// The planned format was too inaccurate for some layers, so they use another format or are unchanged.
    Inaccurate,

    // The engine that loads the result.
    /// Lists the engines that load the result.
    Engines,
    /// An engine cannot load the result, or loads it wrongly.
    EngineCannotLoad,
    /// The output is one file, and the engine needs a config beside it.
    ConfigNotWritten,
    /// The engine does not know the model, or it has not been tested with it.
    UnknownModel,
    /// The engine knows the model, but has not been tested with these layers quantized.
    UnknownLayer,
    /// The engine ignores the scales of these layers.
    ScalesIgnored,
    /// The engine detects the model by a shape that the format changes.
    ShapeChanged,
    /// The result needs a newer version of ComfyUI.
    NeedsNewerComfyui,
    /// ComfyUI loads the result only if loadquant's nodes are installed.
    NeedsLoadquantNodes,
    /// The GPU kernel raises an error on these layers.
    KernelFails,
    /// The engine has no fast kernel for these layers.
    SlowKernel,
    /// Without an input scale, the engine clips large activations.
    ActivationsClipped,
    /// Only the weights are quantized, so the result is smaller but no faster.
    WeightOnly,
    /// LoRAs do not apply to a quantized embedding.
    EmbeddingIgnoresLora,
    /// The experts are stored one by one, but the engine expects them stacked.
    ExpertsNotStacked,
    /// The engine does not load a quantized model with diffusers' tensor names.
    DiffusersNames,
    /// The file is a quantized LoRA.
    QuantizedLora,

    // Profiles.
    /// The profile lacks some layers, so they are rounded without it, or not quantized if the format needs it.
    NotInProfile,
    /// The profile lacks an input scale that the format needs, so the layers are not quantized.
    NoInputScale,
    /// The profile has recorded too few tokens.
    TooFewTokens,
    /// A few outlier tokens dominate the profile of some layers, so those layers are rounded without calibration.
    OversizedTokens,
    /// Nothing confirms that the profile belongs to this model.
    ProfileUnconfirmed,
    /// The profile cannot be read.
    InvalidProfile,
    /// The option `smooth` would make the result more accurate, but has a drawback in this engine.
    SmoothingAvailable,
    /// The option `smooth` is on, but applies to no layer.
    NotSmoothed,
    /// A saved model's smoothing factors were multiplied into its weights, so its codes were not copied.
    SmoothingRemoved,

    // What the input holds.
    /// The input is one shard of a larger model.
    OneShard,
    /// A file has zeros in place of some of its data, as an unfinished download does.
    IncompleteFile,
    /// A file of weights that the index does not list was copied without conversion.
    UnlistedWeights,
    /// Layers were quantized a second time.
    Requantized,
    /// Layers are in another tool's format, which loadquant cannot decode.
    ForeignFormat,
    /// Layers seem to be quantized, but their tensors match no known layout.
    UnknownLayout,
    /// Layers are in a format that the engine does not load.
    UnloadableFormat,
    /// Rows of zeros that may be padding were kept.
    PossiblePadding,
    /// Input scales that do not suit the new format were dropped.
    InputScalesDropped,
    /// The source's `kv_cache_scheme` was dropped.
    CacheSchemeDropped,
    /// A layer's marker is unreadable, incomplete or contradicted.
    InvalidMarker,
    /// A marker belongs to no quantized weight.
    StrayMarker,
    /// A layer's tensors are missing or contradict each other.
    InvalidLayer,
    /// A tensor holds, or decodes to, a NaN or an infinity.
    NonFinite,
    /// A scale is not finite, or is zero where the codes are not.
    InvalidScale,

    // Comparison with the source.
    /// A tensor's values are far from the source's.
    DiffersFromSource,
    /// The source has no tensor of this name and shape.
    NotInSource,
    /// The file lacks a tensor that the source has.
    MissingTensor,

    /// Counts further findings that are not listed.
    More,
}

impl Code {
    pub(crate) fn message(self, text: impl ToString) -> Message {
        Message { code: self, text: text.to_string() }
    }
}

/// A note, a warning, or the cause of a fault.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Message {
    pub code: Code,
    pub text: String,
}

/// Splits messages into their codes and their texts, as reports list them.
pub(crate) fn split(messages: impl IntoIterator<Item = Message>) -> (Vec<Code>, Vec<String>) {
    messages.into_iter().map(|message| (message.code, message.text)).unzip()
}
