//! Reads and checks a header. Each size is compared with the file and with a limit before anything is allocated.

use std::fs::File;
use std::io::{BufReader, Read, Seek};
use std::path::Path;

use safetensors::Dtype;

use super::{ALIGNMENT, ARRAY, Header, MAGIC, PLAIN_TYPES, Pairs, STRING, Stored};
use crate::container::model_file::{MAX_TENSORS, check_places, cut_off, mistaken_for, open_regular};
use crate::format::BlockSize;
use crate::support::error::{Result, bail, error};
use crate::support::shared_file::SharedFile;
use crate::support::text::MAX_JSON_BYTES;
use crate::table::{MAX_DIMENSIONS, TensorInfo};

const MAX_HEADER_BYTES: u64 = MAX_JSON_BYTES as u64;
const MAX_PAIRS: u64 = 100_000;
const MAX_NAME_BYTES: u64 = 65_535;
const MAX_ALIGNMENT: u32 = 1 << 20;
const MAX_DEPTH: usize = 8;
/// The size of each value type in bytes. For strings and arrays, this is the minimum size.
const VALUE_BYTES: [u64; 13] = [1, 1, 2, 2, 4, 4, 4, 1, 8, 12, 8, 8, 8];

/// Opens a model's `number`th file. For a later part of a split model, `of_model` is the metadata of the first part.
pub(super) fn open(path: &Path, number: usize, of_model: Option<&Pairs>) -> Result<(SharedFile, Header)> {
    let (file, file_len, start) = open_regular(path, number)?;
    let read = || {
        if !start.starts_with(MAGIC) {
            let is_safetensors = start.get(8) == Some(&b'{');
            let other =
                if is_safetensors { "a safetensors file. Rename it to *.safetensors" } else { "not a GGUF file" };
            bail!(InvalidFile, "this is {}", mistaken_for(&start, "GGUF").as_deref().unwrap_or(other));
        }
        // On Windows, a read at a position moves the cursor.
        let own = file.with_file(File::try_clone).and_then(|mut own| own.rewind().map(|()| own));
        let bytes = BufReader::new(own.map_err(|cause| error!(Io, "cannot read the file: {cause}"))?);
        Reader { bytes, position: 0, file_len, number }.header(of_model)
    };
    let header = read().map_err(|failure| failure.within(path.display()))?;
    Ok((file, header))
}

struct Reader {
    bytes: BufReader<File>,
    position: u64,
    file_len: u64,
    number: usize,
}

impl Reader {
    fn header(mut self, of_model: Option<&Pairs>) -> Result<Header> {
        self.fixed::<4>()?;
        match self.u32()? {
            2 | 3 => {}
            swapped if swapped.swap_bytes() <= 3 && swapped > 0 => {
                bail!(Unsupported, "big-endian GGUF is not supported")
            }
            version => bail!(Unsupported, "GGUF version {version} is not supported. Use a file of version 2 or 3"),
        }
        let (tensor_count, pair_count) = (self.u64()?, self.u64()?);
        for (count, limit, what) in [(tensor_count, MAX_TENSORS as u64, "tensors"), (pair_count, MAX_PAIRS, "keys")] {
            if count > limit {
                bail!(InvalidFile, "the header declares {count} {what}, but the limit is {limit}");
            }
        }
        let pairs = self.pairs(pair_count)?;
        let mut tensors =
            (0..tensor_count).map(|_| self.tensor(of_model.unwrap_or(&pairs))).collect::<Result<Vec<_>>>()?;
        let data_start = self.position.next_multiple_of(pairs.alignment());
        tensors.iter_mut().for_each(|tensor| tensor.offset = tensor.offset.saturating_add(data_start));
        tensors.sort_by_key(|tensor| tensor.offset);
        check_places(tensors.iter().map(|tensor| (&tensor.info, tensor.offset)), self.file_len)?;
        Ok(Header { tensors, pairs })
    }

    fn pairs(&mut self, count: u64) -> Result<Pairs> {
        let mut pairs = Pairs::default();
        for _ in 0..count {
            let (key, mut value) = (self.name()?, Vec::new());
            let mut read = || {
                let value_type = u32::from_le_bytes(self.copy_fixed(&mut value)?);
                self.copy_values(value_type, 1, 0, &mut value)
            };
            read().map_err(|failure| failure.within(format_args!("at the key '{key:.200}'")))?;
            if pairs.0.insert(key.clone(), value).is_some() {
                bail!(InvalidFile, "the metadata key '{key:.200}' appears twice");
            }
        }
        let is_valid = |alignment: u32| alignment.is_power_of_two() && alignment <= MAX_ALIGNMENT;
        if pairs.0.contains_key(ALIGNMENT) && !pairs.count(ALIGNMENT).is_some_and(is_valid) {
            bail!(InvalidFile, "{ALIGNMENT} must be a power of two up to {MAX_ALIGNMENT}");
        }
        Ok(pairs)
    }

