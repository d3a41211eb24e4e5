//! Checks a file against the hash that the hub gives as its ETag.

use std::fs::File;
use std::io::{self, Read, Seek};

use data_encoding::HEXLOWER;
use ring::digest::{Algorithm, Context, SHA1_FOR_LEGACY_USE_ONLY as SHA1, SHA256};

/// A SHA-256 or a SHA-1, in hex.
pub struct Hash(String);

impl Hash {
    /// None for an ETag that is no hash, as a mirror's may be.
    pub fn from_etag(etag: &str) -> Option<Self> {
        let bytes = HEXLOWER.decode(etag.as_bytes()).ok()?;
        [SHA1.output_len(), SHA256.output_len()].contains(&bytes.len()).then(|| Self(etag.into()))
    }

    /// The SHA-256 of `text`.
    pub fn of(text: &str) -> Self {
        Self(HEXLOWER.encode(ring::digest::digest(&SHA256, text.as_bytes()).as_ref()))
    }

    pub fn hex(&self) -> &str {
        &self.0
    }

    pub fn matches(&self, file: &mut File) -> io::Result<bool> {
        if self.0.len() == 2 * SHA256.output_len() {
            return Ok(digest(&SHA256, "", file)? == self.0);
        }
        // The hub's SHA-1 is git's, which covers a header. A caching proxy's may be of the bytes alone.
        let header = format!("blob {}\0", file.metadata()?.len());
        Ok(digest(&SHA1, &header, file)? == self.0 || digest(&SHA1, "", file)? == self.0)
    }
}

fn digest(algorithm: &'static Algorithm, header: &str, file: &mut File) -> io::Result<String> {
    let mut context = Context::new(algorithm);
    context.update(header.as_bytes());
    file.rewind()?;
    let mut buffer = vec![0; 1 << 20];
    loop {
        match file.read(&mut buffer)? {
            0 => return Ok(HEXLOWER.encode(context.finish().as_ref())),
            count => context.update(&buffer[..count]),
        }
    }
}
