//! The client's side: which server, and a session on it.

mod admin;
mod channel;
mod published;
mod reconnect;
mod session;
mod target;
mod transfer;
mod watch;
mod weights;

pub use admin::{Admin, TokenInfo};
pub use channel::{RemoteChannel, SessionOptions};
pub use published::Published;
pub use target::Target;
pub use watch::{ConnectionState, ConnectionWatch};
pub use weights::RemoteStore;

use futures_channel::oneshot;
use futures_util::FutureExt;
use futures_util::future::poll_fn;
use tensor_router::platform::{self, Process};

use crate::ConnectError;

/// Starts `task` on the library's runtime. The result can be awaited on any executor, and the task
/// goes on if it is not.
pub(crate) fn detached<T: Send + 'static>(
    task: impl Future<Output = Result<T, ConnectError>> + Send + 'static,
) -> impl Future<Output = Result<T, ConnectError>> + Send + 'static {
    let (sender, mut receiver) = oneshot::channel();
    let process = Process::current();
    let spawned = platform::spawn(async move { drop(sender.send(task.await)) });
    let stopped = |_| Err(ConnectError::invalid("the network threads have stopped"));
    poll_fn(move |cx| {
        spawned.clone().and(process.check()).map_err(ConnectError::invalid)?;
        receiver.poll_unpin(cx).map(|received| received.unwrap_or_else(stopped))
    })
}
