//! The table of ggml's block types.

use super::levels::{self, LevelSet};

/// The types that are decoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum BlockType {
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q2K,
    Q3K,
    Q4K,
    Q5K,
    Q6K,
    Iq4Nl,
    Iq4Xs,
    Mxfp4,
    Nvfp4,
}

/// The ID and block size of a ggml type, which is enough to locate and copy a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BlockSize {
    /// The `ggml_type` ID.
    pub number: u32,
    pub name: &'static str,
    pub values: usize,
    pub bytes: usize,
}

/// A subset of each code's bits. In each span of `group` bytes, the lowest `bits` bits of the bytes belong to the first
/// `group` codes, the next bits to the next `group` codes, and so on.
#[derive(Clone, Copy)]
pub(super) struct BitPlane {
    /// The plane's byte offset in the block.
    pub start: usize,
    pub bits: usize,
    pub group: usize,
}

/// The integer that a code stands for.
#[derive(Clone, Copy)]
pub(super) enum Levels {
    /// The code minus this bias, as a signed byte.
    Biased(u8),
    Table(&'static [i8; 16]),
}

pub(super) struct Row {
    pub size: BlockSize,
    /// The values that share a scale.
    pub run: usize,
    /// The low bits of the codes, and the others if there are any.
    pub planes: (BitPlane, Option<BitPlane>),
    pub levels: Levels,
}

const IQ4: Levels = Levels::Table(&levels::IQ4);
const TWICE_E2M1: Levels = Levels::Table(&[0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]);

const fn size(number: u32, name: &'static str, values: usize, bytes: usize) -> BlockSize {
    BlockSize { number, name, values, bytes }
}

/// The types that are only copied.
const OPAQUE: [BlockSize; 11] = [
    size(15, "q8_k", 256, 292),
    size(16, "iq2_xxs", 256, 66),
    size(17, "iq2_xs", 256, 74),
    size(18, "iq3_xxs", 256, 98),
    size(19, "iq1_s", 256, 50),
    size(21, "iq3_s", 256, 110),
    size(22, "iq2_s", 256, 82),
    size(29, "iq1_m", 256, 56),
    size(34, "tq1_0", 256, 54),
    size(35, "tq2_0", 256, 66),
    size(41, "q1_0", 128, 18),
];

impl BlockSize {
    pub fn all() -> impl Iterator<Item = Self> {
        BlockType::ALL.into_iter().map(BlockType::size).chain(OPAQUE)
    }

    pub fn decodable(self) -> Option<BlockType> {
        BlockType::ALL.into_iter().find(|block_type| block_type.size() == self)
    }
}

/// Runs `$body` with `$name` as a constant, so that its loops are compiled for each type.
macro_rules! with_constant_type {
    ($value:expr, $name:ident => $body:expr) => {
        with_constant_type!($value, $name => $body; Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2K Q3K Q4K Q5K Q6K Iq4Nl Iq4Xs Mxfp4 Nvfp4)
    };
    ($value:expr, $name:ident => $body:expr; $($variant:ident)*) => {
        match $value {$(
            BlockType::$variant => {
                let $name = BlockType::$variant;
                $body
            }
        )*}
    };
}

pub(super) use with_constant_type;

impl BlockType {
    #[rustfmt::skip]
    const ALL: [Self; 14] = [
        Self::Q4_0, Self::Q4_1, Self::Q5_0, Self::Q5_1, Self::Q8_0, Self::Q2K, Self::Q3K,
        Self::Q4K, Self::Q5K, Self::Q6K, Self::Iq4Nl, Self::Iq4Xs, Self::Mxfp4, Self::Nvfp4,
    ];