    fn copy_values(&mut self, value_type: u32, count: u64, depth: usize, out: &mut Vec<u8>) -> Result<()> {
        let Some(size) = VALUE_BYTES.get(value_type as usize) else {
            bail!(InvalidFile, "unknown value type {value_type}");
        };
        if ![STRING, ARRAY].contains(&value_type) {
            return self.copy(count.saturating_mul(*size), out);
        }
        self.require(count.saturating_mul(*size))?;
        if depth > MAX_DEPTH {
            bail!(InvalidFile, "arrays are nested more than {MAX_DEPTH} levels deep");
        }
        for _ in 0..count {
            let item_type = if value_type == ARRAY { u32::from_le_bytes(self.copy_fixed(out)?) } else { 0 };
            let len = u64::from_le_bytes(self.copy_fixed(out)?);
            self.copy_values(item_type, len, depth + 1, out)?;
        }
        Ok(())
    }

    fn tensor(&mut self, pairs: &Pairs) -> Result<Stored> {
        let (name, file) = (self.name()?, self.number);
        let mut read = || {
            let dimensions = self.u32()?;
            if dimensions as usize > MAX_DIMENSIONS {
                bail!(InvalidFile, "{dimensions} dimensions exceed the limit of {MAX_DIMENSIONS}");
            }
            let mut shape = (0..dimensions).map(|_| Ok(self.u64()? as usize)).collect::<Result<Vec<_>>>()?;
            shape.reverse();
            let (number, offset) = (self.u32()?, self.u64()?);
            let own_shape = pairs.original_shape(&name).unwrap_or_else(|| shape.clone());
            let [stored, own] = [&shape, &own_shape].map(|shape| TensorInfo::new(&name, Dtype::U8, shape.clone()));
            if stored?.elements() != own?.elements() {
                bail!(InvalidFile, "shape {shape:?} does not match comfy.gguf.orig_shape {own_shape:?}");
            }
            if let Some(&(_, dtype)) = PLAIN_TYPES.iter().find(|&&(known, _)| known == number) {
                return Ok(Stored { info: TensorInfo::new(&name, dtype, own_shape)?, file, offset, blocks: None });
            }
            let Some(size) = BlockSize::all().find(|size| size.number == number) else {
                bail!(Unsupported, "unknown ggml type {number}. loadquant can neither convert nor copy it");
            };
            match shape.last_mut() {
                Some(width) if width.is_multiple_of(size.values) => *width = *width / size.values * size.bytes,
                _ => bail!(InvalidFile, "the rows of shape {shape:?} are not whole {} blocks", size.name),
            }
            Ok(Stored {
                info: TensorInfo::new(&name, Dtype::U8, shape)?,
                file,
                offset,
                blocks: Some((size, own_shape)),
            })
        };
        read().map_err(|failure| failure.in_tensor(&name))
    }

    fn name(&mut self) -> Result<String> {
        let (len, mut bytes) = (self.u64()?, Vec::new());
        if len > MAX_NAME_BYTES {
            bail!(InvalidFile, "corrupt header: a name has {len} bytes, but the limit is {MAX_NAME_BYTES}");
        }
        self.copy(len, &mut bytes)?;
        String::from_utf8(bytes).map_err(|cause| error!(InvalidFile, "corrupt header: invalid name: {cause}"))
    }

    fn require(&self, len: u64) -> Result<()> {
        match self.position.saturating_add(len) {
            end if end > MAX_HEADER_BYTES => {
                bail!(InvalidFile, "the header needs at least {end} bytes, but the limit is {MAX_HEADER_BYTES}")
            }
            end if end > self.file_len => Err(cut_off(self.file_len, end)),
            _ => Ok(()),
        }
    }

    fn copy(&mut self, len: u64, out: &mut Vec<u8>) -> Result<()> {
        self.require(len)?;
        let start = out.len();
        out.try_reserve(len as usize).map_err(|cause| error!(OutOfMemory, "out of memory for the header: {cause}"))?;
        out.resize(start + len as usize, 0);
        self.position += len;
        self.bytes.read_exact(&mut out[start..]).map_err(|cause| error!(Io, "cannot read the file: {cause}"))
    }

    fn copy_fixed<const LEN: usize>(&mut self, out: &mut Vec<u8>) -> Result<[u8; LEN]> {
        self.copy(LEN as u64, out)?;
        Ok(*out.last_chunk().expect("the bytes were just appended"))
    }

    fn fixed<const LEN: usize>(&mut self) -> Result<[u8; LEN]> {
        self.copy_fixed(&mut Vec::new())
    }

    fn u32(&mut self) -> Result<u32> {
        self.fixed().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.fixed().map(u64::from_le_bytes)
    }
}
