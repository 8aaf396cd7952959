//! Encodes or decodes a single matrix in the caller's buffers, without a table or a plan.

use safetensors::Dtype;

use crate::format::{
    BlockSize, Element, Encoding, Family, Format, Layout, Moment, Packing, Placement, Planes, Role, Scheme,
};
use crate::kernels::cpu::Kernels;
use crate::kernels::cpu::host::{Converters, Host};
use crate::kernels::matrix::storage::{Sink, Source};
use crate::kernels::matrix::{Input, Output, Task};
use crate::model::dialect::{Dialect, Layer};
use crate::options::Scales;
use crate::support::error::{Result, bail, error};
use crate::support::float_mode::with_ieee_floats;

/// The number of [`Encoder::part_lens`].
pub const PARTS: usize = Role::ALL.len();

/// The settings for encoding or decoding one matrix on the CPU. The result is the same as with a plan.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Encoder<'a> {
    /// The format to write.
    pub format: Format,
    /// BF16, F16 or F32.
    pub dtype: Dtype,
    /// The number of rows, and their width.
    pub shape: [usize; 2],
    /// The layout to write. The default is the first of comfy, compressed-tensors and ggml that supports the format.
    pub dialect: Option<Dialect>,
    /// How scales are chosen below 8 bits.
    pub scales: Scales,
    /// For each column, the mean square of the inputs that it multiplies, in any unit.
    pub importance: Option<&'a [f32]>,
    /// The maximum number of threads, including the calling thread.
    pub threads: usize,
}

