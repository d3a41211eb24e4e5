//! What a client records of a session that is profiled.

use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use tensor_compute::{Answer, Reply, Span};
use tensor_ir::{Result, TensorId};
use tensor_platform::Instant;

/// When things happened on the client, each list in its order.
#[derive(Debug, Default)]
pub struct Marks {
    /// When each batch got its first op, and when it was handed to the channel.
    pub batches: Vec<[Instant; 2]>,
    /// Each read, and when its answer was complete; none if it went to another device.
    pub reads: Vec<(TensorId, Option<Instant>)>,
    begun: Option<Instant>,
}

pub(crate) type SharedMarks = Arc<Mutex<Marks>>;

impl Marks {
    pub(crate) fn op_queued(&mut self) {
        self.begun.get_or_insert_with(Instant::now);
    }

    /// Gives the read's place in `reads`.
    pub(crate) fn read_sent(&mut self, id: TensorId) -> usize {
        let place = self.reads.len();
        if place < Span::LIMIT {
            self.reads.push((id, None));
        }
        place
    }

    pub(crate) fn batch_sent(&mut self) {
        let now = Instant::now();
        let begun = self.begun.take().unwrap_or(now);
        if self.batches.len() < Span::LIMIT {
            self.batches.push([begun, now]);
        }
    }
}

/// The reply to the read at `place`, which marks when it is finished.
pub(crate) struct MarkedRead {
    pub reply: Box<dyn Reply>,
    pub place: usize,
    pub marks: SharedMarks,
}

impl Reply for MarkedRead {
    fn data(&mut self, bytes: Bytes) {
        self.reply.data(bytes);
    }

    fn finish(self: Box<Self>, answer: Result<Answer>) {
        if let Some((_, answered)) = self.marks.lock().reads.get_mut(self.place) {
            *answered = Some(Instant::now());
        }
        self.reply.finish(answer);
    }
}
