//! A read's bytes, kept in this process for a transfer.

use bytes::Bytes;
use futures_channel::oneshot;
use futures_util::FutureExt;
use futures_util::future::Shared;
use tensor_ir::{Error, ErrorKind, Result};

use crate::{Answer, Fetch, Reply, Source};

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
