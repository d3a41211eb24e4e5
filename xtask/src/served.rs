//! A `teletensor serve` process that a check runs programs against.

use std::io::{BufRead, BufReader};
use std::process::{Child, ChildStdout, Command, Stdio};

use crate::Result;

/// The server is killed on drop.
pub struct Served {
    process: Child,
    printed: BufReader<ChildStdout>,
}

impl Served {
    pub fn start(command: &mut Command) -> Result<Self> {
        let mut process = command.stdout(Stdio::piped()).spawn()?;
        let printed = BufReader::new(process.stdout.take().ok_or("the server has no output")?);
        Ok(Self { process, printed })
    }

    /// The device string of its next transport.
    pub fn next_device(&mut self) -> Result<String> {
        let mut line = String::new();
        self.printed.read_line(&mut line)?;
        let device = line.trim_end().strip_prefix("TELETENSOR_DEVICE=");
        Ok(device.ok_or("the server did not start")?.into())
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
