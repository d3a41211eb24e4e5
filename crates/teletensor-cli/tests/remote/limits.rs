//! What a client may take of a server.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use bytes::Bytes;
use teletensor::{DType, Device, ErrorKind, Tensor};
use tensor_compute::Query;
use tensor_ir::TensorId;
use tensor_protocol::{HandshakeReply, Head, Message};
use tensor_testkit::{Server, Transport, error_line, eventually, status_field};

use crate::command::teletensor;
use crate::moves::{counting, is_counting};
use crate::resuming::{greet, new_session};
use crate::{assert_fails, assert_works, block_on, file_with};

tensor_testkit::on_every_transport!(
    an_op_past_a_quota_or_the_memory_fails_with_both_sizes_and_all_else_goes_on,
    tensors_are_cut_to_fit_the_largest_message_and_a_larger_one_ends_the_session,
);

fn mebibytes(count: usize, device: &Device) -> teletensor::Result<Tensor> {
    let x = Tensor::from_vec(vec![1u8; count << 20], [count << 20], device)?;
    device.sync().map(|()| x)
}

fn an_op_past_a_quota_or_the_memory_fails_with_both_sizes_and_all_else_goes_on(
    transport: Transport,
) {
    let tokens = file_with("ada one\nbob two\n");
    let limits =
        "--memory-limit 10MiB --token-memory-limit 7MiB --session-memory-limit 5MiB --token-file";
    let server =
        Server::start(transport, &Vec::from_iter(limits.split(' ').chain(tokens.to_str())));
    let [ada, ada_again, bob] = ["one", "one", "two"]
        .map(|it| server.options().credential(it).new_session().init().unwrap());
    let first = mebibytes(4, &ada).unwrap();
    assert_fails(
        mebibytes(2, &ada),
        "2.00 MiB are needed, and 1.00 MiB of the session's 5.00 MiB are free",
    );
    assert_fails(
        mebibytes(4, &ada_again),
        "4.00 MiB are needed, and 3.00 MiB of the token's 7.00 MiB are free",
    );
    let _second = mebibytes(2, &ada_again).unwrap();
    assert_fails(
        mebibytes(5, &bob),
        "5.00 MiB are needed, and 4.00 MiB of the device's 10.00 MiB are free",
    );
    assert_eq!(
        [&ada, &ada_again, &bob].map(|it| it.memory().unwrap().available() >> 20),
        [1, 1, 4]
    );
    [&ada, &ada_again, &bob].into_iter().for_each(assert_works);
    drop(first);
    ada.sync().unwrap();
    mebibytes(5, &bob).unwrap();
}

#[test]
fn scratch_space_and_a_transfer_on_its_way_count() {
    let server = Server::start(Transport::Ws, &["--session-memory-limit", "8MiB"]);
    let device = server.connect();
    // Its result is small, and sorting takes three times the input.
    let largest = counting(1 << 20, &device).topk(2000, 0, true).unwrap().0;
    assert_fails(largest.to_vec::<i32>(), "of the session's 8.00 MiB are free");
    let move_in = |len| {
        counting(len, &Device::cpu())
            .to_device(&device)
            .unwrap()
            .narrow(0, 5, 1)
            .unwrap()
            .item::<i32>()
    };
    assert_fails(move_in(15 << 17), "to_device: out of memory: 1.00 MiB are needed");
    assert_eq!(move_in(13 << 17), Ok(5));
}

#[test]
fn a_gpu_session_keeps_to_its_quota() {
    let Some(server) = crate::gpu::mixed_server(&["--session-memory-limit", "4MiB"]) else {
        return;
    };
    let device = server.connect();
    assert_fails(mebibytes(5, &device), "of the session's 4.00 MiB are free");
    assert_eq!(mebibytes(4, &device).unwrap().to_vec::<u8>().unwrap().len(), 4 << 20);
}

#[test]
fn a_tensor_past_the_limit_is_refused_at_its_call() {
    let server = Server::start(Transport::Ws, &["--max-tensors", "100"]);
    let device = server.connect();
    let make = |_| Tensor::ones([1], DType::U8, &device);
    let mut held = (0..100).map(make).collect::<Result<Vec<_>, _>>().unwrap();
    assert_fails(make(0), "at most 100 tensors");
    held.truncate(90);
    assert_works(&device);
}

