//! Sends a batch that nothing waits on.

use std::time::Duration;

use super::{Queue, RunnerClient};

/// Such a batch leaves after one to two of these.
const IDLE: Duration = Duration::from_millis(2);

impl RunnerClient {
    /// Makes sure that the batch leaves by itself if nothing else sends it.
    #[inline]
    pub(super) fn set_timer(&self, queue: &mut Queue) {
        if !queue.timer_set {
            queue.timer_set = true;
            self.start_timer(queue.batch.sent());
        }
    }

    #[cold]
    fn start_timer(&self, sent: u64) {
        let weak = self.downgrade();
        let expired = move || {
            let Some(client) = weak.upgrade() else { return };
            let mut queue = client.0.queue.lock();
            queue.timer_set = false;
            if queue.batch.sent() == sent {
                client.flush(&mut queue);
            } else if !queue.batch.is_empty() {
                client.set_timer(&mut queue);
            }
        };
        tensor_platform::after(IDLE, expired).detach();
    }
}
