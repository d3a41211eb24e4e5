//! Pins the bytes of version 2. `snapshots.txt` gains lines, and none of them ever changes.
//! `tensor-ir` pins the ops.

use std::fmt::Debug;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use smallvec::smallvec;
use tensor_compute::{Answer, Query, Route, Span, Ticket, TransferToken, Work};
use tensor_ir::*;

use super::*;
use crate::history::History;

const KEY: SessionKey = SessionKey(*b"0123456789abcdef");
const TRANSFER: TransferToken = TransferToken(*b"0123456789abcdef");
const MATMUL: Op = Op::Matmul { precision: Precision::Highest };
const ID: TensorId = TensorId(300);
const BLOCK: Block = Block { hash: [9; 32], len: 200 };

/// Checks that the file has a line for `bytes`, which begins with `name`.
fn pin(name: &str, bytes: &[u8]) {
    let line = format!("{name} {}", String::from_iter(bytes.iter().map(|it| format!("{it:02x}"))));
    assert!(
        include_str!("snapshots.txt").lines().any(|it| it == line),
        "snapshots.txt lacks the line\n{line}"
    );
}

/// `Family::Variant`.
fn name_of(family: &str, value: &impl Debug) -> String {
    format!("{family}::{}", format!("{value:?}").split([' ', '(']).next().unwrap())
}

/// Pins each of `values` both ways, and checks that no variant of their enum is left out.
fn pin_all<T: Serialize + DeserializeOwned + Debug + PartialEq>(family: &str, values: &[T]) {
    let tags = Vec::from_iter(values.iter().map(|value| {
        let bytes = encode(Vec::new(), value);
        pin(&name_of(family, value), &bytes);
        assert_eq!(postcard::from_bytes::<T>(&bytes).as_ref(), Ok(value));
        bytes[0]
    }));
    for tag in (0..128).filter(|tag| !tags.contains(tag)) {
        let unknown = postcard::from_bytes::<T>(&[tag]);
        assert_eq!(unknown, Err(postcard::Error::SerdeDeCustom), "{family} {tag} has no sample");
    }
}

fn cause() -> Error {
    Error::new(ErrorKind::OutOfMemory, "why")
}

#[test]
fn the_handshake_keeps_its_bytes() {
    let (versions, name) = (Versions { oldest: 1, newest: 2 }, || "name".to_owned());
    let (keep_alive, grace) = (Duration::from_millis(1500), Duration::from_secs(60));
    let limits =
        SessionLimits { window: 1 << 25, frame_limit: 1 << 20, max_tensors: 7, keep_alive, grace };
    let hello = Hello { credential: Some("secret".into()), purpose: Purpose::Status };
    pin("Hello", &hello.encode(versions));
    pin("HandshakeReply", &HandshakeReply::Resumed { received: 1 }.encode());
    pin_all(
        "Purpose",
        &[
            Purpose::Session { device: 1, window: 2, grace: Some(grace), label: name() },
            Purpose::Status,
            Purpose::Transfers { server: 1 << 100, transfer_token: TRANSFER },
            Purpose::Resume { key: KEY, attempt: 1, received: 2 },
            Purpose::Admin { command: Command::ListTokens },
        ],
    );
    pin_all(
        "Command",
        &[
            Command::AddToken { name: name(), admin: true, devices: Some(vec![0, 2]) },
            Command::ListTokens,
            Command::RevokeToken { name: name() },
            Command::Kill { session: 1 },
        ],
    );
    pin_all(
        "Refusal",
        &[
            Refusal::Incompatible { versions },
            Refusal::Other { reason: name() },
            Refusal::NoSuchDevice { count: 1 },
            Refusal::Full,
            Refusal::Unauthorized,
            Refusal::Failed { cause: cause() },
        ],
    );
    let runs = |op| if op == MATMUL.spec() { DTypeSet::FLOAT } else { DTypeSet::NONE };
    let info = DeviceInfo::new("card", DeviceKind::Gpu, Capabilities::new(DTypeSet::FLOAT, runs))
        .with_tensor_cores(DTypeSet::of(&[DType::F16]));
    let devices = vec![name()];
    pin_all(
        "HandshakeReply",
        &[
            HandshakeReply::Refused { refusal: Refusal::Full },
            HandshakeReply::Welcome { limits, key: KEY, server: 2, devices, info, has_store: true },
            HandshakeReply::Report { json: "{}".into() },
            HandshakeReply::Transfers { limits },
            HandshakeReply::Resumed { received: 1 },
        ],
    );
}

