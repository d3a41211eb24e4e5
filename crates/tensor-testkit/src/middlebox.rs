//! A TCP proxy on loopback that mistreats its links.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

/// What a [`Middlebox`] does by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkFault {
    /// Nothing.
    None,
    /// From the time that a link has carried more than a handshake, it resets all links this often.
    ResetEvery(Duration),
    /// It resets a link that has carried this many bytes one way.
    ResetAfter(usize),
    /// It resets a link on which one side was silent for this long.
    ResetIdle(Duration),
}

/// A proxy that mistreats its links. Its threads end with the process.
#[derive(Debug)]
pub struct Middlebox {
    /// Where it listens.
    pub address: SocketAddr,
    state: Arc<State>,
}

#[derive(Debug, Default)]
struct State {
    links: AtomicUsize,
    refused: AtomicUsize,
    /// Links up to this number are reset.
    reset: AtomicUsize,
    /// Links up to this number swallow their bytes, and never close.
    swallowing: AtomicUsize,
    down: AtomicBool,
    in_use: AtomicBool,
}

impl Middlebox {
    /// Starts one in front of `target`, a loopback `host:port`.
    pub fn start(target: &str, fault: LinkFault) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").expect("loopback has a free port");
        let (address, state) =
            (listener.local_addr().expect("it is bound"), Arc::<State>::default());
        let (shared, target) = (state.clone(), target.to_owned());
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                if shared.down.load(SeqCst) {
                    shared.refused.fetch_add(1, SeqCst);
                    continue;
                }
                let Ok(far) = TcpStream::connect(&target) else { continue };
                let link = Arc::new((
                    shared.links.fetch_add(1, SeqCst) + 1,
                    [near, far],
                    AtomicBool::new(false),
                ));
                for (from, link, state) in [0, 1].map(|from| (from, link.clone(), shared.clone())) {
                    thread::spawn(move || carry(&link, from, &state, fault));
                }
            }
        });
        if let (LinkFault::ResetEvery(period), state) = (fault, state.clone()) {
            thread::spawn(move || {
                while Arc::strong_count(&state) > 1 {
                    let in_use = state.in_use.load(SeqCst);
                    state.reset.fetch_max(usize::from(in_use) * state.links.load(SeqCst), SeqCst);
                    thread::sleep(if in_use { period } else { Duration::from_millis(1) });
                }
            });
        }
        Self { address, state }
    }

    /// The device string `spec`, with this proxy in place of its server.
    pub fn before(&self, spec: &str) -> String {
        spec.replacen(
            spec.split(['/', '?']).nth(2).expect("it has an address"),
            &self.address.to_string(),
            1,
        )
    }

    /// How many links it has taken.
    pub fn links(&self) -> usize {
        self.state.links.load(SeqCst)
    }

    /// How many links it has refused while it was down.
    pub fn refused(&self) -> usize {
        self.state.refused.load(SeqCst)
    }

    /// From now on, the open links carry nothing and do not close.
    pub fn swallow(&self) {
        self.state.swallowing.store(self.links(), SeqCst);
    }

    /// Resets the open links and refuses new ones, or takes links again.
    pub fn set_down(&self, down: bool) {
        self.state.down.store(down, SeqCst);
        self.state.reset.fetch_max(usize::from(down) * self.links(), SeqCst);
    }
}

fn carry(
    (number, sockets, doomed): &(usize, [TcpStream; 2], AtomicBool),
    from: usize,
    state: &State,
    fault: LinkFault,
) {
    let (mut input, mut output) = (&sockets[from], &sockets[1 - from]);
    let _ = input.set_read_timeout(Some(Duration::from_millis(5))).and(output.set_nodelay(true));
    let (mut buffer, mut carried, mut heard) = (vec![0; 64 << 10], 0, Instant::now());
    while !doomed.load(SeqCst) && state.reset.load(SeqCst) < *number {
        let count = match input.read(&mut buffer) {
            _ if state.swallowing.load(SeqCst) >= *number => {
                thread::sleep(Duration::from_millis(5));
                continue;
            }
            Ok(0) => return drop(output.shutdown(Shutdown::Write)),
            Ok(count) => count,
            Err(e)
                if matches!(
                    e.kind(),
                    std::io::ErrorKind::WouldBlock | std::io::ErrorKind::TimedOut
                ) =>
            {
                0
            }
            Err(_) => break,
        };
        let allowed = match fault {
            LinkFault::ResetIdle(idle) if count == 0 && heard.elapsed() > idle => break,
            LinkFault::ResetAfter(bytes) => count.min(bytes - carried),
            _ => count,
        };
        (carried, heard) = (carried + allowed, if count > 0 { Instant::now() } else { heard });
        state.in_use.fetch_or(from == 0 && carried > 4096, SeqCst);
        if output.write_all(&buffer[..allowed]).is_err() || allowed < count {
            break;
        }
    }
    // A socket that may not linger is reset when it closes.
    doomed.store(true, SeqCst);
    sockets
        .iter()
        .for_each(|socket| _ = socket2::SockRef::from(socket).set_linger(Some(Duration::ZERO)));
}
