//! A weight that is not on a device yet.

use std::sync::{Arc, OnceLock};
use std::{fmt, io};

use tensor_ir::{DType, Error, ErrorKind, Meta, Request, Result};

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
}

enum Origin {
    Here(Box<ReadAt>),
    Published(Arc<str>),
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
        let (meta, origin) = (Meta::new(shape.as_ref(), dtype)?, Origin::Here(Box::new(read_at)));
        Ok(Self(Arc::new(Inner { meta, origin, hashes: OnceLock::new() })))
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
        Self(Arc::new(Inner { meta, origin: Origin::Published(name), hashes: hashes.into() }))
    }

    /// The name of the published checkpoint that it is of, if this process lacks its bytes.
    #[doc(hidden)]
    pub fn publication(&self) -> Option<&str> {
        match &self.0.origin {
            Origin::Here(_) => None,
            Origin::Published(name) => Some(name),
        }
    }

    /// The offset and the length of each block that it travels and is stored in.
    #[doc(hidden)]
    pub fn blocks(&self) -> impl Iterator<Item = (u64, u32)> + use<> {
        let total = self.bytes();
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
            Origin::Published(name) => Err(Error::invalid(format!(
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
