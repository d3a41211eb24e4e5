//! A client and a server in virtual time, on links that are cut at any byte, delayed and stalled.
//!
//! The frames, the handshake and both sides' [`Flow`] are the real ones. The server's work is a hash
//! of all that it was sent, so an op that is lost, repeated or moved changes every later result.
//! `SIMULATION_SEEDS` asks for more than 500 runs.

mod network;

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use fastrand::Rng;
use tensor_compute::{Answer, Query, TransferToken};
use tensor_ir::{Instruction, Op, Result, TensorId};

use self::network::{CLIENT, Network, SERVER};
use crate::{Assembler, Flow, HandshakeReply, Hello, Message, Purpose, SessionKey, Versions};

/// Small, so that credit runs out and raw bytes take several frames.
const WINDOW: u64 = 8 << 10;
const FRAME_LIMIT: usize = 300;
const TICK: u64 = 20;
const KEY: SessionKey = SessionKey([0; 16]);
const TRANSFER: TransferToken = TransferToken([0; 16]);

/// The bytes that each read and each fetch gave.
type Results = BTreeMap<u64, Vec<u8>>;

/// A mistake that a side can be made to make when it resumes.
#[derive(Clone, Copy, PartialEq)]
enum Bug {
    /// It counts a message of which only the head has come.
    CountsHalfAMessage,
    /// The server takes a link that a later attempt has replaced.
    TakesALateAttempt,
}

struct Side {
    end: usize,
    flow: Flow,
    assembler: Assembler,
    /// The link that it has, and whether the session runs on that yet.
    link: Option<(usize, bool)>,
    attempt: u64,
}

impl Side {
    fn new(end: usize) -> Self {
        let (flow, assembler) = (Flow::new(WINDOW, WINDOW), Assembler::new(FRAME_LIMIT));
        Self { end, flow, assembler, link: Some((0, true)), attempt: 0 }
    }

    /// Gives the link up, and says what has arrived.
    fn detach(&mut self, bug: Option<Bug>) -> u64 {
        let halfway = std::mem::replace(&mut self.assembler, Assembler::new(FRAME_LIMIT)).limit()
            <= FRAME_LIMIT;
        self.link = None;
        self.flow.received() + u64::from(halfway && bug == Some(Bug::CountsHalfAMessage))
    }

    /// Reads and writes its link, and gives the messages that have come.
    fn exchange(&mut self, network: &mut Network) -> Result<Vec<(Message, Bytes)>> {
        let (Some((link, true)), mut messages) = (self.link, Vec::new()) else {
            return Ok(Vec::new());
        };
        while let Some(frame) = network.receive(link, self.end) {
            assert!(frame.len() <= self.assembler.limit());
            if let Some((mut head, payload)) = self.assembler.take(frame)? {
                self.flow.receive(&mut head)?;
                messages.push((head.message, payload));
            }
        }
        while network.has_room(link, self.end)
            && let Some(frame) = self.flow.next_frame()
        {
            frame.pieces(FRAME_LIMIT).for_each(|piece| network.send(link, self.end, &piece));
        }
        Ok(messages)
    }

    fn finds_link_dead(&mut self, network: &Network) -> bool {
        let is_silent = network.now.is_multiple_of(TICK) && !self.flow.tick();
        self.link.is_none_or(|(link, _)| is_silent || network.is_reset(link, self.end))
    }
}

fn bytes_of(seed: u64, len: usize) -> Bytes {
    let mut bytes = vec![0; len];
    Rng::with_seed(seed).fill(&mut bytes);
    bytes.into()
}

/// What the client sends, and how many results that gives.
fn script(seed: u64) -> (VecDeque<(Message, Bytes)>, usize) {
    let (mut random, id) = (Rng::with_seed(seed), TensorId(0));
    let step = |number: u64| match (random.u8(..6), random.u32(..1500)) {
        (0, len) if number < 79 => (
            Message::Fetch { fetch: number, transfer_token: TRANSFER, offset: 0, len },
            Bytes::new(),
        ),
        (2, len) if number < 79 => {
            let slice = |start| Instruction {
                op: Op::Slice { dim: 0, start, len: start % (len as usize + 1), step: 1 },
                inputs: Default::default(),
                outputs: Default::default(),
            };
            (Message::Execute { batch: (0..len as usize % 30).map(slice).collect() }, Bytes::new())
        }
        (3.., len) if number < 79 => {
            (Message::Write { id, offset: number, len }, bytes_of(number, len as usize))
        }
        _ => (Message::Query { request: number, query: Query::Read { id } }, Bytes::new()),
    };
    let steps: VecDeque<_> = (0..80).map(step).collect();
    let results = steps
        .iter()
        .filter(|(message, _)| matches!(message, Message::Fetch { .. } | Message::Query { .. }))
        .count();
    (steps, results)
}

