//! Which formats work, and which are fast, on the machine that will run the model.

use crate::format::{Element, Format};
use crate::kernels::gpu::{Probe, Sm};
use crate::options::{Options, Target, is_faster};

pub(crate) struct Machine<'a> {
    options: &'a Options,
    pub sm: Option<Sm>,
    /// If the probe found no GPU, the reason for that.
    pub no_gpu_reason: Option<String>,
}

impl<'a> Machine<'a> {
    /// `probe` is called only if no target is given and the plan `depends_on_gpu`.
    pub fn new<'p>(options: &'a Options, depends_on_gpu: bool, probe: &dyn Fn() -> &'p Probe) -> Self {
        let (sm, no_gpu_reason) = match options.target {
            Some(Target::Sm(sm)) => (Some(sm), None),
            None if depends_on_gpu => (probe().gpus.first().map(|gpu| gpu.sm), probe().reason.clone()),
            _ => (None, None),
        };
        Self { options, sm, no_gpu_reason }
    }

    /// Whether the caller's software has kernels for `format`.
    pub fn software_allows(&self, format: Format) -> bool {
        if self.options.measured.is_some() {
            return self.is_native(format);
        }
        // Listing int8 also allows its rotated variants, because they use the same INT8 matmul.
        let is_rotated_int8 = format.traits().element == Element::I8 && format.traits().rotated;
        let allows = |&named: &Format| {
            named == format || (is_rotated_int8 && matches!(named, Format::Int8 | Format::Int8Convrot))
        };
        self.options.native.as_ref().is_none_or(|native| native.iter().any(allows))
    }

    pub fn is_native(&self, format: Format) -> bool {
        match &self.options.measured {
            Some(measured) => measured.get(&format).is_some_and(|result| is_faster(result.speed)),
            None => self.software_allows(format) && self.sm.is_some_and(|sm| sm.is_native(format)),
        }
    }

    /// Whether a matmul in `format` runs without dequantizing. INT4 is widened to INT8 where it is not native.
    pub fn has_kernel(&self, format: Format) -> bool {
        let multiplied = if format == Format::Int4Convrot { Format::Int8Convrot } else { format };
        self.software_allows(format) && self.sm.is_some_and(|sm| sm.is_native(multiplied))
    }

    /// Whether the caller has measured the formats that work, and `format` is not one of them.
    pub fn has_failed(&self, format: Format) -> bool {
        self.options.measured.as_ref().is_some_and(|measured| !measured.contains_key(&format))
    }
}
