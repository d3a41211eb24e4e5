//! Writes a server's log and output on threads of their own, so that a reader who stops holds up
//! nothing else.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};

/// How many lines may wait. Any more are dropped and counted.
const LINES: usize = 1024;
/// How long a flush waits for a reader.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

enum Item {
    Line(Vec<u8>),
    /// Dropped once all before it is written.
    Mark(#[allow(dead_code, reason = "only its drop is heard")] Sender<()>),
}

/// Each write is one line, and never waits.
#[derive(Clone)]
pub struct LogQueue {
    items: Sender<Item>,
    dropped: Arc<AtomicU64>,
}

impl LogQueue {
    /// `tell` is given the number of dropped lines, on the queue's thread, once there is a reader again.
    pub fn start(tell: impl Fn(u64) + Send + 'static) -> io::Result<Self> {
        let (items, queued) = crossbeam_channel::bounded(LINES);
        let queue = Self { items, dropped: Arc::default() };
        let dropped = queue.dropped.clone();
        let thread = std::thread::Builder::new().name("tt-log".into());
        thread.spawn(move || write_lines(&queued, &dropped, tell))?;
        Ok(queue)
    }

    /// Waits until the lines so far are written, or it seems that nobody reads them.
    pub fn wait_until_written(&self) {
        let deadline = Instant::now() + FLUSH_TIMEOUT;
        let (mark, written) = crossbeam_channel::bounded(0);
        if self.items.send_deadline(Item::Mark(mark), deadline).is_ok() {
            let _ = written.recv_deadline(deadline);
        }
    }
}

fn write_lines(queued: &Receiver<Item>, dropped: &AtomicU64, tell: impl Fn(u64)) {
    for (index, item) in queued.iter().enumerate() {
        if let Item::Line(line) = &item {
            let _ = io::stderr().write_all(line);
        }
        // A reader that is always behind is told too, once for each queue's worth of lines.
        if (queued.is_empty() || index.is_multiple_of(LINES))
            && let count @ 1.. = dropped.swap(0, Relaxed)
        {
            tell(count);
        }
    }
}

/// Prints `text` on standard output. If nobody reads that, it goes on in the background.
pub fn print(text: String) -> io::Result<()> {
    let (sender, written) = crossbeam_channel::bounded(1);
    std::thread::Builder::new()
        .spawn(move || sender.send(io::stdout().write_all(text.as_bytes())))?;
    written.recv_timeout(FLUSH_TIMEOUT).unwrap_or(Ok(()))
}

impl Write for LogQueue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.items.try_send(Item::Line(line.to_vec())).is_err() {
            self.dropped.fetch_add(1, Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
