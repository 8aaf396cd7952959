//! Random weights with MiniMax-H3's shapes, for the demo and the benchmark.

use half::{bf16, f16};
use loadquant::Dtype;
use safetensors::SafeTensorError;
use safetensors::tensor::TensorView;

/// The linear layers of one block: name, rows and width.
pub const BLOCK: [(&str, usize, usize); 4] =
    [("attn.qkv_proj", 21504, 5376), ("attn.out_proj", 5376, 7168), ("mlp.fc1", 28672, 5376), ("mlp.fc2", 5376, 14336)];

/// `count` roughly normal BF16 or F16 values, with a trained layer's spread.
pub fn random(dtype: Dtype, count: usize) -> Vec<u8> {
    // A pattern of prime length repeats in no row or block, and is far quicker to make.
    const PERIOD: usize = 1_000_003;
    let mut state = 0x2545_f491_4f6c_dd1d_u64 ^ count as u64;
    let mut next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 40) as f32 / (1 << 24) as f32 - 0.5
    };
    let mut value = || 0.03 * (next() + next() + next() + next() + next() + next());
    let narrow = |value| {
        if dtype == Dtype::F16 { f16::from_f32(value).to_le_bytes() } else { bf16::from_f32(value).to_le_bytes() }
    };
    let pattern: Vec<u8> = (0..PERIOD.min(count)).flat_map(|_| narrow(value())).collect();
    let mut bytes = pattern.repeat(count.div_ceil(PERIOD));
    bytes.truncate(2 * count);
    bytes
}

/// Returns the bytes of a profile for [`BLOCK`]. As in real profiles, the directions explain about a third of the
/// energy.
pub fn profile() -> Result<Vec<u8>, SafeTensorError> {
    const RANK: usize = 32;
    let mut tensors = Vec::new();
    for (name, _, width) in BLOCK {
        let longer = |bytes: &[u8; 2]| f16::from_f32(5.0 * f16::from_le_bytes(*bytes).to_f32()).to_le_bytes();
        let directions = random(Dtype::F16, width * RANK).as_chunks().0.iter().flat_map(longer).collect();
        let parts = [
            ("energy", Dtype::F32, vec![width], 1f32.to_le_bytes().repeat(width)),
            ("directions", Dtype::F16, vec![width, RANK], directions),
            ("amax", Dtype::F32, vec![], 1f32.to_le_bytes().to_vec()),
            ("tokens", Dtype::I64, vec![], 4096i64.to_le_bytes().to_vec()),
        ];
        tensors.extend(parts.map(|(kind, dtype, shape, bytes)| (format!("{kind}/{name}.weight"), dtype, shape, bytes)));
    }
    let views =
        tensors.iter().map(|(name, dtype, shape, bytes)| Ok((name, TensorView::new(*dtype, shape.clone(), bytes)?)));
    let version = [("loadquant.profile".to_owned(), "1".to_owned())];
    safetensors::serialize(views.collect::<Result<Vec<_>, SafeTensorError>>()?, Some(version.into()))
}
