//! A weight that is not on a device yet.

use std::sync::{Arc, OnceLock};
use std::{fmt, io};

use parking_lot::Mutex;
use tensor_compute::Request;
use tensor_ir::{DType, Error, ErrorKind, Meta, Quantization, Result, convert};

type ReadAt = dyn Fn(u64, &mut [u8]) -> io::Result<()> + Send + Sync;

/// A weight that is not on a device yet: its shape, its dtype, and a way to read its bytes.
///
/// Clones share the hashes by which a server's store knows the bytes, so those are computed once.
#[derive(Clone)]
pub struct WeightData(Arc<Inner>);

struct Inner {
    meta: Meta,
    origin: Origin,
    hashes: OnceLock<Vec<[u8; 32]>>,
    /// Its quantized forms, which are kept for their hashes.
    quantized: Mutex<Vec<(Quantization, WeightData)>>,
}

enum Origin {
    Here(Arc<ReadAt>),
    /// If the server is to quantize it: to what, and what it has stored.
    Published(Arc<str>, Option<(Quantization, Meta)>),
}

impl WeightData {
    /// A weight whose row-major, little-endian bytes `read_at` gives, by filling a buffer from an
    /// offset. The bytes must not change. They may be asked for more than once, from any thread,
    /// until the device has the weight.
    pub fn new(
        shape: impl AsRef<[usize]>,
        dtype: DType,
        read_at: impl Fn(u64, &mut [u8]) -> io::Result<()> + Send + Sync + 'static,
    ) -> Result<Self> {
        Ok(Self::of(
            Meta::new(shape.as_ref(), dtype)?,
            Origin::Here(Arc::new(read_at)),
            OnceLock::new(),
        ))
    }

    fn of(meta: Meta, origin: Origin, hashes: OnceLock<Vec<[u8; 32]>>) -> Self {
        Self(Arc::new(Inner { meta, origin, hashes, quantized: Mutex::default() }))
    }

    /// This weight's rows as blocks, which are `u8`. They are made as they are read, so only the
    /// blocks cross a link; those of a published weight are made by its server.
    pub fn quantized(&self, format: Quantization) -> Result<Self> {
        let (blocks, dtype) = (format.blocks_of(self.shape())?, self.dtype());
        convert::quantized(&[], dtype, format)?;
        let mut known = self.0.quantized.lock();
        if let Some((_, data)) = known.iter().find(|(known, _)| *known == format) {
            return Ok(data.clone());
        }
        let data = match &self.0.origin {
            Origin::Published(name, _) => Self::of(
                blocks,
                Origin::Published(name.clone(), Some((format, self.0.meta))),
                self.0.hashes.clone(),
            ),
            Origin::Here(source) => {
                let (source, block, values) =
                    (source.clone(), format.block_bytes(), format.block_len() * dtype.size());
                Self::new(&*blocks.shape, DType::U8, move |offset, out| {
                    let (first, skipped) =
                        (offset / block as u64, (offset % block as u64) as usize);
                    let mut bytes = vec![0; (skipped + out.len()).div_ceil(block) * values];
                    source(first * values as u64, &mut bytes)?;
                    let made =
                        convert::quantized(&bytes, dtype, format).map_err(io::Error::other)?;
                    out.copy_from_slice(&made[skipped..][..out.len()]);
                    Ok(())
                })?
            }
        };
        known.push((format, data.clone()));
        Ok(data)
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.0.meta.shape
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.0.meta.dtype
    }

    /// How many bytes it has.
    pub fn bytes(&self) -> u64 {
        self.0.meta.bytes()
    }

    /// A weight of the checkpoint that a server has published as `name`.
    #[doc(hidden)]
    pub fn published(name: Arc<str>, meta: Meta, hashes: Vec<[u8; 32]>) -> Self {
        Self::of(meta, Origin::Published(name, None), hashes.into())
    }

    /// The name of the published checkpoint that it is of, if this process lacks its bytes.
    #[doc(hidden)]
    pub fn publication(&self) -> Option<&str> {
        match &self.0.origin {
            Origin::Here(_) => None,
            Origin::Published(name, _) => Some(name),
        }
    }

    /// What its blocks hold, and what the server quantizes those to, if it has to.
    #[doc(hidden)]
    pub fn stored(&self) -> (Meta, Option<Quantization>) {
        match self.0.origin {
            Origin::Published(_, Some((format, stored))) => (stored, Some(format)),
            _ => (self.0.meta, None),
        }
    }

    /// The offset and the length of each block that it travels and is stored in.
    #[doc(hidden)]
    pub fn blocks(&self) -> impl Iterator<Item = (u64, u32)> + use<> {
        let total = self.stored().0.bytes();
        let block = move |offset: u64| (offset, (total - offset).min(Request::CHUNK as u64) as u32);
        (0..total).step_by(Request::CHUNK).map(block)
    }

    /// `len` of its bytes, from `offset`.
    #[doc(hidden)]
    pub fn read(&self, offset: u64, len: u32) -> Result<Vec<u8>> {
        let meta = &self.0.meta;
        match &self.0.origin {
            Origin::Here(read_at) => {
                let mut bytes = vec![0; len as usize];
                let failed = |e| Error::new(ErrorKind::Io, format!("cannot read {meta}: {e}"));
                read_at(offset, &mut bytes).map(|()| bytes).map_err(failed)
            }
            Origin::Published(name, _) => Err(Error::invalid(format!(
                "{meta} is of {name:?}, and loads only on a server that publishes that"
            ))),
        }
    }

    /// A hash of its bytes, which is the same wherever those are kept.
    pub fn fingerprint(&self) -> Result<[u8; 32]> {
        Ok(blake3::hash(self.hashes()?.as_flattened()).into())
    }

    /// Each block's BLAKE3 hash.
    #[doc(hidden)]
    pub fn hashes(&self) -> Result<&[[u8; 32]]> {
        if let Some(known) = self.0.hashes.get() {
            return Ok(known);
        }
        let hashes =
            self.blocks().map(|(offset, len)| Ok(blake3::hash(&self.read(offset, len)?).into()));
        let hashes = hashes.collect::<Result<_>>()?;
        Ok(self.0.hashes.get_or_init(|| hashes))
    }
}

impl fmt::Debug for WeightData {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "WeightData({})", self.0.meta)
    }
}
