//! Builds a weight from blocks of bytes, unless another session has it already.

use tensor_ir::convert::converted;
use tensor_ir::{DType, Error, Meta, Result, TensorId};

use super::{Runner, guarded};
use crate::table::Live;
use crate::{ComputeServer, Loader};

pub(super) struct Loading<T> {
    live: Live<T>,
    key: [u8; 32],
    /// The bytes written so far; none if the tensor is another session's.
    filled: Option<u64>,
}

pub(super) fn not_begun() -> Error {
    Error::invalid("no weight is being loaded")
}

impl<S: ComputeServer> Runner<S> {
    fn adopt(&mut self, key: &[u8; 32], meta: Meta) -> Option<Live<S::Tensor>> {
        let shared = self.backend.weights.get(key, &meta)?;
        let tensor = guarded(|| Ok(self.server.adopt(shared, &meta))).ok()??;
        Some(Live { meta, tensor, writable: false })
    }

    fn complete(&mut self, loading: Loading<S::Tensor>) -> Result<Live<S::Tensor>> {
        let Loading { mut live, key, filled } = loading;
        let Some(filled) = filled else { return Ok(live) };
        if filled != live.meta.bytes() {
            return Err(Error::invalid(format!("{} got only {filled} bytes", live.meta)));
        }
        // Another session may have loaded it meanwhile.
        if let Some(adopted) = self.adopt(&key, live.meta) {
            return Ok(adopted);
        }
        if let Some(shared) = guarded(|| Ok(self.server.share(&mut live.tensor)))? {
            self.backend.weights.insert(key, live.meta, &shared);
        }
        Ok(Live { writable: false, ..live })
    }
}

impl<S: ComputeServer> Loader for Runner<S> {
    fn begin(&mut self, dims: &[usize], dtype: DType, key: [u8; 32]) {
        self.loading = Err(not_begun());
        self.loading = Meta::new(dims, dtype).and_then(|meta| match self.adopt(&key, meta) {
            Some(live) => Ok(Loading { live, key, filled: None }),
            None => Ok(Loading { live: self.create(dims, dtype, None)?, key, filled: Some(0) }),
        });
    }

    fn wants_bytes(&self) -> bool {
        self.loading.as_ref().is_ok_and(|loading| loading.filled.is_some())
    }

    fn append(&mut self, dtype: DType, bytes: Result<&[u8]>) {
        let Ok(Loading { live, filled: Some(filled), .. }) = &mut self.loading else { return };
        let written = guarded(|| {
            let bytes = converted(bytes?, dtype, live.meta.dtype)?;
            let offset = std::mem::replace(filled, *filled + bytes.len() as u64);
            if *filled > live.meta.bytes() {
                return Err(Error::invalid(format!(
                    "{} has no room for {filled} bytes",
                    live.meta
                )));
            }
            self.server.write(&mut live.tensor, offset, &bytes)
        });
        written.unwrap_or_else(|cause| self.loading = Err(cause));
    }

    fn finish(&mut self, id: TensorId, checked: Result<()>) -> Result<()> {
        let loading = std::mem::replace(&mut self.loading, Err(not_begun()));
        let made = loading.and_then(|loading| checked.and_then(|()| self.complete(loading)));
        let answer = made.as_ref().map(drop).map_err(Error::clone);
        self.insert(id, made);
        answer
    }
}
