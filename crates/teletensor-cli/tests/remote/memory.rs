//! What a server's process holds, as the system sees it.

use std::time::Duration;

use teletensor::{
    ConnectError, CpuOptions, DType, Device, ErrorKind, RemoteServer, Tensor, WeightData,
};
use tensor_compute::Query;
use tensor_ir::TensorId;
use tensor_protocol::{Head, Message};
use tensor_testkit::{Server, Transport, eventually, status_field};

use crate::resuming::{greet, new_session};
use crate::{assert_fails, assert_works, block_on, file_with, is_alone_on_linux};

pub const MIB: u64 = 1 << 20;
/// What a process may grow by past a limit of up to 128 MiB, with a few sessions.
pub const OVERHEAD: u64 = 32 * MIB;

/// Watches the most that a process has held.
pub struct Peak {
    pid: u32,
    start: u64,
}

impl Peak {
    pub fn of(pid: u32) -> Self {
        Self { pid, start: status_field(pid, "VmRSS").unwrap_or(0) }
    }

    #[track_caller]
    pub fn assert_within(&self, bytes: u64) {
        let grown = status_field(self.pid, "VmHWM").unwrap_or(0) - self.start;
        println!("from {} MiB, it has grown by {} MiB", self.start / MIB, grown / MIB);
        assert!(grown <= bytes, "it has grown by {} MiB, past {}", grown / MIB, bytes / MIB);
    }
}

fn watched(flags: &[&str]) -> (Server, Peak) {
    let server = Server::start(Transport::Ws, flags);
    assert_works(&server.connect());
    let peak = Peak::of(server.pid());
    (server, peak)
}

fn ones(bytes: usize, count: usize, device: &Device) -> Vec<Tensor> {
    Vec::from_iter((0..count).map(|_| Tensor::ones([bytes], DType::U8, device).unwrap()))
}

/// Tensors of `bytes`, until the device has no room for more.
pub fn fill(bytes: usize, device: &Device) -> Vec<Tensor> {
    let mut held = Vec::new();
    loop {
        held.extend(ones(bytes, ((4 << 20) / bytes).clamp(1, 4096), device));
        if let Err(error) = device.sync() {
            assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
            return held;
        }
    }
}

#[test]
fn sessions_that_fill_the_memory_and_close_leave_nothing_behind() {
    let (server, peak) = watched(&["--memory-limit", "128MiB"]);
    let mut idle = Vec::new();
    for bytes in [32 << 10, 1, 32 << 10, 1, 1000, 1 << 20] {
        let held = fill(bytes, &server.connect());
        assert!(held.len() * (bytes + 600) > 120 << 20, "only {} of {bytes} fit", held.len());
        drop(held);
        eventually("it is gone", || server.status().sessions == idle.len() as u64);
        idle.push(server.connect());
        idle.iter().for_each(assert_works);
    }
    peak.assert_within(128 * MIB + OVERHEAD);
}

#[test]
fn the_gaps_between_tensors_count_or_go_back_to_the_system() {
    let (server, peak) = watched(&["--memory-limit", "128MiB"]);
    for (bytes, least_free) in [(1, 0), (1025, 0), (4097, 0), (8193, 48), (32 << 10, 60)] {
        let device = server.connect();
        let kept = Vec::from_iter(fill(bytes, &device).into_iter().step_by(2));
        device.sync().unwrap();
        let large = fill(1 << 20, &device);
        assert!(large.len() >= least_free, "{} MiB are free among {bytes}", large.len());
        assert!(kept[0].to_vec::<u8>().unwrap() == vec![1; bytes]);
        drop((kept, large, device));
        eventually("it is gone", || server.status().sessions == 0);
    }
    peak.assert_within(128 * MIB + OVERHEAD);
}

#[test]
fn a_server_in_a_program_of_its_own_keeps_to_its_limit() {
    if !is_alone_on_linux() {
        return;
    }
    // Once it has freed such a block, glibc keeps twice as much in each arena.
    drop(std::hint::black_box(Vec::<u8>::with_capacity(30 << 20)));
    let cpu = Device::cpu_with(&CpuOptions::default().memory_limit(64 * MIB));
    let server = RemoteServer::new([cpu]).with_websocket("127.0.0.1:0").start().unwrap();
    let options: teletensor::RemoteOptions = server.device_strings()[0].parse().unwrap();
    let connect = || options.clone().new_session().init().unwrap();
    // The client is in this process too, so it makes its handles once before the count starts.
    let mut idle = vec![connect()];
    drop(fill(1, &idle[0]));
    idle[0].sync().unwrap();
    let peak = Peak::of(std::process::id());
    for bytes in [1, 1, 1, 1, 1 << 20] {
        idle.push(connect());
        let device = &idle[idle.len() - 1];
        drop(fill(bytes, device));
        device.sync().unwrap();
    }
    peak.assert_within(64 * MIB + 2 * OVERHEAD);
}

#[test]
fn very_many_tiny_tensors_keep_to_their_tokens_limit_and_give_it_back() {
    let (server, peak) = watched(&["--token-memory-limit", "64MiB"]);
    let device = server.connect();
    let tiny = ones(1, 600_000, &device);
    assert_fails(device.sync(), "of the token's 64.00 MiB are free");
    assert_eq!(tiny[100_000].to_vec::<u8>(), Ok(vec![1]));
    assert!(device.memory().unwrap().available() < MIB);
    drop(tiny);
    device.sync().unwrap();
    assert_eq!(ones(63 << 20, 1, &device)[0].max().unwrap().item::<u8>(), Ok(1));
    peak.assert_within(64 * MIB + OVERHEAD);
}

