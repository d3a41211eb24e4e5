//! Makes tensors from bytes: a client's, or another session's.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};

use tensor_ir::{DType, Error, ErrorKind, Meta, Result, TensorId};

use super::{Runner, guarded};
use crate::table::Live;
use crate::{ComputeServer, Request, Source};

impl<S: ComputeServer> Runner<S> {
    pub(super) fn create(
        &mut self,
        dims: &[usize],
        dtype: DType,
        data: Option<&[u8]>,
    ) -> Result<Live<S::Tensor>> {
        let meta = Meta::new(dims, dtype)?;
        self.backend.info().check_dtype(&"upload", dtype)?;
        if let Some(len) = data.map(|data| data.len() as u64).filter(|len| *len != meta.bytes()) {
            return Err(Error::invalid(format!(
                "upload: {meta} takes {} bytes, not {len}",
                meta.bytes()
            )));
        }
        let tensor = guarded(|| {
            let mut tensor = self.server.empty(&meta)?;
            data.map_or(Ok(()), |data| self.server.write(&mut tensor, 0, data)).map(|()| tensor)
        });
        let tensor = tensor.map_err(|cause| cause.context(format_args!("upload of {meta}")))?;
        Ok(Live { meta, tensor, writable: data.is_none() })
    }

    pub(super) fn write(&mut self, id: TensorId, offset: u64, data: &[u8]) -> Result<()> {
        let Live { meta, tensor, writable } = self.table.get_mut(id)?;
        let (len, size) = (data.len() as u64, meta.dtype.size() as u64);
        let inside = offset.checked_add(len).is_some_and(|end| end <= meta.bytes());
        if !(*writable && inside && offset.is_multiple_of(size) && len.is_multiple_of(size)) {
            return Err(Error::invalid(format!(
                "upload: cannot put {len} bytes at {offset} of {meta}"
            )));
        }
        guarded(|| self.server.write(tensor, offset, data))
    }

    pub(super) fn import(
        &mut self,
        dims: &[usize],
        dtype: DType,
        source: &dyn Source,
        stopped: &AtomicBool,
    ) -> Result<Live<S::Tensor>> {
        let mut live = self.create(dims, dtype, None)?;
        let total = live.meta.bytes();
        // Chunks on their way count too. Where memory is short, one comes at a time.
        let in_flight = |chunks: usize| {
            let bytes = total.min((chunks * Request::CHUNK) as u64);
            self.backend.budget().reserve(bytes).map(|counted| (chunks, counted))
        };
        let (ahead, _counted) = in_flight(Request::CHUNKS_AHEAD)
            .or_else(|_| in_flight(1))
            .map_err(|cause| cause.context("to_device"))?;
        // An empty tensor is asked for too, since it may be poisoned.
        let mut offsets = (0..total.max(1)).step_by(Request::CHUNK);
        let mut asked = VecDeque::new();
        while !stopped.load(Ordering::Relaxed) {
            for offset in offsets.by_ref().take(ahead - asked.len()) {
                let len = (total - offset).min(Request::CHUNK as u64) as u32;
                asked.push_back((offset, len, source.fetch(offset, len)));
            }
            let Some((offset, len, chunk)) = asked.pop_front() else {
                return Ok(Live { writable: false, ..live });
            };
            let chunk = futures_executor::block_on(chunk)?;
            if chunk.len() != len as usize {
                return Err(Error::invalid(format!(
                    "to_device: {} bytes came in place of {len}",
                    chunk.len()
                )));
            }
            guarded(|| self.server.write(&mut live.tensor, offset, &chunk))?;
        }
        Err(Error::new(ErrorKind::SessionLost, "session lost: it was ended"))
    }
}
