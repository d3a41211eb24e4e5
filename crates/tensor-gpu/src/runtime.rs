//! cubecl on one adapter. All sessions share one stream of it, so their commands run in one order,
//! and their memory comes from one pool.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use cubecl::prelude::*;
use cubecl::server::{Handle, ServerError};
use cubecl_environment::stream::StreamId;
use tensor_ir::{Error, ErrorKind, Result, printable};

use crate::features::Features;
use crate::kernels::heartbeat::Heartbeat;

/// Why a device is lost, once it is.
#[derive(Clone)]
pub struct Loss {
    device: Arc<str>,
    cause: Arc<OnceLock<Error>>,
}

impl Loss {
    pub fn record(&self, cause: impl Display) {
        self.cause.get_or_init(|| {
            let message = format!(
                "{} was lost ({}), and its tensors with it; restart the program that hosts it",
                self.device,
                root_cause(cause)
            );
            Error::new(ErrorKind::SessionLost, message)
        });
    }

    #[inline]
    pub fn check(&self) -> Result<()> {
        self.cause.get().map_or(Ok(()), |cause| Err(cause.clone()))
    }
}

pub struct Runtime {
    pub client: Client,
    pub features: Features,
    /// The device with its driver and compiler, for which a tuning holds.
    pub identity: String,
    pub loss: Loss,
    /// Set by a driver that has no memory for a buffer, and makes an invalid one.
    pub ran_out: Arc<AtomicBool>,
    pub heartbeat: Option<Heartbeat>,
    /// What a fence reads. cubecl's own `sync` leaves writes unsubmitted.
    pub word: Handle,
    /// The bytes that no program holds, if the driver tells.
    pub free_memory: Box<dyn Fn() -> Option<u64> + Send + Sync>,
}

/// The root cause in a message of cubecl or wgpu, without the backtrace or the source that follows it.
pub fn root_cause(message: impl Display) -> String {
    let text = message.to_string();
    let causes = text.split("Backtrace").next().unwrap_or_default();
    let start = causes.rsplit("Caused by:").next().unwrap_or_default();
    printable(&Vec::from_iter(start.split_whitespace().take(60)).join(" "))
}

impl Runtime {
    #[allow(unsafe_code, reason = "cubecl would give each thread a stream of its own")]
    pub fn new(
        mut client: Client,
        features: Features,
        name: &str,
        identity: String,
        free_memory: impl Fn() -> Option<u64> + Send + Sync + 'static,
    ) -> Self {
        // SAFETY: every handle of this client is made and used on this one stream.
        unsafe { client.set_stream(StreamId::current()) };
        Self {
            heartbeat: features.hides_killed_work.then(|| Heartbeat::new(&client)),
            word: client.create_from_slice(&[0; 4]),
            loss: Loss { device: name.into(), cause: Arc::default() },
            ran_out: Arc::default(),
            free_memory: Box::new(free_memory),
            client,
            features,
            identity,
        }
    }

    /// Makes calls of cubecl, some of which panic if the device is lost meanwhile.
    pub fn call<T>(&self, calls: impl FnOnce(&Client) -> Result<T, ServerError>) -> Result<T> {
        self.loss.check()?;
        let outcome = catch_unwind(AssertUnwindSafe(|| calls(&self.client)));
        self.loss.check()?;
        let failure = |cause| Error::new(ErrorKind::Internal, format!("the GPU failed: {cause}"));
        match outcome {
            Ok(outcome) => outcome.map_err(|cause| failure(root_cause(cause))),
            Err(_) => Err(failure("its runtime panicked".into())),
        }
    }

    /// Makes `calls`, which hand the commands so far to the driver. It also gives the number of the
    /// heartbeat that ends those commands.
    pub fn submit<T: Send + 'static>(
        &self,
        calls: impl FnOnce(&Client) -> Result<T, ServerError> + Send,
    ) -> Result<(T, u32)> {
        self.call(|client| match &self.heartbeat {
            None => Ok((calls(client)?, 0)),
            Some(heartbeat) => client.exclusive(|| {
                let beat = heartbeat.beat(client);
                Ok((calls(client)?, beat))
            })?,
        })
    }
}
