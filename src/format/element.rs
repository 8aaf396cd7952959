//! Single values: F32 to a code and back.

use half::{bf16, f16};
use safetensors::Dtype;

/// The type of one stored value. The numbers are shared with the CUDA kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Element {
    Bf16 = 0,
    F16 = 1,
    F32 = 2,
    E4m3 = 3,
    E5m2 = 4,
    I8 = 5,
    E2m1 = 6,
    I4 = 7,
}

/// A small float, with subnormals.
#[derive(Clone, Copy)]
pub(crate) struct Minifloat {
    pub mantissa_bits: u32,
    /// The exponent of the smallest normal value.
    pub least_exponent: i32,
    pub sign: u32,
    pub largest: f32,
}

pub(crate) const HALF: Minifloat = Minifloat { mantissa_bits: 10, least_exponent: -14, sign: 0x8000, largest: 65504.0 };
pub(crate) const E4M3: Minifloat = Minifloat { mantissa_bits: 3, least_exponent: -6, sign: 0x80, largest: 448.0 };
pub(crate) const E5M2: Minifloat = Minifloat { mantissa_bits: 2, least_exponent: -14, sign: 0x80, largest: 57344.0 };
pub(crate) const E2M1: Minifloat = Minifloat { mantissa_bits: 1, least_exponent: 0, sign: 0x8, largest: 6.0 };

/// `2^exponent`, exactly, for exponents from -127 to 127.
#[inline]
pub(crate) const fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(if exponent == -127 { 1 << 22 } else { ((exponent + 127) as u32) << 23 })
}

impl Minifloat {
    /// Rounds to nearest, ties to even. Saturates, and keeps the sign of zero.
    pub fn encode(self, value: f32) -> u32 {
        let magnitude = value.abs().min(self.largest);
        let exponent = ((magnitude.to_bits() >> 23) as i32 - 127).max(self.least_exponent);
        let step = power_of_two(exponent - self.mantissa_bits as i32);
        // The count of steps includes the leading one, which carries into the exponent field.
        let steps = (magnitude / step).round_ties_even() as u32;
        let code = (((exponent - self.least_exponent) as u32) << self.mantissa_bits) + steps;
        if value.is_sign_negative() { code | self.sign } else { code }
    }

    /// Codes beyond the largest finite value decode to NaN.
    pub fn decode(self, code: u32) -> f32 {
        let unsigned = code & (self.sign - 1);
        let binade = (unsigned >> self.mantissa_bits).saturating_sub(1);
        let steps = unsigned - (binade << self.mantissa_bits);
        let magnitude = steps as f32 * power_of_two(binade as i32 + self.least_exponent - self.mantissa_bits as i32);
        match magnitude {
            _ if magnitude > self.largest => f32::NAN,
            _ if code & self.sign != 0 => -magnitude,
            _ => magnitude,
        }
    }
}

/// The value of an E8M0 scale byte.
#[inline]
pub(crate) fn decode_e8m0(byte: u8) -> f32 {
    if byte == 255 { f32::NAN } else { power_of_two(i32::from(byte) - 127) }
}

impl Element {
    /// The element of a BF16, F16 or F32 tensor.
    pub fn of_float(dtype: Dtype) -> Option<Self> {
        [Self::Bf16, Self::F16, Self::F32].into_iter().find(|element| element.dtype() == dtype)
    }

    /// The element of an FP8 tensor.
    pub fn of_fp8(dtype: Dtype) -> Option<Self> {
        [Self::E4m3, Self::E5m2].into_iter().find(|element| element.dtype() == dtype)
    }

    /// The dtype of a tensor of these codes.
    pub fn dtype(self) -> Dtype {
        match self {
            Self::Bf16 => Dtype::BF16,
            Self::F16 => Dtype::F16,
            Self::F32 => Dtype::F32,
            Self::E4m3 => Dtype::F8_E4M3,
            Self::E5m2 => Dtype::F8_E5M2,
            Self::I8 | Self::I4 => Dtype::I8,
            Self::E2m1 => Dtype::U8,
        }
    }

    #[inline]
    pub const fn bits(self) -> usize {
        match self {
            Self::F32 => 32,
            Self::Bf16 | Self::F16 => 16,
            Self::E4m3 | Self::E5m2 | Self::I8 => 8,
            Self::E2m1 | Self::I4 => 4,
        }
    }

