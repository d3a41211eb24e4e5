//! Finds work that was killed, on a driver that calls it done.
//!
//! Each batch ends with a kernel that adds one to a counter, and each read takes the counter along.
//! A batch that is killed does not reach its end, so the counter falls behind.

use std::sync::atomic::{AtomicU32, Ordering};

use cubecl::prelude::*;
use cubecl::server::Handle;

pub struct Heartbeat {
    pub counter: Handle,
    /// How many beats have been queued.
    pub beats: AtomicU32,
}

#[cube(launch)]
fn count_batch(counter: &mut [u32]) {
    counter[0] += 1;
}

impl Heartbeat {
    pub fn new(client: &Client) -> Self {
        Self { counter: client.create_from_slice(&[0; 4]), beats: AtomicU32::new(0) }
    }

    /// Queues a beat, and gives what the counter should be after it.
    #[allow(unsafe_code, reason = "cubecl leaves a buffer's length to its caller")]
    pub fn beat(&self, client: &Client) -> u32 {
        // SAFETY: the buffer holds one word.
        let counter = unsafe { BufferArg::from_raw_parts(self.counter.clone(), 1) };
        count_batch::launch(client, CubeCount::new_single(), CubeDim::new_single(), counter);
        self.beats.fetch_add(1, Ordering::Relaxed).wrapping_add(1)
    }
}
