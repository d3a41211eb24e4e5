//! One side's state in a session: sequence numbers, resending, credit and keep-alives.

use std::collections::VecDeque;

use bytes::Bytes;
use tensor_ir::{Error, Result};

use crate::history::History;
use crate::pacing::Pacing;
use crate::{Head, LEAST_WINDOW, Message, violation};

/// How many ticks a peer may stay silent.
const SILENT_TICKS: u32 = 4;
/// Raw bytes are kept until they are acknowledged, and may hold a whole tensor in memory meanwhile.
/// So this many are acknowledged at once, and fewer are kept as a copy if credit bounds them.
pub const ACK_BYTES: usize = 64 << 10;
/// What the end of a reply counts towards those. The server holds memory for each.
const DONE_BYTES: usize = 1 << 10;

/// A batch of fewer instructions is sent as it is.
const CODED_BATCH: usize = 8;

/// A coded [`Head`] with the raw bytes that follow it.
#[derive(Clone, Debug, PartialEq)]
pub struct Frame {
    /// The coded part.
    pub head: Bytes,
    /// Empty unless the message has a `len`.
    pub payload: Bytes,
}

impl Frame {
    /// The frames that this makes on a link that cuts raw bytes at `frame_limit`.
    pub fn pieces(self, frame_limit: usize) -> impl Iterator<Item = Bytes> {
        let Self { head, mut payload } = self;
        let cut =
            move || (!payload.is_empty()).then(|| payload.split_to(payload.len().min(frame_limit)));
        [head].into_iter().chain(std::iter::from_fn(cut))
    }
}

/// One side of a session. Its owner moves the frames and tells it when time passes.
#[derive(Debug, Default)]
pub struct Flow {
    queue: VecDeque<(Message, Bytes, u64)>,
    queued_cost: u64,
    /// The messages that take no credit, and so never wait.
    free: VecDeque<(Message, Bytes)>,
    close: Option<Message>,
    ack_due: bool,

    /// What was sent and is not acknowledged, with its cost. Credit bounds it.
    kept: VecDeque<(Frame, u64)>,
    /// How many of those cost nothing.
    kept_free: usize,
    /// How many, at their end, this link has yet to carry.
    resend: usize,
    sent: u64,
    sent_cost: u64,
    acked: u64,
    acked_cost: u64,
    peer_consumed: u64,
    peer_window: u64,
    pacing: Option<Pacing>,

    window: u64,
    /// The part of that which the peer is expected to keep to.
    granted: u64,
    received: u64,
    received_cost: u64,
    bytes_unacked: usize,
    consumed: u64,
    consumed_told: u64,

    batches_sent: History,
    batches_received: History,
    silent_ticks: u32,
}

impl Flow {
    /// The state at the start of a session in which this side takes `window` of unconsumed cost,
    /// and the peer `peer_window`.
    pub fn new(window: u64, peer_window: u64) -> Self {
        Self { window, granted: window, peer_window, ..Self::default() }
    }

    /// Keeps to the windows that the peer grants, starting with the least.
    pub fn pace(&mut self) {
        self.pacing = Some(Pacing::new(self.peer_window));
    }

    /// Hands credit back often enough for a peer that keeps to `window`.
    pub fn expect_window(&mut self, window: u64) {
        self.granted = window;
        self.consume(0);
    }

    /// Queues a message, which leaves when there is credit for it.
    pub fn send(&mut self, message: Message, payload: Bytes) {
        match message.cost() {
            0 => self.free.push_back((message, payload)),
            cost => {
                let is_small = (1..ACK_BYTES).contains(&payload.len());
                let payload = if is_small { Bytes::copy_from_slice(&payload) } else { payload };
                self.queued_cost += cost;
                self.queue.push_back((message, payload, cost));
            }
        }
    }

    /// Drops what is queued or kept, and makes `Close` the next frame.
    pub fn close(&mut self, cause: Error) {
        (self.queue, self.free, self.kept) = Default::default();
        (self.queued_cost, self.kept_free, self.resend) = (0, 0, 0);
        self.pacing = None;
        self.close = Some(Message::Close { cause });
    }

    /// The cost of what has not left yet.
    pub fn backlog(&self) -> u64 {
        self.queued_cost
    }

    /// How many messages that take no credit are not acknowledged yet.
    pub fn free_backlog(&self) -> usize {
        self.free.len() + self.kept_free
    }

    /// The last sequence number that has arrived.
    pub fn received(&self) -> u64 {
        self.received
    }

    /// How many messages have arrived, on both sides together, as far as this side knows.
    pub fn crossed(&self) -> u64 {
        self.received + self.acked
    }

    /// Whether the peer has acknowledged all that was sent.
    pub fn is_acknowledged(&self) -> bool {
        self.kept.is_empty()
    }

    /// Goes on over a new link, to a peer whose [`received`](Self::received) is `peer_received`.
    /// Neither side may have taken a frame from the old link since it gave that number.
    pub fn resume(&mut self, peer_received: u64) -> Result<()> {
        self.acknowledge(peer_received)?;
        if peer_received != self.acked {
            return Err(violation("it lacks a message that it has acknowledged"));
        }
        (self.resend, self.ack_due, self.silent_ticks) = (self.kept.len(), true, 0);
        Ok(())
    }

