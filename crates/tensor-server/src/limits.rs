//! What a server's clients may take of it.

use std::time::Duration;

use tensor_ir::{Error, Result, TensorId};
use tensor_protocol::{SessionLimits, WINDOWS};

/// What a server's clients may take of it. Start from `default()`, and set fields. A device's own
/// memory limit is among the options that it is made with.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// The bytes that all sessions of one token may hold, on all devices together. Without this
    /// limit, a token of a server that has several gets 15/16 of what the others leave of a device.
    pub token_memory_limit: u64,
    /// The bytes that one session may hold. By default only its device limits them.
    pub session_memory_limit: u64,
    /// The sessions that may be open at once, with or without a link: 1,024. On a server that has
    /// several tokens, each gets 15/16 of what the others leave, and each admin eight more.
    pub max_sessions: usize,
    /// The tensors that one session may hold: 4,194,304, and at most four times that.
    pub max_tensors: u32,
    /// The bytes that one session may have queued each way, where an op counts about 150: 32 MiB,
    /// from 4 MiB to 1 GiB. Past that its client waits.
    pub max_queued: u64,
    /// The bytes of one message on a link: 1 MiB, and at least 256 KiB. Tensors are cut to fit.
    pub max_message: u64,
    /// The links that may be short of a session at once: 512. The oldest silent ones are evicted for more.
    pub max_handshakes: usize,
    /// How long a session is sure to outlive its link, unless its client asks for another time: 60 s.
    pub grace: Duration,
    /// The longest that any session outlives its link: an hour. Past its grace period, a session is
    /// kept only until its memory or its slot is needed.
    pub max_grace: Duration,
    /// How often each side of a link sends a keep-alive: 5 s. After four periods without one, the
    /// link is given up.
    pub keep_alive: Duration,
    /// How long sessions may go on after SIGTERM or SIGHUP: 30 s.
    pub drain: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        let SessionLimits { window, frame_limit, keep_alive, .. } = SessionLimits::default();
        Self {
            token_memory_limit: u64::MAX,
            session_memory_limit: u64::MAX,
            max_sessions: 1024,
            max_tensors: 1 << 22,
            max_queued: window,
            max_message: frame_limit.into(),
            max_handshakes: 512,
            grace: Duration::from_secs(60),
            max_grace: Duration::from_secs(3600),
            keep_alive,
            drain: Duration::from_secs(30),
        }
    }
}

impl Limits {
    pub(crate) fn check(&self) -> Result<()> {
        let rules = [
            (
                WINDOWS.contains(&self.max_queued),
                "the limit on queued bytes is from 4 MiB to 1 GiB",
            ),
            (
                SessionLimits::FRAME_LIMITS.contains(&self.max_message),
                "the limit on a message is from 256 KiB to 1 MiB",
            ),
            (
                SessionLimits::KEEP_ALIVES.contains(&self.keep_alive),
                "the keep-alive period is from 10 ms to an hour",
            ),
            (
                (1..=TensorId::LIMIT).contains(&self.max_tensors),
                "the limit on tensors is from 1 to 16777216",
            ),
            (
                (1..=1 << 20).contains(&self.max_handshakes),
                "the limit on handshakes is from 1 to 1048576",
            ),
        ];
        rules.iter().find(|(holds, _)| !holds).map_or(Ok(()), |(_, rule)| Err(Error::invalid(rule)))
    }

    /// The limits for a client that asks for `grace`.
    pub(crate) fn for_session(&self, grace: Option<Duration>) -> SessionLimits {
        SessionLimits {
            window: self.max_queued,
            frame_limit: self.max_message as u32,
            max_tensors: self.max_tensors,
            keep_alive: self.keep_alive,
            grace: grace.unwrap_or(self.grace).min(self.max_grace),
        }
    }
}
