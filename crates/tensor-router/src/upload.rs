//! Sends a tensor's bytes to its runner, a chunk at a time.

use bytes::Bytes;
use tensor_compute::Request;
use tensor_ir::{Dims, Error, Meta, Result};

use crate::{RouterTensor, RunnerClient};

/// A tensor whose bytes are still being sent. Each chunk waits for credit, so however large the
/// tensor, little of it is held on the way.
#[derive(Debug)]
pub struct Upload {
    tensor: RouterTensor,
    offset: u64,
}

impl RunnerClient {
    /// Makes a tensor from all of its bytes: packed, row-major and little-endian.
    pub fn create(&self, meta: Meta, data: Bytes) -> Result<RouterTensor> {
        if data.len() as u64 != meta.bytes() {
            return Err(wrong_length(&meta, data.len() as u64));
        }
        if data.len() > Request::CHUNK {
            let mut upload = self.upload(meta)?;
            upload.write(data)?;
            return upload.finish();
        }
        self.channel().info()?.check_dtype(&"upload", meta.dtype)?;
        let (dims, dtype) = (Dims::from_slice(&meta.shape), meta.dtype);
        self.submit_new(meta, |id| Request::Create { id, dims, dtype, data })
    }

    /// Starts a tensor whose bytes follow in pieces.
    pub fn upload(&self, meta: Meta) -> Result<Upload> {
        self.channel().info()?.check_dtype(&"upload", meta.dtype)?;
        let (dims, dtype) = (Dims::from_slice(&meta.shape), meta.dtype);
        let tensor = self.submit_new(meta, |id| Request::Empty { id, dims, dtype })?;
        Ok(Upload { tensor, offset: 0 })
    }
}

impl Upload {
    /// Sends the next bytes, which hold whole elements.
    pub fn write(&mut self, mut data: Bytes) -> Result<()> {
        let (client, meta) = (self.tensor.client(), self.tensor.meta());
        let end = self.offset + data.len() as u64;
        if end > meta.bytes() || !data.len().is_multiple_of(meta.dtype.size()) {
            return Err(wrong_length(meta, end));
        }
        while !data.is_empty() {
            // A browser cannot wait. It has had credit for the tensor, and holds these bytes anyway.
            if !cfg!(target_family = "wasm") {
                client.wait_for_credit()?;
            }
            let chunk = data.split_to(data.len().min(Request::CHUNK));
            let offset = self.offset;
            self.offset += chunk.len() as u64;
            client.after_batch(|channel| {
                channel.submit(Request::Write { id: self.tensor.id(), offset, data: chunk })
            });
        }
        Ok(())
    }

    /// The tensor, once all of its bytes were written.
    pub fn finish(self) -> Result<RouterTensor> {
        if self.offset != self.tensor.meta().bytes() {
            return Err(wrong_length(self.tensor.meta(), self.offset));
        }
        Ok(self.tensor)
    }
}

fn wrong_length(meta: &Meta, given: u64) -> Error {
    Error::invalid(format!("upload: {meta} takes {} bytes, not {given}", meta.bytes()))
}
