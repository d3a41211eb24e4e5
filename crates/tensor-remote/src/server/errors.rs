//! The latest things that went wrong on a server, for its status.

use std::collections::{HashMap, VecDeque};
use std::fmt::Display;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use super::Grant;
use crate::ErrorStatus;

/// How many errors are kept, and how many characters of each.
const KEPT: usize = 50;
const MESSAGE_LEN: usize = 400;

/// Clones share the errors.
#[derive(Clone, Default)]
pub struct ErrorLog {
    state: Arc<Mutex<State>>,
    /// The session that this clone adds errors of, and its user.
    session: Option<Arc<(u64, Grant)>>,
}

#[derive(Default)]
struct State {
    total: u64,
    latest: VecDeque<Kept>,
}

struct Kept {
    at: Instant,
    session: Option<Arc<(u64, Grant)>>,
    message: String,
    count: u64,
}

impl Kept {
    fn user(&self) -> Option<&String> {
        self.session.as_ref().map(|it| &it.1.user)
    }

    fn session_id(&self) -> Option<u64> {
        self.session.as_ref().map(|it| it.0)
    }
}

impl ErrorLog {
    /// The same log, whose new errors are those of one session.
    pub fn of_session(&self, id: u64, grant: &Grant) -> Self {
        Self { state: self.state.clone(), session: Some(Arc::new((id, grant.clone()))) }
    }

    /// Adds an error. One that is repeated takes a single place.
    pub fn add(&self, cause: impl Display) {
        let message = tensor_ir::printable(&cause.to_string()).chars().take(MESSAGE_LEN).collect();
        let mut new = Kept { at: Instant::now(), session: self.session.clone(), message, count: 1 };
        let mut state = self.state.lock();
        let is_same = |it: &Kept| it.session_id() == new.session_id() && it.message == new.message;
        if let Some(place) = state.latest.iter().position(is_same) {
            new.count += state.latest.remove(place).map_or(0, |it| it.count);
        }
        state.total += 1;
        state.latest.push_front(new);
        if state.latest.len() > KEPT {
            // Whoever has the most loses the oldest, so one user cannot push out the others'.
            let mut shares = HashMap::<_, usize>::new();
            state.latest.iter().for_each(|it| *shares.entry(it.user()).or_default() += 1);
            let last = (0..=KEPT).max_by_key(|place| shares[&state.latest[*place].user()]);
            state.latest.remove(last.unwrap_or(KEPT));
        }
    }

    /// How many there have been, and the latest that `viewer` may see; all of them for none.
    pub fn read(&self, viewer: Option<&Grant>) -> (u64, Vec<ErrorStatus>) {
        let state = self.state.lock();
        let is_seen =
            |kept: &&Kept| viewer.is_none_or(|it| it.admin || kept.user() == Some(&it.user));
        let status = |kept: &Kept| ErrorStatus {
            age_seconds: kept.at.elapsed().as_secs_f64(),
            session: kept.session_id(),
            token_name: kept.session.as_ref().map(|it| it.1.name.clone()).unwrap_or_default(),
            message: kept.message.clone(),
            count: kept.count,
        };
        (state.total, state.latest.iter().filter(is_seen).map(status).collect())
    }
}
