//! Moves a tensor from one session to another, without waiting for either.

use std::sync::Arc;

use bytes::Bytes;
use futures_channel::oneshot;
use futures_util::FutureExt;
use futures_util::future::Shared;
use tensor_ir::{
    Answer, Dims, Error, ErrorKind, Fetch, Reply, Request, Result, Routes, Source, Ticket,
};

use crate::{Pending, RouterTensor, RunnerClient, platform};

/// The bytes that a read in this process gives, kept for a transfer.
#[derive(Clone)]
pub struct Pinned(Shared<oneshot::Receiver<Result<Bytes>>>);

/// A runner in this process gives all of a read's bytes at once.
struct Pinning(Bytes, oneshot::Sender<Result<Bytes>>);

impl Pinned {
    /// The bytes to come, and the reply for the read that gives them.
    pub fn new() -> (Self, Box<dyn Reply>) {
        let (sender, receiver) = oneshot::channel();
        (Self(receiver.shared()), Box::new(Pinning(Bytes::new(), sender)))
    }
}

impl Reply for Pinning {
    fn data(&mut self, bytes: Bytes) {
        self.0 = bytes;
    }

    fn finish(self: Box<Self>, answer: Result<Answer>) {
        let Self(bytes, sender) = *self;
        let _ = sender.send(answer.map(|_| bytes));
    }
}

impl Source for Pinned {
    fn fetch(&self, offset: u64, len: u32) -> Fetch {
        let pinned = self.0.clone();
        Box::pin(async move {
            let lost = |_| {
                Error::new(ErrorKind::SessionLost, "session lost: the tensor's source has ended")
            };
            let bytes = pinned.await.map_err(lost)??;
            match offset.checked_add(len.into()) {
                Some(end) if end <= bytes.len() as u64 => {
                    Ok(bytes.slice(offset as usize..end as usize))
                }
                _ => Err(Error::invalid(format!(
                    "{len} bytes at {offset} are outside a tensor of {}",
                    bytes.len()
                ))),
            }
        })
    }
}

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
            platform::within(limit, chunk).await.ok_or_else(|| platform::timed_out(limit))?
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
