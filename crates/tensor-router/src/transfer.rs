//! Moves a tensor from one session to another, without waiting for either.

use std::sync::Arc;

use tensor_compute::{Fetch, Request, Routes, Source, Ticket};
use tensor_ir::{Dims, Result};

use crate::{Pending, RouterTensor, RunnerClient};

/// A source that keeps its session alive, and heeds that session's timeout.
struct Held {
    source: Arc<dyn Source>,
    client: RunnerClient,
}

impl Source for Held {
    fn fetch(&self, offset: u64, len: u32) -> Fetch {
        let chunk = self.source.fetch(offset, len);
        let Some(limit) = self.client.timeout() else { return chunk };
        Box::pin(async move {
            tensor_platform::within(limit, chunk)
                .await
                .ok_or_else(|| tensor_platform::timed_out(limit))?
        })
    }

    fn ticket(&self) -> Option<Ticket> {
        self.source.ticket()
    }
}

impl RunnerClient {
    /// Brings a tensor of another session here, by one of `routes`. The second result says when it
    /// has arrived; nothing needs to await that.
    pub fn import(
        &self,
        tensor: &RouterTensor,
        routes: Routes,
    ) -> Result<(RouterTensor, Pending<()>)> {
        let (meta, client) = (*tensor.meta(), tensor.client().clone());
        self.channel().info()?.check_dtype(&"to_device", meta.dtype)?;
        // The export is on its way before the import is queued, so no two imports can wait for
        // each other.
        client.wait_for_credit()?;
        let marks = client.marks();
        let source = client.after_batch(|channel| {
            marks.iter().for_each(|marks| _ = marks.lock().read_sent(tensor.id()));
            channel.export(tensor.id())
        })?;
        let (source, dims, dtype) =
            (Arc::new(Held { source, client }), Dims::from_slice(&meta.shape), meta.dtype);
        let (arrived, reply) = Pending::new(self, (), None);
        Ok((
            self.submit_new(meta, |id| Request::Import { id, dims, dtype, source, routes, reply })?,
            arrived,
        ))
    }
}