    #[rustfmt::skip]
    #[inline(always)]
    pub(super) fn row(self) -> Row {
        use Levels::Biased;
        // Each plane is its start, its bits and its group.
        #[inline(always)]
        fn row(size: BlockSize, run: usize, planes: &[(usize, usize, usize)], levels: Levels) -> Row {
            let plane = |&(start, bits, group): &(usize, usize, usize)| BitPlane { start, bits, group };
            Row { size, run, planes: (plane(&planes[0]), planes.get(1).map(plane)), levels }
        }
        match self {
            Self::Q4_0  => row(size(2,  "q4_0",   32,  18),  32, &[(2, 4, 16)],               Biased(8)),
            Self::Q4_1  => row(size(3,  "q4_1",   32,  20),  32, &[(4, 4, 16)],               Biased(0)),
            Self::Q5_0  => row(size(6,  "q5_0",   32,  22),  32, &[(6, 4, 16), (2, 1, 1)],    Biased(16)),
            Self::Q5_1  => row(size(7,  "q5_1",   32,  24),  32, &[(8, 4, 16), (4, 1, 1)],    Biased(0)),
            Self::Q8_0  => row(size(8,  "q8_0",   32,  34),  32, &[(2, 8, 32)],               Biased(0)),
            Self::Q2K   => row(size(10, "q2_k",   256, 84),  16, &[(16, 2, 32)],              Biased(0)),
            Self::Q3K   => row(size(11, "q3_k",   256, 110), 16, &[(32, 2, 32), (0, 1, 32)],  Biased(4)),
            Self::Q4K   => row(size(12, "q4_k",   256, 144), 32, &[(16, 4, 32)],              Biased(0)),
            Self::Q5K   => row(size(13, "q5_k",   256, 176), 32, &[(48, 4, 32), (16, 1, 32)], Biased(0)),
            Self::Q6K   => row(size(14, "q6_k",   256, 210), 16, &[(0, 4, 64), (128, 2, 32)], Biased(32)),
            Self::Iq4Nl => row(size(20, "iq4_nl", 32,  18),  32, &[(2, 4, 16)],               IQ4),
            Self::Iq4Xs => row(size(23, "iq4_xs", 256, 136), 32, &[(8, 4, 16)],               IQ4),
            Self::Mxfp4 => row(size(39, "mxfp4",  32,  17),  32, &[(1, 4, 16)],               TWICE_E2M1),
            Self::Nvfp4 => row(size(40, "nvfp4",  64,  36),  16, &[(4, 4, 8)],                TWICE_E2M1),
        }
    }

    #[inline(always)]
    pub fn size(self) -> BlockSize {
        self.row().size
    }

    /// Returns the number of bits in a code.
    #[inline(always)]
    pub fn bits(self) -> usize {
        let (low, high) = self.row().planes;
        low.bits + high.map_or(0, |high| high.bits)
    }

    /// Returns the number of runs in a block.
    #[inline(always)]
    pub(super) fn runs(self) -> usize {
        self.size().values / self.row().run
    }

    #[inline(always)]
    pub(super) fn has_offsets(self) -> bool {
        matches!(self, Self::Q4_1 | Self::Q5_1 | Self::Q2K | Self::Q4K | Self::Q5K)
    }

    /// Returns the levels that the encoder writes.
    #[inline(always)]
    pub fn levels(self) -> LevelSet {
        match self.row().levels {
            // -128 is excluded because some of ggml's matmul kernels negate levels.
            Levels::Biased(_) if self == Self::Q8_0 => LevelSet::Integers(-127.0, 127.0),
            Levels::Biased(bias) => {
                LevelSet::Integers(-f32::from(bias), ((1 << self.bits()) - 1 - i32::from(bias)) as f32)
            }
            Levels::Table(_) if matches!(self, Self::Iq4Nl | Self::Iq4Xs) => LevelSet::Iq4,
            Levels::Table(_) => unreachable!("{self:?} is encoded by its own family"),
        }
    }

    /// Below this magnitude, every scale fits F16.
    #[inline(always)]
    pub fn largest_value(self) -> f32 {
        // These two store a block's minimum itself.
        if matches!(self, Self::Q4_1 | Self::Q5_1) { 65_504.0 } else { 131_072.0 }
    }
}
