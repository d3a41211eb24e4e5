//! A peer that skips the client's checks, or the protocol altogether.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use teletensor::{DType, ErrorKind, Result};
use tensor_client::{RemoteChannel, SessionOptions, Target};
use tensor_comm::Address;
use tensor_compute::{Answer, Fetch, Query, Reply, Request, Routes, Source, Ticket, TransferToken};
use tensor_ir::{Instruction, Op, TensorId, TensorIr, TensorStatus};
use tensor_protocol::{Head, Hello, Message, Purpose, Versions, WINDOW};
use tensor_router::RunnerChannel;
use tensor_testkit::{Server, Transport, eventually};

use crate::assert_works;

tensor_testkit::on_every_transport!(
    shapes_ids_and_ranges_that_do_not_fit_fail_that_op_alone,
    no_session_can_name_the_tensors_of_another
);

pub struct Peer(pub RemoteChannel);

struct Collected(Vec<u8>, Sender<Result<Vec<u8>>>);

impl Reply for Collected {
    fn data(&mut self, bytes: Bytes) {
        self.0.extend(bytes);
    }

    fn finish(self: Box<Self>, answer: Result<Answer>) {
        self.1.send(answer.map(|_| self.0.clone())).unwrap();
    }
}

impl Peer {
    pub fn of(server: &Server) -> Self {
        Self::on(server, 0)
    }

    pub fn on(server: &Server, device: usize) -> Self {
        let target = Target { address: server.spec.parse::<Address>().unwrap(), credential: None };
        Self(RemoteChannel::new(target, device, SessionOptions::default()))
    }

    pub fn ask(&self, query: Query) -> Result<Vec<u8>> {
        let (sender, answer) = channel();
        self.0.submit(Request::Query { query, reply: Box::new(Collected(Vec::new(), sender)) });
        self.0.flush();
        answer.recv().unwrap()
    }
}

pub fn execute(op: Op, inputs: &[u32], outputs: &[u32]) -> Request {
    let uses = |ids: &[u32], status| {
        ids.iter().map(|&id| TensorIr { id: TensorId(id), status }).collect::<Vec<_>>()
    };
    let status = if op == Op::Drop { TensorStatus::ReadWrite } else { TensorStatus::ReadOnly };
    let (inputs, outputs) =
        (uses(inputs, status).into(), uses(outputs, TensorStatus::NotInit).into());
    Request::Execute(vec![Instruction { op, inputs, outputs }])
}

pub fn create(id: u32, dims: &[usize], dtype: DType, data: Vec<u8>) -> Request {
    Request::Create { id: TensorId(id), dims: dims.into(), dtype, data: data.into() }
}

