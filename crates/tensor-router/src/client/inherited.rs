//! What is left of a session in a forked child.

use std::fmt;

use tensor_compute::Request;
use tensor_ir::{DeviceInfo, Result};
use tensor_platform::{BoxFuture, forked};

use super::Session;
use crate::RunnerChannel;

/// Stands in for the parent's channel, and fails each call.
pub(super) struct Inherited;

impl RunnerChannel for Inherited {
    fn info(&self) -> Result<&DeviceInfo> {
        Err(forked())
    }

    fn submit(&self, request: Request) {
        request.fail(forked());
    }

    fn has_credit(&self) -> Result<bool> {
        Err(forked())
    }

    fn ready(&self) -> BoxFuture<Result<()>> {
        Box::pin(async { Err(forked()) })
    }
}

impl fmt::Display for Inherited {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a device of the parent process")
    }
}

impl Drop for Session {
    /// Dropping the parent's channel would end the parent's session.
    fn drop(&mut self) {
        if !self.process.is_current() {
            std::mem::forget(std::mem::replace(&mut self.channel, Box::new(Inherited)));
        }
    }
}
