//! The prompt that is piped in.

use std::io::{BufRead, IsTerminal};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result};

/// How long a pipe may stay silent. Schedulers and editors leave one open that nothing ever writes to.
const PATIENCE: Duration = Duration::from_secs(1);
const MAX_MIB: u64 = 16;

/// Whether standard input has something to read. None if it is a pipe that stays silent.
pub fn has_piped_input() -> Option<bool> {
    if std::io::stdin().is_terminal() {
        return Some(false);
    }
    let (sender, receiver) = mpsc::channel();
    // Input that cannot be read at all, as under `nohup`, is no input.
    std::thread::spawn(move || {
        sender.send(std::io::stdin().lock().fill_buf().is_ok_and(|bytes| !bytes.is_empty()))
    });
    receiver.recv_timeout(PATIENCE).ok()
}

/// All of standard input, without the line break at its end.
pub fn read_piped() -> Result<String> {
    let text =
        teletensor::text::read_from(std::io::stdin(), MAX_MIB).context("the piped prompt")?;
    Ok(text.trim_end_matches('\n').into())
}

/// As [`read_piped`]. None if standard input is a terminal, is empty, or gives no first byte in time.
pub fn piped_prompt() -> Result<Option<String>> {
    (has_piped_input() == Some(true)).then(read_piped).transpose()
}
