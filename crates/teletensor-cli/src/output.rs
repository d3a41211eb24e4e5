//! Standard output, whose reader may go away as `head` does.

use std::io::{self, ErrorKind, Write};

/// Remembers a closed pipe, which tells it from a broken link to a server.
#[derive(Default)]
pub struct Output {
    is_closed: bool,
}

impl Output {
    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    fn watch<T>(&mut self, result: io::Result<T>) -> io::Result<T> {
        result.inspect_err(|error| self.is_closed |= error.kind() == ErrorKind::BrokenPipe)
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.watch(io::stdout().write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.watch(io::stdout().flush())
    }
}
