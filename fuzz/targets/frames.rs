//! Any bytes on an open link, through the WebSocket framing or straight as frames.
#![no_main]

use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use tensor_protocol::{Assembler, Flow, Head, Message};

struct Side(Assembler, Flow);

impl Side {
    /// Takes a frame as a session does, and answers it. None ends the session.
    fn take(&mut self, frame: Bytes) -> Option<()> {
        let Self(assembler, flow) = self;
        let Some((mut head, payload)) = assembler.take(frame).ok()? else { return Some(()) };
        assert_eq!(payload.len(), head.message.payload_len());
        Head::decode(&head.encode()).ok()?;
        flow.receive(&mut head).ok()?;
        match head.message {
            Message::Ack => flow.resume(head.ack).ok()?,
            Message::Close { cause } => flow.close(cause),
            message => {
                flow.consume(message.cost());
                flow.send(message, payload);
            }
        }
        while flow.next_frame().is_some() {}
        Some(())
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((mode, mut bytes)) = input.split_first() else { return };
    let mut side = Side(Assembler::new(7), Flow::new(1 << 14, 1 << 12));
    if mode % 2 == 0 {
        let mut source = tensor_comm::websocket::frames_of(bytes.to_vec());
        let cx = &mut Context::from_waker(Waker::noop());
        while let Poll::Ready(Ok(Some(frame))) = source.poll_frame(cx, side.0.limit()) {
            assert!(frame.len() <= side.0.limit());
            side.take(frame);
        }
        return;
    }
    while let Some((len, rest)) = bytes.split_first()
        && let Some((frame, rest)) = rest.split_at_checked(usize::from(*len))
        && side.take(Bytes::copy_from_slice(frame)).is_some()
    {
        bytes = rest;
    }
});
