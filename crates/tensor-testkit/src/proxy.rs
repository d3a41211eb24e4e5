//! A long link, on loopback.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::mpsc::sync_channel;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

/// A proxy that adds to each round trip. Its threads end with the process.
#[derive(Debug)]
pub struct DelayProxy {
    /// Where it listens.
    pub address: SocketAddr,
}

impl DelayProxy {
    /// Starts a TCP proxy to `target`, a loopback `host:port`.
    pub fn start(target: &str, round_trip: Duration) -> std::io::Result<Self> {
        Self::with_delays(std::iter::repeat(round_trip), target)
    }

    /// Starts one that gives each link the next of `round_trips`, and stops listening after the last.
    pub fn with_delays(
        round_trips: impl IntoIterator<Item = Duration> + Send + 'static,
        target: &str,
    ) -> std::io::Result<Self> {
        let (listener, target) = (TcpListener::bind("127.0.0.1:0")?, target.to_owned());
        let address = listener.local_addr()?;
        thread::spawn(move || {
            for (round_trip, near) in
                round_trips.into_iter().zip(listener.incoming().map_while(Result::ok))
            {
                let _ = TcpStream::connect(&target).and_then(|far| {
                    carry(near.try_clone()?, far.try_clone()?, round_trip / 2)?;
                    carry(far, near, round_trip / 2)
                });
            }
        });
        Ok(Self { address })
    }

    /// Starts a UDP proxy to `target` for one client. It listens on IPv6, so that Iroh, whose client
    /// then has no IPv4 socket, finds no way round it to an IPv4 server.
    pub fn udp(target: SocketAddr, round_trip: Duration) -> std::io::Result<Self> {
        let (near, far) = (UdpSocket::bind("[::1]:0")?, UdpSocket::bind("127.0.0.1:0")?);
        let (address, client) = (near.local_addr()?, Arc::<OnceLock<SocketAddr>>::default());
        let server = Arc::new(OnceLock::from(target));
        let delay = round_trip / 2;
        carry_packets(
            (near.try_clone()?, client.clone()),
            (far.try_clone()?, server.clone()),
            delay,
        )?;
        carry_packets((far, server), (near, client), delay)?;
        Ok(Self { address })
    }
}

/// A socket, and who is at its other end.
type Side = (UdpSocket, Arc<OnceLock<SocketAddr>>);

fn carry_packets(from: Side, to: Side, delay: Duration) -> std::io::Result<()> {
    socket2::SockRef::from(&from.0).set_recv_buffer_size(4 << 20)?;
    let (sender, in_flight) = sync_channel(1 << 16);
    thread::spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        while let Ok((count, source)) = from.0.recv_from(&mut buffer) {
            from.1.get_or_init(|| source);
            let _ = sender.try_send((Instant::now() + delay, buffer[..count].to_vec()));
        }
    });
    thread::spawn(move || {
        for (due, bytes) in in_flight {
            thread::sleep(Instant::saturating_duration_since(&due, Instant::now()));
            let _ = to.1.get().map(|peer| to.0.send_to(&bytes, peer));
        }
    });
    Ok(())
}

fn carry(mut from: TcpStream, mut to: TcpStream, delay: Duration) -> std::io::Result<()> {
    to.set_nodelay(true)?;
    let (sender, in_flight) = sync_channel(4096);
    thread::spawn(move || {
        let mut buffer = vec![0; 256 << 10];
        while let Ok(count @ 1..) = from.read(&mut buffer)
            && sender.send((Instant::now() + delay, buffer[..count].to_vec())).is_ok()
        {}
    });
    thread::spawn(move || {
        let _ = in_flight.into_iter().try_for_each(|(due, bytes): (Instant, Vec<u8>)| {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            to.write_all(&bytes)
        });
        let _ = to.shutdown(Shutdown::Write);
    });
    Ok(())
}