/// Does one message's work on the server.
fn serve(flow: &mut Flow, state: &mut blake3::Hasher, (message, payload): (Message, Bytes)) {
    flow.consume(message.cost());
    state.update(&super::encode(Vec::new(), &message)).update(&payload);
    if let Message::Query { request, .. } = message {
        let mut bytes = vec![0; 2500];
        state.finalize_xof().fill(&mut bytes);
        for chunk in bytes.chunks(1000) {
            flow.send(
                Message::Data { request, len: chunk.len() as u32 },
                Bytes::copy_from_slice(chunk),
            );
        }
        flow.send(Message::Done { request, answer: Ok(Answer::Done) }, Bytes::new());
    }
}

/// The results, and how many links they took.
fn run(seed: u64, faulty: bool, bug: Option<Bug>) -> Result<(Results, usize)> {
    let (mut network, mut random) = (Network::new(seed, faulty), Rng::with_seed(!seed));
    let ([mut client, mut server], (mut script, mut unanswered)) =
        ([CLIENT, SERVER].map(Side::new), script(seed));
    let (mut results, mut work, mut state) =
        (Results::new(), VecDeque::new(), blake3::Hasher::new());
    let (mut handshaking, mut server_received) = (Vec::new(), None);
    while unanswered > 0 {
        network.advance();
        if network.now > 200_000 {
            return Err(super::lost("the run hangs"));
        }

        if client.finds_link_dead(&network) {
            let (received, link) = (client.detach(bug), network.open());
            client.attempt += 1;
            let purpose = Purpose::Resume { key: KEY, attempt: client.attempt, received };
            network.send(link, CLIENT, &Hello { credential: None, purpose }.encode(Versions::OURS));
            client.link = Some((link, false));
            client.flow.reset_silence();
            handshaking.push(link);
        } else if let Some((link, false)) = client.link
            && let Some(HandshakeReply::Resumed { received }) =
                network.receive(link, CLIENT).and_then(|it| HandshakeReply::decode(&it))
        {
            client.flow.resume(received)?;
            client.link = Some((link, true));
        }
        if client.flow.backlog() < WINDOW
            && let Some((message, payload)) = script.pop_front()
        {
            client.flow.send(message, payload);
        }
        for (message, payload) in client.exchange(&mut network)? {
            client.flow.consume(message.cost());
            if let Message::Data { request: number, .. } | Message::Chunk { fetch: number, .. } =
                message
            {
                results.entry(number).or_default().extend(payload);
            }
            unanswered -=
                usize::from(matches!(message, Message::Done { .. } | Message::Chunk { .. }));
        }

        if server.link.is_some() && server.finds_link_dead(&network) {
            server_received = Some(server.detach(bug));
        }
        handshaking.retain(|link| !network.is_spent(*link));
        for link in handshaking.clone() {
            let Some(frame) = network.receive(link, SERVER) else { continue };
            handshaking.retain(|other| *other != link);
            if let Ok(Hello { purpose: Purpose::Resume { attempt, received, .. }, .. }) =
                Hello::decode(&frame)
                && (attempt > server.attempt || bug == Some(Bug::TakesALateAttempt))
            {
                let last = server_received.take().unwrap_or_else(|| server.detach(bug));
                network.send(link, SERVER, &HandshakeReply::Resumed { received: last }.encode());
                server.flow.resume(received)?;
                (server.link, server.attempt) = (Some((link, true)), attempt);
            }
        }
        for (message, payload) in server.exchange(&mut network)? {
            match message {
                Message::Ack => {}
                Message::Fetch { fetch, len, .. } => {
                    server.flow.send(Message::Chunk { fetch, len }, bytes_of(fetch, len as usize))
                }
                message => work.push_back((message, payload)),
            }
        }
        if server.flow.backlog() < WINDOW && random.bool() {
            work.pop_front().into_iter().for_each(|it| serve(&mut server.flow, &mut state, it));
        }
    }
    Ok((results, network.links()))
}

/// For each seed, whether the run with faults gave the results of the one without; and its links.
fn compare(seeds: u64, bug: Option<Bug>) -> impl Iterator<Item = (u64, Result<usize>)> {
    (0..seeds).map(move |seed| {
        let (expected, links) = run(seed, false, None).unwrap();
        assert!(links == 1 && !expected.is_empty());
        let compared =
            run(seed, true, bug).and_then(|(results, links)| match results == expected {
                true => Ok(links),
                false => Err(super::lost("the results differ")),
            });
        (seed, compared)
    })
}

#[test]
fn faults_change_no_result() {
    let seeds =
        std::env::var("SIMULATION_SEEDS").map_or(0u64, |text| text.parse().unwrap()).max(500);
    let links: usize = compare(seeds, None)
        .map(|(seed, links)| links.unwrap_or_else(|e| panic!("seed {seed}: {e}")))
        .sum();
    println!("{seeds} runs took {links} links");
    assert!(links as u64 > 5 * seeds);
}

#[test]
fn a_bug_in_resending_is_caught() {
    for bug in [Bug::CountsHalfAMessage, Bug::TakesALateAttempt] {
        let caught = compare(500, Some(bug)).find(|(_, compared)| compared.is_err());
        println!("{:?}", caught.unwrap());
    }
}
