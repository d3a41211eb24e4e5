//! What a GGUF file says before its tensors' bytes: its metadata, and where each tensor lies.

use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};
use tensor_core::{DType, Quantization};

use super::damaged;
use super::tensor_type::TensorType;
use crate::fields::Fields;

pub const MAGIC: [u8; 4] = *b"GGUF";
/// With a vocabulary of 262,144 tokens and its merges, a header has 16 MB and 1.3 million values.
pub const MAX_BYTES: u64 = 128 << 20;
const MAX_VALUES: u64 = 1 << 22;
const MAX_KEYS_OR_TENSORS: u64 = 1 << 16;
const MAX_NAME_BYTES: usize = 256;
const MAX_DIMS: u32 = 4;
const DEFAULT_ALIGNMENT: u32 = 32;

const F32: u32 = 6;
const ARRAY: u32 = 9;

pub struct Header {
    pub metadata: Fields,
    pub tensors: Vec<TensorInfo>,
    /// All of it, as the file has it.
    pub bytes: Vec<u8>,
}

pub struct TensorInfo {
    pub name: String,
    /// Row-major. If it is quantized, the last size is the bytes of a row.
    pub shape: Vec<usize>,
    pub dtype: DType,
    pub format: Option<Quantization>,
    /// From the start of the file's data.
    pub offset: u64,
    bytes: u64,
}

impl Header {
    /// Reads it from the start of a file of `size` bytes, and no further.
    pub fn read(file: impl Read, size: u64) -> Result<Self> {
        let mut reader = Reader { file, size, bytes: Vec::new(), values: 0 };
        reader.check_version()?;
        // The least that a tensor's description and a key with its value take.
        let tensor_count = reader.count(24)?;
        let key_count = reader.count(13)?;
        ensure!(tensor_count.max(key_count) <= MAX_KEYS_OR_TENSORS, too_large());

        let mut metadata = Map::new();
        for _ in 0..key_count {
            let key = reader.name()?;
            let value = reader.entry().with_context(|| format!("the key {key}"))?;
            if metadata.insert(key.clone(), value).is_some() {
                return Err(damaged(format_args!("it has the key {key} twice")));
            }
        }
        let mut tensors = Vec::new();
        for _ in 0..tensor_count {
            let name = reader.name()?;
            tensors.push(reader.tensor(&name).with_context(|| format!("the tensor {name}"))?);
        }
        Ok(Self { metadata: metadata.into(), tensors, bytes: reader.bytes })
    }

    /// Where the tensors' bytes start, once a file of `size` bytes is known to hold them all.
    pub fn data_start(&self, size: u64) -> Result<u64> {
        let alignment = self.metadata.get("general.alignment")?.unwrap_or(DEFAULT_ALIGNMENT);
        if !alignment.is_power_of_two() {
            return Err(damaged(format_args!("its alignment, {alignment}, is no power of two")));
        }
        let start = (self.bytes.len() as u64).next_multiple_of(alignment.into());
        let mut in_order = Vec::from_iter(&self.tensors);
        in_order.sort_by_key(|tensor| tensor.offset);
        let mut end = 0;
        for TensorInfo { name, offset, bytes, .. } in in_order {
            if *offset < end || !offset.is_multiple_of(alignment.into()) {
                return Err(damaged(format_args!("the tensor {name} cannot start at {offset}")));
            }
            end = offset.saturating_add(*bytes);
        }
        let needed = start.saturating_add(end);
        ensure!(self.tensors.is_empty() || needed <= size, cut_short(size, needed));
        Ok(start)
    }
}

fn cut_short(size: u64, needed: u64) -> String {
    format!("it is cut short, at {size} of at least {needed} bytes; fetch it again")
}

pub fn too_large() -> String {
    format!(
        "its header is past the limit of {} MiB, {MAX_VALUES} values, or {MAX_KEYS_OR_TENSORS} \
         keys or tensors; if it is damaged, fetch it again",
        MAX_BYTES >> 20
    )
}

struct Reader<R> {
    file: R,
    size: u64,
    /// What has been read.
    bytes: Vec<u8>,
    /// How many values the arrays have had.
    values: u64,
}

impl<R: Read> Reader<R> {
    fn check_room(&self, len: u64) -> Result<()> {
        let needed = (self.bytes.len() as u64).saturating_add(len);
        ensure!(needed <= self.size, cut_short(self.size, needed));
        ensure!(needed <= MAX_BYTES, too_large());
        Ok(())
    }