impl Encoder<'_> {
    /// Creates an encoder that runs on the calling thread and searches for scales.
    pub fn new(format: Format, dtype: Dtype, shape: [usize; 2]) -> Self {
        Self { format, dtype, shape, dialect: None, scales: Scales::Search, importance: None, threads: 1 }
    }

    /// Returns the sizes in bytes of the codes, block scales, row scales, tensor scale and codebook. A part that the
    /// format does not have is 0.
    pub fn part_lens(&self) -> Result<[usize; PARTS]> {
        self.target().map(|(packing, _)| packing.all_lens().0)
    }

    /// Encodes row-major `values`. Each of `parts` must be at least as long as [`Self::part_lens`] says. Trailing empty
    /// parts may be omitted.
    pub fn encode(&self, values: &[u8], parts: &mut [&mut [u8]]) -> Result<()> {
        let ((packing, is_reciprocal), source) = (self.target()?, self.floats(values)?);
        let (mut sinks, mut parts) = (Planes::<Sink>::default(), parts.iter_mut());
        for (role, len) in Role::ALL.into_iter().zip(packing.all_lens().0) {
            let part = parts.next().map_or(&mut [][..], |part| part);
            let too_short = || error!(InvalidArgument, "part {} needs {len} bytes", role as usize);
            sinks[role] = Sink::Bytes(part.get_mut(..len).ok_or_else(too_short)?);
        }
        if packing.rows == 0 {
            return Ok(());
        }

        let host = self.host();
        let planes = Planes::default().with(Role::Codes, Source::of_bytes(values));
        let input = Input::new(source, planes);
        let mut encoding = Encoding {
            search: self.scales == Scales::Search,
            ..Encoding::between(source.scheme, &packing, is_reciprocal)
        };
        if self.dialect.is_none_or(|dialect| dialect == Dialect::Comfy) {
            encoding = encoding.for_f16_scales();
        }
        if packing.scheme.family.has_tensor_scale() {
            let amax = packing.scheme.check_amax(host.amax(&[input], false, &mut |_| Ok(()))?[0])?;
            encoding.tensor_scale = with_ieee_floats(|| encoding.scale_for(amax));
            let stored =
                if is_reciprocal { with_ieee_floats(|| encoding.tensor_scale.recip()) } else { encoding.tensor_scale };
            std::mem::take(&mut sinks[Role::TensorScale]).write(&stored.to_le_bytes())?;
        }
        let feedback = self.checked_importance()?.map(|importance| {
            with_ieee_floats(|| host.kernels.feedback(&Moment::diagonal(importance), packing.scheme))
        });
        let output = Output { packing, encoding, planes: sinks, row_amax: None, feedback: feedback.as_ref() };
        host.encode(&Converters::default(), &mut [Task { input, output }], &mut |_| Ok(()))
    }

    /// The inverse of [`Self::encode`]: fills row-major `values`, which are of [`Self::dtype`]. In the ggml dialect the
    /// tensor scale may be omitted, because ggml's own NVFP4 has none.
    pub fn decode(&self, parts: &[&[u8]], values: &mut [u8]) -> Result<()> {
        let ((stored, is_reciprocal), floats) = (self.target()?, self.floats(values)?);
        let (mut planes, mut tensor_scale) = (Planes::<Source>::default(), 1.0);
        for (role, len) in Role::ALL.into_iter().zip(stored.all_lens().0).filter(|&(_, len)| len > 0) {
            let part = parts.get(role as usize).copied().unwrap_or_default();
            let part = match part.get(..len) {
                Some(part) => part,
                None if role == Role::TensorScale && part.is_empty() && is_inline(&stored) => continue,
                None => bail!(InvalidArgument, "part {} needs {len} bytes", role as usize),
            };
            match role {
                Role::TensorScale => tensor_scale = Element::F32.read(part, 0, false),
                _ => planes[role] = Source::of_bytes(part),
            }
        }
        if stored.rows == 0 {
            return Ok(());
        }
        if is_reciprocal {
            tensor_scale = with_ieee_floats(|| tensor_scale.recip());
        }
        let input = Input { tensor_scale, ..Input::new(self.as_decoded(stored), planes) };
        let planes = Planes::default().with(Role::Codes, Sink::Bytes(values));
        let output =
            Output { packing: floats, encoding: Encoding::of(&floats), planes, row_amax: None, feedback: None };
        self.host().encode(&Converters::default(), &mut [Task { input, output }], &mut |_| Ok(()))
    }

    /// MXFP4 and NVFP4 with their scales among the codes are decoded as ggml's block types of the same name.
    fn as_decoded(&self, stored: Packing) -> Packing {
        let size = BlockSize::all().find(|size| is_inline(&stored) && size.name == self.format.name());
        size.and_then(BlockSize::decodable).map_or(stored, |block_type| {
            let scheme = Scheme { element: Element::I8, family: Family::Ggml(block_type), rotation: 1 };
            Packing { scheme, layout: Layout::PLAIN, ..stored }
        })
    }

    fn host(&self) -> Host {
        Host { kernels: Kernels::best(), threads: self.threads.max(1) }
    }

    /// The unquantized matrix, which `values` must hold exactly.
    fn floats(&self, values: &[u8]) -> Result<Packing> {
        let [rows, width] = self.shape;
        let floats = Packing { scheme: Scheme::plain(self.element()?), layout: Layout::PLAIN, rows, width };
        if values.len() != rows * floats.row_bytes() {
            bail!(InvalidArgument, "the values have {} bytes, and need {}", values.len(), rows * floats.row_bytes());
        }
        Ok(floats)
    }

    fn element(&self) -> Result<Element> {
        Element::of_float(self.dtype)
            .ok_or_else(|| error!(InvalidArgument, "the values are {}, not BF16, F16 or F32", self.dtype))
    }

    /// The stored matrix, and whether its tensor scale is a divisor.
    fn target(&self) -> Result<(Packing, bool)> {
        const LARGEST_MATRIX: usize = 1 << 46;
        let (format, [rows, width]) = (self.format, self.shape);
        self.element()?;
        if width == 0 || rows.max(1).checked_mul(width).is_none_or(|count| count > LARGEST_MATRIX) {
            bail!(InvalidArgument, "a matrix cannot have {rows} rows of {width} values");
        }
        if format.needs_profile() {
            bail!(
                Unsupported,
                "{format} needs a profile and extra tensors, so it cannot be encoded or decoded as a single matrix. \
                 Convert a table instead"
            );
        }
        let has_it = |dialect: &Dialect| {
            format.is_float() || dialect.formats().contains(&format) || dialect.has_with_input_scale(format)
        };
        let first = || [Dialect::Comfy, Dialect::CompressedTensors].into_iter().find(has_it).unwrap_or(Dialect::Ggml);
        let dialect = self.dialect.unwrap_or_else(first);
        if !has_it(&dialect) {
            bail!(Unsupported, "the {dialect} dialect does not support {format}");
        }
        let entries = dialect.entries(&Layer::plain("layer.weight", format, &self.shape));
        let entries =
            entries.map_err(|unsupported| error!(Unsupported, "unsupported shape: {}", unsupported.explain(format)))?;
        Ok((entries.packing, entries.reciprocal))
    }

    fn checked_importance(&self) -> Result<Option<&[f32]>> {
        let Some(all) = self.importance else { return Ok(None) };
        // An engine calls this for every few rows, so the loop has no early exit and can be vectorized.
        let check = |is_sound, value: &f32| is_sound & (0.0 <= *value) & (*value <= f32::MAX);
        if !all.iter().fold(all.len() == self.shape[1], check) {
            bail!(InvalidArgument, "the importance must be {} finite values, none of them negative", self.shape[1]);
        }
        Ok(Some(all).filter(|_| !self.format.is_float()))
    }
}

fn is_inline(packing: &Packing) -> bool {
    packing.layout.placement == Placement::Inline
}