#[test]
fn blocked_sessions_that_upload_are_slowed_down_and_lose_nothing() {
    let (server, peak) = watched(&["--token-memory-limit", "64MiB", "--keep-alive", "1h"]);
    let source = Server::start(Transport::Ws, &["--keep-alive", "1h"]);
    let awaited = Tensor::ones([1], DType::U8, &source.connect()).unwrap();
    awaited.device().sync().unwrap();
    source.signal("STOP");
    let upload = || {
        let device = server.options().timeout(Duration::from_secs(1)).new_session().init().unwrap();
        let _blocks_the_session = awaited.to_device(&device).unwrap();
        let chunk = |value| Tensor::from_vec(vec![value; 1 << 20], [1 << 20], &device)?.max();
        let sent = Vec::from_iter((0..32u8).map_while(|value| chunk(value).ok()));
        assert!((1..32).contains(&sent.len()), "{} MiB were queued", sent.len());
        sent
    };
    let sent = std::thread::scope(|scope| {
        let clients = Vec::from_iter((0..40).map(|_| scope.spawn(upload)));
        Vec::from_iter(clients.into_iter().map(|client| client.join().unwrap()))
    });
    peak.assert_within(64 * MIB + OVERHEAD);
    source.signal("CONT");
    for (value, largest) in sent.iter().flat_map(|it| (0..).zip(it)) {
        assert_eq!(largest.to_vec_timeout::<u8>(Duration::from_secs(60)), Ok(vec![value]));
    }
}

#[test]
fn idle_sessions_count_and_a_token_without_memory_opens_no_more() {
    let (server, peak) = watched(&["--token-memory-limit", "32MiB"]);
    let open = || server.options().new_session().init();
    let mut idle = Vec::new();
    let refusal = std::iter::repeat_with(open).find_map(|it| it.map(|it| idle.push(it)).err());
    assert!(matches!(refusal, Some(ConnectError::ServerFull { .. })), "{refusal:?}");
    // Past the first 64, each counts the 1.25 MiB that it may queue.
    assert!((64..100).contains(&idle.len()), "{} were let in", idle.len());
    peak.assert_within(40 * MIB);
}

#[test]
fn an_upload_as_large_as_the_limit_arrives() {
    let (server, peak) = watched(&["--memory-limit", "96MiB", "--max-queued", "1GiB"]);
    let x = Tensor::from_vec(vec![7u8; 96 << 20], [96 << 20], &server.connect()).unwrap();
    assert!(x.to_vec::<u8>().unwrap() == vec![7; 96 << 20]);
    peak.assert_within(96 * MIB + OVERHEAD);
}

#[test]
fn clients_that_ignore_their_windows_or_read_nothing_keep_to_the_limit() {
    let (server, peak) = watched(&["--memory-limit", "16MiB", "--keep-alive", "1h"]);
    let id = TensorId(0);
    let flood = |_| {
        let (mut link, _) = greet(&server, "", new_session(None));
        let mut sequence = 0;
        let mut send = |message: Message| {
            sequence += 1;
            let payload = vec![0; message.payload_len()];
            link.sink.push(Head { sequence, ack: 0, consumed: 0, message }.encode());
            if payload.is_empty() { Ok(()) } else { block_on(link.send(payload.into())) }
        };
        let _ = send(Message::Empty { id, dims: [60_000][..].into(), dtype: DType::U8 });
        // The answers to these hold the session up.
        let _ = (0..600)
            .try_for_each(|request| send(Message::Query { request, query: Query::Read { id } }));
        let _ = (0..31).try_for_each(|_| send(Message::Write { id, offset: 0, len: 1 << 20 }));
        link
    };
    let _links = Vec::from_iter((0..8).map(flood));
    eventually("all are ended", || server.status().sessions == 0);
    assert!(server.log().contains("does not keep to its window"), "{}", server.log());
    assert_works(&server.connect());
    peak.assert_within(16 * MIB + OVERHEAD);
}

#[test]
fn shared_weights_count_for_each_session_that_holds_them_and_once_for_their_token() {
    let tokens = file_with("ada one\n");
    let limits = "--token-memory-limit 9MiB --session-memory-limit 7MiB --token-file";
    let flags = Vec::from_iter(limits.split(' ').chain(tokens.to_str()));
    let servers = [Some(Server::start(Transport::Ws, &flags)), crate::gpu::mixed_server(&flags)];
    let weight = [WeightData::new([4 << 20], DType::U8, |_, out| {
        out.fill(3);
        Ok(())
    })
    .unwrap()];
    for mut server in servers.into_iter().flatten() {
        server.token = Some("one".into());
        let load = |device: &Device| {
            let loaded = Tensor::from_weights(&weight, DType::U8, device)?;
            device.sync().map(|()| loaded)
        };
        let held = || {
            let status = server.status();
            let sessions = status.session_list.iter().map(|it| it.memory_used_bytes / MIB);
            (Vec::from_iter(sessions), status.memory_used_bytes / MIB)
        };
        let [first, second] = [(); 2].map(|()| load(&server.connect()).unwrap());
        let twice = load(&second.device()).unwrap();
        assert_eq!(held(), (vec![4, 4], 4));
        assert_eq!(server.status().session_list[1].token_memory_used_bytes, 4 * MIB);
        drop((first, twice));
        eventually("the first has ended", || held() == (vec![4], 4));

        let device = server.connect();
        let upload = |mib: usize| {
            let x = Tensor::from_vec(vec![1u8; mib << 20], [mib << 20], &device)?;
            device.sync().map(|()| x)
        };
        assert_fails(upload(6), "5.00 MiB of the token's 9.00 MiB are free");
        let own = upload(4).unwrap();
        assert_fails(load(&device), "3.00 MiB of the session's 7.00 MiB are free");
        drop(second);
        eventually("only its own are left", || held() == (vec![4], 4));
        drop(own);
        upload(7).unwrap();
    }
}
