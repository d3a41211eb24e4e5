//! The dialling side of a handshake: a client's, or that of a server which fetches from another.

use std::time::Duration;

use futures_channel::oneshot;
use futures_util::FutureExt;
use futures_util::future::poll_fn;
use tensor_comm::{Address, Credential, Link, LinkError};
use tensor_platform::Process;

use crate::{ConnectError, HandshakeReply, Hello, Purpose, REPLY_LIMIT, Versions};

/// Sends a `Hello` on the link of `opening`, with the credential that comes with it, and gives the
/// reply of the server at `address`, whatever that is.
pub async fn handshake(
    address: &Address,
    opening: impl Future<Output = Result<(Link, Option<Credential>), LinkError>>,
    purpose: Purpose,
    timeout: Duration,
) -> Result<(Link, HandshakeReply), ConnectError> {
    let host = &address.to_string();
    let handshake = async {
        let (mut link, credential) = opening.await.map_err(|e| ConnectError::from_link(host, e))?;
        let hello = Hello { credential, purpose };
        let broken = |cause| ConnectError::unreachable(host, cause);
        link.send(hello.encode(Versions::OURS)).await.map_err(broken)?;
        let reply = HandshakeReply::decode(&link.receive(REPLY_LIMIT).await.map_err(broken)?);
        Ok((link, reply.ok_or_else(|| ConnectError::not_a_server(address))?))
    };
    let late =
        || ConnectError::TimedOut { host: host.clone(), after: timeout, hint: address.hint() };
    tensor_platform::within(timeout, handshake).await.ok_or_else(late)?
}

/// The outcome of a [`handshake`] for device `index`, with a refusal as an error.
pub fn accepted(
    address: &Address,
    index: usize,
    outcome: (Link, HandshakeReply),
) -> Result<(Link, HandshakeReply), ConnectError> {
    match outcome {
        (_, HandshakeReply::Refused { refusal }) => {
            Err(ConnectError::from_refusal(&address.to_string(), index, refusal))
        }
        accepted => Ok(accepted),
    }
}

/// Starts `task` on the library's runtime. The result can be awaited on any executor, and the task
/// goes on if it is not.
pub fn detached<T: Send + 'static>(
    task: impl Future<Output = Result<T, ConnectError>> + Send + 'static,
) -> impl Future<Output = Result<T, ConnectError>> + Send + 'static {
    let (sender, mut receiver) = oneshot::channel();
    let process = Process::current();
    let spawned = tensor_platform::spawn(async move { drop(sender.send(task.await)) });
    let stopped = |_| Err(ConnectError::invalid("the network threads have stopped"));
    poll_fn(move |cx| {
        spawned.clone().and(process.check()).map_err(ConnectError::invalid)?;
        receiver.poll_unpin(cx).map(|received| received.unwrap_or_else(stopped))
    })
}
