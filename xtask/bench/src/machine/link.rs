//! A bare TCP or Iroh stream on loopback.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result};
use tensor_comm::iroh::{EndpointAddr, IrohRelays, SecretKey, Sockets, bind};
use tensor_testkit::{DelayProxy, Transport};
use tokio::runtime::{Builder, Runtime};

use crate::median_seconds;

/// The far end reads a long message through a buffer of this size, which stays in its cache.
const PIECE: usize = 256 << 10;

/// The MiB in a second that a bare stream carries of `bulk`'s 64.
pub fn bulk_rate(transport: Transport, delay: Option<Duration>) -> Result<f64> {
    Ok(64.0 / exchange(transport, delay, 64 << 20, 5)?)
}

/// The seconds to send `bytes` and get one back, with `delay` added to the round trip.
pub fn exchange(
    transport: Transport,
    delay: Option<Duration>,
    bytes: usize,
    runs: usize,
) -> Result<f64> {
    if transport == Transport::Ws { tcp(delay, bytes, runs) } else { iroh(delay, bytes, runs) }
}

fn tcp(delay: Option<Duration>, bytes: usize, runs: usize) -> Result<f64> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let mut address = listener.local_addr()?;
    if let Some(delay) = delay {
        address = DelayProxy::start(&address.to_string(), delay)?.address;
    }
    let (mut near, mut far) = (TcpStream::connect(address)?, listener.accept()?.0);
    near.set_nodelay(true).and(far.set_nodelay(true))?;
    let (message, mut received) = (vec![1; bytes], vec![1; bytes.min(PIECE)]);
    // Waking a sleeping thread takes longer than a small message does, so for those neither sleeps.
    let is_small = bytes < 1 << 10;
    near.set_nonblocking(is_small).and(far.set_nonblocking(is_small))?;
    std::thread::spawn(move || {
        let mut answer = || {
            (0..bytes.div_ceil(PIECE)).try_for_each(|_| receive(&mut far, &mut received))?;
            far.write_all(&[1])
        };
        while answer().is_ok() {}
    });
    median_seconds(runs, || {
        Ok(near.write_all(&message).and_then(|()| receive(&mut near, &mut [0]))?)
    })
}

fn receive(socket: &mut TcpStream, bytes: &mut [u8]) -> std::io::Result<()> {
    while socket.peek(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
        std::thread::yield_now();
    }
    socket.read_exact(bytes)
}

/// The endpoints have a runtime each, as two processes would, and the library's QUIC settings.
fn iroh(delay: Option<Duration>, bytes: usize, runs: usize) -> Result<f64> {
    const ALPN: &[u8] = b"bare";
    let runtime = || Builder::new_multi_thread().worker_threads(1).enable_all().build();
    let (near, far) = (runtime()?, runtime()?);
    let endpoint = |runtime: &Runtime, key, address: SocketAddr| {
        runtime.block_on(bind(key, &Sockets::At(vec![address]), &IrohRelays::Disabled))
    };
    let server = endpoint(&far, Some(SecretKey::generate()), "127.0.0.1:0".parse()?)?;
    server.set_alpns(vec![ALPN.into()]);
    let mut address = *server.bound_sockets().first().context("the endpoint has no socket")?;
    if let Some(delay) = delay {
        address = DelayProxy::udp(address, delay)?.address;
    }
    let client = endpoint(&near, None, SocketAddr::new(address.ip(), 0))?;
    let address = EndpointAddr::new(server.id()).with_ip_addr(address);
    far.spawn(async move {
        let connection = server.accept().await.context("nobody came")?.await?;
        connection.set_receive_window((16u32 << 20).into());
        let ((mut sender, mut receiver), mut received) =
            (connection.accept_bi().await?, vec![1; bytes]);
        while receiver.read_exact(&mut received).await.is_ok() {
            sender.write_all(&[1]).await?;
        }
        anyhow::Ok(())
    });
    let connection = near.block_on(client.connect(address, ALPN))?;
    let ((mut sender, mut receiver), message) =
        (near.block_on(connection.open_bi())?, vec![1; bytes]);
    let seconds = median_seconds(runs, || {
        near.block_on(async {
            sender.write_all(&message).await?;
            Ok(receiver.read_exact(&mut [0]).await?)
        })
    });
    near.block_on(client.close());
    seconds
}