    fn take(&mut self, len: u64) -> Result<&[u8]> {
        self.check_room(len)?;
        let start = self.bytes.len();
        self.bytes.resize(start + len as usize, 0);
        self.file.read_exact(&mut self.bytes[start..])?;
        Ok(&self.bytes[start..])
    }

    fn fixed<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.take(N as u64)?.try_into()?)
    }

    fn u32(&mut self) -> Result<u32> {
        self.fixed().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.fixed().map(u64::from_le_bytes)
    }

    /// A count of things that take at least `each` bytes, if the file has room for them.
    fn count(&mut self, each: u64) -> Result<u64> {
        let count = self.u64()?;
        self.check_room(count.saturating_mul(each))?;
        Ok(count)
    }

    fn string(&mut self) -> Result<String> {
        let len = self.u64()?;
        Ok(String::from_utf8_lossy(self.take(len)?).into_owned())
    }

    /// The name of a key or a tensor, which errors may then hold as it is.
    fn name(&mut self) -> Result<String> {
        let at = self.bytes.len();
        let name = self.string()?;
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) || name.contains(char::is_control) {
            return Err(damaged(format_args!("what it has at byte {at} is no name")));
        }
        Ok(name)
    }

    fn check_version(&mut self) -> Result<()> {
        match &self.fixed()? {
            &MAGIC => {}
            b"vers" => bail!("it is a Git LFS pointer; run `git lfs pull`"),
            _ => bail!("it does not start as a GGUF file does; fetch it again"),
        }
        match self.u32()? {
            2 | 3 => Ok(()),
            version if (1..=3).contains(&version.swap_bytes()) => {
                bail!("it is big-endian, which is not supported; give a little-endian file")
            }
            version => bail!("it is of GGUF version {version}; give a file of version 2 or 3"),
        }
    }

    /// The value of a key, after its type.
    fn entry(&mut self) -> Result<Value> {
        match self.u32()? {
            ARRAY => {
                let kind = self.u32()?;
                let count = self.count(1)?;
                self.values += count;
                ensure!(self.values <= MAX_VALUES, too_large());
                (0..count).map(|_| self.scalar(kind)).collect()
            }
            // Through its digits, a setting of 0.95 stays that, and is not 0.949999988.
            F32 => Ok(f32::from_le_bytes(self.fixed()?).to_string().parse::<f64>()?.into()),
            kind => self.scalar(kind),
        }
    }

    fn scalar(&mut self, kind: u32) -> Result<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.fixed()?).into(),
            1 => i8::from_le_bytes(self.fixed()?).into(),
            2 => u16::from_le_bytes(self.fixed()?).into(),
            3 => i16::from_le_bytes(self.fixed()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.fixed()?).into(),
            F32 => f32::from_le_bytes(self.fixed()?).into(),
            7 => (self.fixed()? != [0]).into(),
            8 => self.string()?.into(),
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.fixed()?).into(),
            12 => f64::from_le_bytes(self.fixed()?).into(),
            // As in llama.cpp, an array holds no arrays.
            _ => return Err(damaged(format_args!("{kind} is no type for its value"))),
        })
    }

    fn tensor(&mut self, name: &str) -> Result<TensorInfo> {
        let rank = self.u32()?;
        if !(1..=MAX_DIMS).contains(&rank) {
            return Err(damaged(format_args!("it has {rank} dimensions")));
        }
        // The file has the size of a row first.
        let mut dims = (0..rank).map(|_| self.u64()).collect::<Result<Vec<_>>>()?;
        let (dtype, format) = match TensorType::of(self.u32()?)? {
            TensorType::Float(dtype) => (dtype, None),
            TensorType::Blocks(format) => {
                let (row, block) = (dims[0], format.block_len() as u64);
                if !row.is_multiple_of(block) {
                    return Err(damaged(format_args!(
                        "a row of {row} is no whole {format} blocks"
                    )));
                }
                dims[0] = (row / block).saturating_mul(format.block_bytes() as u64);
                (DType::U8, Some(format))
            }
        };
        let bytes = dims.iter().try_fold(dtype.size() as u64, |bytes, dim| bytes.checked_mul(*dim));
        let shape = dims.iter().rev().map(|dim| usize::try_from(*dim).ok()).collect();
        let (Some(bytes @ 1..), Some(shape)) = (bytes, shape) else {
            return Err(damaged(format_args!("its sizes are {dims:?}")));
        };
        Ok(TensorInfo { name: name.into(), shape, dtype, format, offset: self.u64()?, bytes })
    }
}
