//! The flags that say what clients may take of a server.

use std::time::Duration;

use teletensor::Limits;

use crate::units::{size, time};

#[derive(clap::Args)]
pub struct LimitFlags {
    /// The memory that all sessions of one token may hold [default: what the devices have; among several tokens, 15/16 of what the others leave]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    token_memory_limit: Option<u64>,
    /// The memory that one session may hold [default: what its device has]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    session_memory_limit: Option<u64>,
    /// The sessions that may be open at once; among several tokens, each gets 15/16 of what the others leave [default: 1024]
    #[arg(long, value_name = "N")]
    max_sessions: Option<usize>,
    /// The tensors that one session may hold [default: 4194304]
    #[arg(long, value_name = "N")]
    max_tensors: Option<u32>,
    /// What one session may have queued each way, where an op counts about 150 bytes [default: 32MiB]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    max_queued: Option<u64>,
    /// The largest message on a link, from 256KiB; tensors are cut to fit [default: 1MiB]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    max_message: Option<u64>,
    /// The links that may be waiting to be let in; the oldest silent ones are evicted [default: 512]
    #[arg(long, value_name = "N")]
    max_handshakes: Option<usize>,
    /// How long a session is sure to outlive its link, unless its client asks for another time [default: 60s]
    #[arg(long, value_name = "TIME", value_parser = time)]
    grace: Option<Duration>,
    /// The longest that a session outlives its link, while nobody needs its memory or its slot [default: 1h]
    #[arg(long, value_name = "TIME", value_parser = time)]
    max_grace: Option<Duration>,
    /// The time between keep-alives on a link; after four without one it is replaced [default: 5s]
    #[arg(long, value_name = "TIME", value_parser = time)]
    keep_alive: Option<Duration>,
    /// How long sessions may go on after SIGTERM or SIGHUP [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = time)]
    drain: Option<Duration>,
}

impl LimitFlags {
    pub fn limits(&self) -> Limits {
        let mut limits = Limits::default();
        limits.token_memory_limit = self.token_memory_limit.unwrap_or(limits.token_memory_limit);
        limits.session_memory_limit =
            self.session_memory_limit.unwrap_or(limits.session_memory_limit);
        limits.max_sessions = self.max_sessions.unwrap_or(limits.max_sessions);
        limits.max_tensors = self.max_tensors.unwrap_or(limits.max_tensors);
        limits.max_queued = self.max_queued.unwrap_or(limits.max_queued);
        limits.max_message = self.max_message.unwrap_or(limits.max_message);
        limits.max_handshakes = self.max_handshakes.unwrap_or(limits.max_handshakes);
        limits.grace = self.grace.unwrap_or(limits.grace);
        limits.max_grace = self.max_grace.unwrap_or(limits.max_grace.max(limits.grace));
        limits.keep_alive = self.keep_alive.unwrap_or(limits.keep_alive);
        limits.drain = self.drain.unwrap_or(limits.drain);
        limits
    }
}