    /// Returns the size of `count` codes in bytes.
    #[inline]
    pub const fn bytes(self, count: usize) -> usize {
        if self.bits() == 4 { count / 2 } else { count * (self.bits() / 8) }
    }

    /// The largest value that is written.
    #[inline]
    pub fn largest(self) -> f32 {
        match self {
            Self::Bf16 => bf16::MAX.to_f32(),
            Self::F16 => 65504.0,
            Self::F32 => f32::MAX,
            Self::E4m3 => E4M3.largest,
            Self::E5m2 => E5M2.largest,
            Self::E2m1 => E2M1.largest,
            Self::I8 => 127.0,
            Self::I4 => 7.0,
        }
    }

    /// The nearest code. Quantized elements saturate; floats overflow to infinity.
    pub fn encode(self, value: f32) -> u32 {
        let integer = || value.round_ties_even().clamp(-self.largest(), self.largest()) as i32 as u32;
        match self {
            Self::Bf16 => bf16::from_f32(value).to_bits().into(),
            Self::F16 => f16::from_f32(value).to_bits().into(),
            Self::F32 => value.to_bits(),
            Self::E4m3 => E4M3.encode(value),
            Self::E5m2 => E5M2.encode(value),
            Self::E2m1 => E2M1.encode(value),
            Self::I8 => integer() & 0xff,
            Self::I4 => integer() & 0xf,
        }
    }

    /// The exact value of a code.
    pub fn decode(self, code: u32) -> f32 {
        match self {
            Self::Bf16 => f32::from_bits(code << 16),
            Self::F16 => f16::from_bits(code as u16).to_f32(),
            Self::F32 => f32::from_bits(code),
            Self::E4m3 => E4M3.decode(code),
            Self::E5m2 => E5M2.decode(code),
            Self::E2m1 => E2M1.decode(code),
            Self::I8 => f32::from(code as i8),
            Self::I4 => f32::from((code << 4) as i8 >> 4),
        }
    }

    /// The value at `index` of packed, little-endian codes.
    pub fn read(self, codes: &[u8], index: usize, even_high: bool) -> f32 {
        let mut code = [0; 4];
        match self.bytes(1) {
            0 => code[0] = codes[index / 2] >> nibble_shift(index, even_high) & 0xf,
            size => code[..size].copy_from_slice(&codes[index * size..][..size]),
        }
        self.decode(u32::from_le_bytes(code))
    }

    /// Stores `code` at `index` of packed, little-endian codes.
    pub fn write(self, codes: &mut [u8], index: usize, even_high: bool, code: u32) {
        match self.bytes(1) {
            0 => {
                let shift = nibble_shift(index, even_high);
                codes[index / 2] = codes[index / 2] & !(0xf << shift) | (code as u8) << shift;
            }
            size => codes[index * size..][..size].copy_from_slice(&code.to_le_bytes()[..size]),
        }
    }

    /// Every value of a buffer of plain floats.
    pub fn read_all(self, bytes: &[u8]) -> impl Iterator<Item = f32> {
        (0..bytes.len() / self.bytes(1)).map(move |index| self.read(bytes, index, false))
    }
}

fn nibble_shift(index: usize, even_high: bool) -> u32 {
    if index.is_multiple_of(2) == even_high { 4 } else { 0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn e2m1_has_the_published_magnitudes() {
        let values: Vec<_> = (0..8).map(|code| E2M1.decode(code)).collect();
        assert_eq!(values, [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]);
    }

    #[test]
    fn minifloats_round_to_nearest_even_and_saturate() {
        for float in [E4M3, E5M2, E2M1] {
            let last = float.encode(float.largest);
            for code in 0..last {
                let middle = (float.decode(code) + float.decode(code + 1)) / 2.0;
                assert_eq!(float.encode(middle.next_down()), code);
                assert_eq!(float.encode(middle), code + code % 2);
                assert_eq!(float.encode(-middle.next_up()), (code + 1) | float.sign);
            }
            assert_eq!(float.encode(f32::MAX), last);
            assert_eq!(float.encode(-0.0), float.sign);
        }
    }
}