#[test]
fn views_take_no_bytes_and_their_table_still_keeps_to_the_quota() {
    let server = Server::start(Transport::Ws, &["--token-memory-limit", "8MiB"]);
    let x = counting(9, &server.connect());
    let mut views: Vec<_> = (0..200_000).map(|_| x.narrow(0, 0, 5).unwrap()).collect();
    assert_fails(views[199_999].to_vec::<i32>(), "too many tensors: out of memory");
    views.drain(1..).rev().for_each(drop);
    assert!(is_counting(&views[0]));
}

fn send(link: &mut tensor_comm::Link, sequence: u64, message: Message) -> std::io::Result<()> {
    block_on(link.send(Head { sequence, ack: 0, consumed: 0, message }.encode()))
}

fn tensors_are_cut_to_fit_the_largest_message_and_a_larger_one_ends_the_session(
    transport: Transport,
) {
    let [small, usual] =
        [&["--max-message", "300 kB"][..], &[]].map(|flags| Server::start(transport, flags));
    let (device, values) = (small.connect(), Vec::from_iter(0..1_000_003));
    let x = Tensor::from_slice(&values, [values.len()], &device).unwrap();
    let back = x.to_device(&usual.connect()).unwrap().to_device(&device).unwrap();
    assert!(back.to_vec::<i32>().unwrap() == values);

    let (mut link, _) = greet(&small, "", new_session(None));
    send(&mut link, 1, Message::Write { id: TensorId(0), offset: 0, len: 300_001 }).unwrap();
    let _ = block_on(link.send(Bytes::from(vec![0; 300_001])));
    let said = std::iter::repeat_with(|| {
        Head::decode(&block_on(link.receive(4096)).unwrap()).unwrap().message
    });
    let Some(Message::Close { cause }) = said.into_iter().find(|it| *it != Message::Ack) else {
        panic!()
    };
    assert!(cause.to_string().contains("300001 bytes is past the limit of 300000"), "{cause}");
}

#[test]
fn a_client_that_never_reads_makes_nothing_grow_and_one_past_its_credit_is_ended() {
    let server = Server::start(Transport::Ws, &["--max-queued", "4MiB", "--keep-alive", "1h"]);
    let (bystander, id) = (server.connect(), TensorId(0));
    assert_works(&bystander);
    let before = status_field(server.pid(), "VmHWM").unwrap_or(0);
    let (mut link, HandshakeReply::Welcome { limits, .. }) = greet(&server, "", new_session(None))
    else {
        panic!()
    };
    assert_eq!(limits.window, 4 << 20);
    send(&mut link, 1, Message::Empty { id, dims: [60_000][..].into(), dtype: DType::U8 }).unwrap();
    let mut read =
        |request| send(&mut link, request, Message::Query { request, query: Query::Read { id } });
    // The answers to these would take 900 MB.
    (2..15_000).try_for_each(&mut read).unwrap();
    eventually("all of them have come", || server.status().bytes_received > 100_000);
    assert_works(&bystander);
    assert_eq!(server.status().sessions, 2);
    let _ = (15_000..20_000).try_for_each(read);
    eventually("it is ended", || server.status().sessions == 1);
    assert!(status_field(server.pid(), "VmHWM").unwrap_or(0) < before + (48 << 20));
}

#[test]
fn a_slow_server_makes_its_client_wait() {
    let server = Server::start(Transport::Ws, &["--max-queued", "4MiB"]);
    let (device, queued) =
        (server.options().timeout(Duration::from_secs(1)).init().unwrap(), AtomicUsize::new(0));
    let mut x = Tensor::zeros([1], DType::I32, &device).unwrap();
    server.signal("STOP");
    let error = std::iter::repeat_with(|| x.add_(1).inspect(|()| _ = queued.fetch_add(1, SeqCst)))
        .take(1_000_000)
        .find_map(Result::err);
    server.signal("CONT");
    assert!(error.unwrap().kind() == ErrorKind::TimedOut && queued.load(SeqCst) < 70_000);
    assert_eq!(
        x.to_vec_timeout::<i32>(Duration::from_secs(60)).unwrap(),
        [queued.into_inner() as i32]
    );
}

#[test]
fn a_limit_out_of_its_range_is_named() {
    for (flag, value, words) in [
        ("--max-queued", "1KiB", "from 4 MiB"),
        ("--max-message", "1GB", "to 1 MiB"),
        ("--keep-alive", "0", "from 10 ms"),
        ("--max-tensors", "0", "tensors"),
        ("--max-handshakes", "0", "handshakes"),
    ] {
        let line = error_line(&teletensor(&[
            "serve",
            "--no-store",
            "--device",
            "cpu",
            "--listen",
            "127.0.0.1:0",
            flag,
            value,
        ]));
        assert!(line.contains(words), "{line}");
    }
}
