//! Puts one link's frames together into messages.

use bytes::Bytes;
use tensor_ir::Result;

use crate::{HEAD_LIMIT, Head, violation};

/// The message that is arriving on a link. It ends with the link, so half a message counts as none.
#[derive(Debug)]
pub struct Assembler {
    frame_limit: usize,
    /// A head whose raw bytes are still to come, and those that have.
    waiting: Option<(Head, Vec<u8>)>,
}

impl Assembler {
    /// One for a link on which raw bytes are cut into frames of `frame_limit`.
    pub fn new(frame_limit: usize) -> Self {
        Self { frame_limit, waiting: None }
    }

    /// The most bytes that the next frame may have.
    pub fn limit(&self) -> usize {
        self.waiting.as_ref().map_or(HEAD_LIMIT, |(head, bytes)| {
            (head.message.payload_len() - bytes.len()).min(self.frame_limit)
        })
    }

    /// Whether a message has begun to arrive.
    pub fn is_waiting(&self) -> bool {
        self.waiting.is_some()
    }

    /// Takes the next frame, and gives the message that it completes, with its raw bytes.
    pub fn take(&mut self, frame: Bytes) -> Result<Option<(Head, Bytes)>> {
        let expected = self.limit();
        let (head, bytes) = match self.waiting.take() {
            None => (Head::decode(&frame)?, Vec::new()),
            Some(_) if frame.len() != expected => {
                return Err(violation("a chunk is not as long as announced"));
            }
            Some((head, _)) if frame.len() == head.message.payload_len() => {
                return Ok(Some((head, frame)));
            }
            Some((head, mut bytes)) => {
                bytes.reserve_exact(head.message.payload_len() - bytes.len());
                bytes.extend_from_slice(&frame);
                (head, bytes)
            }
        };
        if bytes.len() == head.message.payload_len() {
            return Ok(Some((head, bytes.into())));
        }
        self.waiting = Some((head, bytes));
        Ok(None)
    }
}
