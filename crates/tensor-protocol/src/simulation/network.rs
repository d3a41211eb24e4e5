//! Links of bytes, in virtual time.

use std::collections::VecDeque;

use bytes::Bytes;
use fastrand::Rng;

pub const CLIENT: usize = 0;
pub const SERVER: usize = 1;

/// One direction of a link.
#[derive(Default)]
struct Pipe {
    /// Pieces on their way, each with when it arrives.
    flying: VecDeque<(u64, Vec<u8>)>,
    arrived: Vec<u8>,
    /// How many more bytes it carries. When either pipe has none left, the link is cut.
    allowance: usize,
}

struct Link {
    /// By the end that they lead to.
    pipes: [Pipe; 2],
    /// When each end learns of a cut, if it ever does.
    reset_at: [u64; 2],
    is_cut: bool,
}

pub struct Network {
    pub now: u64,
    links: Vec<Link>,
    /// None for a network without faults.
    faults: Option<Rng>,
    /// The most bytes that a link carries one way.
    lifetime: usize,
}

impl Network {
    pub fn new(seed: u64, faulty: bool) -> Self {
        let mut random = Rng::with_seed(seed ^ 0x5eed);
        let lifetime = random.usize(2_000..20_000);
        let mut network =
            Self { now: 0, links: Vec::new(), faults: faulty.then_some(random), lifetime };
        network.open();
        network
    }

    pub fn advance(&mut self) {
        self.now += 1;
    }

    pub fn links(&self) -> usize {
        self.links.len()
    }

    pub fn open(&mut self) -> usize {
        let pipe = |_| {
            // Some links are cut inside their handshake.
            let allowance = |random: &mut Rng| {
                let most = if random.u8(..8) == 0 { 40 } else { self.lifetime };
                random.usize(..most)
            };
            Pipe {
                allowance: self.faults.as_mut().map_or(usize::MAX, allowance),
                ..Pipe::default()
            }
        };
        self.links.push(Link {
            pipes: std::array::from_fn(pipe),
            reset_at: [u64::MAX; 2],
            is_cut: false,
        });
        self.links.len() - 1
    }

    pub fn has_room(&self, link: usize, from: usize) -> bool {
        self.links[link].pipes[1 - from].flying.len() < 12
    }

    pub fn send(&mut self, link: usize, from: usize, frame: &[u8]) {
        let Link { pipes, reset_at, is_cut } = &mut self.links[link];
        let (pipe, mut bytes) =
            (&mut pipes[1 - from], [&(frame.len() as u32).to_le_bytes(), frame].concat());
        let mut due = self.now + 1;
        if let Some(random) = &mut self.faults {
            // A stall may outlast a side's keep-alive timeout, and the bytes then come after all.
            due += if random.u8(..60) == 0 { random.u64(..300) } else { random.u64(..8) };
            if *is_cut {
                return;
            } else if bytes.len() > pipe.allowance {
                bytes.truncate(pipe.allowance);
                *is_cut = true;
                *reset_at = [(); 2].map(|()| {
                    if random.u8(..3) == 0 { u64::MAX } else { self.now + random.u64(..30) }
                });
            }
            pipe.allowance -= bytes.len();
        }
        pipe.flying.push_back((due, bytes));
    }

    pub fn receive(&mut self, link: usize, at: usize) -> Option<Bytes> {
        let Pipe { flying, arrived, .. } = &mut self.links[link].pipes[at];
        while flying.front().is_some_and(|(due, _)| *due <= self.now) {
            arrived.extend(flying.pop_front()?.1);
        }
        let end = 4 + u32::from_le_bytes(*arrived.first_chunk()?) as usize;
        let frame = Bytes::copy_from_slice(arrived.get(4..end)?);
        arrived.drain(..end);
        Some(frame)
    }

    pub fn is_reset(&self, link: usize, at: usize) -> bool {
        self.links[link].reset_at[at] <= self.now
    }

    /// Whether nothing more will reach the server on it.
    pub fn is_spent(&self, link: usize) -> bool {
        self.links[link].is_cut && self.links[link].pipes[SERVER].flying.is_empty()
    }
}
