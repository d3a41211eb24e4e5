//! A long link, on loopback.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc::sync_channel;
use std::thread;
use std::time::{Duration, Instant};

/// A TCP proxy that adds to each round trip. Its threads end with the process.
#[derive(Debug)]
pub struct DelayProxy {
    /// Where it listens.
    pub address: SocketAddr,
}

impl DelayProxy {
    /// Starts a proxy to `target`, a loopback `host:port`.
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
