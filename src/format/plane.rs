//! A *plane* is one of the tensors that make up a quantized matrix, such as its codes or scales. [`Role`] says which.

use std::ops::{Index, IndexMut};

use safetensors::Dtype;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    Codes,
    /// A scale for each block of a row, or for each tile.
    BlockScale,
    RowScale,
    TensorScale,
    /// The levels that the codes stand for.
    Codebook,
}

impl Role {
    pub const ALL: [Self; 5] = [Self::Codes, Self::BlockScale, Self::RowScale, Self::TensorScale, Self::Codebook];

    /// Returns whether the plane is split into bands of rows. Otherwise every band reads the whole plane.
    pub fn is_banded(self) -> bool {
        match self {
            Self::Codes | Self::BlockScale | Self::RowScale => true,
            Self::TensorScale | Self::Codebook => false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Plane {
    pub dtype: Dtype,
    pub shape: [usize; 2],
}

impl Plane {
    pub fn byte_len(&self) -> usize {
        self.shape[0] * self.shape[1] * (self.dtype.bitsize() / 8)
    }
}

/// One `T` per [`Role`]. Planes that a format lacks are `None` or empty.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Planes<T>(pub [T; Role::ALL.len()]);

impl<T> Planes<T> {
    pub fn from_fn(each: impl FnMut(Role) -> T) -> Self {
        Self(Role::ALL.map(each))
    }

    pub fn with(mut self, role: Role, value: T) -> Self {
        self[role] = value;
        self
    }
}

impl Planes<Option<Plane>> {
    pub fn and(self, role: Role, dtype: Dtype, shape: [usize; 2]) -> Self {
        self.with(role, Some(Plane { dtype, shape }))
    }
}

impl Planes<usize> {
    pub fn total(&self) -> usize {
        self.0.iter().sum()
    }

    /// Cuts `bytes` into planes of these lengths.
    pub fn carve<'a>(&self, mut bytes: &'a mut [u8]) -> Planes<&'a mut [u8]> {
        Planes::from_fn(|role| bytes.split_off_mut(..self[role]).expect("the buffer holds all planes"))
    }
}

impl<'a> Planes<&'a mut [u8]> {
    pub fn reborrow(&mut self) -> Planes<&mut [u8]> {
        Planes(self.0.each_mut().map(|plane| &mut **plane))
    }

    pub fn freeze(self) -> Planes<&'a [u8]> {
        Planes(self.0.map(|plane| &*plane))
    }
}

impl<T> Index<Role> for Planes<T> {
    type Output = T;

    #[inline]
    fn index(&self, role: Role) -> &T {
        &self.0[role as usize]
    }
}

impl<T> IndexMut<Role> for Planes<T> {
    #[inline]
    fn index_mut(&mut self, role: Role) -> &mut T {
        &mut self.0[role as usize]
    }
}
