//! How a saved PyTorch module's own weight differs from the matrices that are stored for it.

use serde::Deserialize;

/// The tensor in which a file's table keeps the saved layout of such a module.
pub(crate) const MODULE_LAYOUT: &str = "module_layout";
/// A module pads each of a layer's parts to a multiple of this many bytes.
pub(crate) const PART_ALIGNMENT: usize = 256;

/// The module's weight is the stored matrices, transposed if that flag is set, and then reshaped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ModuleView {
    pub is_transposed: bool,
    pub shape: Vec<usize>,
    /// Whether the weight's own key lacks the final `.weight`, as that of stacked experts does.
    pub is_bare: bool,
}

impl ModuleView {
    /// Parses a saved layout. Returns `None` unless it fits matrices of the shape `stored`.
    pub fn parse(layout: &[u8], stored: &[usize]) -> Option<Self> {
        #[derive(Deserialize)]
        struct Fields {
            #[serde(default)]
            transposed: bool,
            weight_shape: Option<Vec<usize>>,
            #[serde(default)]
            bare: bool,
        }
        let Fields { transposed, weight_shape, bare } = serde_json::from_slice(layout).ok()?;
        let shape = weight_shape.unwrap_or_else(|| stored.to_vec());
        let values = shape.iter().try_fold(1usize, |values, &size| values.checked_mul(size))?;
        (values == stored.iter().product::<usize>()).then_some(Self { is_transposed: transposed, shape, is_bare: bare })
    }
}