fn shapes_ids_and_ranges_that_do_not_fit_fail_that_op_alone(transport: Transport) {
    let server = Server::start(transport, &[]);
    let peer = Peer::of(&server);
    peer.0.submit(create(0, &[4], DType::U8, vec![1, 2, 3, 4]));
    let (huge, id) = (usize::MAX, TensorId(0));
    let write = |id, offset| Request::Write { id: TensorId(id), offset, data: vec![9; 2].into() };
    let empty = || Request::Empty { id: TensorId(1), dims: [4][..].into(), dtype: DType::U8 };
    let list = |number: usize| [number][..].into();
    let strided =
        |len, stride, offset| Op::AsStrided { dims: list(len), strides: list(stride), offset };
    let assign = |stride, offset| Op::StridedAssign { strides: list(stride), offset };
    let cases = [
        (vec![execute(Op::Contiguous, &[7], &[1])], "no tensor with id 7"),
        (vec![execute(Op::Contiguous, &[0], &[0])], "id 0 is not a free slot"),
        (vec![execute(Op::Contiguous, &[0], &[900])], "id 900 is not a free slot"),
        (vec![execute(Op::Contiguous, &[0, 0], &[1])], "does not take 2 inputs"),
        (vec![execute(Op::Contiguous, &[0], &[])], "malformed"),
        (vec![execute(Op::Drop, &[5], &[])], "no tensor with id 5"),
        (
            vec![execute(Op::Slice { dim: 0, start: 1, len: 3, step: huge }, &[0], &[1])],
            "outside dimension 0",
        ),
        (
            vec![execute(Op::Reshape { dims: [huge, huge][..].into() }, &[0], &[1])],
            "past the limit",
        ),
        (vec![execute(Op::Permute { order: [9][..].into() }, &[0], &[1])], "does not name each"),
        (vec![execute(strided(4, 1, 1), &[0], &[1])], "outside the tensor"),
        (vec![execute(strided(3, huge, huge), &[0], &[1])], "outside the tensor"),
        (vec![execute(assign(1, 1), &[0, 0], &[1])], "outside the tensor"),
        (vec![execute(assign(0, 0), &[0, 0], &[1])], "overwrite each other"),
        (vec![create(1, &[400], DType::F64, vec![0; 3])], "takes 3200 bytes, not 3"),
        (vec![create(1, &[1; 9], DType::U8, vec![0])], "rank 9"),
        (vec![empty(), write(1, 3)], "cannot put 2 bytes at 3"),
        (vec![empty(), write(1, u64::MAX)], "cannot put 2 bytes"),
        (vec![execute(Op::Contiguous, &[0], &[1]), write(1, 0)], "cannot put 2 bytes"),
    ];
    for (requests, words) in cases {
        requests.into_iter().for_each(|request| peer.0.submit(request));
        let error = peer.ask(Query::Sync).unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidUse && error.to_string().contains(words),
            "{words}: {error:?}"
        );
        assert_eq!(peer.ask(Query::Read { id }).unwrap(), [1, 2, 3, 4]);
        peer.0.submit(execute(Op::Drop, &[1], &[]));
        let _ = peer.ask(Query::Sync);
    }
}

/// What a new session finds in a tensor that it has made, and has not filled.
pub fn unwritten_bytes(server: &Server, len: usize) -> Vec<u8> {
    let peer = Peer::of(server);
    peer.0.submit(Request::Empty { id: TensorId(0), dims: [len][..].into(), dtype: DType::U8 });
    peer.ask(Query::Read { id: TensorId(0) }).unwrap()
}

#[test]
fn a_gpu_takes_bytes_at_any_offset() {
    let Some(server) = crate::gpu::mixed_server(&[]) else { return };
    let (peer, id) = (Peer::of(&server), TensorId(0));
    peer.0.submit(Request::Empty { id, dims: [10][..].into(), dtype: DType::U8 });
    for (offset, data) in [(8, vec![5, 6]), (3, vec![3, 4]), (0, vec![1, 2])] {
        peer.0.submit(Request::Write { id, offset, data: data.into() });
    }
    assert_eq!(peer.ask(Query::Read { id }).unwrap(), [1, 2, 0, 3, 4, 0, 0, 0, 5, 6]);
}

fn no_session_can_name_the_tensors_of_another(transport: Transport) {
    let server = Server::start(transport, &[]);
    let (owner, other, id) = (Peer::of(&server), Peer::of(&server), TensorId(0));
    owner.0.submit(create(0, &[2], DType::U8, vec![1, 2]));
    let pinned = owner.0.export(id).unwrap();
    owner.ask(Query::Sync).unwrap();

    assert!(other.ask(Query::Read { id }).unwrap_err().to_string().contains("no tensor with id 0"));
    other.0.submit(execute(Op::Drop, &[0], &[]));
    assert!(other.ask(Query::Sync).is_err());
    let import = |id, ticket| {
        let (sender, answer) = channel();
        let (source, reply) = (Arc::new(Claimed(ticket)), Box::new(Collected(Vec::new(), sender)));
        let (dims, routes) = ([2][..].into(), Routes { direct: true, through_client: false });
        other.0.submit(Request::Import { id, dims, dtype: DType::U8, source, routes, reply });
        other.0.flush();
        answer.recv().unwrap().and_then(|_| other.ask(Query::Read { id }))
    };
    // Only its token opens a transfer.
    let ticket = pinned.ticket().unwrap();
    let guessed = import(id, Ticket { transfer_token: TransferToken([0; 16]), ..ticket.clone() });
    assert!(guessed.unwrap_err().to_string().contains("no such transfer"));
    assert_eq!(import(TensorId(1), ticket).unwrap(), [1, 2]);
    assert_eq!(owner.ask(Query::Read { id }).unwrap(), [1, 2]);
}

