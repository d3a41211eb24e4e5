//! Clients that ask for replies and do not take them.

use std::time::Duration;

use futures_util::FutureExt;
use teletensor::{DType, IrohHost, IrohRelays, Tensor};
use tensor_comm::iroh::{Sockets, bind};
use tensor_comm::{Connector, DialRule, Link};
use tensor_compute::Query;
use tensor_ir::TensorId;
use tensor_protocol::{Assembler, Head, Hello, Message, REPLY_LIMIT, Versions};
use tensor_testkit::{Server, Transport, eventually};

use crate::memory::{MIB, OVERHEAD, Peak, fill};
use crate::resuming::{greet, new_session};
use crate::{assert_works, block_on};

const ID: TensorId = TensorId(0);

/// Queues a session's first message, which makes a tensor of `bytes`.
fn push_tensor(link: &mut Link, bytes: usize) {
    let message = Message::Empty { id: ID, dims: [bytes][..].into(), dtype: DType::U8 };
    link.sink.push(Head { sequence: 1, ack: 0, consumed: 0, message }.encode());
}

/// Queues 30 reads of that tensor.
fn push_reads(link: &mut Link) {
    for sequence in 2..32 {
        let message = Message::Query { request: sequence, query: Query::Read { id: ID } };
        link.sink.push(Head { sequence, ack: 0, consumed: 0, message }.encode());
    }
}

async fn flush(link: &mut Link) {
    std::future::poll_fn(|cx| link.sink.poll_flush(cx)).await.unwrap();
}

/// Reads, without acknowledging anything, until the server says that it waits.
async fn read_until_held_up(link: &mut Link) {
    let mut assembler = Assembler::new(1 << 20);
    loop {
        let frame = link.receive(assembler.limit()).await.unwrap();
        if let Some((Head { message: Message::AckRequest, .. }, _)) = assembler.take(frame).unwrap()
        {
            return;
        }
    }
}

#[test]
fn many_sessions_that_stall_in_a_full_memory_hold_little_and_another_still_reads() {
    const SESSIONS: u64 = 48;
    const BYTES: usize = 60_000;
    let server = Server::start(Transport::Ws, &["--memory-limit", "16MiB", "--keep-alive", "1h"]);
    let device = server.connect();
    let kept = Tensor::ones([BYTES], DType::U8, &device).unwrap();
    let mut links = Vec::new();
    for _ in 0..SESSIONS {
        let (mut link, _) = greet(&server, "", new_session(None));
        push_tensor(&mut link, BYTES);
        block_on(flush(&mut link));
        links.push(link);
    }
    eventually("each has its tensor", || {
        server.status().session_list.iter().all(|it| it.memory_used_bytes >= BYTES as u64)
    });
    let _filling = fill(1 << 20, &device);

    for link in &mut links {
        push_reads(link);
        block_on(flush(link));
        block_on(read_until_held_up(link));
    }
    let past_the_limit = server.status().memory_used_bytes - 16 * MIB;
    println!("the count is {} KiB past the limit", past_the_limit >> 10);
    assert!(past_the_limit <= 8 * MIB + SESSIONS * (128 << 10), "{past_the_limit}");

    // No keep-alive comes to acknowledge these.
    let reads = Vec::from_iter((0..30).map(|_| kept.to_vec_async::<u8>()));
    for read in reads {
        assert!(read.timeout(Duration::from_secs(60)).wait().unwrap() == vec![1; BYTES]);
    }
}

#[test]
fn iroh_links_whose_clients_freeze_hold_no_copy_of_their_replies() {
    const SESSIONS: u64 = 6;
    let server = Server::start(Transport::Iroh, &["--keep-alive", "1h"]);
    assert_works(&server.connect());
    let peak = Peak::of(server.pid());

    // The endpoint acknowledges packets only while this runtime is driven.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let _context = runtime.enter();
    let mut links = runtime.block_on(async {
        let sockets = Sockets::At(vec!["127.0.0.1:0".parse().unwrap()]);
        let endpoint = bind(None, &sockets, &IrohRelays::Disabled).await.unwrap();
        let host = server.spec.parse::<IrohHost>().unwrap().with_endpoint(endpoint);
        let hello = Hello { credential: None, purpose: new_session(None) };
        let mut links = Vec::new();
        for _ in 0..SESSIONS {
            let mut link = host.connect(DialRule::Any).await.unwrap();
            link.send(hello.encode(Versions::OURS)).await.unwrap();
            link.receive(REPLY_LIMIT).await.unwrap();
            links.push(link);
        }
        links
    });
    for link in &mut links {
        push_tensor(link, 1 << 20);
        push_reads(link);
        runtime.block_on(flush(link));
    }
    eventually("QUIC has taken a window of each", || {
        runtime.block_on(async { tokio::time::sleep(Duration::from_millis(1)).await });
        server.status().bytes_sent >= SESSIONS * 15 * MIB
    });
    peak.assert_within(SESSIONS * MIB + OVERHEAD);

    // Most of those bytes must still be the server's to keep, or that would show nothing.
    let mut delivered = 0;
    for link in &mut links {
        while let Some(Ok(frame)) = link.receive(1 << 20).now_or_never() {
            delivered += frame.len() as u64;
        }
    }
    println!("{} KiB of whole frames were delivered", delivered >> 10);
    assert!(delivered < SESSIONS * 8 * MIB, "{delivered}");
}