    /// The next frame to put on the link.
    pub fn next_frame(&mut self) -> Option<Frame> {
        let has_credit = self.has_credit();
        let (message, payload, cost) = if let Some(close) = self.close.take() {
            return Some(self.frame(0, close, Bytes::new()));
        } else if self.resend > 0 && !self.ack_due {
            // It goes as it went, with the numbers of that time.
            self.resend -= 1;
            return Some(self.kept[self.kept.len() - self.resend - 1].0.clone());
        } else if self.resend == 0
            && let Some((message, payload)) = self.free.pop_front()
        {
            (message, payload, 0)
        } else if self.resend == 0 && has_credit {
            self.queue.pop_front()?
        } else {
            return self.ack_due.then(|| self.frame(0, Message::Ack, Bytes::new()));
        };
        self.queued_cost -= cost;
        self.sent_cost += cost;
        self.sent += 1;
        self.kept_free += usize::from(cost == 0);
        if let Some(pacing) = &mut self.pacing {
            pacing.sent(self.sent_cost - self.peer_consumed, cost);
        }
        let message = match message {
            Message::Execute { batch } if batch.len() >= CODED_BATCH => {
                let bytes = super::encode(Vec::with_capacity(12 * batch.len()), &batch);
                Message::ExecuteDelta { delta: self.batches_sent.encode(&bytes) }
            }
            other => other,
        };
        let frame = self.frame(self.sent, message, payload);
        self.kept.push_back((frame.clone(), cost));
        Some(frame)
    }

    /// Whether the first message of the queue may leave. If not, this may ask for a larger window.
    fn has_credit(&mut self) -> bool {
        let Some(&(_, _, cost)) = self.queue.front() else { return false };
        let unconsumed = self.sent_cost - self.peer_consumed;
        if let Some(pacing) = &mut self.pacing
            && !pacing.allows(unconsumed, cost)
        {
            self.free.extend(pacing.blocked().map(window_request));
            return false;
        }
        unconsumed + cost <= self.peer_window
    }

    fn frame(&mut self, sequence: u64, message: Message, payload: Bytes) -> Frame {
        (self.ack_due, self.bytes_unacked, self.consumed_told) = (false, 0, self.consumed);
        let head = Head { sequence, ack: self.received, consumed: self.consumed, message };
        Frame { head: head.encode(), payload }
    }

    /// Takes in a whole message from the peer, and turns an `ExecuteDelta` into its `Execute`. An error ends
    /// the session.
    pub fn receive(&mut self, head: &mut Head) -> Result<()> {
        let expected = if head.message.is_control() { 0 } else { self.received + 1 };
        if head.sequence != expected {
            return Err(violation(format_args!(
                "frame {} came in place of {expected}",
                head.sequence
            )));
        }
        self.acknowledge(head.ack)?;
        if head.consumed > self.acked_cost && !self.kept.is_empty()
            || head.consumed > self.sent_cost
        {
            return Err(violation("it consumed what it has not acknowledged"));
        }
        if let Message::ExecuteDelta { delta } = &head.message {
            head.message = Message::decode_batch(self.batches_received.decode(delta)?)?;
        }
        self.received_cost += head.message.cost();
        if self.received_cost - self.consumed > self.window {
            return Err(violation("it sent more than its credit"));
        }
        self.received = self.received.max(expected);
        self.peer_consumed = self.peer_consumed.max(head.consumed);
        self.bytes_unacked += head.message.payload_len();
        match (&head.message, &mut self.pacing) {
            (Message::Done { .. }, _) => self.bytes_unacked += DONE_BYTES,
            (Message::WindowUpdate { window }, Some(pacing)) => pacing.granted(*window),
            _ => {}
        }
        self.ack_due |= self.bytes_unacked >= ACK_BYTES
            || matches!(head.message, Message::Chunk { .. } | Message::AckRequest);
        self.reset_silence();
        Ok(())
    }

    fn acknowledge(&mut self, ack: u64) -> Result<()> {
        if ack > self.sent {
            return Err(violation("it acknowledged what was not sent"));
        }
        while self.acked < ack {
            self.acked += 1;
            if let Some((_, cost)) = self.kept.pop_front() {
                self.acked_cost += cost;
                self.kept_free -= usize::from(cost == 0);
            }
        }
        self.resend = self.resend.min(self.kept.len());
        Ok(())
    }

    /// Gives the peer back the credit of messages that are dealt with. Returns whether that is
    /// now enough for a frame of its own.
    pub fn consume(&mut self, cost: u64) -> bool {
        self.consumed = (self.consumed + cost).min(self.received_cost);
        self.ack_due |= self.consumed - self.consumed_told >= self.granted / 16;
        self.ack_due
    }

    /// Says that bytes have come from the peer.
    pub fn reset_silence(&mut self) {
        self.silent_ticks = 0;
    }

    /// Says that the keep-alive period has passed. Returns whether the link still counts as alive.
    pub fn tick(&mut self) -> bool {
        if let Some(pacing) = &mut self.pacing
            && pacing.tick(self.sent_cost - self.peer_consumed)
        {
            self.free.push_back(window_request(LEAST_WINDOW));
        }
        self.ack_due = true;
        self.silent_ticks += 1;
        self.silent_ticks <= SILENT_TICKS
    }
}

fn window_request(window: u64) -> (Message, Bytes) {
    (Message::WindowRequest { window }, Bytes::new())
}

#[cfg(test)]
mod tests;
