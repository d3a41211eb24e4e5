//! Two sides of a session, with the frames carried by hand.

use super::*;
use crate::WINDOW;

fn chunk() -> Message {
    Message::Data { request: 0, len: 1 << 20 }
}

/// Moves every frame that may leave, and counts them.
fn carry(from: &mut Flow, to: &mut Flow) -> usize {
    std::iter::from_fn(|| from.next_frame())
        .map(|frame| to.receive(&mut Head::decode(&frame.head).unwrap()).unwrap())
        .count()
}

#[test]
fn a_sender_stops_at_the_window_and_goes_on_with_credit() {
    let (mut a, mut b) = (Flow::new(WINDOW, WINDOW), Flow::new(WINDOW, WINDOW));
    (0..40).for_each(|_| a.send(chunk(), Bytes::new()));
    assert_eq!(carry(&mut a, &mut b), 31);
    assert_eq!(carry(&mut b, &mut a), 1);
    assert!(!b.consume(chunk().cost()));
    assert!(b.consume(4 * chunk().cost()));
    assert_eq!(carry(&mut b, &mut a), 1);
    assert_eq!(carry(&mut a, &mut b), 5);
    assert_eq!(a.backlog(), 4 * chunk().cost());
}

#[test]
fn keep_alives_pass_a_queue_that_has_no_credit() {
    let (mut a, mut b) = (Flow::new(WINDOW, WINDOW), Flow::new(WINDOW, WINDOW));
    (0..40).for_each(|_| a.send(chunk(), Bytes::new()));
    for _ in 0..100 {
        carry(&mut a, &mut b);
        carry(&mut b, &mut a);
        assert!(a.tick() && b.tick());
    }
    assert!(a.backlog() > 0);
    assert!(!(0..=SILENT_TICKS).all(|_| a.tick()));
}

#[test]
fn a_transfer_passes_a_queue_that_has_no_credit() {
    let (mut a, mut b) = (Flow::new(WINDOW, WINDOW), Flow::new(WINDOW, WINDOW));
    (0..40).for_each(|_| a.send(chunk(), Bytes::new()));
    carry(&mut a, &mut b);
    (0..50).for_each(|fetch| a.send(Message::Chunk { fetch, len: 1 << 20 }, Bytes::new()));
    assert_eq!(carry(&mut a, &mut b), 50);
}

#[test]
fn a_peer_gets_no_credit_back_without_acknowledging_so_what_is_kept_stays_bounded() {
    let mut flow = Flow::new(WINDOW, WINDOW);
    flow.send(chunk(), Bytes::new());
    flow.next_frame().unwrap();
    let head = |ack| Head { sequence: 0, ack, consumed: chunk().cost(), message: Message::Ack };
    assert!(flow.receive(&mut head(0)).is_err());
    assert!(flow.receive(&mut head(1)).is_ok() && flow.kept.is_empty());
    assert!(flow.resume(0).is_err() && flow.resume(2).is_err());
}

#[test]
fn a_short_delta_costs_the_memory_that_it_decodes_to() {
    use tensor_ir::{Instruction, Op};
    let receive = |bytes: &[u8]| {
        let message = Message::ExecuteDelta { delta: History::default().encode(bytes) };
        let mut head = Head { sequence: 1, ack: 0, consumed: 0, message };
        assert!(head.encode().len() < 200);
        Flow::new(WINDOW, WINDOW).receive(&mut head).map(|()| head.message.cost())
    };
    let op = Op::Reshape { dims: vec![1; 200_000].into() };
    let batch = vec![Instruction { op, inputs: Default::default(), outputs: Default::default() }];
    assert!(receive(&crate::encode(Vec::new(), &batch)).unwrap() > 1_600_000);
    assert!(receive(&[0; 200_000]).is_err());
}

#[test]
fn a_gap_a_false_acknowledgement_and_an_overrun_end_the_session() {
    let head = |sequence, ack| Head { sequence, ack, consumed: 0, message: chunk() };
    assert!(Flow::new(WINDOW, WINDOW).receive(&mut head(2, 0)).is_err());
    assert!(Flow::new(WINDOW, WINDOW).receive(&mut head(1, 1)).is_err());
    let mut flow = Flow::new(WINDOW, WINDOW);
    assert_eq!((1..=32).position(|n| flow.receive(&mut head(n, 0)).is_err()), Some(31));
}

/// A client with 40 chunks to send, and a server that has not granted it a window yet.
fn paced() -> (Flow, Flow) {
    let (mut client, mut server) = (Flow::new(WINDOW, WINDOW), Flow::new(WINDOW, WINDOW));
    client.pace();
    server.expect_window(LEAST_WINDOW);
    (0..40).for_each(|_| client.send(chunk(), Bytes::new()));
    (client, server)
}

fn wants(flow: &mut Flow) -> Vec<u64> {
    let heads = std::iter::from_fn(|| flow.next_frame()).map(|it| Head::decode(&it.head).unwrap());
    let wanted = |head: Head| match head.message {
        Message::WindowRequest { window } => Some(window),
        _ => None,
    };
    heads.filter_map(wanted).collect()
}

#[test]
fn a_paced_sender_that_is_granted_nothing_sends_all_a_chunk_at_a_time() {
    let (mut client, mut server) = paced();
    for left in (0..40).rev() {
        carry(&mut client, &mut server);
        assert_eq!(client.backlog(), left * chunk().cost());
        server.send(Message::WindowUpdate { window: LEAST_WINDOW }, Bytes::new());
        server.consume(chunk().cost());
        carry(&mut server, &mut client);
    }
}

#[test]
fn a_paced_sender_asks_once_fills_what_it_is_granted_and_gives_that_up_when_idle() {
    assert_eq!(wants(&mut paced().0), [WINDOW]);
    let (mut client, mut server) = paced();
    assert_eq!(carry(&mut client, &mut server), 2);
    server.send(Message::WindowUpdate { window: 8 * chunk().cost() }, Bytes::new());
    carry(&mut server, &mut client);
    assert_eq!(carry(&mut client, &mut server), 7);
    while client.backlog() > 0 {
        server.consume(WINDOW);
        carry(&mut server, &mut client);
        carry(&mut client, &mut server);
    }
    server.send(Message::WindowUpdate { window: WINDOW }, Bytes::new());
    server.consume(WINDOW);
    carry(&mut server, &mut client);
    client.tick();
    assert!(wants(&mut client).is_empty());
    client.tick();
    assert_eq!(wants(&mut client), [LEAST_WINDOW]);
}
