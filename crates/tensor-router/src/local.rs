//! The channel to a backend in this process.

use std::fmt;

use tensor_compute::{Backend, ComputeChannel, MpscComputeChannel, Request};
use tensor_ir::{DeviceInfo, Result};
use tensor_platform::BoxFuture;

use crate::RunnerChannel;

/// A session on a backend in this process.
#[derive(Debug)]
pub struct LocalChannel {
    label: String,
    backend: Backend,
    /// A session that could not start gives its cause on first use.
    session: Result<MpscComputeChannel>,
}

impl LocalChannel {
    /// Opens a session on `backend`, whose device string is `label`.
    pub fn new(label: &str, backend: Backend) -> Self {
        Self { label: label.to_owned(), session: backend.open(drop), backend }
    }

    /// The backend that the session runs on.
    pub fn backend(&self) -> &Backend {
        &self.backend
    }
}

impl RunnerChannel for LocalChannel {
    fn info(&self) -> Result<&DeviceInfo> {
        Ok(self.backend.info())
    }

    fn submit(&self, request: Request) {
        match &self.session {
            Ok(session) => session.push(request),
            Err(cause) => request.fail(cause.clone()),
        }
    }

    fn has_credit(&self) -> Result<bool> {
        self.session.as_ref().map(MpscComputeChannel::has_room).map_err(Clone::clone)
    }

    fn ready(&self) -> BoxFuture<Result<()>> {
        let session = self.session.clone();
        Box::pin(async move {
            session?.room().await;
            Ok(())
        })
    }
}

impl Drop for LocalChannel {
    /// Nobody is left to see the results of what is still queued.
    fn drop(&mut self) {
        if let Ok(session) = &self.session {
            session.stop();
        }
    }
}

impl fmt::Display for LocalChannel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.label)
    }
}