fn instruction(op: Op) -> Instruction {
    let used = |id, status| TensorIr { id: TensorId(id), status };
    let inputs = smallvec![used(1, TensorStatus::ReadOnly), used(2, TensorStatus::ReadWrite)];
    Instruction { op, inputs, outputs: smallvec![used(300, TensorStatus::NotInit)] }
}

#[test]
fn messages_keep_their_bytes_and_their_costs() {
    use Message::*;
    let (id, dims, dtype, request, transfer_token) =
        (ID, || smallvec![2, 3], DType::F32, 1, TRANSFER);
    let ticket = Some(Ticket { address: "ws://a:1".into(), server: 2, transfer_token });
    let (offered, quantize) = (Some(TransferToken([7; 16])), Some(Quantization::Q4_0));
    let delta = postcard::from_bytes(&[2, 7, 8, 1, 2, 1, 5]).unwrap();
    assert_eq!(History::default().decode(&delta).unwrap(), [7, 8, 8, 8, 8, 8, 8]);
    let messages = [
        Ack,
        Close { cause: cause() },
        Execute { batch: vec![instruction(MATMUL)] },
        Create { id, dims: dims(), dtype, len: 24 },
        Empty { id, dims: dims(), dtype },
        Write { id, offset: 4, len: 8 },
        Query { request, query: tensor_compute::Query::Sync },
        Data { request, len: 8 },
        Done { request, answer: Ok(Answer::Done) },
        Done { request, answer: Err(cause()) },
        Export { id, transfer_token },
        Release { transfer_token },
        Import { request, id, dims: dims(), dtype, ticket, offered, through_client: true },
        Fetch { fetch: 1, transfer_token, offset: 2, len: 3 },
        Chunk { fetch: 1, len: 2 },
        NoChunk { fetch: 1, cause: cause() },
        Draining { millis: 1000 },
        Offer { request, blocks: vec![BLOCK] },
        Load { dims: dims(), dtype, digest: [8; 32], offered, published: Some("model".into()) },
        Block { block: BLOCK, dtype, quantize, len: 4 },
        Loaded { request, id },
        Published { request, name: "model".into(), block: Some(BLOCK) },
        ExecuteDelta { delta },
        WindowRequest { window: 300 },
        WindowUpdate { window: 300 },
        AckRequest,
    ];
    pin_all("Message", &messages);
    for message in &messages {
        pin(&name_of("cost of Message", message), &(message.cost() as u32).to_be_bytes());
    }
    pin("Head", &Head { sequence: 1, ack: 2, consumed: 300, message: Ack }.encode());
    let mut digest = blake3::Hasher::new();
    super::Block::of(b"weights").add_to(&mut digest, dtype, quantize);
    pin("digest of a weight", digest.finalize().as_bytes());
}

#[test]
fn questions_and_answers_keep_their_bytes() {
    use Query::*;
    pin_all(
        "Query",
        &[Read { id: ID }, Sync, Counters, StartProfile, EndProfile, Reserve { bytes: 300 }],
    );
    let mut counters = tensor_compute::Counters::default();
    counters.push(tensor_compute::Counters::MEMORY_USED, 1);
    let moved = Answer::Moved { route: Route::Direct };
    pin_all("Answer", &[Answer::Done, Answer::Counters { counters }, moved]);
    pin_all("Route", &[Route::InServer, Route::Direct, Route::ThroughClient]);
    for work in [Work::op(MATMUL.spec()), Work::Batch, Work::Read(ID), Work::Upload, Work::Move] {
        pin(&name_of("Span", &work), &Vec::from_iter(Span { work, start: 1, end: 2 }.to_bytes()));
    }
    use ErrorKind::*;
    for kind in [
        Internal,
        InvalidUse,
        Unsupported,
        OutOfMemory,
        TimedOut,
        SessionLost,
        EndedByOperator,
        Connect,
        Io,
    ] {
        pin(&name_of("Error", &kind), &encode(Vec::new(), &Error::new(kind, "why")));
    }
}

#[test]
fn numbers_and_dtypes_keep_their_bytes() {
    pin_all("Scalar", &[Scalar::from(-2), Scalar::from(0.5)]);
    pin_all("DType", DType::ALL);
}
