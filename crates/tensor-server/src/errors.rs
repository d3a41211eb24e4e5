//! The latest things that went wrong on a server, for its status.

use std::collections::{HashMap, VecDeque};
use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tensor_ir::{Error, ErrorKind};
use tensor_protocol::{ErrorStatus, LABEL_LEN};

use crate::Grant;

/// How many errors are kept, and how many characters of each.
const KEPT: usize = 50;
const MESSAGE_LEN: usize = 400;
/// Failures for lack of memory that follow each other within this time are one error.
const SHORTAGE: Duration = Duration::from_secs(10);

/// Clones share the errors.
#[derive(Clone, Default)]
pub struct ErrorLog {
    state: Arc<Mutex<State>>,
    /// Whose errors this clone adds; none for the server's own.
    origin: Option<Arc<Origin>>,
}

struct Origin {
    grant: Grant,
    session: Option<u64>,
    label: String,
}

#[derive(Default)]
struct State {
    total: u64,
    latest: VecDeque<Kept>,
}

struct Kept {
    at: Instant,
    origin: Option<Arc<Origin>>,
    message: String,
    is_out_of_memory: bool,
    count: u64,
}

impl Kept {
    fn user(&self) -> Option<&String> {
        self.origin.as_ref().map(|it| &it.grant.user)
    }

    fn session(&self) -> Option<u64> {
        self.origin.as_ref().and_then(|it| it.session)
    }

    fn status(&self) -> ErrorStatus {
        let mut status = ErrorStatus::default();
        status.age_seconds = self.at.elapsed().as_secs_f64();
        status.message = self.message.clone();
        status.count = self.count;
        if let Some(origin) = &self.origin {
            status.session = origin.session;
            status.token_name = origin.grant.name.clone();
            status.label = origin.label.clone();
        }
        status
    }

    /// One load that does not fit fails for each of its tensors, each time with other sizes.
    fn is_repeated_by(&self, new: &Self) -> bool {
        let is_one_shortage =
            self.is_out_of_memory && new.is_out_of_memory && self.at.elapsed() < SHORTAGE;
        (self.session(), self.user()) == (new.session(), new.user())
            && (is_one_shortage || self.message == new.message)
    }
}

impl ErrorLog {
    /// The same log, whose new errors are those of one user, and of a session if it has one.
    pub fn of(&self, grant: &Grant, session: Option<u64>, label: &str) -> Self {
        let label = String::from_iter(label.chars().take(LABEL_LEN));
        let origin = Origin { grant: grant.clone(), session, label: tensor_ir::printable(&label) };
        Self { state: self.state.clone(), origin: Some(Arc::new(origin)) }
    }

    /// Adds an error. One that is repeated takes a single entry.
    pub fn add(&self, cause: impl Display) {
        self.keep(&cause, false);
    }

    /// Adds a failed request. A run of them that lack memory takes one entry, with the first's text.
    pub fn add_failure(&self, cause: &Error) {
        self.keep(cause, cause.kind() == ErrorKind::OutOfMemory);
    }

    fn keep(&self, cause: &dyn Display, is_out_of_memory: bool) {
        let mut new = Kept {
            at: Instant::now(),
            origin: self.origin.clone(),
            message: tensor_ir::printable(&cause.to_string()).chars().take(MESSAGE_LEN).collect(),
            is_out_of_memory,
            count: 1,
        };
        let mut state = self.state.lock();
        let index = state.latest.iter().position(|it| it.is_repeated_by(&new));
        if let Some(earlier) = index.and_then(|index| state.latest.remove(index)) {
            new.count += earlier.count;
            new.message = earlier.message;
        }
        state.total += 1;
        state.latest.push_front(new);
        if state.latest.len() > KEPT {
            // Whoever has the most loses the oldest, so one user cannot push out the others'.
            let mut shares = HashMap::<_, usize>::new();
            state.latest.iter().for_each(|it| *shares.entry(it.user()).or_default() += 1);
            let last = (0..=KEPT).max_by_key(|index| shares[&state.latest[*index].user()]);
            state.latest.remove(last.unwrap_or(KEPT));
        }
    }

    /// How many there have been, and the latest that `viewer` may see; all of them for none.
    pub fn read(&self, viewer: Option<&Grant>) -> (u64, Vec<ErrorStatus>) {
        let state = self.state.lock();
        let is_seen =
            |kept: &&Kept| viewer.is_none_or(|it| it.admin || kept.user() == Some(&it.user));
        (state.total, state.latest.iter().filter(is_seen).map(Kept::status).collect())
    }
}