/// A source that is nothing but its ticket.
struct Claimed(Ticket);

impl Source for Claimed {
    fn fetch(&self, _: u64, _: u32) -> Fetch {
        Box::pin(async { Err(teletensor::Error::invalid("the client has no bytes")) })
    }

    fn ticket(&self) -> Option<Ticket> {
        Some(self.0.clone())
    }
}

pub fn random_op(random: &mut Rng) -> Op {
    teletensor_fuzz::random_op(random.choice(teletensor_fuzz::rows()).unwrap(), random)
}

/// A binary WebSocket message, with a mask of zeros.
fn message(body: &[u8]) -> Vec<u8> {
    [&[0x82, 0xfe][..], &(body.len() as u16).to_be_bytes(), &[0; 4], body].concat()
}

/// A socket that has been upgraded to a WebSocket with the extra `headers`, and the server's answer.
pub fn upgraded(server: &Server, headers: &str) -> (TcpStream, String) {
    let mut socket = TcpStream::connect(server.address()).unwrap();
    let request = "GET / HTTP/1.1\r\nHost: x\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n\
                   Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n";
    socket.write_all(format!("{request}{headers}\r\n").as_bytes()).unwrap();
    let (mut answer, mut byte) = (String::new(), [0]);
    while !answer.ends_with("\r\n\r\n") && socket.read_exact(&mut byte).is_ok() {
        answer.push(byte[0].into());
    }
    (socket, answer)
}

#[test]
fn any_bytes_at_any_stage_end_that_link_at_most() {
    let server = Server::start(Transport::Ws, &["--memory-limit", "64MiB", "--max-grace", "0s"]);
    let (bystander, mut random) = (server.connect(), Rng::with_seed(2));
    let hello = Hello {
        credential: None,
        purpose: Purpose::Session {
            device: 0,
            window: WINDOW,
            grace: Some(Duration::ZERO),
            label: String::new(),
        },
    };
    let hello = message(&hello.encode(Versions::OURS));
    for round in 0..600 {
        let noise: Vec<u8> = (0..random.usize(..300)).map(|_| random.u8(..)).collect();
        let Request::Execute(batch) = execute(random_op(&mut random), &[0], &[0]) else {
            unreachable!()
        };
        let mut damaged =
            Head { sequence: 1, ack: 0, consumed: 0, message: Message::Execute { batch } }
                .encode()
                .to_vec();
        let at = random.usize(..damaged.len());
        damaged[at] = random.u8(..);

        let mut socket = if round % 6 == 0 {
            TcpStream::connect(server.address()).unwrap()
        } else {
            upgraded(&server, "").0
        };
        let bytes = match round % 6 {
            0 | 1 => noise,
            2 => message(&noise),
            3 => [&hello[..], &noise].concat(),
            4 => [&hello[..], &[0x82, 0xff], &random.u64(..).to_be_bytes(), &noise].concat(),
            _ => [hello.clone(), message(&damaged)].concat(),
        };
        let _ = socket.write_all(&bytes).and_then(|()| socket.shutdown(Shutdown::Write));
        let _ = socket.read_to_end(&mut Vec::new());
    }
    assert_works(&bystander);
    eventually("only the bystander is left", || server.status().sessions == 1);
}
