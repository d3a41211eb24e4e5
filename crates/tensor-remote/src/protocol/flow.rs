//! One side's state in a session: sequence numbers, acknowledgements, credit and signs of life.

use std::collections::VecDeque;

use bytes::Bytes;
use tensor_ir::{Error, ErrorKind, Result};

use super::{Frame, Head, Message, violation};

/// The unconsumed cost that each side takes. Over a round trip of 50 ms it carries 640 MiB/s.
pub const WINDOW: u64 = 32 << 20;
/// The smallest window that a peer may offer: several of the largest message.
const LEAST_WINDOW: u64 = 4 << 20;
/// How many ticks a peer may stay silent.
const SILENT_TICKS: u32 = 6;

/// One side of a session. Its owner moves the frames and tells it when time passes.
#[derive(Debug, Default)]
pub struct Flow {
    queue: VecDeque<(Message, Bytes, u64)>,
    queued_cost: u64,
    transfers: VecDeque<(Message, Bytes)>,
    close: Option<Message>,
    ack_due: bool,

    sent: u64,
    sent_cost: u64,
    peer_ack: u64,
    peer_consumed: u64,
    peer_window: u64,

    received: u64,
    received_cost: u64,
    consumed: u64,
    consumed_told: u64,

    spoke: bool,
    silent_ticks: u32,
}

impl Flow {
    /// The state at the start of a session with a peer that offered `peer_window`.
    pub fn new(peer_window: u64) -> Self {
        Self { peer_window: peer_window.clamp(LEAST_WINDOW, 4 * WINDOW), ..Self::default() }
    }

    /// Queues a message, which leaves when there is credit for it.
    pub fn send(&mut self, message: Message, payload: Bytes) {
        if message.is_transfer() {
            return self.transfers.push_back((message, payload));
        }
        let cost = message.cost();
        self.queued_cost += cost;
        self.queue.push_back((message, payload, cost));
    }

    /// Drops what is queued, and makes `Close` the next frame.
    pub fn close(&mut self, cause: Error) {
        self.queue.clear();
        self.transfers.clear();
        self.queued_cost = 0;
        self.close = Some(Message::Close { cause });
    }

    /// The cost of what has not left yet.
    pub fn backlog(&self) -> u64 {
        self.queued_cost
    }

    /// How many messages of transfers have not left yet.
    pub fn transfer_backlog(&self) -> usize {
        self.transfers.len()
    }

    /// The next frame to put on the link.
    pub fn next_frame(&mut self) -> Option<Frame> {
        let credit = self.peer_window - (self.sent_cost - self.peer_consumed);
        let (sequence, message, payload) = if let Some(close) = self.close.take() {
            (0, close, Bytes::new())
        } else if let Some((message, payload)) = self.transfers.pop_front() {
            self.sent += 1;
            (self.sent, message, payload)
        } else if self.queue.front().is_some_and(|(_, _, cost)| *cost <= credit) {
            let (message, payload, cost) = self.queue.pop_front()?;
            self.queued_cost -= cost;
            self.sent_cost += cost;
            self.sent += 1;
            (self.sent, message, payload)
        } else if self.ack_due {
            (0, Message::Ack, Bytes::new())
        } else {
            return None;
        };
        (self.ack_due, self.spoke, self.consumed_told) = (false, true, self.consumed);
        Some(Frame {
            head: Head { sequence, ack: self.received, consumed: self.consumed, message },
            payload,
        })
    }

    /// Takes in a head from the peer. An error ends the session.
    pub fn receive(&mut self, head: &Head) -> Result<()> {
        let expected = if head.message.is_control() { 0 } else { self.received + 1 };
        if head.sequence != expected {
            return Err(violation(format_args!(
                "frame {} came in place of {expected}",
                head.sequence
            )));
        }
        if !(self.peer_ack..=self.sent).contains(&head.ack)
            || !(self.peer_consumed..=self.sent_cost).contains(&head.consumed)
        {
            return Err(violation("it acknowledged what was not sent"));
        }
        self.received_cost += head.message.cost();
        if self.received_cost - self.consumed > WINDOW {
            return Err(violation("it sent more than its credit"));
        }
        self.received = self.received.max(expected);
        (self.peer_ack, self.peer_consumed, self.silent_ticks) = (head.ack, head.consumed, 0);
        Ok(())
    }

    /// Gives the peer back the credit of messages that are dealt with. Returns whether that is
    /// now enough for a frame of its own.
    pub fn consume(&mut self, cost: u64) -> bool {
        self.consumed = (self.consumed + cost).min(self.received_cost);
        self.ack_due |= self.consumed - self.consumed_told >= LEAST_WINDOW / 2;
        self.ack_due
    }

    /// Says that a few seconds have passed. An error means that the peer is gone.
    pub fn tick(&mut self) -> Result<()> {
        self.ack_due |= !std::mem::take(&mut self.spoke);
        self.silent_ticks += 1;
        if self.silent_ticks > SILENT_TICKS {
            return Err(Error::new(
                ErrorKind::SessionLost,
                "session lost: the link has gone silent",
            ));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chunk() -> Message {
        Message::Data { request: 0, len: 1 << 20 }
    }

    /// Moves every frame that may leave, and counts them.
    fn carry(from: &mut Flow, to: &mut Flow) -> usize {
        std::iter::from_fn(|| from.next_frame())
            .map(|frame| to.receive(&frame.head).unwrap())
            .count()
    }

    #[test]
    fn a_sender_stops_at_the_window_and_goes_on_with_credit() {
        let (mut a, mut b) = (Flow::new(WINDOW), Flow::new(WINDOW));
        (0..40).for_each(|_| a.send(chunk(), Bytes::new()));
        assert_eq!(carry(&mut a, &mut b), 31);
        assert!(!b.consume(chunk().cost()));
        assert!(b.consume(4 * chunk().cost()));
        assert_eq!(carry(&mut b, &mut a), 1);
        assert_eq!(carry(&mut a, &mut b), 5);
        assert_eq!(a.backlog(), 4 * chunk().cost());
    }

    #[test]
    fn signs_of_life_pass_a_queue_that_has_no_credit() {
        let (mut a, mut b) = (Flow::new(WINDOW), Flow::new(WINDOW));
        (0..40).for_each(|_| a.send(chunk(), Bytes::new()));
        for _ in 0..100 {
            carry(&mut a, &mut b);
            carry(&mut b, &mut a);
            a.tick().and(b.tick()).unwrap();
        }
        assert!(a.backlog() > 0);
        assert!((0..=SILENT_TICKS).try_for_each(|_| a.tick()).is_err());
    }

    #[test]
    fn a_transfer_passes_a_queue_that_has_no_credit() {
        let (mut a, mut b) = (Flow::new(WINDOW), Flow::new(WINDOW));
        (0..40).for_each(|_| a.send(chunk(), Bytes::new()));
        carry(&mut a, &mut b);
        (0..50).for_each(|fetch| a.send(Message::Chunk { fetch, len: 1 << 20 }, Bytes::new()));
        assert_eq!(carry(&mut a, &mut b), 50);
    }

    #[test]
    fn a_gap_a_false_acknowledgement_and_an_overrun_end_the_session() {
        let head = |sequence, ack| Head { sequence, ack, consumed: 0, message: chunk() };
        assert!(Flow::new(WINDOW).receive(&head(2, 0)).is_err());
        assert!(Flow::new(WINDOW).receive(&head(1, 1)).is_err());
        let mut flow = Flow::new(WINDOW);
        assert_eq!((1..=32).position(|n| flow.receive(&head(n, 0)).is_err()), Some(31));
    }
}
