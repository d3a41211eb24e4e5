//! Starts and ends the recording of a session, on both of its sides.

use tensor_compute::{Query, Request, Span};
use tensor_ir::{Error, Result};
use tensor_platform::Instant;

use super::RunnerClient;
use crate::marks::{Marks, SharedMarks};
use crate::pending::{Collect, Pending};

/// What both sides have recorded.
#[derive(Debug)]
pub struct Recorded {
    /// The runner's zero, by this side's clock: the middle of the round trip that started it.
    pub zero: Instant,
    /// When the recording was told to end.
    pub end: Instant,
    /// The client's side.
    pub marks: Marks,
    /// The runner's side.
    pub spans: Vec<Span>,
}

/// Ends a recording that a panic or an error has cut short.
struct Running<'a>(&'a RunnerClient, SharedMarks);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let ours = |marks: &SharedMarks| SharedMarks::ptr_eq(marks, &self.1);
        if self.0.marks().as_ref().is_some_and(ours) {
            drop(self.0.switch(Query::EndProfile, None, ()));
        }
    }
}

impl RunnerClient {
    /// Runs `work`, and records what this session does meanwhile.
    pub fn record<T>(&self, work: impl FnOnce() -> T) -> Result<(T, Recorded)> {
        // With nothing left to do, the runner answers the start at once.
        crate::wait(self.counters(), "profile from a native program")?;
        let (running, asked) = (Running(self, SharedMarks::default()), Instant::now());
        self.switch(Query::StartProfile, Some(running.1.clone()), ()).wait()?;
        let zero = asked + asked.elapsed() / 2;

        let output = work();
        let (spans, end) = (self.switch(Query::EndProfile, None, Vec::new()), Instant::now());
        let spans = Span::parse(&spans.wait()?).collect();
        let marks = std::mem::take(&mut *running.1.lock());
        Ok((output, Recorded { zero, end, marks, spans }))
    }

    pub(crate) fn marks(&self) -> Option<SharedMarks> {
        self.0.process.check().ok()?;
        self.0.queue.lock().marks.clone()
    }

    /// Changes both sides between the same two batches, so that they number the batches alike.
    fn switch<C: Collect>(
        &self,
        query: Query,
        marks: Option<SharedMarks>,
        collector: C,
    ) -> Pending<C::Output> {
        if let Err(error) = self.0.process.check() {
            return Pending::failed(error);
        }
        let mut queue = self.0.queue.lock();
        if marks.is_some() && queue.marks.is_some() {
            return Pending::failed(Error::invalid(format!("{self} is being profiled already")));
        }
        let (pending, reply) = Pending::new(self, collector, None);
        self.submit_batch(&mut queue);
        queue.marks = marks;
        self.0.channel.submit(Request::Query { query, reply });
        drop(queue);
        self.0.channel.flush();
        pending
    }
}
