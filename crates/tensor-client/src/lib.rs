//! The client's end of a session: which server, the [`RemoteChannel`] to one of its devices, and what
//! an admin asks of it.

mod admin;
mod channel;
mod published;
mod reconnect;
mod session;
mod target;
mod transfer;
mod watch;
mod weights;

pub use admin::Admin;
pub use channel::{RemoteChannel, SessionOptions};
pub use published::Published;
pub use target::Target;
pub use watch::{ConnectionState, ConnectionWatch};
pub use weights::RemoteStore;
